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
    copied,
    last,
    poked,
    repeated,
    swapped,
)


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
        "control, a product with a weight": lambda m, q, k, v: q @ m.w,
        "rows in another order": lambda m, q, k, v: linear(q.transpose(0, 1), m.w),
        "a running sum": lambda m, q, k, v: linear(q, m.w).cumsum(-1),
        "bits folded and unfolded": lambda m, q, k, v: linear(
            q.sign().view(torch.int32).view(torch.float32), m.w.sign()
        ).view(torch.int32),
        "a narrowed half": lambda m, q, k, v: (h := linear(q, m.w))[..., :2] * h.narrow(-1, 2, 2),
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
        "a matrix added to a product of inputs": lambda m, q, k, v: torch.addmm(q[0], k[0], v[0]),
    },
    Outcome("the weight is a vector or a stack of matrices"): {
        "a stack of weights on the left": lambda m, q, k, v: m.packed.view(2, N, N) @ q[:2],
        "a weight on each side": lambda m, q, k, v: m.w @ m.packed.view(2, N, N),
    },
    Outcome(): {
        "a computed stack on the right": lambda m, q, k, v: q @ (k * 2),
        "folded against a stack": lambda m, q, k, v: (q.view(2, 8, N) @ k[:2]).view(N, N, N),
        "no rows, unfolded to another width": lambda m, q, k, v: linear(q[:0].view(0, 2, 8).view(0, N), m.w).view(
            0, 2, N
        ),
        "no columns, in chunks of rows": lambda m, q, k, v: torch.mul(*linear(q, m.w[:0]).chunk(2, 0)),
        "no columns, in slices of rows": lambda m, q, k, v: (h := linear(q, m.w[:0]))[:2] * h[2:],
        "a computed matrix, repeated": lambda m, q, k, v: q @ k[0].expand(N, N, N),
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
    Outcome(matmul=1, left={"dropout": 0, "relu": 0}): {
        "control, dropout at inference": lambda m, q, k, v: F.dropout(linear(q, m.w), training=False).relu(),
    },
    Outcome(matmul=1, left={"mul": 1}): {
        "unequal slices": lambda m, q, k, v: (h := linear(q, m.w))[..., :1] * h[..., 1:],
        "halves, and the whole returned": lambda m, q, k, v: (torch.mul(*(h := linear(q, m.w)).chunk(2, -1)), h),
        "one half alone": lambda m, q, k, v: linear(q, m.w)[..., :2] * 2,
        "a factor that skips an axis": lambda m, q, k, v: linear(q.expand(N, N, N, N), m.w) * k[:, None],
    },
    Outcome(matmul=1, left={"tanh": 3}): {
        "a very long epilogue": lambda m, q, k, v: repeated(torch.tanh, 50, linear(q, m.w)),
    },
    Outcome(matmul=1, left={"view": 2}): {
        "unfolded, then written": lambda m, q, k, v: poked(linear(rows(q), m.w).view(N, N, N)),
    },
    Outcome(matmul=1, left={"glu": 1}): {
        "a gate that is written": lambda m, q, k, v: F.glu(poked(linear(q, m.w))),
    },
    Outcome("a step writes into an existing tensor"): {
        "halves of a product into a given tensor": lambda m, q, k, v: torch.mul(*linear(q, m.w, out=k).chunk(2, -1)),
    },
    Outcome(left={"expand": 1}): {
        "a stack of weights, repeated": lambda m, q, k, v: (
            q.view(2, 2, N, N) @ m.packed.view(2, N, N).expand(2, 2, N, N)
        ),
    },
    Outcome(matmul=1, said="linear + activation"): {
        "a factor is no residual": lambda m, q, k, v: linear(q, m.w) * k,
        "a sum of its own steps is no residual": lambda m, q, k, v: (h := linear(q, m.w)) + h.tanh(),
    },
    Outcome(matmul=1, said="linear"): {
        "a row is no residual": lambda m, q, k, v: linear(q, m.w) + m.b,
    },
    Outcome(matmul=1, row=1, said="RMSNorm"): {
        "a norm is no epilogue": lambda m, q, k, v: (h := linear(q, m.w)) * h.square().mean(-1, True).rsqrt(),
    },
    Outcome(matmul=2, left={"relu": 0}): {
        "siblings around a write": lambda m, q, k, v: (
            linear(q, m.w).relu(),
            last(poked(q), linear(q, m.packed).relu()),
        ),
    },
    Outcome(matmul=2, left={"add": 1}): {
        "epilogues that wait for each other": lambda m, q, k, v: last(
            a := linear(q, m.w), b := linear(k, m.w), (a + b.flip(0), b + a.flip(0))
        ),
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(TABLE))
def test_it_keeps_its_meaning(outcome, function):
    assert_outcome(outcome, function)
