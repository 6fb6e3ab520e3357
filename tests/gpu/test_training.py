"""Gradients and the lower precisions, on whole models."""

import copy
from itertools import product

import pytest
import torch

import fxfuse
from fxfuse.codegen.matmul.spec import MatmulSpec
from fxfuse.ir.limits import FP8
from fxfuse.runtime.accuracy import relative_error
from fxfuse.runtime.schedules import launches
from testbed import models
from testbed.settings import DTYPES, PRECISIONS
from testbed.training import Stepped, step, wrong_gradients
from tests.gpu.support import REAL, batches, build, cases, checked_error, generated, setbacks

pytestmark = pytest.mark.gpu

# Two layers of rounding stay well under these, and a wrong scale or layout does not.
ERRORS = {"int8": 0.05, "fp8": 0.2, "recipe": 0.3}


@pytest.mark.parametrize(
    ("dtype", "name", "kernels", "compiler"),
    cases(
        always=[("bf16", "llama", "auto", "inductor")],
        slow=[("fp32", "bert", "triton", "eager")],
        swept=[("fp16", "gpt2", "triton", "eager")],
        exhaustive=[
            *product(DTYPES, models.NAMES, ["triton"], ["eager"]),
            *product(["bf16"], models.NAMES, ["auto"], ["inductor"]),
        ],
    ),
)
@torch.enable_grad()
def test_gradients(graphs, record_property, dtype, name, kernels, compiler):
    """Of every parameter. Rows are padded on the right, since SDPA's kernels need not agree on left padding."""
    model = build(name, dtype)
    inputs = batches(model)[0]
    inputs["attention_mask"] = inputs["attention_mask"].sort(descending=True).values
    exact = None if dtype == "fp32" else step(copy.deepcopy(model).float(), (), inputs, widen=True)
    untouched = step(model, (), inputs)
    fxfuse.optimize(model, kernels=kernels, compiler=compiler, strict=True)
    for _ in range(3):  # the first step tunes, and the third repeats the launches that were recorded
        with launches() as seen:
            ours = step(model, (), inputs)
        error = checked_error(ours.output, untouched.output, exact and exact.output)
        assert wrong_gradients(ours, untouched, exact) == []
    counts = generated(seen, kernels)
    assert "attention_grad" in counts or kernels != "triton"
    assert (graphs.captures, setbacks(fxfuse.report(model))) == (0, [])
    record_property("error", error)
    record_property("launches", counts)


@pytest.mark.parametrize(
    ("name", "keep_logits", "frozen"),
    cases(slow=[("llama", False, False), ("gpt2", True, False), ("gpt2", False, True)]),
)
@torch.enable_grad()
def test_gradients_of_the_loss(monkeypatch, name, keep_logits, frozen):
    if not REAL:
        monkeypatch.setattr("fxfuse.codegen.matmul.loss.chunk_width", lambda depth: 48)
    model = build(name, "bf16")
    model.lm_head.requires_grad_(not frozen)
    tokens = batches(model)[0]["input_ids"]

    def gradients(model):
        model.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        return Stepped(None, {name: each.grad for name, each in model.named_parameters()})

    exact, untouched = gradients(copy.deepcopy(model).float()), gradients(model)
    fxfuse.optimize(model, keep_logits=keep_logits, strict=True)
    for _ in range(3):
        assert wrong_gradients(gradients(model), untouched, exact) == []
    report = fxfuse.report(model)
    assert setbacks(report) == [] and [each.kind for each in report.remarks if each.rule == "loss"] == ["fused"]


@pytest.mark.parametrize(
    ("precision", "name", "kernels", "compiler"),
    cases(
        always=[("int8", "llama", "triton", "eager"), ("fp8", "llama", "auto", "eager")],
        slow=[("recipe", "llama", "auto", "eager")],
        exhaustive=[
            (precision, name, *options)
            for options in (("triton", "eager"), ("auto", "inductor"))
            for precision, name in product(PRECISIONS, ("llama", "gptj", "gpt2"))
        ],
    ),
)
def test_precision(graphs, record_property, precision, name, kernels, compiler):
    """The logits beside bf16's, or under a recipe all the gradients as one vector."""
    model, trains = build(name, "bf16"), precision == "recipe"
    inputs = {"input_ids": batches(model)[0]["input_ids"]}

    def run():
        if not trains:
            return model(**inputs).logits
        with torch.enable_grad():
            return torch.cat([g.flatten() for g in step(model, (), inputs).gradients.values() if g is not None])

    untouched = run()
    fxfuse.optimize(model, precision=PRECISIONS[precision], kernels=kernels, compiler=compiler, strict=True)
    with launches() as seen:
        error = max(relative_error(run(), untouched) for _ in range(3))
    assert 0 < error < ERRORS[precision]
    report = fxfuse.report(model)
    assert (graphs.replays, setbacks(report)) == (0 if trains else 2, [])
    assert any(remark.reason.endswith(("in int8", "in fp8")) for remark in report.remarks)
    assert any(isinstance(each.spec, MatmulSpec) and each.spec.dtype in FP8 for each in seen) == (precision != "int8")
    record_property("error", error)
    record_property("launches", generated(seen, kernels))
