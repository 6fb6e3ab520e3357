"""Formulas that differ from a pattern in one respect. Each keeps its meaning, and the table says what still fuses."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import cat, einsum

from tests.support import Block, check

N = 4  # every axis, so that no wrong match is saved by a shape


def mixed(scores, v):
    return scores.softmax(-1) @ v


def by_hand(s, shift, total):
    return (e := (s - shift(s)).exp()) / total(e)


def peak(s):
    return s.amax(-1, True)


def total(e):
    return e.sum(-1, True)


def beside(s, m):
    return cat([s, m.w[:, :1].expand(N, N, 1)], -1)


def rescaled(q, k, v, factor):
    return mixed(s := q @ k.mT, v) * factor(s)


def written(q, k, v, step):
    """A write between two reads."""
    first = step(q)
    q.add_(1.0)
    return first, step(q)


def softmax_of_a_write(m, q, k, v):
    scores = k @ q.mT
    top = scores.amax(-2, True)
    q.copy_(scores.add_(1.0))
    return ((e := (scores - top).exp()) / e.sum(-2, True)).mT @ v


def gate_written(m, q, k, v):
    h = F.linear(q, m.packed)
    gate, up = h.chunk(2, -1)
    gate.mul_(2.0)
    return gate.sigmoid() * up, h


def residual_written(m, q, k, v):
    h = F.linear(q, m.w).transpose(0, 1)
    k.mul_(2.0)
    return h + k, k.add_(1.0)


# These have no attention kernel.
UNFUSED_ATTENTION = {
    "sum over another axis": lambda m, q, k, v: by_hand(q @ k.mT, peak, lambda e: e.sum(-2, True)) @ v,
    "sum without its axis": lambda m, q, k, v: by_hand(q @ k.mT, peak, lambda e: e.sum(-1)) @ v,
    "sum of another tensor": lambda m, q, k, v: by_hand(q @ k.mT, peak, lambda e: total(k.exp())) @ v,
    "sum of other exponentials": lambda m, q, k, v: ((s := q @ k.mT) - 1).exp() / total((s - 2).exp()) @ v,
    "mean for the sum": lambda m, q, k, v: by_hand(q @ k.mT, peak, lambda e: e.mean(-1, True)) @ v,
    "maximum over another axis": lambda m, q, k, v: by_hand(q @ k.mT, lambda s: s.amax(-2, True), total) @ v,
    "index of the maximum": lambda m, q, k, v: by_hand(q @ k.mT, lambda s: s.max(-1, True)[1], total) @ v,
    "shift with an alpha": lambda m, q, k, v: mixed(torch.sub(s := q @ k.mT, peak(s), alpha=2), v),
    "sigmoid for exp": lambda m, q, k, v: (e := (q @ k.mT).sigmoid()) / total(e) @ v,
    "logsumexp of another tensor": lambda m, q, k, v: (q @ k.mT - k.logsumexp(-1, True)).exp() @ v,
    "product used before its division": lambda m, q, k, v: (
        (o := (e := ((s := q @ k.mT) - peak(s)).exp()) @ v) / total(e),
        o,
    ),
    "scores broadcast": lambda m, q, k, v: mixed(q[:1] @ k[:1].mT + k, v),
    "sink kept": lambda m, q, k, v: beside(q @ k.mT, m).softmax(-1)[..., 1:] @ v,
    "sink with a value": lambda m, q, k, v: beside(q @ k.mT, m).softmax(-1) @ cat([v, v[:, :1]], 1),
    "two sinks": lambda m, q, k, v: cat([q @ k.mT, v[..., :2]], -1).softmax(-1)[..., :N] @ v,
    "sink by hand, unshifted": lambda m, q, k, v: ((e := beside(q @ k.mT, m).exp()) / total(e))[..., :N] @ v,
    "probabilities squared": lambda m, q, k, v: ((p := (q @ k.mT).softmax(-1)) * p) @ v,
    "divided by the probabilities": lambda m, q, k, v: (k / (q @ k.mT).softmax(-1)) @ v,
    "probabilities filled with ones": lambda m, q, k, v: (q @ k.mT).softmax(-1).masked_fill(k > 0, 1.0) @ v,
    "zeroed twice": lambda m, q, k, v: (q @ k.mT).softmax(-1).masked_fill(k > 0, 0).masked_fill(q > 0, 0) @ v,
    "weighed by the values": lambda m, q, k, v: ((q @ k.mT).softmax(-1) * v) @ v,
    "probabilities broadcast": lambda m, q, k, v: ((q[:1] @ k[:1].mT).softmax(-1) * k) @ v,
    "NaN becomes one": lambda m, q, k, v: (q @ k.mT - math.inf).softmax(-1).nan_to_num(1.0) @ v,
    "logsumexp over the queries": lambda m, q, k, v: rescaled(q, k, v, lambda s: s.logsumexp(-2, True).mT.tanh()),
    "logsumexp without its axis": lambda m, q, k, v: rescaled(q, k, v, lambda s: s.logsumexp(-1).tanh()),
    "logsumexp with a column's factor": lambda m, q, k, v: rescaled(q, k, v, lambda s: s.logsumexp(-1, True) * k),
    "logsumexp returned": lambda m, q, k, v: (mixed(s := q @ k.mT, v) * (t := s.logsumexp(-1, True)), t),
    "maximum as a factor": lambda m, q, k, v: rescaled(q, k, v, peak),
    "keys first, over the queries": lambda m, q, k, v: (k @ q.mT).softmax(-1).mT @ v,
    "keys first, scores returned": lambda m, q, k, v: ((s := k @ q.mT).softmax(-2).mT @ v, s),
    "keys first, scores written": softmax_of_a_write,
    "batch and queries swapped": lambda m, q, k, v: mixed((q @ k.mT).transpose(0, 1), v),
    "a vector of values": lambda m, q, k, v: (q @ k.mT).mT.softmax(-1) @ v[0, 0],
    "summed over the heads too": lambda m, q, k, v: einsum("hqk,hkd->qd", (q @ k.mT).softmax(-1), v),
    "an axis that one factor sums": lambda m, q, k, v: einsum("hqk,hjd->hqd", (q @ k.mT).softmax(-1), v),
    "a diagonal": lambda m, q, k, v: einsum("hkk,hkd->hd", (q @ k.mT).softmax(-1), v),
    "three factors": lambda m, q, k, v: mixed(einsum("hqd,de,hke->hqk", q, k[0], k), v),
}
# The number of launches, by skeleton.
OTHERS = {
    "std_mean of everything": ({}, lambda m, q, k, v: (q - (s := torch.std_mean(q))[1]) / s[0]),
    "axis put back elsewhere": ({}, lambda m, q, k, v: q * q.square().mean(-1).rsqrt().unsqueeze(1)),
    "statistic reshaped": ({}, lambda m, q, k, v: q * q.square().mean(-1).rsqrt().view(1, N, N)),
    "statistic returned without its axis": ({}, lambda m, q, k, v: (q / (s := q.norm(dim=-1))[..., None], s)),
    "a cube's mean": ({}, lambda m, q, k, v: q * q.pow(3).mean(-1, True)),
    "the 1-norm": ({}, lambda m, q, k, v: q / torch.linalg.vector_norm(q, 1, -1, True)),
    "unlike factors": ({}, lambda m, q, k, v: q * ((q - 1) * (q - 2)).mean(-1, True)),
    "a statistic along axis 1, returned": ({}, lambda m, q, k, v: (q * m.b / (s := q.norm(dim=1, keepdim=True)), s)),
    "a square around a write": ({}, lambda m, q, k, v: (q + 1) * (q.mul_(2) + 1)),
    "siblings around a write": (
        {"matmul": 2},
        lambda m, q, k, v: written(q, k, v, lambda x: F.linear(x.mT.clone(), m.w)),
    ),
    "siblings on unlike views": ({"matmul": 2}, lambda m, q, k, v: [F.linear(q.transpose(a, 2), m.w) for a in (0, 1)]),
    "addmm with an alpha": ({}, lambda m, q, k, v: torch.addmm(q[0], k[0], m.w, alpha=2)),
    "addmm that ignores NaN": ({}, lambda m, q, k, v: torch.addmm(q[0] * math.nan, k[0], m.w, beta=0)),
    "a weight that broadcasts the input": ({}, lambda m, q, k, v: q[:1] @ m.w.expand(N, N, N)),
    "a vector on the right": ({}, lambda m, q, k, v: m.w @ q[0, 0]),
    "a wider convolution": ({}, lambda m, q, k, v: F.conv1d(q, m.packed.view(N, N, 2))),
    "a strided convolution": ({}, lambda m, q, k, v: F.conv1d(q, m.w[..., None], stride=2)),
    "a padded convolution": ({}, lambda m, q, k, v: F.conv1d(q, m.w[..., None], padding=1)),
    "a grouped convolution": ({}, lambda m, q, k, v: F.conv1d(q, m.w[:, :2, None], groups=2)),
    "glu along another axis": ({"matmul": 1}, lambda m, q, k, v: F.glu(F.linear(q, m.w), 1)),
    "halves along another axis": ({"matmul": 1}, lambda m, q, k, v: torch.mul(*F.linear(q, m.w).chunk(2, 1))),
    "unequal halves": ({"matmul": 1}, lambda m, q, k, v: torch.mul(*F.linear(q, m.w).split([1, 3], -1))),
    "three parts": ({"matmul": 1}, lambda m, q, k, v: torch.addcmul(*F.linear(q, m.packed[:6]).chunk(3, -1))),
    "halves, and the whole returned": (
        {"matmul": 1},
        lambda m, q, k, v: (torch.mul(*(h := F.linear(q, m.w)).chunk(2, -1)), h),
    ),
    "a half returned": ({"matmul": 1}, lambda m, q, k, v: ((h := F.linear(q, m.w))[..., :2].relu(), h[..., 2:])),
    "a half written": ({"matmul": 1}, gate_written),
    "a slope for each channel": ({"matmul": 1}, lambda m, q, k, v: F.prelu(F.linear(q, m.w), m.b)),
    "a bias along the rows of a view": (
        {"matmul": 1},
        lambda m, q, k, v: F.linear(q, m.w).view(N, 2, 8) + m.b[:2, None],
    ),
    "a bias along another axis": ({"matmul": 1}, lambda m, q, k, v: F.linear(q, m.w).mT + m.b),
    "a view that broadcasts": ({"matmul": 1}, lambda m, q, k, v: F.linear(q[:1], m.w).transpose(0, 1) + k),
    "unlike views meet": ({"matmul": 2}, lambda m, q, k, v: F.linear(q, m.w).transpose(0, 1) * F.linear(k, m.w).mT),
    "a residual that is written": ({"matmul": 1}, residual_written),
    "columns mixed into rows": (
        {"matmul": 1},
        lambda m, q, k, v: F.linear(q.mT.contiguous(), m.w).mT.contiguous() + k.mT,
    ),
    "a view as another dtype": ({"matmul": 1}, lambda m, q, k, v: F.linear(q, m.w).view(torch.int32) * 0.0 + k),
}


def run(function):
    return check(Block(function, w=(N, N), b=(N,), packed=(2 * N, N)), *(torch.randn(N, N, N) for _ in range(3)))


@pytest.mark.parametrize("name", UNFUSED_ATTENTION)
def test_it_is_no_attention(name):
    assert "attention" not in run(UNFUSED_ATTENTION[name]).kernels


@pytest.mark.parametrize("name", OTHERS)
def test_it_keeps_its_meaning(name):
    kernels, function = OTHERS[name]
    assert run(function).kernels == kernels
