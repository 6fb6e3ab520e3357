"""`fxfuse.rewrite` on graphs from each of torch's three tracers."""

import pytest
import torch
from torch import nn

import fxfuse
from fxfuse.runtime.schedules import launches
from testbed.models import build, padded_batch, randomise
from tests.support import Block, assert_same, observe

OPTIONS = {"kernels": "triton", "strict": True}
KERNELS = {"matmul": 2, "attention": 1}
pytestmark = pytest.mark.oldest


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x, gain=1.0):
        q, k, v = self.qkv(self.norm(x)).view(x.size(0), x.size(1), 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        heads = self.dropout((q @ k.transpose(-1, -2) * gain).softmax(-1)) @ v
        return {"hidden": x + self.out(heads.transpose(1, 2).flatten(2))}


def exported(model, x):
    return torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},))


TRACERS = {
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda *a: exported(*a).module(),
}


@pytest.fixture
def model():
    return randomise(Layer()).eval()


@pytest.mark.parametrize("tracer", TRACERS)
def test_the_result_is_fused_dynamic_live_and_differentiable(model, tracer):
    x = torch.randn(2, 5, 16)
    gm = TRACERS[tracer](model, x)
    code = gm.code
    fused = fxfuse.rewrite(gm, (x,), **OPTIONS)
    assert isinstance(fused, torch.fx.GraphModule)
    assert (gm.code, list(fused.state_dict())) == (code, list(gm.state_dict()))

    for x in (torch.randn(2, 5, 16), torch.randn(4, 3, 16)):
        ran = observe(fused, x)
        assert_same(ran.output, observe(gm, x).output)
        assert (ran.kernels, ran.heavy) == (KERNELS, {})
        gm.qkv.weight.data.mul_(1.5)

    ours, theirs = (torch.autograd.grad(m(x)["hidden"].square().sum(), list(gm.parameters())) for m in (fused, gm))
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m(torch.ones(1, 5, 16).cumsum(-1)),
        lambda m: m(torch.ones(2, 5, 16).cumsum(-1), 0.5),
        lambda m: m.double()(torch.ones(2, 5, 16).cumsum(-1).double()),
    ],
)
def test_a_call_unlike_the_example_runs_the_original_and_says_so(model, call):
    fused = fxfuse.rewrite(torch.fx.symbolic_trace(model), [torch.randn(2, 5, 16)], **OPTIONS)
    with pytest.warns(fxfuse.UnfusedWarning, match="rewrite the graph again"):
        assert_same(observe(call, fused).output, observe(call, model).output)


def test_the_result_compiles_as_one_graph(model):
    x = torch.randn(2, 5, 16)
    fused = fxfuse.rewrite(torch.fx.symbolic_trace(model), [x], **OPTIONS)
    ran = observe(torch.compile(fused, backend="aot_eager", fullgraph=True), x)
    assert_same(ran.output, observe(model, x).output)
    assert ran.kernels == KERNELS


@pytest.mark.parametrize("later", [False, True])
def test_a_dynamo_graph_inside_its_backend_or_later(model, later):
    x, captured = torch.randn(2, 5, 16), []

    def backend(gm, inputs):
        captured.append((gm, inputs))
        return gm if later else fxfuse.rewrite(gm, inputs, **OPTIONS)

    ran = observe(torch.compile(model, backend=backend), x)
    expected = observe(model, x).output
    if later:
        gm, inputs = captured[0]
        ran, expected = observe(fxfuse.rewrite(gm, inputs, **OPTIONS), *inputs), observe(gm, *inputs).output
    assert_same(ran.output, expected)
    assert ran.kernels == KERNELS


def test_an_exported_transformer_with_keyword_inputs():
    model = build("llama", layers=1)
    inputs = padded_batch(model) | {"use_cache": False}
    gm = torch.export.export(model, (), inputs).module()
    ran = observe(fxfuse.rewrite(gm, list(inputs.values()), **OPTIONS), **inputs)
    assert_same(ran.output, observe(model, **inputs).output)
    assert ran.kernels == {"row": 3, "matmul": 5, "heads": 1, "attention": 1}


@pytest.mark.parametrize("enabled", [False, True])
def test_a_no_grad_region_ends_in_the_callers_mode(enabled):
    def block(m, x):
        with torch.no_grad():
            fixed = x @ m.w
        return fixed, fixed @ m.w

    x = torch.randn(3, 4)
    fused = fxfuse.rewrite(torch.export.export(Block(block, w=(4, 4)), (x,)).module(), [x], **OPTIONS)
    with torch.set_grad_enabled(enabled), launches() as launched:
        assert [out.requires_grad for out in fused(x)] == [False, enabled]
        assert torch.is_grad_enabled() == enabled
    assert len(launched) == 2


def test_bad_arguments(model):
    x = torch.randn(2, 5, 16)
    with pytest.raises(TypeError, match=r"\.module\(\)"):
        fxfuse.rewrite(exported(model, x), [x])
    with pytest.raises(ValueError, match=r"takes 2 inputs \(x, gain\), but 3"):
        fxfuse.rewrite(torch.fx.symbolic_trace(model), [x, x, x])
