"""What looks like an attention or a norm in another order of axes, which the passes turn into the usual one."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.near_misses.tables import N, Outcome, assert_outcome, cases, mixed, peak, total


def scale(x, axis=1):
    return x.square().mean(axis, True).rsqrt()


def keys_first(q, k, v, shift):
    return ((scores := k @ q.mT) - shift(scores)).softmax(-2).mT @ v


TABLE = {
    Outcome(attention=1): {
        "control, keys first": lambda m, q, k, v: (k @ q.mT).softmax(-2).mT @ v,
        "control, shifted by max": lambda m, q, k, v: keys_first(q, k, v, lambda s: s.max(1).values.unsqueeze(1)),
    },
    Outcome(attention=1, said="written-out attention"): {
        "control, a written-out softmax is no mask": lambda m, q, k, v: (
            (e := ((s := q @ k.mT) - peak(s)).exp()) / total(e) @ v
        ),
    },
    Outcome(attention=1, left={"unsqueeze": 0}): {
        "an attention in the usual order": lambda m, q, k, v: mixed(q @ k.mT + m.w, v),
    },
    Outcome(row=1, left={"unsqueeze": 0}): {
        "a norm along the last axis": lambda m, q, k, v: q * m.b * scale(q, -1),
    },
    Outcome("the statistic runs over axis , not the last alone"): {
        "a norm of a number": lambda m, q, k, v: (s := q.sum()) / s.norm(),
    },
    Outcome("the statistic runs over axis 1, not the last alone"): {
        "a square that gains an axis": lambda m, q, k, v: (
            k * q[0].pow(torch.full((N, N, N), 2.0)).mean(1, True).rsqrt()
        ),
        "the statistic scales a transpose": lambda m, q, k, v: q.mT * scale(q),
    },
    Outcome("kernels take 2 to 4 axes"): {
        "six axes and a vector of values": lambda m, q, k, v: mixed(q[None, None, None] @ k.mT, v[0, 0]),
        "five axes and dropout": lambda m, q, k, v: sdpa(q[None, None], k[None, None], v[None, None], dropout_p=0.5),
    },
    Outcome("squeeze.dim between the product"): {
        "an axis of the scores squeezed": lambda m, q, k, v: mixed(
            (q[:, None, None] @ k[:, None, None].mT).squeeze(1), v[:, None]
        ),
    },
    Outcome("permute.default between the product"): {
        "transposed scores gain an axis": lambda m, q, k, v: mixed((k @ q.mT).mT + v[:, None], v),
    },
    Outcome("the softmax runs over axis 1, not over the keys"): {
        "shifted along the queries": lambda m, q, k, v: keys_first(q, k, v, lambda s: s.max(2, True).values),
        "shifted by a maximum without its axis": lambda m, q, k, v: keys_first(q, k, v, lambda s: s.max(1).values),
        "shifted by a maximum that gains another axis": lambda m, q, k, v: keys_first(
            q, k, v, lambda s: s.max(1).values.unsqueeze(2)
        ),
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(TABLE))
def test_it_keeps_its_meaning(outcome, function):
    assert_outcome(outcome, function)
