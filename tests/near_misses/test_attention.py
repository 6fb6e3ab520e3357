"""What looks as if it could join an attention's kernel: steps on its factors, sinks, cache writes and rotations."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import arange
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.near_misses.tables import (
    N,
    Outcome,
    assert_outcome,
    beside,
    cases,
    last,
    mixed,
    peak,
    poked,
    rescaled,
    total,
)


def cached(q, k, v, positions, new):
    return sdpa(q, k.index_copy_(-2, positions, new), v.index_copy_(-2, positions, new * 2))


def late(q, k, v):
    weights = ((scores := q @ k.mT) - peak(scores)).exp()
    return weights.half() @ v.half() / total(weights)


def late_by_hand(q, k, v):
    return (weights := ((scores := q @ k.mT) - peak(scores)).exp()) @ v / total(weights)


def norm_around_writes(m, q, k, v):
    """The norm may run as one, but not beside the attention, which may not."""
    scale, scores = (q.square().mean(-1, True) + v[..., :1].abs()).rsqrt(), k @ q.mT
    poked(k), poked(v)
    return mixed(scores + k, v), q * k * scale


def stored(k, v, new):
    """The caches, once `new` is in them."""
    positions = arange(N)
    return k[None].index_copy_(2, positions, new[None]), v[None].index_copy_(2, positions, new[None] * 2)


def swapped_inside_pairs(q):
    return q.view(N, N, 2, 2).permute(2, 1, 0, 3).flatten(-2)


TABLE = {
    Outcome(): {
        "weights from a relu": lambda m, q, k, v: (q @ k.mT).relu() @ v,
        "exponentials that are added": lambda m, q, k, v: (q @ k.mT).exp() + v,
        "exponentials of no product": lambda m, q, k, v: q.exp() @ v,
    },
    Outcome(matmul=2): {
        "an MLP with a sigmoid": lambda m, q, k, v: (q @ m.w).sigmoid() @ m.w,
    },
    Outcome("the values are also a factor of the probabilities"): {
        "the scores as values": lambda m, q, k, v: mixed((scores := q @ k.mT) * 2, scores),
    },
    Outcome("the scores are also used elsewhere"): {
        "a sink that widens the result": lambda m, q, k, v: rescaled(
            q.half(), k.half(), v.half(), lambda s: s.logsumexp(-1, True).float().sigmoid()
        ),
    },
    Outcome("view.default between the product and the softmax", matmul=1): {
        "scores that gain a batch": lambda m, q, k, v: mixed((q[0] @ k[0].mT).view(1, N, N), v[:1]),
    },
    Outcome(attention=1, left={"to": 2}): {
        "queries narrowed from fp64": lambda m, q, k, v: sdpa(q.double().float(), k, v),
    },
    Outcome(attention=1, left={"mul": 1}): {
        "queries times infinity": lambda m, q, k, v: mixed(q * math.inf @ k.mT, v),
        "constant queries": lambda m, q, k, v: sdpa(torch.ones(N, N, N) * 2, k, v),
        "a factor on the result": lambda m, q, k, v: mixed(q @ k.mT, v) * k,
    },
    Outcome(attention=1, left={"expand": 2}): {
        "one key repeated, with no heads": lambda m, q, k, v: sdpa(q, *(t[:, :1].expand(N, N, N) for t in (k, v))),
    },
    Outcome(attention=1, left={"view": 1}): {
        "a rotation scaled by a viewed number": lambda m, q, k, v: sdpa(q.flip(-1) * k.sum().view(1), k, v),
    },
    Outcome(attention=1, left={"sin": 1}): {
        "a table cut into other heads": lambda m, q, k, v: sdpa(q.flip(-1) * k.view(2, 8, N).sin().view(N, N, N), k, v),
        "a table read as a head and as a row": lambda m, q, k, v: sdpa(
            (table := q.sin()).flip(-1) * table.flatten(-2)[..., :N] * k, k, v
        ),
    },
    Outcome(attention=1, left={"slice": 1}): {
        "queries cut from a wide row": lambda m, q, k, v: sdpa(q.repeat(1, 1, 400)[..., :N].flip(-1), k, v),
    },
    Outcome(attention=1, left={"permute": 1}): {
        "axes swapped inside a view as pairs": lambda m, q, k, v: sdpa(
            (swapped_inside_pairs(q) * (other := k.view(1, 2, N, 8))).flip(-1), other, other
        ),
    },
    Outcome(attention=1, left={"flip": 1}): {
        "rotated queries written": lambda m, q, k, v: sdpa(poked((q * k).flip(-1)), k, v),
    },
    Outcome(attention=1): {
        "control, rotated": lambda m, q, k, v: sdpa((q * k).flip(-1), k, v),
        "control, cached": lambda m, q, k, v: cached(q[None], k[None] * 2, v[None] * 2, arange(N), q[None] * 2),
        "control, probabilities halved": lambda m, q, k, v: ((s := q @ k.mT) - s.logsumexp(-1, True)).exp() / 2 @ v,
        "queries rounded": lambda m, q, k, v: sdpa(q.bfloat16().float(), k, v),
        "queries from integers": lambda m, q, k, v: sdpa((q * 2).long().float(), k, v),
        "queries divided by zero": lambda m, q, k, v: mixed(q / 0.0 @ k.mT, v),
        "a scale that broadcasts": lambda m, q, k, v: sdpa(q[:1] * torch.full((N, 1, 1), 2.0), k, v),
        "one value repeated": lambda m, q, k, v: sdpa(q[None], k[None], v[None, ..., :1].expand(1, N, N, N)),
        "one key repeated": lambda m, q, k, v: sdpa(q[None], k[None, :, :1].expand(1, N, N, N), v[None]),
        "rotated, then cut into other heads": lambda m, q, k, v: sdpa(
            (q.flip(-1) * k).view(2, 8, N).flip(-1), k[:2], v[:2]
        ),
        "one of two joined parts rotated": lambda m, q, k, v: sdpa(torch.cat([k, q], -1)[..., N:].flip(-1), k, v),
        "rotated around a transpose": lambda m, q, k, v: sdpa((q.flip(-1) * k).mT.flip(-1), k, v),
        "a step of a rotation returned": lambda m, q, k, v: (sdpa((step := q * k).flip(-1), k, v), step),
        "a step of a rotation written": lambda m, q, k, v: sdpa(poked(q * k).flip(-1), k, v),
        "a folded bias with a step of its own": lambda m, q, k, v: mixed(
            (q @ k.mT + v.tanh()).view(2, 2, N, N), v.view(2, 2, N, N)
        ),
        "dropout whose result is unused": lambda m, q, k, v: last(sdpa(q, k, v, dropout_p=0.5), q + 1),
    },
    Outcome("the softmax runs over axis 1, not over the keys"): {
        "keys first, the scores as values": lambda m, q, k, v: (s := k @ q.mT).softmax(-2).mT @ s,
    },
    Outcome("kernels take 2 to 4 axes: batch, heads, length and head size"): {
        "five axes, queries broadcast": lambda m, q, k, v: sdpa(
            q[None, None], k[:, None, None].expand(N, 1, N, N, N), v[None, None]
        ),
    },
    Outcome("the softmax runs over axis 2, not over the keys"): {
        "keys first, scores gain an axis": lambda m, q, k, v: (k @ q.mT + v[:, None]).softmax(-2).mT @ v,
    },
    Outcome("kernels take float32, float16 and bfloat16, not torch.float64"): {
        "a softmax in float64": lambda m, q, k, v: (q @ k.mT).softmax(-1, dtype=torch.float64).float() @ v,
    },
    Outcome("the values are also a factor of the probabilities"): {
        "the scores as values": lambda m, q, k, v: mixed(s := q @ k.mT, s),
    },
    Outcome(matmul=1): {
        "a vector of keys": lambda m, q, k, v: mixed(q @ k[0, 0], v[0]),
    },
    Outcome("its steps split the batch and the heads in different ways"): {
        "a bias both folded and unfolded": lambda m, q, k, v: mixed(
            ((q @ k.mT + v).view(1, N, N, N) + v).view(N, N, N), k
        ),
    },
    Outcome("view.default between the product"): {
        "scores cut into other rows": lambda m, q, k, v: (q @ k.mT).view(2, 2, 2, 8).softmax(-1).view(N, N, N) @ v,
    },
    Outcome("a column joins the scores, but is not just cut off the probabilities"): {
        "a sink through logsumexp": lambda m, q, k, v: (
            ((s := beside(q @ k.mT, m)) - s.logsumexp(-1, True)).exp()[..., :N] @ v
        ),
        "a key cut off with the sink": lambda m, q, k, v: beside(q @ k.mT, m).softmax(-1)[..., :3] @ v[:, :3],
        "every other probability": lambda m, q, k, v: beside(q @ k[:, :2].mT, m).softmax(-1)[..., ::2] @ v[:, :2],
    },
    Outcome("the probabilities go to aten.div"): {
        "probabilities floored": lambda m, q, k, v: (q @ k.mT).softmax(-1).div(k.abs(), rounding_mode="floor") @ v,
    },
    Outcome(attention=1, heads=1, matmul=1): {
        "rotated straight after a linear": lambda m, q, k, v: sdpa(*(F.linear(x, m.w).flip(-1) * v for x in (q, q)), v),
    },
    Outcome(attention=1, row=1): {
        "a part of a norm rotated": lambda m, q, k, v: sdpa(
            F.rms_norm(torch.cat([q, k], -1), (8,))[..., :N].flip(-1), k, v
        ),
    },
    Outcome("the probabilities are also returned or used elsewhere"): {
        "probabilities alone": lambda m, q, k, v: (q @ k.mT).softmax(-1),
    },
    Outcome("the product with the values is used or widened before its division"): {
        "a half product divided in fp32": lambda m, q, k, v: late(q, k, v),
    },
    Outcome("the scores are also used elsewhere"): {
        "logsumexp added": lambda m, q, k, v: mixed(s := q @ k.mT, v) + s.logsumexp(-1, True),
        "logsumexp over the heads too": lambda m, q, k, v: rescaled(q, k, v, lambda s: s.logsumexp((0, 2), True)),
        "logsumexp of other queries": lambda m, q, k, v: rescaled(q, k, v, lambda s: s.logsumexp(-1, True).flip(1)),
    },
    Outcome("keys and values are not written at one list of positions", attention=1): {
        "a position without an axis": lambda m, q, k, v: cached(
            q[None, :, :1], k[None] * 2, v[None] * 2, arange(N)[1], q[None, :, :1] * 2
        ),
    },
    Outcome("the new keys are not as many as the queries", attention=1): {
        "fewer new keys than queries": lambda m, q, k, v: cached(
            q[None], k[None] * 2, v[None] * 2, arange(2), q[None, :, :2] * 2
        ),
    },
    Outcome("several sequences share the cache", attention=1): {
        "sequences share a cache": lambda m, q, k, v: cached(
            torch.stack([q, k]), k[None] * 2, v[None] * 2, arange(N), q[None] * 2
        ),
    },
    Outcome(
        "a write, a mode switch or another use comes between its steps", "the caches may share memory with each other"
    ): {
        "queries from the cache": lambda m, q, k, v: cached(
            (own := k[None] * 2).mT, own, v[None] * 2, arange(N), q[None] * 2
        ),
    },
    Outcome(attention=1, heads=1): {
        "rotated queries returned": lambda m, q, k, v: (sdpa(turned := (q * k).flip(-1), k, v), turned),
    },
    Outcome(attention=1, matmul=1, left={"gt": 1}): {
        "a mask is no epilogue": lambda m, q, k, v: sdpa(q, k, v, F.linear(q, m.w) > -1),
    },
    Outcome(attention=2, left={"index_copy_": 0}): {
        "two attentions on one write": lambda m, q, k, v: (
            sdpa(q[None], *(caches := stored(k, v, q))),
            sdpa(-q[None], *caches),
        ),
    },
    Outcome("a write, a mode switch or another use comes between its steps", attention=1, left={"flip": 0}): {
        "the cache read before the queries are rotated": lambda m, q, k, v: last(
            caches := stored(k, v, q), sdpa((q[None] * caches[0].mean()).flip(-1), *caches)
        ),
    },
    Outcome("a write, a mode switch or another use comes between its steps", row=1): {
        "a norm around the same writes": norm_around_writes,
    },
    Outcome(attention=2, heads=1, left={"index_copy_": 0}): {
        "new keys alone from an attention that divides late": lambda m, q, k, v: last(
            new := late_by_hand(q[None], q[None], q[None]).flip(-1),
            sdpa(q[None], k[None].index_copy_(2, at := arange(N), new), v[None].index_copy_(2, at, q[None] * 2)),
        ),
        "new keys from an attention that divides late": lambda m, q, k, v: cached(
            q[None], k[None], v[None], arange(N), late_by_hand(q[None], q[None], q[None]).flip(-1)
        ),
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(TABLE))
def test_it_keeps_its_meaning(outcome, function):
    assert_outcome(outcome, function)
