"""What rules out a graph does so on every call, and not only on the one that would compile."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import fxfuse
from testbed.settings import backend_with
from tests.support import STRICT, Block, observe

pytestmark = pytest.mark.oldest


def block():
    return Block(lambda m, x: F.linear(F.layer_norm(x, (16,), m.g), m.w, m.b).tanh() + x, g=(16,), w=(16, 16), b=(16,))


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(0)))).tangent


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    ("entry", "ask", "reason"),
    [("optimize", tangent, "forward-mode"), ("backend", tangent, "forward-mode"), ("optimize", flops, "dispatch mode")],
)
def test_a_call_after_a_plain_one_runs_unfused_and_says_so(entry, ask, reason, gradients):
    untouched, x = block(), torch.randn(5, 16)
    model = copy.deepcopy(untouched)
    if entry == "backend":
        model = torch.compile(model, backend=backend_with(**STRICT))
    else:
        fxfuse.optimize(model, **STRICT)
    with torch.set_grad_enabled(gradients):
        model(x)
        with pytest.warns(fxfuse.UnfusedWarning, match=reason):
            torch.testing.assert_close(ask(model, x), ask(untouched, x))
    assert observe(model, x).kernels


def rewritten(model, x, **options):
    graph = fxfuse.rewrite(torch.export.export(model, (x,)).module(), [x], kernels="triton", strict=True, **options)
    assert observe(graph, x).kernels
    return graph


@pytest.mark.parametrize("precision", [None, fxfuse.FP8Recipe()])
def test_a_rewritten_graph_gives_tangents(precision):
    untouched, x = block(), torch.randn(5, 16)
    torch.testing.assert_close(tangent(rewritten(untouched, x, precision=precision), x), tangent(untouched, x))


@pytest.mark.parametrize(
    "transform",
    [lambda f: lambda x: torch.vmap(f)(x.expand(2, 5, 16)), lambda f: torch.func.grad(lambda x: f(x).sum())],
)
def test_a_rewritten_graph_runs_unfused_under_a_transform(transform):
    untouched, x = block(), torch.randn(5, 16)
    graph = rewritten(untouched, x)
    with pytest.warns(fxfuse.UnfusedWarning, match="a function transform"):
        torch.testing.assert_close(transform(graph)(x), transform(untouched)(x))
