"""The counters of a static cache, which are read before the first layer and advanced after the last."""

import copy

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.reports.remarks import UnfusedWarning
from tests.support import STRICT, Block, assert_same, check, observe

SLOTS = 12


def inputs(tokens=1, filled=(5, 2, 7)):
    """x, and each layer's keys, values and counter."""
    layers = [[torch.randn(2, 2, SLOTS, 4), torch.randn(2, 2, SLOTS, 4), torch.tensor(n)] for n in filled]
    return torch.randn(2, 2, tokens, 4), layers


def attend(x, keys, values, positions):
    return F.scaled_dot_product_attention(x, keys.index_copy_(2, positions, x), values.index_copy_(2, positions, x))


def decoder(self, x, layers):
    for keys, values, counter in layers:
        positions = torch.arange(x.shape[2]) + counter
        counter.add_(x.shape[2])
        x = attend(x, keys, values, positions)
    return x


@pytest.mark.parametrize(("tokens", "work"), [(1, {}), (3, {"arange": 1, "_foreach_add": 1})])
def test_unequal_counters_advance_in_one_op(tokens, work):
    ran = check(Block(decoder), *inputs(tokens))
    assert ran.kernels == {"attention": 3}
    assert ran.work == {"_foreach_add_": 1, **work}


@pytest.mark.sweep
def test_steps_of_any_length_follow_each_other_under_inductor():
    model = fxfuse.optimize(Block(decoder), **STRICT | {"compiler": "inductor"})
    _, ours = inputs(filled=(3, 0, 1))
    theirs = copy.deepcopy(ours)
    for tokens in (2, 3, 1, 1):
        x = torch.randn(2, 2, tokens, 4)
        ran = observe(model, x, ours)
        assert_same((ran.output, ours), (decoder(None, x, theirs), theirs))
        assert ran.kernels == {"attention": 3}


def reads_afterwards(self, x, layers):
    for layer in layers:
        x = decoder(self, x, [layer]) * layer[2]
    return x


def reads_a_view_afterwards(self, x, layers):
    views = [counter[None] for *_, counter in layers]
    return decoder(self, x, layers) * torch.cat(views).sum()


def advances_twice(self, x, layers):
    return decoder(self, decoder(self, x, layers), layers)


def advances_first(self, x, layers):
    for keys, values, counter in layers:
        counter.add_(1)
        x = attend(x, keys, values, torch.arange(1) + counter)
    return x


def advances_unevenly(self, x, layers):
    for step, (keys, values, counter) in enumerate(layers):
        x = attend(x, keys, values, torch.arange(1) + counter)
        counter.add_(step + 1)
    return x


def scales_the_step(self, x, layers):
    for keys, values, counter in layers:
        x = attend(x, keys, values, torch.arange(1) + counter)
        counter.add_(1, alpha=2)
    return x


@pytest.mark.parametrize(
    "forward",
    [reads_afterwards, reads_a_view_afterwards, advances_twice, advances_first, advances_unevenly, scales_the_step],
)
def test_a_near_miss_keeps_its_updates(forward):
    ran = check(Block(forward), *inputs())
    assert ran.kernels["attention"] >= 3
    assert "_foreach_add_" not in ran.work


@pytest.mark.parametrize(
    "place",
    [
        lambda counter: counter + torch.arange(1),
        lambda counter: torch.arange(1, 2) + counter,
        lambda counter: torch.arange(1).add_(2) + counter,
        lambda counter: (torch.arange(1) + counter).view(1).add_(1),
        lambda counter: torch.add(torch.arange(1), counter, alpha=0),
    ],
    ids=["counter first", "from one", "moved offsets", "moved positions", "scaled"],
)
def test_positions_keep_their_values_and_their_own_memory(place):
    def forward(self, x, layers):
        places = []
        for keys, values, counter in layers:
            places.append(place(counter))
            counter.add_(1)
            x = attend(x, keys, values, places[-1])
        return x, places

    ran = check(Block(forward), *inputs())
    assert (ran.kernels, ran.work["_foreach_add_"]) == ({"attention": 3}, 1)


def overlapping(share):
    torch.manual_seed(1)
    x, layers = inputs()
    layers[1][2] = share(layers[0][2])
    return x, layers


@pytest.mark.parametrize("share", [lambda counter: counter, torch.Tensor.detach], ids=["one tensor", "one storage"])
def test_layers_that_share_a_counter_see_each_others_updates(share):
    ours, theirs = overlapping(share), overlapping(share)
    ran = observe(fxfuse.optimize(Block(decoder), **STRICT), *ours)
    assert_same((ran.output, ours), (decoder(None, *theirs), theirs))
    assert ran.kernels == {"attention": 3}


def test_counters_that_overlap_in_a_later_call_run_unfused():
    model = fxfuse.optimize(Block(decoder), **STRICT)
    assert observe(model, *inputs()).kernels == {"attention": 3}
    ours, theirs = overlapping(torch.Tensor.detach), overlapping(torch.Tensor.detach)
    with pytest.warns(UnfusedWarning, match="its inputs share memory"):
        ran = observe(model, *ours)
    assert_same((ran.output, ours), (decoder(None, *theirs), theirs))
