"""Pointwise ops behind views and copies of a linear's result, which look as if they could move up to it."""

import pytest
import torch
from torch.nn.functional import linear

from tests.near_misses.tables import N, Outcome, assert_outcome, cases, copied, poked, swapped


def turned(m, x):
    return linear(x, m.w).transpose(0, 1)


def exact_in_half(m, q):
    return copied(q.sign()), m.w.sign()


def linear_under_autocast(m, q, k, v):
    x, weight = exact_in_half(m, q)
    with torch.autocast("cpu", torch.bfloat16):
        product = linear(x, weight)
    return swapped(product) + k


def moves_under_autocast(m, q, k, v):
    product = linear(*exact_in_half(m, q))
    with torch.autocast("cpu", torch.bfloat16):
        return swapped(product) + k


TABLE = {
    Outcome(matmul=1, left={"add": 0}): {
        "control": lambda m, q, k, v: turned(m, q) + m.b,
        "control, the rows move first": lambda m, q, k, v: turned(m, copied(q)).contiguous() + k,
    },
    Outcome(matmul=1, left={"add": 1}): {
        "an operand with more axes": lambda m, q, k, v: turned(m, q) + m.b.view(1, 1, 1, N),
        "the view is returned too": lambda m, q, k, v: ((h := turned(m, q)) + m.b, h),
        "an earlier view is returned too": lambda m, q, k, v: ((h := turned(m, q)).contiguous() + m.b, h.sum()),
        "an operand that is written": lambda m, q, k, v: turned(m, q) + poked(m.b * 2),
        "an operand in the new order": lambda m, q, k, v: turned(m, q) + k,
        "a result in the old order": lambda m, q, k, v: turned(m, copied(q)) + k,
        "an input that is no copy": lambda m, q, k, v: turned(m, q).contiguous() + k,
        "the linear under autocast": linear_under_autocast,
        "the moves under autocast": moves_under_autocast,
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(TABLE))
def test_it_keeps_its_meaning(outcome, function):
    assert_outcome(outcome, function)
