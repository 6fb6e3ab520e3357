"""Routers with a step that their kernel must leave to torch. There are N tokens, experts and columns."""

import pytest
import torch
import torch.nn.functional as F

from tests.near_misses.tables import N, Outcome, assert_outcome, cases, last, poked
from tests.near_misses.test_experts import WHOLE, K, batched, in_groups


def gates_by(function):
    """A router whose gates are `function(scores, best, ids)`."""

    def router(scores):
        best, ids = scores.topk(K)
        return function(scores, best, ids), ids

    return batched(router)


def scaled_by(function):
    """A router whose scores are changed by `function(scores)`, which has their shape."""
    return batched(lambda scores: (scores + function(scores)).topk(K))


def wide(scores):
    return torch.cat([scores] * 300, -1)


def by_group(score):
    return batched(lambda scores: in_groups(scores, score=score))


def best_of(groups):
    return groups.max(-1).values


def repeats(column, sizes=(N, 2, 2)):
    return column.expand(sizes).reshape(N, N)


def large(x):
    """Integers that float32 cannot hold."""
    return x.flip(0).long() + 2**25 + 1


ROUTERS = {
    Outcome(**WHOLE, row=1): {
        "a norm before it": batched(lambda x: F.layer_norm(x, (N,)).softmax(-1).topk(K)),
        "a written-out norm before it": batched(lambda x: (x * x.square().mean(-1, True).rsqrt()).topk(K)),
    },
    Outcome(**WHOLE, left={"sum": 1}): {
        "a sum of a long row": scaled_by(lambda x: wide(x).exp().sum(-1, True) * x),
        "a sum of all rows": scaled_by(lambda x: x.sum(0, True) * x),
        "a sum without its axis": scaled_by(lambda x: x.sum(-1) * x),
        "a sum in float64": scaled_by(lambda x: x.sum(-1, True, dtype=torch.float64).float() * x),
        "a sum of float64": scaled_by(lambda x: x.double().sum(-1, True, dtype=torch.float32) * x),
        "groups that keep their axis": by_group(lambda groups: groups.topk(2).values.sum(-1, True).squeeze(-1)),
        "gates that are written": gates_by(lambda x, best, ids: poked(best * 2)),
        "a sum of each group": by_group(lambda groups: groups.sum(-1)),
        "a sum in integers": scaled_by(lambda x: x.sum(-1, True, dtype=torch.int64) * x),
        "groups whose top scores are written": by_group(lambda groups: poked(groups.topk(2).values).sum(-1)),
    },
    Outcome(**WHOLE, left={"topk": 1}): {
        "the top of a long row": scaled_by(lambda x: wide(x).topk(N).values),
        "a scatter into fewer rows": gates_by(
            lambda x, best, ids: best * x.scatter(1, x[:2].topk(1).indices, 5.0).sum(-1, True)
        ),
        "a scatter into the first rows": scaled_by(lambda x: x.scatter(1, x[:2].topk(1).indices, -5.0)),
        "a row that is repeated whole": scaled_by(lambda x: repeats(x.topk(2).values.unsqueeze(1))),
        "repeats that are returned too": lambda m, q, k, v: (
            (kept := []),
            scaled_by(lambda x: kept.append(x.topk(2).values.unsqueeze(-1)) or repeats(kept[0]))(m, q, k, v),
            kept[0],
        )[1:],
    },
    Outcome(**WHOLE, left={"max": 1}): {
        "groups of a long row": scaled_by(lambda x: best_of(wide(x).view(N, N, 300))),
        "groups that are a slice": by_group(lambda groups: best_of(groups.repeat(1, 1, 2)[..., 1:3])),
        "groups whose best is returned too": lambda m, q, k, v: (
            (kept := []),
            by_group(lambda groups: kept.append(groups.max(-1)) or kept[0].values)(m, q, k, v),
            kept[0].indices,
        )[1:],
        "groups across tokens": scaled_by(lambda x: best_of(x.view(2, N, 2)).repeat(2, 1)),
        "groups of a flat tensor": by_group(lambda groups: best_of(groups.flatten().flip(0).view(N, 2, 2))),
        "groups that overlap": by_group(lambda groups: best_of(groups.view(N, N).unfold(1, 3, 1))),
        "groups of large integers": gates_by(lambda x, best, ids: best * (best_of(large(x).view(N, 2, 2)) % 2)),
        "groups of float64": by_group(lambda groups: best_of(groups.reshape(N, N).double().view(N, 2, 2)).float()),
    },
    Outcome(**WHOLE, left={"min": 1}): {"the lowest score": scaled_by(lambda x: x.min(-1, True).values * x)},
    Outcome(**WHOLE, left={"exp": 1}): {"a long row": scaled_by(lambda x: wide(x).exp().argmax(-1, True) * x)},
    Outcome(**WHOLE, left={"expand": 0}): {
        "repeats of a comparison": scaled_by(lambda x: repeats((x.topk(2).values > 0).unsqueeze(-1))),
    },
    Outcome(**WHOLE, left={"expand": 1}): {
        "repeats that are written": scaled_by(lambda x: poked(repeats(x[:, :2].relu().unsqueeze(-1))).bool() * x),
        "repeats of large integers": gates_by(
            lambda x, best, ids: best * (repeats(large(x[:, :2]).unsqueeze(-1)) % 2)[:, :K]
        ),
    },
    Outcome(**WHOLE, left={"scatter": 1}): {
        "a scatter of a number from the data": scaled_by(lambda x: x.scatter(1, x.topk(1).indices, x[0, 0].item())),
    },
    Outcome(**WHOLE, left={"full": 1}): {
        "a constant from the data": scaled_by(lambda x: torch.full((N, N), x[0, 0].item())),
    },
    Outcome(router=2, experts=2): {
        "two routers with one softmax": lambda m, q, k, v: last(
            scores := k[0].softmax(-1), [batched(lambda _, i=i: (scores * i).topk(K))(m, q, k, v) for i in (2, -3)]
        ),
    },
    Outcome(**WHOLE, left={"softmax": 1}): {
        "a softmax of one row": scaled_by(lambda x: x[0].softmax(-1)),
    },
    Outcome(**WHOLE, left={"arange": 1}): {
        "a constant": scaled_by(lambda x: torch.arange(N * N).view(N, N).float().sin() + torch.ones(N, N).long()),
    },
    Outcome(**WHOLE, left={"cat": 1}): {
        "the second of a split": scaled_by(lambda x: torch.cat([x, -2 * x], -1).long().chunk(2, -1)[1]),
        "parts that are halves of the tokens": scaled_by(lambda x: torch.cat([x[2:], x[:2]])),
        "parts that are large integers": gates_by(
            lambda x, best, ids: best * (torch.cat([large(x[:, :1]), large(x[:, 3:])], -1) % 2)
        ),
    },
    Outcome("another use comes between its steps", experts=1): {
        "three parts": gates_by(lambda x, best, ids: best * torch.cat([x, best, x], -1).sum(-1, True)),
        "parts along the rows": gates_by(lambda x, best, ids: torch.cat([best[2:], best[:2]]) * best),
    },
    Outcome(**WHOLE, left={"gather": 1}): {
        "a gather along the tokens": gates_by(lambda x, best, ids: x.gather(0, ids)),
        "a gather from more rows": gates_by(lambda x, best, ids: x.repeat(2, 1).gather(1, ids)),
        "a gather by the values": gates_by(lambda x, best, ids: x.gather(1, (x.abs() % N).topk(K).values.long())),
        "a gather by sorted indices": gates_by(lambda x, best, ids: x.gather(1, x[:, :K].sort().indices)),
    },
    Outcome(**WHOLE, left={"to": 2}): {
        "repeats of float64": scaled_by(lambda x: repeats(x[:, :2].double().unsqueeze(-1)).bool()),
    },
    Outcome(experts=1, left={"topk": 2}): {
        "repeats of other bits": scaled_by(
            lambda x: x.topk(2).values.unsqueeze(-1).expand(N, 2, 2).reshape(N, N).view(torch.int32) * 1e-9
        ),
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(ROUTERS))
def test_a_step_of_a_router(outcome, function):
    assert_outcome(outcome, function)
