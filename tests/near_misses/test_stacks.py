"""Sums over stacked MLPs, a norm's scale after its linear, and slices inside a router. Each input is [N, N, N]."""

import pytest
import torch
import torch.nn.functional as F

from tests.near_misses.tables import N, Outcome, assert_outcome, autocast, cases, poked, run
from tests.near_misses.test_experts import WHOLE, K, batched


def stacked(m, q, k, count=2, between=lambda hidden: hidden):
    """Two experts of width 2 N / count, which every token uses with a factor from k."""
    weight, x = m.packed.view(count, -1, N), q.reshape(1, -1, N).expand(count, -1, -1)
    hidden = F.silu(x @ weight.mT) * k.reshape(-1, N).T[:1, :, None]
    return between(hidden) @ weight


def written(m, q, k, v):
    weight = m.packed.view(2, N, N)
    product = q[:2] @ weight
    return poked(q), product.sum(0)


STACKS = {
    Outcome(matmul=2, left={"matmul": 0, "sum": 0}): {
        "two": lambda m, q, k, v: stacked(m, q, k).sum(0),
        "scaled": lambda m, q, k, v: (stacked(m, q, k) * 0.5).sum(0),
    },
    Outcome(matmul=1, left={"matmul": 0, "sum": 0}): {
        "an input for each": lambda m, q, k, v: (q[:2] @ m.packed.view(2, N, N)).sum(0),
        "rows that are expanded": lambda m, q, k, v: (q[:2, :1].expand(2, N, N) @ m.packed.view(2, N, N)).sum(0),
    },
    Outcome("a stack of matrices", left={"sum": 1}): {
        "eight": lambda m, q, k, v: stacked(m, q, k, 8).sum(0),
        "over the tokens": lambda m, q, k, v: stacked(m, q, k).sum(1),
        "keeping the axis": lambda m, q, k, v: stacked(m, q, k).sum(0, True),
        "each is also read": lambda m, q, k, v: ((each := stacked(m, q, k)).sum(0), each),
        "an input that is written": written,
    },
    Outcome(matmul=1, left={"sum": 1}): {"one matrix for all": lambda m, q, k, v: (q[:2] @ m.w).sum(0)},
    Outcome(left={"sum": 1}): {"no weights": lambda m, q, k, v: (q @ k).sum(0)},
}


def scale(x):
    return (x.square().mean(-1, True) + 1e-6).rsqrt()


LATE_SCALES = {
    Outcome(matmul=1, left={"mean": 0}): {
        "after": lambda m, q, k, v: F.linear(q, m.w) * scale(q),
        "before": lambda m, q, k, v: scale(q) * F.linear(q, m.w),
    },
    Outcome("scales another", matmul=1): {"of another tensor": lambda m, q, k, v: F.linear(q, m.w) * scale(k)},
    Outcome("is not a step that a row kernel can take", matmul=1): {
        "a bias": lambda m, q, k, v: F.linear(q, m.w, m.b) * scale(q),
        "the product is also read": lambda m, q, k, v: ((y := F.linear(q, m.w)) * scale(q), y),
    },
    Outcome(matmul=1, left={"mul": 0}): {
        "a scale for each element": lambda m, q, k, v: F.linear(q, m.w) * (q.square() + 1).rsqrt(),
        "a scale that is no norm's": lambda m, q, k, v: F.linear(q, m.w) * q.mean(-1, True).sigmoid(),
    },
}


def with_shared_scores(scores, start=1, step=1):
    """The last score takes part in the gates' total, and no token can choose it."""
    ids = scores.sigmoid()[:, :-1].topk(K).indices
    logs = F.logsigmoid(torch.cat([scores[:, :-1].gather(-1, ids), scores[:, -1:]], -1))
    return (logs - logs.logsumexp(-1, True)).exp()[:, start::step][:, :K].contiguous(), ids


def first_gate(scores):
    best, ids = scores.topk(K)
    return best * (scores * 2)[:, 1:2], ids


SLICES = {
    Outcome(**WHOLE, left={"logsumexp": 0, "sigmoid": 0, "exp": 0}): {
        "from the second": batched(with_shared_scores),
        "every second": batched(lambda scores: with_shared_scores(scores, 0, 2)),
    },
    Outcome(**WHOLE, left={"mul": 0}): {"one column": batched(first_gate)},
}


@pytest.mark.parametrize(("outcome", "function"), cases(STACKS) + cases(LATE_SCALES) + cases(SLICES))
def test_outcome(outcome, function):
    assert_outcome(outcome, function)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, q, k, v: autocast(torch.sum, q[:2] @ m.packed.view(2, N, N), 0),
        lambda m, q, k, v: autocast(torch.mul, F.linear(q, m.w), scale(q)),
    ],
    ids=["a stack", "a late scale"],
)
def test_no_product_moves_into_autocast(function):
    _, _, left = run(function, disable=("projection", "mlp"))
    assert left["linear"] + left["matmul"] == 1


def test_the_gradients_of_stacked_linears():
    def function(m, q, k, v):
        return stacked(m, q * m.b, k * m.w).sum(0)

    assert_outcome(Outcome(matmul=9, row=4), function, trains=True)
