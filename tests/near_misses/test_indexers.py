"""A sparse attention's indexer, and formulas that resemble it. Each input is [N, N, N]."""

import pytest
import torch

from tests.near_misses.tables import N, Outcome, assert_outcome, cases, poked


def heads(q):
    return q[:, :, None] * q[:, None]


def scores(q, k):
    return heads(q) @ k.mT[:, None]


def indexer(q, k, v, function=torch.relu):
    return v[:, :, None] @ function(scores(q, k))


def widened(q, k, v, dtypes=(torch.bfloat16,) * 2):
    q, k = (heads(q).to(dtypes[0]) + 0), (k.to(dtypes[1]) + 0)
    return v[:, :, None] @ (q.float() @ k.mT.float().unsqueeze(1)).relu()


def written_after_the_cast(m, q, k, v):
    half = k.mT.bfloat16()
    wide = half.float().unsqueeze(1)
    return v[:, :, None] @ ((heads(q) + poked(half)).bfloat16().float() @ wide).relu()


INDEXERS = {
    Outcome(indexer=1, left={"matmul": 0, "relu": 0}): {
        "plain": lambda m, q, k, v: indexer(q, k, v),
        "scaled": lambda m, q, k, v: indexer(q, k, v, lambda s: (s * 0.3).relu()),
        "not zero at zero": lambda m, q, k, v: indexer(q, k, v, lambda s: s + 1),
        "infinite at zero": lambda m, q, k, v: indexer(q.abs() + 1, k.abs(), v, lambda s: 1 / s),
        "no function": lambda m, q, k, v: indexer(q, k, v, lambda s: s),
        "two half precisions": lambda m, q, k, v: widened(q, k, v, (torch.float16, torch.bfloat16)),
        "from float64": lambda m, q, k, v: widened(q, k, v, (torch.float64,) * 2),
    },
    Outcome(indexer=1, left={"matmul": 0, "to": 2}): {"from half precision": lambda m, q, k, v: widened(q, k, v)},
    Outcome(left={"matmul": 2}): {
        "keys for each query": lambda m, q, k, v: v[:, :, None] @ (heads(q) @ heads(k)).relu(),
        "keys for all samples": lambda m, q, k, v: indexer(q, k[:1], v),
        "weights for all queries": lambda m, q, k, v: indexer(q, k, v[:, :1]),
        "two rows of weights": lambda m, q, k, v: heads(v)[:, :, :2] @ scores(q, k).relu(),
        "a mask of the heads": lambda m, q, k, v: indexer(q, k, v, lambda s: s * v[..., None]),
        "three axes": lambda m, q, k, v: v[:, :1] @ (q @ k).relu(),
        "queries with three axes": lambda m, q, k, v: v[:, :, None] @ (q @ k[:, None]).relu(),
        "keys with three axes": lambda m, q, k, v: v[:, :, None] @ (q[..., None] @ k[:, :1]).relu(),
        "scores that are broadcast": lambda m, q, k, v: indexer(q, k[:, :1], v, lambda s: s * torch.full((N,), 2.0)),
    },
    Outcome(attention=1, left={"matmul": 1}): {
        "an attention's weights": lambda m, q, k, v: ((v[:, :, None] @ heads(k)).softmax(-1) @ (s := scores(q, k)), s),
        "an attention's result": lambda m, q, k, v: v[:, :, None] @ (scores(q, k).softmax(-1) @ v[:, None]),
    },
    Outcome("also read elsewhere"): {
        "returned scores": lambda m, q, k, v: (v[:, :, None] @ (s := scores(q, k)).relu(), s),
    },
    Outcome("not torch.float64"): {
        "float64": lambda m, q, k, v: indexer(q.double(), k.double(), v.double(), lambda s: s)
    },
    Outcome("at most 128"): {
        "wide heads": lambda m, q, k, v: v[:, :, None] @ (heads(q).repeat(1, 1, 1, 40) @ k.repeat(1, 40, 1)[:, None]),
    },
    Outcome("comes between its steps"): {"keys that are written after their cast": written_after_the_cast},
}


@pytest.mark.parametrize(("outcome", "function"), cases(INDEXERS))
def test_indexers(outcome, function):
    assert_outcome(outcome, function)


def test_gradients_come_from_the_reference():
    assert_outcome(Outcome(), lambda m, q, k, v: indexer(q * m.b, k * m.w, v * m.packed[:N]), trains=True)
