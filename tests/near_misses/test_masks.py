"""What looks like a mask that is a bound on the key's index. Each is fused, and read as it stands."""

import math

import pytest
import torch
from torch import arange, where
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.near_misses.tables import (
    N,
    Outcome,
    assert_outcome,
    cases,
    mixed,
    poked,
    run,
)


def keys():
    return arange(N)


def queries():
    return arange(N)[:, None]


def causal():
    return keys() <= queries()


def added(seen):
    return where(seen, 0.0, -math.inf)


def hiding(q, k, v, hidden):
    return mixed((q @ k.mT).masked_fill(hidden, -math.inf), v)


TABLE = {
    Outcome(attention=1): {
        "control": lambda m, q, k, v: sdpa(q, k, v, causal()),
        "a mask on folded scores": lambda m, q, k, v: mixed(
            ((q @ k.mT).view(2, 2, N, N) * 2).view(N, N, N) + added(v < 1), v
        ),
        "a written comparison": lambda m, q, k, v: sdpa(q, k, v, poked(causal())),
        "a written condition": lambda m, q, k, v: sdpa(q, k, v, added(poked(causal()))),
        "a copy of a written selection": lambda m, q, k, v: sdpa(q, k, v, poked(added(causal())).clone()),
        "a written copy of a selection": lambda m, q, k, v: sdpa(q, k, v, poked(added(causal()).clone()).clone()),
        "a copy of a written triangle": lambda m, q, k, v: sdpa(
            q, k, v, poked(torch.full((N, N), -math.inf).triu(1)).clone()
        ),
        "written indices": lambda m, q, k, v: sdpa(q, k, v, poked(keys()) <= queries()),
        "one flag for each query": lambda m, q, k, v: sdpa(q, k, v, added(v[..., :1] > 0).clone() + 1),
        "a literal added": lambda m, q, k, v: mixed(q @ k.mT + 1, v),
        "a triangle of zeros": lambda m, q, k, v: hiding(q, k, v, torch.zeros(N, N, dtype=torch.bool).tril()),
        "a triangle of one row": lambda m, q, k, v: sdpa(q, k, v, torch.ones(1, N, dtype=torch.bool).tril()),
        "a triangle of data": lambda m, q, k, v: sdpa(q, k, v, (v > 0).tril()),
        "a multiple on the left": lambda m, q, k, v: sdpa(q, k, v, keys() * 2 <= queries()),
        "a multiple on the right": lambda m, q, k, v: sdpa(q, k, v, queries() >= keys() * 2),
        "a multiple in a sum, first": lambda m, q, k, v: sdpa(q, k, v, keys() * 2 + keys() <= queries()),
        "a multiple in a sum, second": lambda m, q, k, v: sdpa(q, k, v, keys() + keys() * 2 <= queries()),
        "an offset from the data": lambda m, q, k, v: sdpa(q, k, v, keys() + (v.sum() < 99).long() <= queries()),
        "an offset from the data, on the right": lambda m, q, k, v: sdpa(
            q, k, v, keys() <= queries() + (v.sum() < 99).long()
        ),
        "one bound for all queries": lambda m, q, k, v: sdpa(q, k, v, keys()[None] <= 0),
        "a fractional bound": lambda m, q, k, v: sdpa(q, k, v, keys() < 1.5),
        "a fractional bound from the data": lambda m, q, k, v: sdpa(q, k, v, arange(4.0) < v[..., :1].abs() + 1),
    },
    Outcome(attention=1, said="written-out attention, mask or bias"): {
        "booleans added": lambda m, q, k, v: mixed(q @ k.mT + (v > 0), v),
        "one mask added twice": lambda m, q, k, v: mixed(q @ k.mT + (mask := added(causal())) + mask, v),
        "one number added": lambda m, q, k, v: mixed(q @ k.mT + v.sum(), v),
        "a mask of one key": lambda m, q, k, v: mixed(q @ k[:, :1].mT + v[..., :1], v[:, :1]),
    },
    Outcome(attention=1, said="SDPA, summarised mask"): {
        "indices from floats": lambda m, q, k, v: sdpa(q, k, v, arange(0.0, 4.0, dtype=torch.int64) <= queries()),
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(TABLE))
def test_the_same_keys_are_seen(outcome, function):
    assert_outcome(outcome, function)


@pytest.mark.sweep
def test_an_offset_that_is_a_dynamic_size():
    def attend(m, q, k, v):
        return sdpa(q, k, v, arange(k.shape[1]) <= arange(q.shape[1])[:, None] + (q.shape[0] - 3))

    assert_outcome(Outcome(attention=1, said="SDPA, mask as a predicate"), attend, static=False)


def test_an_attention_with_no_mask_beside_one_with_padding():
    def attend(m, x, real):
        q = torch.nn.functional.linear(x, m.w).view(N, N, 2, 2).transpose(1, 2)
        return sdpa(q * 2, q, q), sdpa(q * 2, q, q, real[:, None, None])

    assert run(attend, torch.randn(N, N, N), torch.ones(N, N, dtype=torch.bool).tril())[0]["attention"] == 2
