"""The backward pass and the lower precisions: each kernel against its reference, then whole models."""

from __future__ import annotations

import copy
from functools import partial

import torch

import fxfuse
from benchmarks import models
from benchmarks.bench import PRECISIONS, Bench, require_generated, require_no_setback, require_same
from benchmarks.calls import samples
from benchmarks.cases import Case, Outcome, require
from benchmarks.kernel_checks import SHAPES, check_kernel, inputs_of
from benchmarks.training import step, wrong_gradients
from fxfuse.accuracy import relative_error
from fxfuse.ir.specs import FP8, MatmulSpec
from fxfuse.runtime.schedules import launches

# Two layers of rounding stay well under these, and a wrong scale or layout does not.
_ERRORS = {"int8": 0.05, "fp8": 0.2, "recipe": 0.3}


def find_variant_kernels(bench: Bench, name: str, attention: str, dtype: str, shape: str, variant: str) -> Outcome:
    """A case for each kernel. `variant` is one of `PRECISIONS`, "backward", or that with "dropout"."""
    model = bench.build(name, dtype, attention, layers=1).train(variant == "dropout")
    inputs, trains = inputs_of(model, SHAPES[shape]), variant not in ("int8", "fp8")
    found = samples(model, inputs, precision=PRECISIONS.get(variant), trains=trains)
    cases = tuple(Case(f"{sample}/{dtype}", partial(check_kernel, bench, sample)) for sample in found)
    return Outcome({"kernels": [case.name for case in cases]}, cases)


@torch.enable_grad()
def check_gradients(bench: Bench, name: str, dtype: str, kernels: str, compiler: str) -> Outcome:
    """Of every parameter. Rows are padded on the right, since SDPA's kernels need not agree on left padding."""
    model = bench.build(name, dtype, layers=2)
    inputs = models.padded_batch(model, 3, 37)
    inputs["attention_mask"] = inputs["attention_mask"].sort(descending=True).values
    exact = None if dtype == "fp32" else step(copy.deepcopy(model).float(), (), inputs, widen=True)
    untouched = step(model, (), inputs)
    fxfuse.optimize(model, kernels=kernels, compiler=compiler, strict=True)
    step(model, (), inputs, backward=bench.gpu)  # in which the tuner launches kernels too
    with launches() as seen:
        ours = step(model, (), inputs)
    error = require_same(ours.output, untouched.output, exact and exact.output)
    require(not (wrong := wrong_gradients(ours, untouched, exact)), "; ".join(wrong[:3]))
    require_no_setback(fxfuse.report(model))
    counts = require_generated(seen, kernels)
    require(kernels != "triton" or "attention_grad" in counts, "no generated kernel ran attention's backward pass")
    return Outcome({"error": error, "launches": counts})


def check_precision(bench: Bench, name: str, precision: str, kernels: str, compiler: str) -> Outcome:
    """The logits, or under a recipe all the gradients as one vector. The third call replays any CUDA graph."""
    model = bench.build(name, "bf16", layers=2)
    inputs = {"input_ids": models.padded_batch(model, 3, 37)["input_ids"]}

    def run() -> torch.Tensor:
        if precision != "recipe":
            return model(**inputs).logits
        with torch.enable_grad():
            return torch.cat([g.flatten() for g in step(model, (), inputs).gradients.values() if g is not None])

    untouched = run()
    fxfuse.optimize(model, precision=PRECISIONS[precision], kernels=kernels, compiler=compiler, strict=True)
    with launches() as seen:
        error = max(relative_error(run(), untouched) for _ in range(3 if bench.gpu else 1))
    require(0 < error < _ERRORS[precision], f"off by {error:.2e}, where {_ERRORS[precision]} is allowed")
    report = fxfuse.report(model)
    require_no_setback(report)
    require(any(each.reason.endswith(("in int8", "in fp8")) for each in report.remarks), "no linear was quantised")
    in_fp8 = any(isinstance(each.spec, MatmulSpec) and each.spec.dtype in FP8 for each in seen)
    require(in_fp8 == (precision != "int8"), "the products ran in another precision")
    return Outcome({"error": error, "launches": require_generated(seen, kernels)})
