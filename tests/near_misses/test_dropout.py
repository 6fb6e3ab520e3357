"""Factors of the probabilities that look like a dropout's mask, which a kernel on a GPU draws anew from a seed."""

import pytest
import torch

from fxfuse.passes import dropout
from tests.near_misses.tables import N, Outcome, assert_outcome, calls, cases, copies, fused


def drawn(like):
    return torch.bernoulli(like > 0, 0.5)


def weighed(q, k, v, mask):
    return ((q @ k.mT).softmax(-1) * mask) @ v


TABLE = {
    Outcome(attention=1, left={"randint": 0}): {
        "a mask that is not random": lambda m, q, k, v: weighed(q, k, v, k > 0),
        "a mask of floats": lambda m, q, k, v: weighed(q, k, v, torch.bernoulli(k, 0.5)),
        "a mask that is read again": lambda m, q, k, v: (weighed(q, k, v, mask := drawn(k)), ~mask),
        "one mask for all heads": lambda m, q, k, v: weighed(q, k, v, drawn(k[0])),
    },
}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(dropout, "hashes_masks", lambda device: True)


def test_a_mask_that_only_the_probabilities_meet_is_drawn_anew():
    gm, _ = fused(lambda q, k, v: weighed(q, k, v, drawn(k)), (), copies(torch.randn(3, N, N, N)))
    assert (calls(gm)["randint"], calls(gm)["bernoulli"]) == (1, 0)


@pytest.mark.parametrize(("outcome", "function"), cases(TABLE))
def test_the_mask_is_the_one_that_torch_draws(outcome, function):
    assert_outcome(outcome, function)
