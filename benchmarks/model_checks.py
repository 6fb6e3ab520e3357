"""Whole models against their untouched selves, with what ran asserted as well as what came out."""

from __future__ import annotations

from typing import Any

import torch

import fxfuse
from benchmarks import models
from benchmarks.bench import Bench, backend_with, require_generated, require_no_setback, require_same
from benchmarks.cases import Outcome, require
from fxfuse.accuracy import in_fp32
from fxfuse.runtime.schedules import launches


def _yardsticks(model: Any, inputs: dict[str, Any]) -> tuple[Any, Any]:
    return model(**inputs), None if model.dtype == torch.float32 else in_fp32(model, kwargs=inputs)


def _error(actual: Any, inputs: dict[str, Any], untouched: Any, exact: Any) -> float:
    """The real tokens are also judged by themselves.

    Left padding attends to nothing, and SDPA's kernels need not agree on what that gives. If they differ between
    dtypes, the untouched model's error, and with it the tolerance for the whole output, is huge.
    """
    error = require_same(actual, untouched, exact)
    if exact is None or "logits" not in untouched:
        return error
    return require_same(*(output.logits[inputs["attention_mask"].bool()] for output in (actual, untouched, exact)))


def check_forward(bench: Bench, name: str, attention: str, dtype: str, kernels: str, compiler: str) -> Outcome:
    """Two padded batches of different sizes, through one graph."""
    model = bench.build(name, dtype, attention, layers=2)
    # The kernels part has compiled the first size, and the second shares its tiles.
    batches = [models.padded_batch(model, *size) for size in ((3, 37), (2, 53))]
    yardsticks = [_yardsticks(model, inputs) for inputs in batches]
    fxfuse.optimize(model, kernels=kernels, compiler=compiler, strict=True)
    errors, graphs = [], []
    for inputs, (untouched, exact) in zip(batches, yardsticks, strict=True):
        errors.append(_error(model(**inputs), inputs, untouched, exact))
        graphs.append(fxfuse.report(model).graphs)
    require(graphs[0] == graphs[1], "a second batch size and length compiled again")
    with launches() as seen:  # only now, because the tuner launches kernels too
        errors.append(_error(model(**batches[0]), batches[0], *yardsticks[0]))
    require_no_setback(fxfuse.report(model))
    return Outcome({"error": max(errors), "launches": require_generated(seen, kernels)})


def check_packed(bench: Bench, name: str) -> Outcome:
    """The tuner checks the vendor's one product for adjacent weights, and reports it if it is wrong."""
    model = bench.build(name, "bf16", layers=2)
    inputs = models.padded_batch(model, 3, 37)
    yardsticks = _yardsticks(model, inputs)
    kernels = "auto" if bench.gpu else "triton"
    fxfuse.optimize(model, kernels=kernels, compiler=bench.compiler, pack_weights=True, strict=True)
    error = max(_error(model(**inputs), inputs, *yardsticks) for _ in range(3 if bench.gpu else 1))
    report = fxfuse.report(model)
    require_no_setback(report)
    require(any("packed" in choice.bucket for choice in report.choices), "no op saw adjacent weights")
    return Outcome({"error": error})


def check_cuda_graphs(bench: Bench, name: str, dtype: str, kernels: str) -> Outcome:
    """The backend under mode="reduce-overhead". Every call has other tokens, so a stale replay shows."""
    model = bench.build(name, dtype, layers=2)
    inputs: dict[str, Any] = models.padded_batch(model, 3, 37)
    if model.can_generate():
        inputs["use_cache"] = False
    options: dict[str, Any] = {"kernels": kernels, "compiler": bench.compiler, "strict": True}
    compiled = torch.compile(model, backend=backend_with(**options), mode="reduce-overhead")
    errors, calls = [], []
    for _ in range(4):  # warm up, record, and replay twice
        inputs["input_ids"] = inputs["input_ids"].roll(1, 1)
        untouched, exact = _yardsticks(model, inputs)
        torch.compiler.cudagraph_mark_step_begin()
        with launches() as seen:
            errors.append(_error(compiled(**inputs), inputs, untouched, exact))
        calls.append(seen)
    require(not (bench.gpu and calls[-1]), "Python still launches kernels, so no CUDA graph was replayed")
    # The backend keeps no report, but `explain` arrives at the same ops, which remember their setbacks.
    require_no_setback(fxfuse.explain(model, kwargs=inputs, **options))
    return Outcome({"error": max(errors), "launches": require_generated(calls[1], kernels)})


def check_generate(bench: Bench, name: str, cache: str, kernels: str, compiler: str) -> Outcome:
    """In fp32, where the greedy tokens must be the same. Random weights repeat tokens, so the logits count too."""
    model, count = bench.build(name, "fp32", layers=2), 8 if bench.gpu else 3
    settings = models.padded_batch(model, 3, 37) | {
        "min_new_tokens": count,
        "max_new_tokens": count,
        "do_sample": False,
        "pad_token_id": 0,
        "cache_implementation": cache,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    untouched = model.generate(**settings, disable_compile=True)
    fxfuse.optimize(model, kernels=kernels, compiler=compiler, strict=True)
    with launches() as seen:
        actual = model.generate(**settings)
    require(torch.equal(actual.sequences, untouched.sequences), "the greedy tokens differ")
    error = require_same(actual.logits, untouched.logits)
    require_no_setback(fxfuse.report(model))
    return Outcome({"error": error, "launches": require_generated(seen, kernels)})
