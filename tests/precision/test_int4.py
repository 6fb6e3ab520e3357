"""`precision="int4"`."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.sharding.plan import Split
from fxfuse.sharding.rounding import part_of
from fxfuse.weights.quantised import Quantised, is_freed, quantise
from testbed.models import build, padded_batch
from tests.precision.support import Stack, factor_dtypes, kept, with_linear
from tests.support import STRICT, Block, assert_same, observe, swept

INT4 = STRICT | {"precision": "int4"}


def rounded(weight):
    """Each group of 128 gets 16 even steps over its range and zero. Its scale is rounded up to bf16."""
    groups = []
    for group in weight.detach().float().split(128, 1):
        low, high = group.amin(1, True).clamp(max=0), group.amax(1, True).clamp(min=0)
        scale = ((high / 15 - low / 15) * (1 + 2**-8)).bfloat16().float()
        zero = (-low / scale).round()
        groups.append((((group / scale).round() + zero).clamp(0, 15) - zero) * scale)
    return torch.cat(groups, 1).to(weight.dtype)


def by_hand(module, x):
    return F.linear(x, rounded(module.weight), module.bias)


def freed(weight, axis=0):
    return Quantised(*quantise(weight, torch.uint8, axis), axis, weight.dtype)


@pytest.mark.oldest
def test_the_kernels_do_the_promised_rounding_and_follow_a_changed_weight(watched):
    model = Stack(hidden=136)
    twin = with_linear(model, by_hand)
    fxfuse.optimize(model, **INT4)
    for rows in (3, 1):
        x = torch.randn(rows, 32)
        watched.launched.clear()
        assert_same(observe(model, x).output, twin(x).detach())
        for each in (model, twin):
            each.down.weight.data.mul_(-2)
    assert [weight for _, weight in factor_dtypes(watched)] == [torch.float32, torch.uint8, torch.uint8, torch.float32]
    assert len(watched.launched) == 4


def test_a_weight_is_off_by_half_a_step_at_most_and_keeps_its_zeros():
    weight = torch.randn(9, 264) * torch.logspace(-30, 30, 9)[:, None]
    weight[:, ::7], weight[2, :128], weight[3] = 0, 0, weight[3].abs()
    values = freed(weight).dequantised()
    for own, group in zip(values.split(128, 1), weight.split(128, 1), strict=True):
        step = (group.amax(1, True).clamp(min=0) - group.amin(1, True).clamp(max=0)) / 15
        assert ((own - group).abs() <= 0.505 * step).all()
    assert (values[weight == 0] == 0).all()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_group_that_is_not_finite_stays_so(value):
    weight = torch.randn(2, 256)
    weight[1, 130] = value
    assert freed(weight).dequantised().isfinite().view(4, 128).any(1).tolist() == [True, True, True, False]


def test_halves_and_input_major_weights_are_grouped_along_their_inputs():
    def block(m, x, rounding=lambda w: w):
        gate, up = F.linear(x @ m.a, rounding(m.packed)).chunk(2, -1)
        return ((F.silu(gate) * up) @ rounding(m.b.T).T @ m.odd) @ m.c

    model, x = Block(block, a=(8, 8), packed=(272, 8), b=(136, 12), odd=(12, 8), c=(8, 8)), torch.randn(8, 8)
    expected = block(model, x, rounded).detach()
    assert_same(observe(fxfuse.optimize(model, **INT4), x).output, expected)
    reasons = [remark.reason for remark in fxfuse.report(model).remarks]
    assert "it keeps its precision: its 12 inputs, or those that share a scale, are not a multiple of 8" in reasons


@pytest.mark.parametrize("name", ["gpt2", swept("llama"), swept("qwen3_moe")])
def test_freed_weights_give_what_their_restored_values_do(name):
    model = fxfuse.optimize(build(name, layers=1), keep_weights=False, **INT4 | {"kernels": "torch"})
    codes = {p.dim(): p.codes.dtype for p in model.parameters() if is_freed(p)}
    assert codes == {2: torch.uint8} | ({3: torch.int8} if name == "qwen3_moe" else {})
    fxfuse.optimize(model, keep_weights=False, **INT4)  # which leaves them as they are, and so does not warn
    ran = observe(model, **padded_batch(model))
    assert len(kept(fxfuse.report(model))) == 2 + (name == "qwen3_moe")
    with pytest.warns(UserWarning, match="quantised values"):
        fxfuse.restore(model)
    assert_same(ran.output, observe(model, **padded_batch(model)).output)


def test_a_gradient_passes_through_frozen_weights():
    model, x = Stack(hidden=136).requires_grad_(False), torch.randn(5, 32, requires_grad=True)
    expected = torch.autograd.grad(with_linear(model, by_hand)(x).square().sum(), x)
    assert_same(torch.autograd.grad(fxfuse.optimize(model, **INT4)(x).square().sum(), x), expected)
    assert sum(remark.reason.endswith("in int4") for remark in fxfuse.report(model).remarks) == 3


@pytest.mark.sweep
def test_a_freed_weight_that_torch_also_reads():
    model = fxfuse.optimize(Stack(), keep_weights=False, **INT4)
    observe(model, x := torch.randn(2, 32))
    twin = fxfuse.optimize(copy.deepcopy(model), keep_weights=False, disable="mlp", **INT4)
    assert is_freed(twin.up.weight)
    assert_same(observe(twin, x).output, observe(model, x).output)


@pytest.mark.parametrize(("axis", "bounds"), [(0, (0, 3, 6)), (1, (0, 128, 256)), (1, (0, 64, 256))])
def test_a_shard_keeps_its_codes_unless_it_cuts_a_group(axis, bounds):
    whole = freed(torch.randn(6, 256))
    split = Split((6, 256), axis, ((bounds[:2],), (bounds[1:],)))
    expected = split.take(whole.dequantised(), 1)
    assert torch.equal(part_of(whole, split, 1).dequantised(), rounded(expected) if bounds[1] == 64 else expected)
