"""What looks like the mask of packed sequences. Each is fused, and gives the same results."""

import math

import pytest
import torch
from torch import arange, tensor, where
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fxfuse.runtime.schedules import launches
from tests.near_misses.tables import N, cases, poked, run
from tests.support import swept

# What the kernel then reads: spans alone, the ids beside them, or a tensor as large as the scores.
SPANS, IDS, DENSE = (), ((True, False), (False, True)), ((True, True),)
POSITIONS = tensor([[0, 1, 0, 1], [3, 2, 3, 4], [0, 2, 4, 5], [5, 6, 7, 0]])


def batch():
    return arange(N)[:, None, None, None]


def queries():
    return arange(N)[:, None]


def equal(ids):
    return ids[:, :, None] == ids[:, None, :]


def same(ids):
    return equal(ids)[:, None]


def counted(p, steps=lambda p: p.diff(prepend=p[:, :1] - 1), starts=lambda steps: steps != 1):
    return starts(steps(p)).cumsum(-1)


def packed(p, ids=None, compare=lambda query, key: key <= query, key=lambda p, b, k: p[b, k], k=None):
    """As transformers spells it."""
    ids, b, q, k = counted(p) if ids is None else ids, batch(), queries(), arange(N) if k is None else k
    return compare(p[b, q], key(p, b, k)) & (ids[b, q] == ids[b, k])


def by_keys(p, k):
    return counted(p)[batch(), queries()] == counted(p)[batch(), k]


def of_two_sequences(p):
    ids, b, other, q, k = counted(p), batch(), batch() // 2, queries(), arange(N)
    return (p[other, k] <= p[b, q]) & (ids[b, q] == ids[other, k])


def of_two_tables(p):
    b, q, k = batch(), queries(), arange(N)
    return (p[b, k] <= p[b, q]) & (counted(p)[b, q] == (p > 99).cumsum(-1)[b, k])


def along_the_heads(p):
    ids, b, q, k = counted(p), arange(N)[:, None, None], queries(), arange(N)
    return (p[b, k] <= p[b, q]) & (ids[b, q] == ids[b, k])[:, None]


def changed_since(p):
    ids = counted(p := p.clone())
    return packed(p.neg_().view(N, N), ids)


TABLE = {
    SPANS: {
        "control": lambda p: packed(p),
        "a window": lambda p: packed(p, compare=lambda query, key: (key > query - 2) & (query + 1 >= key)),
        "the query on the left": lambda p: packed(p, compare=lambda query, key: ~(query - 1 < key + 1)),
        "a count": lambda p: same((p == 0).cumsum(-1)),
        "a count from 0": lambda p: same((p == 0).int().cumsum(1) - 1),
        "a count of written flags": lambda p: same(poked(p == 0).cumsum(1)),
        "the heads added to a selection": lambda p: where(equal(counted(p)), 0.0, -math.inf)[:, None],
    },
    IDS: {
        "any integers": lambda p: same(p),
        "booleans": lambda p: same(p > 2),
        "a sum of numbers that may be negative": lambda p: same((p - 3).cumsum(-1)),
        "a count along the batch": lambda p: same((p == 0).cumsum(0)),
        "a count that may wrap": lambda p: same((p == 0).cumsum(-1, dtype=torch.int8)),
        "a count that is made to wrap": lambda p: same((p == 0).cumsum(-1) + (2**63 - 2)),
        "a negated count": lambda p: same((p == 0).cumsum(-1) * -1),
        "a count of a written cast": lambda p: same(poked((p == 0).long()).sub_(1).view(N, N).cumsum(-1)),
        "keys in another order": lambda p: by_keys(p, arange(N).flip(0)),
        "keys that count down": lambda p: by_keys(p, arange(N) - arange(N) - arange(N) + 3),
        "keys from a start in the data": lambda p: by_keys(p, arange(N) + (p.min() - 2)),
        "a lookup of whole rows": lambda p: counted(p)[batch(), queries()] == counted(p)[:, None, None][arange(N)],
        "a lookup in each row": lambda p: counted(p)[batch(), queries()] == counted(p)[:, arange(N)[None, None]],
        "a written count, from 0": lambda p: same(poked(counted(p)) - 1),
        "keys from the end": lambda p: by_keys(p, arange(N) - 2),
        "another sequence for each key": lambda p: counted(p)[0, :, None] == counted(p)[arange(N), arange(N)],
    },
    (IDS[0], *DENSE): {"ids that vary by head, and not by sequence": equal},
    DENSE: {
        "different documents": lambda p: ~same(counted(p)),
        "float ids": lambda p: same(where(p == 2, math.nan, p)),
        "written ids": lambda p: same(poked(counted(p))),
        "a written comparison": lambda p: poked(equal(counted(p)))[:, None],
        "a number for each score": lambda p: (p[:, None] == p[:, :, None] + p[:, None])[:, None],
        "two sets of ids in no order": lambda p: same(p % 2) & same(p % 3),
        "a dense mask beside": lambda p: same(counted(p)) & (p > 0),
        "either of two": lambda p: same(counted(p)) | (arange(N) <= queries()),
        "steps of two": lambda p: packed(p, counted(p, starts=lambda steps: steps != 2)),
        "only falling positions restart": lambda p: packed(p, counted(p, starts=lambda steps: steps < 1)),
        "written starts": lambda p: packed(p, counted(p, starts=lambda steps: poked(steps != 1))),
        "written steps": lambda p: packed(p, counted(p, lambda p: poked(p.diff(prepend=p[:, :1])))),
        "steps to the next position": lambda p: packed(p, counted(p, lambda p: p.diff(append=p[:, -1:] + 1))),
        "steps along the batch": lambda p: packed(p, counted(p, lambda p: p.diff(dim=0, prepend=p[:1] - 1))),
        "second differences": lambda p: packed(p, counted(p, lambda p: p.diff(n=2, prepend=p[:, :2]))),
        "two more columns": lambda p: packed(p, counted(p, lambda p: p.diff(prepend=p[:, :2]))),
        "written positions of the keys": lambda p: packed(p, key=lambda p, b, k: poked(p[b, k])),
        "the heads added by a lookup": lambda p: equal(p)[arange(N).flip(0)[:, None]],
        "the batch taken for the heads": lambda p: same(p).view(1, N, N, N),
        "an axis of queries added": lambda p: (p > 2)[:, None],
        "the positions of another sequence": lambda p: packed(p, key=lambda p, b, k: p[b // 2, k]),
        "a count of positions that are not 1": lambda p: packed(p, counted(p, steps=lambda p: p)),
        "other positions": lambda p: packed(p, counted(p.flip(1))),
        "positions that have changed": changed_since,
        "narrow positions": lambda p: packed((p + 122).to(torch.int8)),
        "other positions for the keys": lambda p: packed(p, key=lambda p, b, k: p.flip(1)[b, k]),
        "the positions of other keys": lambda p: packed(p, key=lambda p, b, k: p[b, k.flip(0)]),
        "positions from the end": lambda p: packed(p, k=arange(N) - 2),
        "a multiple of a position": lambda p: packed(p, compare=lambda query, key: key * 2 <= query),
        "a multiple of an offset": lambda p: packed(p, compare=lambda query, key: key <= query.sub(1, alpha=2)),
        "a fractional offset": lambda p: packed(p, compare=lambda query, key: key <= query - 0.5),
        "unequal positions": lambda p: packed(p, compare=lambda query, key: key != query),
        "the keys of another sequence": of_two_sequences,
        "the keys' ids from another table": of_two_tables,
        "positions along the heads": along_the_heads,
    },
}
ALWAYS = ("a window", "any integers", "a count along the batch", "steps of two", "other positions")


@pytest.mark.parametrize(
    ("operands", "mask"), [case if case.id in ALWAYS else swept(*case.values, id=case.id) for case in cases(TABLE)]
)
def test_the_same_keys_are_seen(operands, mask):
    with launches() as seen:
        run(lambda m, q, k, v, p: sdpa(q, k, v, mask(p)), *torch.randn(3, N, N, N, N), POSITIONS)
    assert [tuple((each.rows, each.columns) for each in launch.spec.operands) for launch in seen] == [operands]


@pytest.mark.sweep
def test_there_may_be_no_keys():
    def attend(m, q, k, v, p):
        return sdpa(q, k[:, :, :0], v[:, :, :0], p[:, None, :, None] == p[:, None, None, :0])

    _, remarks, _ = run(attend, *torch.randn(3, N, N, N, N), POSITIONS)
    assert [remark.reason for remark in remarks] == ["SDPA, summarised mask"]
