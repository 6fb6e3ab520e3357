"""Which cases the GPU check runs, and in which order. With no GPU, each part keeps a tiny sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from benchmarks import models
from benchmarks.bench import PRECISIONS, Bench
from benchmarks.cases import Case, Outcome, Part
from benchmarks.comparisons import COMPARISONS, Comparison, time_contender
from benchmarks.contest import KERNELS, TIME, stages
from benchmarks.kernel_checks import SHAPES, check_nan_survives, check_no_tf32, check_spans, find_kernels
from benchmarks.limit_checks import SKELETONS, check_another_device, check_far_offsets, check_many_blocks
from benchmarks.model_checks import check_cuda_graphs, check_forward, check_generate, check_packed
from benchmarks.replay_checks import replay_cases
from benchmarks.training_checks import check_gradients, check_precision, find_variant_kernels
from benchmarks.usage_checks import usage_cases
from benchmarks.workloads import TARGETS, Target

_MODELS = [
    (name, attention)
    for attention in ("sdpa", "eager")
    for name in ("llama", "gpt2", "bert", "clip", "gptj", "qwen3", "neox")
    if (name, attention) != ("gptj", "sdpa")
]
_KERNEL_SAMPLES = {
    ("bf16", "forward"): ("llama", "sdpa", "prompt"),
    ("bf16", "decode"): ("qwen3", "sdpa", "split-step"),
    ("fp32", "forward"): ("gptj", "eager", "unmasked"),
    ("fp32", "decode"): ("neox", "sdpa", "dynamic-step"),
    ("fp16", "forward"): ("bert", "sdpa", "short"),
    ("fp16", "decode"): ("gpt2", "eager", "single-step"),
}
_MODEL_SAMPLES = {"bf16": ("bert", "sdpa"), "fp32": ("clip", "eager"), "fp16": ("gptj", "eager")}


def parts(bench: Bench) -> list[Part]:
    """Correctness comes first, and of that, what the timings rest on."""
    return [
        *_by_dtype(bench, "bf16"),
        Part("inductor", "models under Inductor, with packed weights, and through the backend", _inductor(bench)),
        Part("generate", "greedy generation in fp32, with a dynamic and a static cache", _generate(bench)),
        Part("replay", "optimize's CUDA graphs and plain generate: kept outputs, threads, memory", replay_cases(bench)),
        Part("usage", "changed, moved, copied and adapted models, other loops, varied requests", usage_cases(bench)),
        Part("limits", "offsets past 2^31, over 65,535 blocks, and a GPU that is not current", _limits(bench)),
        *_training(bench, "bf16"),
        *(_precision(bench, precision) for precision in PRECISIONS),
        *_by_dtype(bench, "fp32"),
        *_by_dtype(bench, "fp16"),
        *_training(bench, "fp32"),
        *_training(bench, "fp16"),
        *(part for target in TARGETS for part in _timings(target)),
        *(part for comparison in COMPARISONS for part in _comparison(bench, comparison)),
    ]


def _by_dtype(bench: Bench, dtype: str) -> Iterator[Part]:
    for phase in ("forward", "decode"):
        about = f"every schedule of every {dtype} kernel of a {phase} pass, against its reference"
        numerics = _numerics(bench) if (dtype, phase) == ("bf16", "forward") else []
        yield Part(f"kernels.{dtype}-{phase}", about, numerics + _kernels(bench, dtype, phase))
    runs = product(("triton", "auto"), _MODELS) if bench.gpu else [("triton", _MODEL_SAMPLES[dtype])]
    cases = [_case(check_forward, bench, *model, dtype, kernels, "eager") for kernels, model in runs]
    yield Part(f"models.{dtype}", "whole models on padded batches: both attentions, kernels=triton and auto", cases)


def _training(bench: Bench, dtype: str) -> Iterator[Part]:
    sources = [("llama", "sdpa", "unmasked", "backward"), ("bert", "sdpa", "padded", "dropout")]
    sources += [(*model, shape, "backward") for shape, model in product(("padded", "long"), _MODELS)]
    cases = [
        _case(find_variant_kernels, bench, name, attention, dtype, shape, variant, finds_cases=True)
        for name, attention, shape, variant in (sources if bench.gpu else [sources[dtype != "bf16"]])
    ]
    yield Part(f"training.{dtype}-kernels", f"every schedule of every {dtype} kernel of a training step", cases)
    runs = [("triton", "eager"), *[("auto", "inductor")] * (dtype == "bf16")]
    cases = [_case(check_gradients, bench, name, dtype, *options) for options, name in product(runs, models.NAMES)]
    yield Part(f"training.{dtype}-models", "the gradient of every parameter", cases if bench.gpu else cases[:1])


def _precision(bench: Bench, precision: str) -> Part:
    names, shapes = ("llama", "gptj", "gpt2"), ("padded", "long", "short", "single-step")
    kernels = [
        _case(find_variant_kernels, bench, name, "eager", "bf16", shape, precision, finds_cases=True)
        for shape, name in product(shapes[: 2 if precision == "recipe" else None], names)
    ]
    runs = product((("triton", "eager"), ("auto", "inductor")), names)
    whole = [_case(check_precision, bench, name, precision, *options) for options, name in runs]
    cases = [*kernels, *whole] if bench.gpu else [kernels[0], whole[0]]
    return Part(f"precision.{precision}", "every schedule of every kernel, then whole models beside bf16", cases)


def _numerics(bench: Bench) -> list[Case]:
    return [
        _case(check_nan_survives, bench),
        *(_case(check_no_tf32, bench, skeleton) for skeleton in ("matmul", "attention")),
        *(_case(check_spans, bench, kind) for kind in ("boolean", "additive")),
    ]


def _limits(bench: Bench) -> list[Case]:
    sizes = product((check_far_offsets, check_many_blocks), SKELETONS if bench.gpu else SKELETONS[:1])
    return [*(_case(check, bench, skeleton) for check, skeleton in sizes), _case(check_another_device, bench)]


def _kernels(bench: Bench, dtype: str, phase: str) -> list[Case]:
    sources = [
        (name, attention, label)
        for (label, shape), (name, attention) in product(SHAPES.items(), _MODELS)
        if shape.step == (phase == "decode") and shape.suits(name)
    ]
    return [
        _case(find_kernels, bench, name, attention, dtype, shape, finds_cases=True)
        for name, attention, shape in (sources if bench.gpu else [_KERNEL_SAMPLES[dtype, phase]])
    ]


def _inductor(bench: Bench) -> list[Case]:
    if not bench.gpu:
        return [_case(check_cuda_graphs, bench, "gpt2", "fp32", "triton"), _case(check_packed, bench, "llama")]
    usual = [(name, "eager" if name == "gptj" else "sdpa") for name in models.NAMES]
    return [
        *(_case(check_forward, bench, *model, "bf16", "auto", "inductor") for model in usual),
        *(_case(check_cuda_graphs, bench, name, "bf16", "auto") for name in models.NAMES),
        *(_case(check_packed, bench, name) for name in ("llama", "bert")),
        *(_case(check_forward, bench, *model, "fp32", "triton", "inductor") for model in usual),
        *(_case(check_cuda_graphs, bench, name, "fp16", "triton") for name in models.NAMES),
    ]


def _generate(bench: Bench) -> list[Case]:
    if not bench.gpu:
        return [_case(check_generate, bench, "gpt2", "dynamic", "triton", "eager")]
    return [
        _case(check_generate, bench, name, cache, *options)
        for options in (("auto", "inductor"), ("triton", "eager"))
        for cache, name in product(("dynamic", "static"), ("llama", "gpt2", "gptj"))
    ]


def _timings(target: Target) -> Iterator[Part]:
    """These parts have no cases, since a `Contest` runs them together."""
    abouts = {
        TIME: "all contenders warm up side by side, are checked, and are timed in turns",
        KERNELS: "each kernel beside its floor, cuBLAS or SDPA, and Inductor's own",
    }
    for stage in stages(target):
        yield Part(f"{target.name}.{stage}", abouts.get(stage, f"{stage} warms up on {target.workload}"), [])


def _comparison(bench: Bench, comparison: Comparison) -> Iterator[Part]:
    for name in (*comparison.over, comparison.ours):
        case = Case(
            f"compare/{comparison.name}/{name}", partial(time_contender, bench, comparison, name), alone=bench.gpu
        )
        yield Part(f"{comparison.name}.{name}", f"{name} is timed: {comparison.title}", [case])


def _case(check: Callable[..., Outcome], bench: Bench, *args: Any, **traits: Any) -> Case:
    name = "/".join([check.__name__.removeprefix("check_"), *map(str, args)])
    return Case(name, partial(check, bench, *args), **traits)
