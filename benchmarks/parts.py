"""Which cases the GPU check runs, and in which order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

from benchmarks import models
from benchmarks.bench import ATTENTIONS, DTYPES, Bench
from benchmarks.cases import Case, Outcome, Part
from benchmarks.contenders import OURS, RIVALS
from benchmarks.kernel_checks import SHAPES, check_nan_survives, check_no_tf32, find_kernels
from benchmarks.model_checks import check_cuda_graphs, check_forward, check_generate
from benchmarks.replay_checks import replay_cases
from benchmarks.timings import measure
from benchmarks.warm_ups import warm_up
from benchmarks.workloads import TARGETS, Workload

ABOUT = {
    "kernels": "every schedule of every bf16 kernel against its reference; NaN through maximum; no TF32",
    "models": "the five models on padded batches: both attentions, three dtypes, kernels=triton and auto",
    "inductor": "the five models under Inductor, and through the backend with CUDA graphs",
    "generate": "greedy generation in fp32, with a dynamic and a static cache",
    "replay": "optimize's CUDA graphs and plain generate: kept outputs, threads, memory, a failed capture",
    "kernels-fp32": "every schedule of every fp32 kernel",
    "kernels-fp16": "every schedule of every fp16 kernel",
}
_STAGES = {
    "rivals": "torch.compile's three modes warm up",
    "time": "fxfuse warms up; then all are checked and timed",
}
ABOUT |= {f"{t.name}.{stage}": f"{t.workload}: {about}" for t in TARGETS for stage, about in _STAGES.items()}


def parts(bench: Bench) -> list[Part]:
    cases = _everything(bench) if bench.gpu else _sample(bench)
    return [Part(name, about, cases.get(name, [])) for name, about in ABOUT.items()]


def _everything(bench: Bench) -> dict[str, list[Case]]:
    usual = [(name, "eager" if name == "gptj" else "sdpa") for name in models.NAMES]
    return {
        "kernels": _numerics(bench) + _kernels(bench, "bf16"),
        "models": [
            _case(check_forward, bench, *model, dtype, kernels, "eager")
            for dtype, kernels, model in product(DTYPES, ("triton", "auto"), ATTENTIONS)
        ],
        "inductor": [
            *(_case(check_forward, bench, *model, "bf16", "auto", "inductor") for model in usual),
            *(_case(check_cuda_graphs, bench, name, "bf16", "auto") for name in models.NAMES),
            *(_case(check_forward, bench, *model, "fp32", "triton", "inductor") for model in usual),
            *(_case(check_cuda_graphs, bench, name, "fp16", "triton") for name in models.NAMES),
        ],
        "generate": [
            _case(check_generate, bench, name, cache, *options)
            for options in (("auto", "inductor"), ("triton", "eager"))
            for cache, name in product(("dynamic", "static"), ("llama", "gpt2", "gptj"))
        ],
        "replay": replay_cases(bench),
        "kernels-fp32": _kernels(bench, "fp32"),
        "kernels-fp16": _kernels(bench, "fp16"),
        **{part: cases for t in TARGETS for part, cases in _timings(bench, t.name, t.workload).items()},
    }


def _sample(bench: Bench) -> dict[str, list[Case]]:
    """Few cases that run every line. The parts that are left out repeat these with other arguments."""
    sources = [
        ("gpt2", "eager", "bf16", "step"),
        ("bert", "sdpa", "fp16", "step"),
        ("gptj", "eager", "fp32", "unmasked"),
    ]
    return {
        "kernels": _numerics(bench) + [_case(find_kernels, bench, *source, finds_cases=True) for source in sources],
        "models": [_case(check_forward, bench, "gptj", "eager", "fp16", "triton", "eager")],
        "inductor": [_case(check_cuda_graphs, bench, "gpt2", "fp32", "triton")],
        "generate": [_case(check_generate, bench, "gpt2", "dynamic", "triton", "eager")],
        "replay": replay_cases(bench),
        **_timings(bench, "gpt2-decode", Workload("gpt2", 2, 5, 3, shortest=2), RIVALS[1:2]),
        **_timings(bench, "bert-padded", Workload("bert", 2, 5, shortest=2), RIVALS[2:]),
    }


def _numerics(bench: Bench) -> list[Case]:
    return [_case(check_nan_survives, bench), *(_case(check_no_tf32, bench, kind) for kind in ("matmul", "attention"))]


def _kernels(bench: Bench, dtype: str) -> list[Case]:
    return [_case(find_kernels, bench, *model, dtype, s, finds_cases=True) for s, model in product(SHAPES, ATTENTIONS)]


def _timings(bench: Bench, target: str, workload: Workload, rivals: Sequence[str] = RIVALS) -> dict[str, list[Case]]:
    """Tuning beside another process would choose badly, on either side. With no GPU, nothing is tuned or timed."""
    timed = Case(f"measure/{workload}", partial(measure, bench, workload, rivals), alone=bench.gpu)
    *theirs, ours = (_case(warm_up, bench, workload, n, prepares=timed.name, alone=bench.gpu) for n in (*rivals, OURS))
    return {f"{target}.rivals": theirs, f"{target}.time": [ours, timed]}


def _case(check: Callable[..., Outcome], bench: Bench, *args: Any, **traits: Any) -> Case:
    name = "/".join([check.__name__.removeprefix("check_"), *map(str, args)])
    return Case(name, partial(check, bench, *args), **traits)
