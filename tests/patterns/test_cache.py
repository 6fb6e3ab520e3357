"""The write to a static cache, inside the attention that reads it."""

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.reports.remarks import UnfusedWarning
from tests.support import STRICT, Block, assert_same, check, observe

SLOTS = 40


def inputs(positions=(5,), slots=SLOTS, size=4):
    """q, the new k and v, the caches, and the positions."""
    new = [torch.randn(size, size, len(positions), size) for _ in range(3)]
    return [*new, *(torch.randn(size, size, slots, size) for _ in range(2)), torch.tensor(positions)]


def attend(q, keys, values, positions):
    seen = torch.arange(keys.shape[-2]) <= positions[:, None]
    return F.scaled_dot_product_attention(q, keys, values, seen)


def by_index_copy(self, q, k, v, keys, values, positions):
    keys.index_copy_(2, positions, k)
    values.index_copy_(-2, positions, v)
    return attend(q, keys, values, positions)


def by_assignment(self, q, k, v, keys, values, positions):
    keys[:, :, positions] = k
    values[..., positions, :] = v
    return attend(q, keys, values, positions)


@pytest.mark.parametrize("forward", [by_index_copy, by_assignment])
@pytest.mark.parametrize(
    ("positions", "kernels"),
    [((5,), {"attention": 1}), ((7, 39, 0), {"attention": 1}), (range(3, 38), {"heads": 2, "attention": 1})],
    ids=["one token", "a few in any order", "a prompt"],
)
def test_the_kernel_stores_keys_and_values(forward, positions, kernels):
    ran = check(Block(forward), *inputs(positions))
    assert ran.kernels == kernels
    assert not {"index_copy_", "index_put_"} & set(ran.work)
    assert "key and value write, inside the attention" in ran.reasons("fused")


def test_an_assignment_counts_negative_positions_from_the_end():
    assert check(Block(by_assignment), *inputs((-1, 3))).kernels == {"attention": 1}


@pytest.mark.parametrize("kernels", ["triton", "torch"])
def test_a_cache_that_is_a_view_is_written_under_inductor(kernels):
    def forward(self, q, k, v, both, positions):
        return by_index_copy(self, q, k, v, both[0], both[1], positions)

    *new, keys, values, positions = inputs()
    options = {"compiler": "inductor", "kernels": kernels}
    ran = check(Block(forward), *new, torch.stack([keys, values]), positions, options=options)
    assert ran.kernels == ({"attention": 1} if kernels == "triton" else {})


def other_positions(self, q, k, v, keys, values, positions):
    return attend(q, keys.index_copy_(2, positions, k), values.index_copy_(2, positions + 1, v), positions)


def other_axis(self, q, k, v, keys, values, positions):
    return attend(q, keys.index_copy_(1, positions, k), values.index_copy_(1, positions, v), positions)


def read_between(self, q, k, v, keys, values, positions):
    keys.index_copy_(2, positions, k)
    values.index_copy_(2, positions, v)
    return attend(q * keys.mean(), keys, values, positions)


def one_cache(self, q, k, v, keys, values, positions):
    return attend(q, keys.index_copy_(2, positions, k), keys.view(keys.shape).index_copy_(2, positions, v), positions)


def accumulates(self, q, k, v, keys, values, positions):
    everything = torch.arange(4)
    for cache, new in ((keys, k), (values, v)):
        cache.index_put_((everything[:, None, None], everything[:, None], positions), new, accumulate=True)
    return attend(q, keys, values, positions)


@pytest.mark.parametrize(
    ("forward", "positions", "reason"),
    [
        (other_positions, (0, 1, 2), "not written at one list of positions"),
        (other_axis, (3, 1, 2, 0), "does not run along the length"),
        (read_between, (3, 1, 2, 0), "comes between its steps"),
        (one_cache, (3, 1, 2, 0), ""),
        (accumulates, (3, 1, 2, 0), ""),
    ],
)
def test_a_near_miss_leaves_the_write_to_torch(forward, positions, reason):
    ran = check(Block(forward), *inputs(positions, slots=4))
    assert ran.work.get("index_copy_", 0) + ran.work.get("index_put_", 0) == 2
    assert ran.kernels == {"attention": 1}
    assert reason in ran.reasons("declined")


def test_a_read_before_and_after_the_write_sees_what_it_saw():
    def forward(self, q, k, v, keys, values, positions):
        before = keys.sum()
        return by_index_copy(self, q, k, v, keys, values, positions), before, keys.sum(), values

    assert "index_copy_" not in check(Block(forward), *inputs()).work


@pytest.mark.parametrize("position", [SLOTS, -1])
def test_a_position_outside_the_cache_raises_as_in_torch(position):
    model = fxfuse.optimize(Block(by_index_copy), **STRICT)
    with torch.no_grad(), pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        model(*inputs((position,)))


def test_inputs_that_overlap_in_a_later_call_run_unfused():
    def overlapping():
        torch.manual_seed(1)
        _, k, v, keys, values, positions = inputs()
        return [keys[:, :, 5:6].detach(), k, v, keys, values, positions]

    first = overlapping()
    first[0] = torch.randn(4, 4, SLOTS, 4)[:, :, 5:6].detach()
    model = fxfuse.optimize(Block(by_index_copy), **STRICT)
    assert observe(model, *first).kernels == {"attention": 1}
    with pytest.warns(UnfusedWarning, match="its inputs share memory"):
        ran = observe(model, *overlapping())
    assert_same(ran.output, by_index_copy(None, *overlapping()))
    assert not ran.kernels


def test_the_rule_can_be_disabled():
    ran = check(Block(by_index_copy), *inputs(), options={"disable": ["cache"]})
    assert (ran.kernels, ran.work["index_copy_"]) == ({"attention": 1}, 2)
