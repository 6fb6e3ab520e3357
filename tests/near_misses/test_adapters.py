"""What looks like a linear with a low-rank adapter."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import linear

from tests.adapted import Adapted
from tests.near_misses.tables import N, Outcome, assert_outcome, cases, last, poked
from tests.support import Block, check, swept


def down(m, x):
    return linear(x, m.packed[:2])


def up(m, h, bias=None):
    return linear(h, m.packed[N:, :2], bias)


def base(m, x):
    return linear(x, m.w)


def adapter(m, x):
    return up(m, down(m, x))


def without_gradients(function, *args):
    with torch.no_grad():
        return function(*args)


def in_bf16(m, x):
    """Small whole numbers, so that no rounding shows."""
    weights = m.packed.sign().bfloat16()
    return linear(linear(x.bfloat16(), weights[:2]), weights[N:, :2])


def wide(m, x, rank):
    return linear(linear(x, m.w[:1].repeat(rank, 1)), m.w[:, :1].repeat(1, rank)) / rank


TABLE = {
    Outcome(low_rank=1, matmul=1, said="linear + adapter"): {
        "control": lambda m, q, k, v: base(m, q) + adapter(m, q) * 0.5,
        "the adapter first": lambda m, q, k, v: 3 * adapter(m, q) / 2 + base(m, q),
        "alpha": lambda m, q, k, v: torch.add(base(m, q), adapter(m, q), alpha=-2),
        "constants everywhere": lambda m, q, k, v: base(m, q) + up(m, down(m, q * 3) / 5, m.b) * 7,
        "a tensor as the scale": lambda m, q, k, v: base(m, q) + m.b[0] * up(m, down(m, q), m.b),
        "a scale of zero": lambda m, q, k, v: base(m, q) + adapter(m, q) * 0,
        "dropout": lambda m, q, k, v: base(m, q) + adapter(m, F.dropout(q, 0.5)),
        "a mask of the user's": lambda m, q, k, v: base(m, q) + adapter(m, (k > 0) * q),
        "in place": lambda m, q, k, v: base(m, q).add_(adapter(m, q).mul_(2)),
        "the sum written": lambda m, q, k, v: poked(base(m, q) + adapter(m, q)),
        "two adapters": lambda m, q, k, v: base(m, q) + adapter(m, q) + wide(m, q, 3),
        "the largest rank": lambda m, q, k, v: base(m, q) + wide(m, q, 256),
    },
    Outcome(matmul=2): {
        "another input": lambda m, q, k, v: base(m, q) + adapter(m, k),
        "an activation before": lambda m, q, k, v: base(m, q) + adapter(m, q.relu()),
        "an activation between": lambda m, q, k, v: base(m, q) + up(m, down(m, q).relu()),
        "an activation after": lambda m, q, k, v: base(m, q) + adapter(m, q).relu(),
        "a product": lambda m, q, k, v: base(m, q) * adapter(m, q),
        "alpha on the base": lambda m, q, k, v: torch.add(adapter(m, q), base(m, q), alpha=2),
        "a bias on down": lambda m, q, k, v: base(m, q) + up(m, linear(q, m.packed[:2], m.b[:2])),
        "the base for all columns": lambda m, q, k, v: linear(q, m.w[:1]) + adapter(m, q),
        "a scale for each column": lambda m, q, k, v: base(m, q) + adapter(m, q) * m.b,
        "a scale that adds an axis": lambda m, q, k, v: base(m, q) + adapter(m, q) * m.b[:1].view(1, 1, 1, 1),
        "two scales": lambda m, q, k, v: base(m, q) + adapter(m, q) * m.b[0] * m.b[1],
        "a scale between": lambda m, q, k, v: base(m, q) + up(m, down(m, q) * m.b[0]),
        "a scale before": lambda m, q, k, v: base(m, q) + adapter(m, q * m.b[0]),
        "a division by a tensor": lambda m, q, k, v: base(m, q) + adapter(m, q) / m.b[0],
        "a constant that would overflow": lambda m, q, k, v: (
            base(m, q) + up(m, down(m, q * 1e-30) * 1e30 * 1e30) * 1e-30
        ),
        "a mask after": lambda m, q, k, v: base(m, q) + adapter(m, q) * (k > 0),
        "a mask between": lambda m, q, k, v: base(m, q) + up(m, down(m, q) * (k[..., :2] > 0)),
        "a mask of whole rows": lambda m, q, k, v: base(m, q) + adapter(m, q * (k[..., :1] > 0)),
        "two masks": lambda m, q, k, v: base(m, q) + adapter(m, q * (k > 0) * (v > 0)),
        "a step as a weight": lambda m, q, k, v: base(m, x := q[0]) + linear(linear(y := x * 2, y), m.w),
        "too large a rank": lambda m, q, k, v: base(m, q) + wide(m, q, 257),
        "the base returned": lambda m, q, k, v: ((y := base(m, q)) + adapter(m, q), y),
        "the down product returned": lambda m, q, k, v: (base(m, q) + up(m, h := down(m, q)), h),
        "the up product returned": lambda m, q, k, v: (base(m, q) + (y := adapter(m, q)), y),
        "a rounding between": lambda m, q, k, v: base(m, q) + up(m, down(m, q).bfloat16().float()),
        "a rounding of the base": lambda m, q, k, v: base(m, q).bfloat16().float() + adapter(m, q),
        "a weight written between": lambda m, q, k, v: last(
            h := linear(q, w := m.packed[:2] * 2), poked(w), base(m, q) + up(m, h)
        ),
    },
    Outcome(matmul=3): {
        "a narrower adapter": lambda m, q, k, v: base(m, x := q.sign()) + in_bf16(m, x),
        "one column for all": lambda m, q, k, v: base(m, q) + linear(down(m, q), m.packed[:1, :2]),
        "a rounding division": lambda m, q, k, v: base(m, q) + adapter(m, q).div(2, rounding_mode="floor"),
        "the input written between": lambda m, q, k, v: last(y := base(m, q), poked(q), y + adapter(m, q)),
        "a mode switch between": lambda m, q, k, v: base(m, q) + without_gradients(adapter, m, q),
    },
    Outcome(low_rank=1, matmul=2): {
        "a fifth adapter": lambda m, q, k, v: sum((wide(m, q, rank) for rank in range(1, 6)), base(m, q)),
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(TABLE))
def test_adapters(outcome, function):
    assert_outcome(outcome, function)


def normed(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotated(x, cos, sin):
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def wider_up(m, x):
    return (m.q.base(x) + m.q.ups[0](linear(x, m.k.base.weight[:2]).float())).bfloat16()


# Each ends in a cast that the next pattern could take for its own. The launches of low-rank kernels and matmuls follow.
IN_BF16 = {
    "a rotary embedding": (
        lambda m, x: F.scaled_dot_product_attention(rotated(m.q(x), m.a, m.b), rotated(m.k(x), m.a, m.b), x),
        (1, 1),
    ),
    "a norm": (lambda m, x: normed(m.q(x)), (1, 1)),
    "an attention": (lambda m, x: (m.q(x) @ m.k(x).mT).softmax(-1) @ x, (1, 1)),
    "a sum that stays in fp32": (lambda m, x: m.q.base(x) + m.q.ups[0](m.q.downs[0](x.float())), (1, 1)),
    "an up product that is wider than its down product": (wider_up, (0, 2)),
}


@pytest.mark.parametrize("name", [swept(name) for name in IN_BF16])
def test_fp32_adapters_on_a_bf16_base(name):
    function, launches = IN_BF16[name]
    model = Block(function, a=(5, 8), b=(5, 8)).bfloat16()
    model.q, model.k = (Adapted(8, 8, (2,), torch.bfloat16, torch.float32) for _ in range(2))
    ran = check(model, torch.randn(2, 3, 5, 8).bfloat16())
    assert ((ran.kernels["low_rank"], ran.kernels["matmul"]), ran.heavy) == (launches, {})
