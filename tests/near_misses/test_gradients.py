"""What may be respelled at inference, but would give other gradients."""

import pytest
import torch

from tests.near_misses.tables import Outcome, assert_outcome, cases


def scaled_under_no_grad(m, q, k, v):
    hidden = q * m.b
    with torch.no_grad():
        hidden.mul_(2)
    return hidden


def tied(m, q):
    """All rows have their maximum in every column."""
    return q[..., :1] + (m.b - m.b.detach())


TABLE = {
    Outcome(): {
        "a write under no_grad": scaled_under_no_grad,
        "a maximum among ties": lambda m, q, k, v: tied(m, q).max(-1).values,
        "a maximum among ties, subtracted": lambda m, q, k, v: ((s := tied(m, q)) - s.max(-1, True).values).exp(),
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(TABLE))
def test_the_gradients_are_the_same(outcome, function):
    assert_outcome(outcome, function, trains=True)
