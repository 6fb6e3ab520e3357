"""What looks like the counters of a static cache, or like the positions that come from them."""

import pytest
import torch
from torch import arange
from torch.nn.functional import linear

from tests.near_misses.tables import N, Outcome, assert_outcome, cases, poked

APART, BATCHED = {"add_": 2, "_foreach_add_": 0}, {"add_": 0, "_foreach_add_": 1}


def layers(place=lambda counter: arange(N) + counter, advance=lambda counter: counter.add_(1), own=lambda given: given):
    """Two layers, whose kernels read the positions."""

    def function(m, x, *counters):
        for counter in map(own, counters):
            positions = place(counter)
            advance(counter)
            x = linear(x, m.w) * positions
        return x

    return function


def second_offsets_written(m, x, first, second):
    return layers(lambda counter: (poked(arange(N)) if counter is second else arange(N)) + counter)(m, x, first, second)


def one_tensor_as_the_step(m, x, first, second):
    step = arange(3)[2]
    return layers(advance=lambda counter: counter.add_(step))(m, x, first, second), step.mul_(2)


def counters_returned(m, x, first, second):
    return linear(linear(x, m.w), m.w), first.add_(1), second.add_(1)


TABLE = {
    Outcome(matmul=2, left=BATCHED | {"add": 0}): {
        "control": layers(),
    },
    Outcome(matmul=2, left=BATCHED): {
        "offsets subtracted": layers(lambda counter: counter - arange(N)),
        "a number for the offsets": layers(lambda counter: counter + 1),
        "positions that are written": layers(lambda counter: poked(arange(N) + counter)),
        "offsets that are written": second_offsets_written,
        "offsets that wrap around": layers(lambda counter: arange(1, dtype=torch.uint8) + counter),
    },
    Outcome(matmul=2, left=APART): {
        "counters returned": counters_returned,
        "one tensor as the step of both": one_tensor_as_the_step,
        "a tensor as the step": layers(advance=lambda counter: counter.add_(arange(3)[2])),
    },
}
COUNTERS = {
    "with an axis": (layers(), torch.tensor([5])),
    "views of inputs": (layers(own=lambda given: given[0]), torch.tensor([5])),
    "int32": (layers(), torch.tensor(5, dtype=torch.int32)),
}


@pytest.mark.parametrize(("outcome", "function"), cases(TABLE))
def test_it_keeps_its_meaning(outcome, function):
    assert_outcome(outcome, function, torch.randn(N, N), torch.tensor(5), torch.tensor(300))


@pytest.mark.parametrize("name", COUNTERS)
def test_other_counters_advance_where_they_did(name):
    function, counter = COUNTERS[name]
    assert_outcome(Outcome(matmul=2, left=APART), function, torch.randn(N, N), counter, counter * 2)


def test_a_counter_that_goes_down_is_left_out():
    def function(m, x, first, second, third):
        third.sub_(1)
        return layers()(m, x, first, second)

    counters = map(torch.tensor, (5, 6, 7))
    assert_outcome(Outcome(matmul=2, left=BATCHED | {"sub_": 1}), function, torch.randn(N, N), *counters)
