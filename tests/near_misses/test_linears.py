"""What looks as if it could join the kernel of a linear or a norm."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import einsum
from torch.nn.functional import linear

from tests.near_misses.tables import (
    N,
    Outcome,
    assert_outcome,
    autocast,
    cases,
    last,
    poked,
)


def copied(x):
    return x.mT.contiguous()


def swapped(x):
    return x.transpose(0, 1).contiguous()


def rows(x):
    return x.view(N * N, N)


TABLE = {
    Outcome(matmul=1): {
        "control": lambda m, q, k, v: linear(q, m.w, m.b).relu() + k,
        "control, gated": lambda m, q, k, v: linear(q, m.w) * linear(k, m.w),
        "control, moved": lambda m, q, k, v: swapped(linear(copied(q), m.w)) + k,
        "a result's bits": lambda m, q, k, v: linear(q.sign(), m.w.sign()).view(torch.int32) * 1e-9,
        "a result written after its copy": lambda m, q, k, v: last(
            copy := (h := linear(q, m.w)).clone(), poked(h), copy.relu()
        ),
        "an epilogue before the rows move": lambda m, q, k, v: swapped(copied(q) + linear(v, m.w)) + k,
        "moved, and returned as it was": lambda m, q, k, v: (swapped(h := linear(copied(q), m.w)) + k, h),
        "a weight written before the move": lambda m, q, k, v: last(
            h := linear(copied(q), w := m.w * 2), poked(w), swapped(h) + k
        ),
        "columns moved into rows": lambda m, q, k, v: copied(linear(copied(q), m.w)) + k,
        "rows merged into columns": lambda m, q, k, v: swapped(linear(copied(q), m.w)).view(N, -1) + k.view(N, -1),
        "unfolded, and returned folded": lambda m, q, k, v: ((h := linear(rows(q), m.w)).view(N, N, N), h),
        "folded before a write": lambda m, q, k, v: last(
            x := q.mT.reshape(-1, N), poked(q), linear(x, m.w).view(N, N, N)
        ),
        "unfolded another way": lambda m, q, k, v: linear(rows(q), m.w).view(2, 8, N),
        "a tensor as the exponent": lambda m, q, k, v: linear(q, m.w).abs() ** k,
        "an infinite exponent": lambda m, q, k, v: linear(q, m.w) ** math.inf,
        "an exponent of zero": lambda m, q, k, v: linear(q, m.w) ** 0,
        "a floored quotient": lambda m, q, k, v: torch.div(linear(q, m.w), k, rounding_mode="floor"),
        "a float64 factor": lambda m, q, k, v: linear(q, m.w) * k.double().sum(),
        "logic on numbers": lambda m, q, k, v: torch.logical_and(linear(q, m.w).relu(), k > 0),
        "logic on integers": lambda m, q, k, v: (linear(q, m.w) > 0) & (k * 3).long(),
        "large integers compared": lambda m, q, k, v: linear(q, m.w) * ((k * 3).long() + 2**30 > 2**30),
        "a cast to integers": lambda m, q, k, v: linear(q * 3, m.w).long() * k,
        "a sum into a given tensor": lambda m, q, k, v: torch.add(linear(q, m.w), k, out=v),
        "integer ones of its shape": lambda m, q, k, v: torch.ones_like(linear(q, m.w), dtype=torch.int64),
        "a complex comparison": lambda m, q, k, v: linear(q, m.w) == 1j,
    },
    Outcome(row=1): {
        "control, a norm along axis 1": lambda m, q, k, v: q * q.square().mean(1, True).rsqrt(),
    },
    Outcome(matmul=2): {
        "a sibling's result as a factor": lambda m, q, k, v: linear(q, m.w[:1]) * linear(q, m.w),
        "three products meet": lambda m, q, k, v: linear(q, m.w) * linear(k, m.w) * linear(v, m.w),
        "products in unlike dtypes": lambda m, q, k, v: linear(q, m.w) + linear(k.sign().half(), m.w.sign().half()),
        "a product of a product": lambda m, q, k, v: (hidden := linear(q, m.w)) + linear(hidden, m.w),
    },
    Outcome(matmul=1, row=1): {
        "a norm meets a product": lambda m, q, k, v: F.layer_norm(k, (N,)) + linear(q, m.w),
    },
    Outcome("addmm scales its terms, or adds more than one number for each output"): {
        "a matrix added under autocast": lambda m, q, k, v: autocast(torch.addmm, q[0], k[0], m.w),
    },
    Outcome("the weight is a vector or a stack of matrices"): {
        "a stack of weights on the left": lambda m, q, k, v: m.packed.view(2, N, N) @ q[:2],
    },
    Outcome(): {
        "a computed stack on the right": lambda m, q, k, v: q @ (k * 2),
        "folded against a stack": lambda m, q, k, v: (q.view(2, 8, N) @ k[:2]).view(N, N, N),
    },
    Outcome("einsum.default does not multiply by one weight matrix"): {
        "three factors with a weight": lambda m, q, k, v: einsum("hqd,de,hke->hqk", q, m.w, k),
    },
    Outcome("the bias is not one number for each output"): {
        "folded with a bias for each row": lambda m, q, k, v: linear(rows(q), m.w, rows(k)).view(N, N, N),
        "halves with a bias for each row": lambda m, q, k, v: torch.mul(*linear(q, m.w, k[0]).chunk(2, -1)),
    },
    Outcome("the weight is a vector"): {
        "halves of a product with a vector": lambda m, q, k, v: torch.mul(*linear(q, m.b).chunk(2, -1)),
    },
    Outcome("the statistic runs over axis 1, not the last alone"): {
        "along axis 1, statistic returned": lambda m, q, k, v: (q * (s := q.square().mean(1, True)).rsqrt(), s),
        "along axis 1, put back first": lambda m, q, k, v: q * q.square().mean(1).rsqrt().unsqueeze(0),
    },
    Outcome("the statistic runs over axis 0, 1, not the last alone"): {
        "along two axes": lambda m, q, k, v: q * q.square().mean((0, 1), True).rsqrt(),
    },
    Outcome("mean.dim is not a step that a row kernel can take"): {
        "centred along another axis": lambda m, q, k, v: (c := q - q.mean(1, True)) * c.square().mean(-1, True).rsqrt(),
        "centred without its axis": lambda m, q, k, v: (c := q - q.mean(-1)) * c.square().mean(-1, True).rsqrt(),
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(TABLE))
def test_it_keeps_its_meaning(outcome, function):
    assert_outcome(outcome, function)
