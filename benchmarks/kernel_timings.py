"""Each kernel of a workload beside the vendor's library and Inductor's own code, on the same tensors."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.attention import masked_sdpa
from benchmarks.bench import Bench
from benchmarks.ceilings import Ceilings, kernel_work, spanned_keys
from benchmarks.workloads import Workload, prepare
from fxfuse.codegen.kernel import Attention, Linear, Spec, bind, candidates
from fxfuse.runtime.ops import Policy, op_for
from fxfuse.runtime.tuning import tuner
from testbed.calls import Sample, samples
from testbed.checks import require, worst_error
from testbed.models import step_inputs

GENERATED, VENDOR, INDUCTOR, BARE = "generated", "vendor library", "Inductor", "bare"

Run = Callable[[], Sequence[Tensor]]


def of(bench: Bench, workload: Workload) -> list[Sample]:
    """Those of the forward pass, or of the decode step halfway through the generation."""
    model, inputs = prepare(bench, workload, layers=2)
    if workload.new_tokens:
        seen = F.pad(inputs["attention_mask"], (0, workload.new_tokens // 2), value=1)
        inputs = step_inputs(model, seen, workload.length + workload.new_tokens)
    return samples(model, inputs)


class Kernel:
    """Compiles the ways to run one call. All but the bare library call compute the whole op, and are checked."""

    def __init__(self, bench: Bench, sample: Sample, with_inductor: bool) -> None:
        spec, tensors, device = sample.spec, sample.tensors(bench.device), bench.runner
        expected, call = tuner.expected(spec, tensors), bind(spec, tensors)
        runs: dict[str, Run] = {str(s): partial(s.run, device, call) for s in candidates(device, call, vendor=True)}
        # The experts' reference waits for the GPU, and a router's may choose other experts among equal scores.
        if with_inductor and spec.skeleton not in ("experts", "router"):
            runs[INDUCTOR] = _compiled_reference(bench, spec, tensors)
        errors, allowed = {}, tuner.tolerance(spec, [*tensors, *expected])
        for name, run in runs.items():
            tuner.fill_with_nan(call)
            errors[name] = error = worst_error(tuner.results(spec, tensors, run()), expected)
            require(error <= allowed, f"{name} is off by {error:.2e}, where {allowed:.2e} is allowed")
        if linears := spec.linears(tensors):
            runs[BARE] = _products(linears, call.kernel.product_dtype)
        elif attention := spec.attention(tensors):
            runs[BARE] = _sdpa(attention)
        self.name, self._bench, self._runs, self._work = str(sample), bench, runs, kernel_work(spec, tensors)
        self._details = {"kernel": sample.kernel, "bucket": str(call.kernel.bucket(call)), "errors": errors}

    def time(self, ceilings: Ceilings) -> dict[str, Any]:
        times = _time(self._bench, self._runs)
        schedules = {name: times.pop(name) for name in self._runs if name not in (VENDOR, INDUCTOR, BARE)}
        best = min(schedules, key=lambda name: schedules[name]["median_ms"])
        figures = {"schedule": best, "schedules": schedules, "contenders": {GENERATED: schedules[best], **times}}
        figures |= ceilings.floor(self._work) | dataclasses.asdict(ceilings)
        return self._details | figures if self._bench.keeps_times else self._details


def _compiled_reference(bench: Bench, spec: Spec, tensors: Sequence[Tensor]) -> Run:
    """The op of `kernels="torch"` dissolves under Inductor, which then picks among its templates and the library."""
    op, writes = op_for(spec, Policy("torch", strict=True)).overload, spec.writes_cache

    def reference(*tensors: Tensor) -> Any:
        return [op(*tensors[:3], list(tensors[3:]))] if writes else op(list(tensors))

    reference.__code__ = reference.__code__.replace()  # Dynamo compiles each code object at most 8 times
    mode = "max-autotune-no-cudagraphs" if bench.gpu else None  # the timer makes its own
    return partial(torch.compile(reference, backend=bench.compiler, mode=mode, dynamic=False, fullgraph=True), *tensors)


def _products(linears: Sequence[Linear[Tensor]], dtype: Any) -> Run:
    """One call of cuBLAS for each weight, with no norm, bias or epilogue."""
    factors = [(each.x.to(dtype), each.weight.to(dtype)) for each in linears]
    return lambda: [F.linear(x, weight) for x, weight in factors]


def _sdpa(parts: Attention) -> Run:
    """One call of SDPA, with no rotary embedding or cache write, and with its mask at hand."""
    k, v = parts.k.to(parts.dtype), parts.v.to(parts.dtype)
    q = k.new_empty((*parts.q.shape[:-1], k.shape[-1])).normal_()
    group = q.shape[-3] // k.shape[-3]
    if parts.spans is None:
        return lambda: [F.scaled_dot_product_attention(q, k, v, is_causal=parts.causal, enable_gqa=group > 1)]
    mask = torch.where(spanned_keys(parts.spans, k.shape[-2]), 0.0, -torch.inf).to(q.dtype)
    return lambda: [masked_sdpa(q, k, v, mask)]


def _time(bench: Bench, runs: Mapping[str, Run]) -> dict[str, dict[str, float]]:
    """In turns, each round starting with another. The spread is the interquartile range."""
    names = list(runs)
    rounds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(2 if bench.tiny else 3):
        for name in names[turn:] + names[:turn]:
            rounds[name].append(bench.kernel_ms(runs[name]))
    quartiles = {name: statistics.quantiles(ms, n=4, method="inclusive") for name, ms in rounds.items()}
    return {name: {"median_ms": median, "spread_ms": high - low} for name, (low, median, high) in quartiles.items()}
