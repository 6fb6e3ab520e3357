"""A model's own Triton kernel costs only its launch."""

import copy

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn

import fxfuse
from testbed.models import randomise
from tests.gpu.support import CUDA, randn
from tests.gpu.test_replayer import FAST, layers, pair, reasons
from tests.opaque.support import remarks_of
from tests.support import assert_same, swept

pytestmark = pytest.mark.gpu


@triton.jit
def scale_kernel(source, weight, result, count, WIDTH: tl.constexpr):
    places = tl.program_id(0) * 64 + tl.arange(0, 64)
    values = tl.load(source + places, places < count) * tl.load(weight + places % WIDTH)
    tl.store(result + places, values, places < count)


def scale(x, weight, result=None, kernel=scale_kernel):
    result = torch.empty_like(x) if result is None else result
    kernel[(triton.cdiv(x.numel(), 64),)](x, weight, result, x.numel(), WIDTH=x.shape[-1])
    return result


@torch.library.triton_op("fxfuse_tests::scale", mutates_args=())
def scale_op(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return scale(x, weight, kernel=torch.library.wrap_triton(scale_kernel))


def apart(layer, x):
    return scale(layer.up(x), layer.gain)


def as_op(layer, x):
    return scale_op(layer.up(x), layer.gain)


def in_place(layer, x):
    y = layer.up(x)
    before = y.tanh()
    scale(y, layer.gain, y)
    return y.tanh() + before


def over_the_input(layer, x):
    before = layer.up(x)
    scale(x, layer.gain, x.view(-1, 8))
    return F.silu(before) * layer.up(x)


class Layer(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.norm, self.up, self.down, self.step = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8), step
        self.gain = nn.Parameter(torch.randn(8), requires_grad=False)

    def forward(self, x):
        return x + self.down(self.step(self, self.norm(x)))


@pytest.mark.parametrize("step", [swept(apart), swept(as_op), in_place, swept(over_the_input)])
@pytest.mark.parametrize("options", [{}, swept({"kernels": "triton", "compiler": "inductor"})], ids=str)
def test_everything_around_a_launch_fuses(step, options):
    untouched = randomise(nn.Sequential(*(Layer(step) for _ in range(4)))).to(CUDA).eval()
    model = fxfuse.optimize(copy.deepcopy(untouched), **FAST | options)
    for x in (randn(2, 3, 8), randn(2, 3, 8), randn(3, 5, 8)):
        assert_same(model(x), untouched(x))
    report = fxfuse.report(model)
    fused = {remark.module for remark in report.remarks if remark.kind == "fused"}
    assert fused >= {f"{layer}.{name}" for layer in range(4) for name in ("norm", "up", "down")}
    name = "fxfuse_tests.scale.default" if step is as_op else "the Triton kernel scale_kernel"
    assert {reason for _, reason in remarks_of(report, "library")} == {f"{name} is another library's op"}
    assert (report.graphs, remarks_of(report, "graph")) == (1, [])


@pytest.mark.sweep
def test_a_launch_is_replayed_and_writes_an_input_once_in_each_call(graphs):
    model, untouched = pair(lambda m, x, state: layers(m, x) + scale(state, x, state))
    x, ours = randn(3, 8), randn(3, 8)
    theirs = ours.clone()
    assert_same([model(x, ours) for _ in range(4)], [untouched(x, theirs) for _ in range(4)])
    assert_same(ours, theirs)
    assert graphs.replays == 4
    assert "the Triton kernel scale_kernel" in reasons(model)


@pytest.mark.sweep
def test_a_checkpoint_with_a_launch_trains():
    def function(m, x):
        def step(x):
            y = F.linear(x, m.w).tanh()
            return F.linear(y * scale(y.detach(), x.detach()), m.w)

        return torch.utils.checkpoint.checkpoint(step, x, use_reentrant=False)

    models, x = pair(function), randn(3, 8)
    with torch.enable_grad():
        assert_same(*(torch.autograd.grad(each(x).sum(), each.w) for each in models))
    assert remarks_of(fxfuse.report(models[0]), "graph") == []
