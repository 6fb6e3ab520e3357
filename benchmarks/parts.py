"""The parts of the GPU check, in their order. Those for correctness are selections of the tests in tests/gpu."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from functools import partial

from benchmarks.bench import Bench
from benchmarks.cases import Case, Part
from benchmarks.comparisons import COMPARISONS, Comparison, time_contender
from benchmarks.correctness import find_tests
from benchmarks.four_bits import BITSANDBYTES, NF4
from benchmarks.target_timing import KERNELS, TIME, stages
from benchmarks.training import LIGER
from benchmarks.workloads import TARGETS, Target
from testbed.settings import PRECISIONS


def parts(bench: Bench) -> list[Part]:
    """Correctness comes first, and of that, what the timings rest on."""
    return [
        *_inference("bf16"),
        _tests(
            "inductor",
            "models under Inductor, with packed weights, through the backend, and what a further layer launches",
            *("test_inductor", "test_launches"),
        ),
        _tests(
            "generate",
            "generate in fp32: the stock loops, the fast one, the demo",
            *("test_generate", "test_generate_calls", "test_token_graphs", "test_demo"),
        ),
        _tests(
            "replay",
            "CUDA graphs and the choice of schedules: kept outputs, threads, memory, failures",
            *("test_replay", "test_capture", "test_tuning", "test_vendor", "test_launch_cache", "test_overlap"),
            *("test_sharded", "test_foreign", "test_user_kernels"),
        ),
        _tests("experts", "a mixture: every schedule of its kernels, its tokens and its gradients", "test_experts"),
        _tests("adapters", "LoRA: every schedule of its kernels, its tokens and its gradients", "test_adapters"),
        _tests("heads", "wide heads, gates and a diffusion transformer's block: every schedule", "test_heads"),
        _tests("usage", "changed, moved, copied and adapted models, other loops, varied requests", "test_usage"),
        _tests("saved", "saved graphs, loaded on this device or another", "test_saved"),
        _tests("start", "the work of a first call at two depths, a second process, and the shortlist", "test_start"),
        _tests("limits", "offsets past 2^31, over 65,535 blocks, and a GPU that is not current", "test_limits"),
        _tests("rivals", "the attention kernels and the values of the timings' rivals", "test_rivals"),
        *_training("bf16"),
        _tests("quantised", "4-bit and block FP8 weights: every schedule, replays and memory", "test_quantised"),
        _tests("packed", "packed sequences and FlashAttention's windows, and memory", "test_packed_sequences"),
        *(
            _tests(f"precision.{name}", "every schedule of every kernel, then whole models", f"test_precision[{name}")
            for name in PRECISIONS
        ),
        *_inference("fp32"),
        *_inference("fp16"),
        *_training("fp32"),
        *_training("fp16"),
        *(part for target in TARGETS for part in _timings(target)),
        *(part for comparison in COMPARISONS for part in _comparison(bench, comparison)),
    ]


def _tests(name: str, about: str, *patterns: str) -> Part:
    return Part(name, about, [Case("collect", partial(find_tests, *patterns), finds_cases=True)])


def _inference(dtype: str) -> Iterator[Part]:
    for phase in ("forward", "decode"):
        about = f"every schedule of every {dtype} kernel of a {phase} pass, against its reference"
        numerics = ["test_numerics", "test_forms"] * ((dtype, phase) == ("bf16", "forward"))
        yield _tests(f"kernels.{dtype}-{phase}", about, f"test_{phase}[{dtype}", *numerics)
    about = "whole models on padded batches: both attentions, kernels=triton and auto"
    yield _tests(f"models.{dtype}", about, f"test_padded_batches[{dtype}")


def _training(dtype: str) -> Iterator[Part]:
    about = f"every schedule of every {dtype} kernel of a training step"
    yield _tests(f"training.{dtype}-kernels", about, f"test_training[{dtype}")
    losses = ["test_gradients_of_the_loss"] * (dtype == "bf16")
    yield _tests(f"training.{dtype}-models", "the gradient of every parameter", f"test_gradients[{dtype}", *losses)


def _timings(target: Target) -> Iterator[Part]:
    """These parts have no cases, since a `TargetTiming` runs them together."""
    abouts = {
        TIME: "all contenders warm up side by side, are checked, and are timed in turns",
        KERNELS: "each kernel beside its floor, cuBLAS or SDPA, and Inductor's own",
    }
    for stage in stages(target):
        yield Part(f"{target.name}.{stage}", abouts.get(stage, f"{stage} warms up on {target.workload}"), [])


def _comparison(bench: Bench, comparison: Comparison) -> Iterator[Part]:
    for name in (*comparison.over, comparison.ours):
        if name == LIGER and not (bench.gpu and importlib.util.find_spec("liger_kernel")):
            continue  # the report then calls that target unmeasured
        if name in (NF4, *BITSANDBYTES) and not importlib.util.find_spec("bitsandbytes"):
            continue
        case = Case(
            f"compare/{comparison.name}/{name}", partial(time_contender, bench, comparison, name), alone=bench.gpu
        )
        yield Part(f"{comparison.name}.{name}", f"{name} is timed: {comparison.title}", [case])
