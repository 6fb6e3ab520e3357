"""Whole models against their untouched selves, with what ran asserted as well as what came out."""

from itertools import product

import pytest
import torch

import fxfuse
from fxfuse.runtime.accuracy import in_fp32
from fxfuse.runtime.schedules import launches
from testbed import models
from testbed.settings import DTYPES, backend_with
from tests.gpu.support import MODELS, batches, build, cases, checked_error, generated, setbacks

pytestmark = pytest.mark.gpu


def yardsticks(model, inputs):
    return model(**inputs), None if model.dtype == torch.float32 else in_fp32(model, kwargs=inputs)


def error_of(actual, inputs, untouched, exact):
    """The real tokens are also judged by themselves.

    Left padding attends to nothing, and SDPA's kernels need not agree on what that gives. If they differ between
    dtypes, the untouched model's error, and with it the tolerance for the whole output, is huge.
    """
    error = checked_error(actual, untouched, exact)
    if exact is None or "logits" not in untouched:
        return error
    return checked_error(*(output.logits[inputs["attention_mask"].bool()] for output in (actual, untouched, exact)))


@pytest.fixture
def check_padded(graphs, record_property):
    """Two padded batches of different sizes go through one graph, and the first is then captured."""

    def check(model, kernels, compiler):
        first, second = [(inputs, *yardsticks(model, inputs)) for inputs in batches(model)]
        fxfuse.optimize(model, kernels=kernels, compiler=compiler, strict=True)
        errors = [error_of(model(**first[0]), *first)]
        compiled = fxfuse.report(model).graphs
        errors.append(error_of(model(**second[0]), *second))
        assert (fxfuse.report(model).graphs, graphs.replays) == (compiled, 0)
        with launches() as seen:  # only now, because the tuner launches kernels too
            errors.append(error_of(model(**first[0]), *first))
        assert (graphs.captures, graphs.replays, setbacks(fxfuse.report(model))) == (1, 1, [])
        record_property("error", max(errors))
        record_property("launches", generated(seen, kernels))

    return check


@pytest.mark.parametrize(
    ("dtype", "name", "attention", "kernels"),
    cases(
        slow=[
            ("bf16", "clip", "sdpa", "triton"),
            ("fp16", "neox", "eager", "triton"),
            ("fp32", "qwen3", "sdpa", "auto"),
        ],
        exhaustive=[(dtype, *model, kernels) for dtype, kernels, model in product(DTYPES, ("triton", "auto"), MODELS)],
    ),
)
def test_padded_batches(check_padded, dtype, name, attention, kernels):
    check_padded(build(name, dtype, attention), kernels, "eager")


@pytest.mark.parametrize(
    ("dtype", "name", "kernels"),
    cases(
        always=[("bf16", name, "auto") for name in ("bert", "llama")],
        slow=[("bf16", "gptj", "auto")],
        exhaustive=[
            (dtype, name, k) for (dtype, k), name in product([("bf16", "auto"), ("fp32", "triton")], models.NAMES)
        ],
    ),
)
def test_inductor_on_padded_batches(check_padded, dtype, name, kernels):
    check_padded(build(name, dtype), kernels, "inductor")


@pytest.mark.parametrize("name", cases(slow=["llama"], exhaustive=["bert"]))
def test_inductor_with_packed_weights(graphs, name):
    """The tuner checks the vendor's one product for adjacent weights, and reports it if it is wrong."""
    model = build(name, "bf16")
    inputs = batches(model)[0]
    expected = yardsticks(model, inputs)
    fxfuse.optimize(model, pack_weights=True, strict=True)
    for _ in range(3):
        error_of(model(**inputs), inputs, *expected)
    report = fxfuse.report(model)
    assert (graphs.replays, setbacks(report)) == (2, [])
    assert any("packed" in choice.bucket for choice in report.choices)


@pytest.mark.parametrize(
    ("dtype", "name", "kernels"),
    cases(
        always=[("bf16", "gpt2", "auto")],
        exhaustive=[
            (dtype, name, k) for (dtype, k), name in product([("bf16", "auto"), ("fp16", "triton")], models.NAMES)
        ],
    ),
)
def test_inductors_cuda_graphs_through_the_backend(monkeypatch, graphs, record_property, dtype, name, kernels):
    """Every call has other tokens, so a stale replay shows."""
    model, options = build(name, dtype), {"kernels": kernels, "strict": True}
    inputs = batches(model)[0] | ({"use_cache": False} if model.can_generate() else {})
    compiled = torch.compile(model, backend=backend_with(**options), mode="reduce-overhead")
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    errors, launched, replayed = [], [], []
    for _ in range(4):  # warm up, record, and replay twice
        inputs["input_ids"] = inputs["input_ids"].roll(1, 1)
        expected = yardsticks(model, inputs)
        torch.compiler.cudagraph_mark_step_begin()
        replays.clear()
        with launches() as seen:
            errors.append(error_of(compiled(**inputs), inputs, *expected))
        launched.append(seen), replayed.append(len(replays))
    assert (launched[2:], replayed[2:], graphs.captures) == ([[], []], [1, 1], 0)
    # The backend keeps no report, but `explain` arrives at the same ops, which remember their setbacks.
    assert setbacks(fxfuse.explain(model, kwargs=inputs, **options)) == []
    record_property("error", max(errors))
    record_property("launches", generated(launched[1], kernels))
