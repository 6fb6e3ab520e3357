"""Formulas that differ from a pattern in one respect, with dynamic sizes. Each keeps its meaning."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import cat, einsum

from tests.near_misses.tables import (
    N,
    Outcome,
    assert_outcome,
    beside,
    cases,
    mixed,
    peak,
    rescaled,
    total,
)


def by_hand(s, shift, total):
    return (e := (s - shift(s)).exp()) / total(e)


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


ATTENTION = {
    Outcome(attention=1): {
        "control": lambda m, q, k, v: mixed(q @ k.mT, v),
        "control, by hand": lambda m, q, k, v: by_hand(q @ k.mT, peak, total) @ v,
        "control, through logsumexp": lambda m, q, k, v: ((s := q @ k.mT) - s.logsumexp(-1, True)).exp() @ v,
        "control, divided late": lambda m, q, k, v: (e := ((s := q @ k.mT) - peak(s)).exp()) @ v / total(e),
        "control, a sink": lambda m, q, k, v: beside(q @ k.mT, m).softmax(-1)[..., :N] @ v,
        "control, zeroed and weighed": lambda m, q, k, v: ((q @ k.mT).softmax(-1).masked_fill(k > 0, 0) * q) @ v,
        "control, NaN becomes zero": lambda m, q, k, v: (q @ k.mT - math.inf).softmax(-1).nan_to_num() @ v,
        "control, rescaled": lambda m, q, k, v: rescaled(q, k, v, lambda s: s.logsumexp(-1, True).tanh()),
        "control, keys first": lambda m, q, k, v: (k @ q.mT).softmax(-2).mT @ v,
        "control, einsum": lambda m, q, k, v: einsum("hqk,hkd->hqd", (q @ k.mT).softmax(-1), v),
    },
    Outcome("the softmax runs over axis 1, not over the keys"): {
        "sum over another axis": lambda m, q, k, v: by_hand(q @ k.mT, peak, lambda e: e.sum(-2, True)) @ v,
        "keys first, scores returned": lambda m, q, k, v: ((s := k @ q.mT).softmax(-2).mT @ v, s),
        "keys first, scores written": softmax_of_a_write,
    },
    Outcome("the weights of the values are not a softmax of the scores"): {
        "sum without its axis": lambda m, q, k, v: by_hand(q @ k.mT, peak, lambda e: e.sum(-1)) @ v,
        "sum of another tensor": lambda m, q, k, v: by_hand(q @ k.mT, peak, lambda e: total(k.exp())) @ v,
        "sum of other exponentials": lambda m, q, k, v: ((s := q @ k.mT) - 1).exp() / total((s - 2).exp()) @ v,
        "mean for the sum": lambda m, q, k, v: by_hand(q @ k.mT, peak, lambda e: e.mean(-1, True)) @ v,
        "sigmoid for exp": lambda m, q, k, v: (e := (q @ k.mT).sigmoid()) / total(e) @ v,
        "logsumexp of another tensor": lambda m, q, k, v: (q @ k.mT - k.logsumexp(-1, True)).exp() @ v,
    },
    Outcome("amax.default between the product"): {
        "maximum over another axis": lambda m, q, k, v: by_hand(q @ k.mT, lambda s: s.amax(-2, True), total) @ v,
        "shift with an alpha": lambda m, q, k, v: mixed(torch.sub(s := q @ k.mT, peak(s), alpha=2), v),
    },
    Outcome("max.dim between the product"): {
        "index of the maximum": lambda m, q, k, v: by_hand(q @ k.mT, lambda s: s.max(-1, True)[1], total) @ v,
    },
    Outcome("the product with the values is used or widened before its division"): {
        "product used before its division": lambda m, q, k, v: (
            (o := (e := ((s := q @ k.mT) - peak(s)).exp()) @ v) / total(e),
            o,
        ),
    },
    Outcome("add.Tensor between the product"): {
        "scores broadcast": lambda m, q, k, v: mixed(q[:1] @ k[:1].mT + k, v),
    },
    Outcome("a column joins the scores, but is not just cut off the probabilities"): {
        "sink kept": lambda m, q, k, v: beside(q @ k.mT, m).softmax(-1)[..., 1:] @ v,
        "sink with a value": lambda m, q, k, v: beside(q @ k.mT, m).softmax(-1) @ cat([v, v[:, :1]], 1),
        "sink by hand, unshifted": lambda m, q, k, v: ((e := beside(q @ k.mT, m).exp()) / total(e))[..., :N] @ v,
    },
    Outcome("cat.default between the product"): {
        "two sinks": lambda m, q, k, v: cat([q @ k.mT, v[..., :2]], -1).softmax(-1)[..., :N] @ v,
    },
    Outcome("the probabilities go to aten.mul.Tensor"): {
        "probabilities squared": lambda m, q, k, v: ((p := (q @ k.mT).softmax(-1)) * p) @ v,
        "probabilities broadcast": lambda m, q, k, v: ((q[:1] @ k[:1].mT).softmax(-1) * k) @ v,
    },
    Outcome("the probabilities go to aten.div.Tensor"): {
        "divided by the probabilities": lambda m, q, k, v: (k / (q @ k.mT).softmax(-1)) @ v,
    },
    Outcome("the probabilities go to aten.masked_fill.Scalar"): {
        "probabilities filled with ones": lambda m, q, k, v: (q @ k.mT).softmax(-1).masked_fill(k > 0, 1.0) @ v,
    },
    Outcome("zeros are put into the probabilities more than once"): {
        "zeroed twice": lambda m, q, k, v: (q @ k.mT).softmax(-1).masked_fill(k > 0, 0).masked_fill(q > 0, 0) @ v,
    },
    Outcome("the values are also a factor of the probabilities"): {
        "weighed by the values": lambda m, q, k, v: ((q @ k.mT).softmax(-1) * v) @ v,
    },
    Outcome("the probabilities go to aten.nan_to_num.default"): {
        "NaN becomes one": lambda m, q, k, v: (q @ k.mT - math.inf).softmax(-1).nan_to_num(1.0) @ v,
    },
    Outcome("the scores are also used elsewhere"): {
        "logsumexp over the queries": lambda m, q, k, v: rescaled(q, k, v, lambda s: s.logsumexp(-2, True).mT.tanh()),
        "logsumexp without its axis": lambda m, q, k, v: rescaled(q, k, v, lambda s: s.logsumexp(-1).tanh()),
        "logsumexp with a column's factor": lambda m, q, k, v: rescaled(q, k, v, lambda s: s.logsumexp(-1, True) * k),
        "logsumexp returned": lambda m, q, k, v: (mixed(s := q @ k.mT, v) * (t := s.logsumexp(-1, True)), t),
        "maximum as a factor": lambda m, q, k, v: rescaled(q, k, v, peak),
    },
    Outcome("the probabilities go to aten.permute.default"): {
        "keys first, over the queries": lambda m, q, k, v: (k @ q.mT).softmax(-1).mT @ v,
    },
    Outcome("permute.default between the product"): {
        "batch and queries swapped": lambda m, q, k, v: mixed((q @ k.mT).transpose(0, 1), v),
        "a vector of values": lambda m, q, k, v: (q @ k.mT).mT.softmax(-1) @ v[0, 0],
    },
    Outcome("the probabilities go to aten.einsum.default"): {
        "summed over the heads too": lambda m, q, k, v: einsum("hqk,hkd->qd", (q @ k.mT).softmax(-1), v),
        "an axis that one factor sums": lambda m, q, k, v: einsum("hqk,hjd->hqd", (q @ k.mT).softmax(-1), v),
        "a diagonal": lambda m, q, k, v: einsum("hkk,hkd->hd", (q @ k.mT).softmax(-1), v),
    },
    Outcome(): {
        "three factors": lambda m, q, k, v: mixed(einsum("hqd,de,hke->hqk", q, k[0], k), v),
    },
}
OTHERS = {
    Outcome(row=1): {
        "control, a norm": lambda m, q, k, v: q * q.square().mean(-1).rsqrt().unsqueeze(-1),
    },
    Outcome(matmul=1): {
        "control, addmm": lambda m, q, k, v: torch.addmm(q[0], k[0], m.w),
        "control, a convolution": lambda m, q, k, v: F.conv1d(q, m.w[..., None]),
        "glu along another axis": lambda m, q, k, v: F.glu(F.linear(q, m.w), 1),
        "halves along another axis": lambda m, q, k, v: torch.mul(*F.linear(q, m.w).chunk(2, 1)),
        "unequal halves": lambda m, q, k, v: torch.mul(*F.linear(q, m.w).split([1, 3], -1)),
        "three parts": lambda m, q, k, v: torch.addcmul(*F.linear(q, m.packed[:6]).chunk(3, -1)),
        "halves, and the whole returned": lambda m, q, k, v: (torch.mul(*(h := F.linear(q, m.w)).chunk(2, -1)), h),
        "a half returned": lambda m, q, k, v: ((h := F.linear(q, m.w))[..., :2].relu(), h[..., 2:]),
        "a half written": gate_written,
        "a factor filled with a size": lambda m, q, k, v: F.linear(q, m.w) * torch.full((N,), q.shape[0]),
        "a slope for each channel": lambda m, q, k, v: F.prelu(F.linear(q, m.w), m.b),
        "a bias along the rows of a view": lambda m, q, k, v: F.linear(q, m.w).view(N, 2, 8) + m.b[:2, None],
        "a bias along another axis": lambda m, q, k, v: F.linear(q, m.w).mT + m.b,
        "a view that broadcasts": lambda m, q, k, v: F.linear(q[:1], m.w).transpose(0, 1) + k,
        "a residual that is written": residual_written,
        "columns mixed into rows": lambda m, q, k, v: F.linear(q.mT.contiguous(), m.w).mT.contiguous() + k.mT,
        "a view as another dtype": lambda m, q, k, v: F.linear(q, m.w).view(torch.int32) * 0.0 + k,
        "halves of a width that varies": lambda m, q, k, v: torch.mul(*F.linear(q, k[0]).chunk(2, -1)),
        "halves at bounds that vary": lambda m, q, k, v: (
            (h := F.linear(q, m.w))[..., len(k) - 4 : len(k) - 2] * h[..., 2:]
        ),
    },
    Outcome(): {
        "std_mean of everything": lambda m, q, k, v: (q - (s := torch.std_mean(q))[1]) / s[0],
        "statistic reshaped": lambda m, q, k, v: q * q.square().mean(-1).rsqrt().view(1, N, N),
        "a cube's mean": lambda m, q, k, v: q * q.pow(3).mean(-1, True),
        "unlike factors": lambda m, q, k, v: q * ((q - 1) * (q - 2)).mean(-1, True),
        "a square around a write": lambda m, q, k, v: (q + 1) * (q.mul_(2) + 1),
        "a weight that broadcasts the input": lambda m, q, k, v: q[:1] @ m.w.expand(N, N, N),
        "a wider convolution": lambda m, q, k, v: F.conv1d(q, m.packed.view(N, N, 2)),
        "a strided convolution": lambda m, q, k, v: F.conv1d(q, m.w[..., None], stride=2),
        "a padded convolution": lambda m, q, k, v: F.conv1d(q, m.w[..., None], padding=1),
        "a grouped convolution": lambda m, q, k, v: F.conv1d(q, m.w[:, :2, None], groups=2),
        "glu of a width that varies": lambda m, q, k, v: F.glu(q),
    },
    Outcome("the statistic drops its axis; keepdim=True would keep it"): {
        "axis put back elsewhere": lambda m, q, k, v: q * q.square().mean(-1).rsqrt().unsqueeze(1),
        "statistic returned without its axis": lambda m, q, k, v: (q / (s := q.norm(dim=-1))[..., None], s),
    },
    Outcome("linalg_vector_norm.default is not a step that a row kernel can take"): {
        "the 1-norm": lambda m, q, k, v: q / torch.linalg.vector_norm(q, 1, -1, True),
    },
    Outcome("the statistic runs over axis 1, not the last alone"): {
        "a statistic along axis 1, returned": lambda m, q, k, v: (q * m.b / (s := q.norm(dim=1, keepdim=True)), s),
    },
    Outcome(matmul=2): {
        "siblings around a write": lambda m, q, k, v: written(q, k, v, lambda x: F.linear(x.mT.clone(), m.w)),
        "siblings on unlike views": lambda m, q, k, v: [F.linear(q.transpose(a, 2), m.w) for a in (0, 1)],
        "unlike views meet": lambda m, q, k, v: F.linear(q, m.w).transpose(0, 1) * F.linear(k, m.w).mT,
    },
    Outcome("addmm scales its terms, or adds more than one number for each output"): {
        "addmm with an alpha": lambda m, q, k, v: torch.addmm(q[0], k[0], m.w, alpha=2),
        "addmm that ignores NaN": lambda m, q, k, v: torch.addmm(q[0] * math.nan, k[0], m.w, beta=0),
    },
    Outcome("the weight is a vector or a stack of matrices"): {
        "a vector on the right": lambda m, q, k, v: m.w @ q[0, 0],
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(ATTENTION))
def test_only_an_attention_becomes_one(outcome, function):
    assert_outcome(outcome, function, static=False)


@pytest.mark.parametrize(("outcome", "function"), cases(OTHERS))
def test_it_keeps_its_meaning(outcome, function):
    assert_outcome(outcome, function, static=False)
