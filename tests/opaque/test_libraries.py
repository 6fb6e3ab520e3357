"""The quantised linears of torchao and bitsandbytes that stay with their library."""

import copy
import pickle

import pytest
import torch

import fxfuse
from fxfuse.cli.trial import twin
from testbed.settings import backend_with
from tests.opaque.support import llm_int8, remarks_of, stack, with_bitsandbytes, with_torchao
from tests.support import STRICT, assert_same, observe, swept

FAST = STRICT | {"kernels": "torch"}
X = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(1))
DYNAMIC = with_torchao("Int8DynamicActivationInt8WeightConfig")


@pytest.mark.parametrize("compiler", ["eager", swept("inductor")])
@pytest.mark.parametrize(
    ("convert", "name"),
    [swept(DYNAMIC, "its library runs"), swept(llm_int8(0.0), "bitsandbytes"), (llm_int8(2.0), "bitsandbytes")],
)
def test_everything_else_is_fused_in_one_graph(convert, name, compiler):
    model, untouched = (stack(convert, width=64) for _ in range(2))
    fxfuse.optimize(model, **FAST | {"compiler": compiler})
    with torch.no_grad():
        assert_same([model(X), model(X)], [untouched(X)] * 2)
    report = fxfuse.report(model)
    assert {each.module for each in report.remarks if each.kind == "fused"} == {"0", "0.norm", "0.k", "0.v", "0.out"}
    assert [(module, name in reason) for module, reason in remarks_of(report, "library")] == [("0.q", True)]
    assert (report.graphs, report.graph_breaks) == (1, [])
    assert remarks_of(fxfuse.explain(untouched, (X,)), "library") == remarks_of(report, "library")


@pytest.mark.sweep
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize(
    "convert", [DYNAMIC, with_torchao("Int8WeightOnlyConfig"), with_bitsandbytes("Linear4bit", quant_type="nf4")]
)
def test_the_backend_fuses_everything_else(convert, compiler):
    model = stack(convert, width=64)
    expected = observe(model, X).output
    ran = observe(torch.compile(model, backend=backend_with(**STRICT | {"compiler": compiler})), X)
    assert_same(ran.output, expected)
    assert (ran.kernels["attention"], ran.kernels["matmul"]) == (1, 2)


@pytest.mark.parametrize("compiler", ["eager", swept("inductor")])
@pytest.mark.parametrize(("threshold", "training"), [(2.0, False), swept(0.0, True)])
def test_gradients_pass_through_llm_int8(threshold, training, compiler):
    model, untouched = (stack(llm_int8(threshold), width=64).train(training) for _ in range(2))
    fxfuse.optimize(model, **FAST | {"compiler": compiler})
    gradients = []
    for each in (model, untouched):
        each(x := X.clone().requires_grad_()).square().sum().backward()
        gradients.append([x.grad, each[0].norm.weight.grad, each[0].q.bias.grad])
    assert_same(*gradients)
    assert fxfuse.report(model).graphs == 1


def test_twins_that_share_llm_int8_weights_agree():
    model = stack(llm_int8(2.0), width=64)
    first, second = twin(model), twin(model)
    with torch.no_grad():
        assert_same(first(X), second(X))


@pytest.mark.sweep
def test_llm_int8_can_be_copied_saved_and_restored():
    model, untouched = (stack(llm_int8(2.0), width=64) for _ in range(2))
    with torch.no_grad():
        expected = untouched(X)
        fxfuse.optimize(model, **FAST)(X)
        assert_same(model.state_dict(), untouched.state_dict())
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(fxfuse.optimize(untouched, **FAST)))):
            assert_same(other(X), expected)
            assert fxfuse.report(other).graphs == 1
        assert_same(fxfuse.restore(model)(X), expected)
    assert "forward" not in vars(model[0].q)
