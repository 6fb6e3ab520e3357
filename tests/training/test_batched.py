"""Backward passes under vmap, which is how a Jacobian is computed in one call."""

import copy

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.runtime.schedules import launches
from tests.support import STRICT, Block, swept
from tests.training.support import leaves

pytestmark = pytest.mark.oldest


def layer(m, x):
    h = F.layer_norm(x, (8,), m.c)
    q, k = (F.linear(h, weight).unflatten(-1, (2, 4)).transpose(1, 2) for weight in (m.a, m.b))
    attended = F.scaled_dot_product_attention(q, k, k, is_causal=True).transpose(1, 2).flatten(2)
    return (x + F.gelu(F.linear(attended, m.a, m.c)))[:, -1, :2]


def jacobian(model, x):
    return torch.autograd.functional.jacobian(model, x, vectorize=True)


def batched_gradients(model, x):
    return torch.autograd.grad(model(x), [x, *model.parameters()], torch.randn(3, 2, 2), is_grads_batched=True)


def nested_vmaps(model, x):
    y = model(x)
    gradients = torch.func.vmap(lambda v: torch.autograd.grad(y, [x, *model.parameters()], v, retain_graph=True), 1)
    return torch.func.vmap(gradients)(torch.randn(2, 2, 2, 2))


@pytest.mark.parametrize(
    ("differentiate", "options"),
    [
        (jacobian, {}),
        (batched_gradients, {}),
        (nested_vmaps, {}),
        swept(batched_gradients, {"compiler": "inductor"}),
        swept(jacobian, {"compiler": "inductor", "kernels": "auto"}),
    ],
)
def test_batched_gradients_are_eagers(differentiate, options):
    model, (x,) = Block(layer, a=(8, 8), b=(8, 8), c=(8,)), leaves((2, 3, 8))
    torch.manual_seed(1)
    expected = differentiate(copy.deepcopy(model), x)
    torch.manual_seed(1)
    with launches() as seen:
        actual = differentiate(fxfuse.optimize(model, **STRICT | options), x)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert {remark.kind for remark in fxfuse.report(model).remarks} == {"fused"}
    assert (sum(each.spec.skeleton == "attention_grad" for each in seen) > 1) == ("kernels" not in options)
