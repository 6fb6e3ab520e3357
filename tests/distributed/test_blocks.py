import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fxfuse
from fxfuse.sharding.planner import make_plan
from tests.distributed import blocks
from tests.distributed.blocks import SPLIT, WHOLE, WIDTH
from tests.distributed.checks import ON_TORCH, assert_same_gradients, assert_same_outputs, loss_of, own_part
from tests.distributed.ranks import watched


def split(mesh, name, options=None):
    whole = SPLIT[name][0]().eval()
    model = fxfuse.shard(copy.deepcopy(whole), mesh, (torch.randn(4, 4, WIDTH),))
    assert fxfuse.report(model).remarks == []
    assert sum(p.numel() for p in model.parameters()) < 0.7 * sum(p.numel() for p in whole.parameters())
    if options:
        with torch.no_grad():
            x = torch.randn(3, 5, WIDTH)
            assert_same_outputs(fxfuse.optimize(model, **options)(x), whole(x))
        assert {remark.kind for remark in fxfuse.report(model).remarks} == {"fused"}
        assert fxfuse.report(model).graphs == 1 or name == "branches on values"
        fxfuse.restore(model)
    ours = torch.randn(3, 5, WIDTH, requires_grad=True)
    theirs = ours.detach().requires_grad_()
    (output, ran), expected = watched(model, ours), whole(theirs)
    assert_same_outputs(output, expected)
    for each in (output, expected):
        loss_of(each).backward()
    assert_same_outputs(ours.grad, theirs.grad)
    assert_same_gradients(model, whole, lambda name, gradient: own_part(model, name, gradient, mesh))
    assert ran == {"all_reduce": SPLIT[name][1]}
    return getattr(model, "index", None)


@pytest.mark.parametrize("name", SPLIT)
def test_a_hand_written_block_is_split_and_stays_right_at_other_sizes(on_ranks, name):
    assert on_ranks(2, split, name)[0] in (None, blocks.HEADS)  # a number that only equals the head count stays


@pytest.mark.sweep
@pytest.mark.parametrize("name", SPLIT)
def test_it_is_also_split_on_four_ranks(on_ranks, name):
    on_ranks(4, split, name)


@pytest.mark.sweep
@pytest.mark.parametrize("name", SPLIT)
def test_it_is_also_fused(on_ranks, name):
    on_ranks(2, split, name, ON_TORCH)


@pytest.mark.oldest
@pytest.mark.parametrize("name", WHOLE)
def test_a_block_that_cannot_be_split_safely_stays_whole_with_a_remark(name):
    make, reason = WHOLE[name]
    plan = make_plan(make().eval(), 2, (torch.randn(4, 4, WIDTH),), {})
    assert (plan.splits, plan.projections, plan.attributes, plan.surroundings) == ({}, {}, {}, {})
    assert {(remark.kind, remark.rule) for remark in plan.remarks} == {("declined", "shard")}
    assert reason in plan.remarks[0].reason


def checkpointed(mesh):
    inner, x = SPLIT["learned bias"][0](), torch.randn(3, 5, WIDTH, requires_grad=True)
    whole = blocks.Part(lambda m, x: checkpoint(m.inner, x.sin(), use_reentrant=False), inner=inner)
    model = fxfuse.optimize(fxfuse.shard(copy.deepcopy(whole), mesh, x), **ON_TORCH)
    for each in (model, whole):
        loss_of(each(x)).backward()
    assert_same_gradients(model, whole, lambda name, gradient: own_part(model, name, gradient, mesh))
    report = fxfuse.report(model)
    return report.graphs, {remark.rule for remark in report.remarks if remark.kind == "fused"}


@pytest.mark.oldest
def test_a_split_block_is_fused_inside_an_activation_checkpoint(on_ranks):
    assert on_ranks(2, checkpointed)[0] == (1, {"projection", "attention"})


@torch.inference_mode()
def made_for_inference(mesh):
    whole, x = SPLIT["packed gate"][0](), torch.randn(2, WIDTH)
    assert_same_outputs(fxfuse.shard(copy.deepcopy(whole), mesh, x)(x), whole(x))


def test_a_model_that_was_built_in_inference_mode_is_split_too(on_ranks):
    on_ranks(2, made_for_inference)


@torch.no_grad()
def beside_a_whole_one(mesh):
    whole = torch.nn.Sequential(WHOLE["mixes heads"][0](), SPLIT["packed gate"][0]())
    x = torch.randn(2, 3, WIDTH)
    model = fxfuse.shard(copy.deepcopy(whole), mesh, x)
    assert_same_outputs(model(x), whole(x))
    return fxfuse.report(model).remarks, [part.z.weight.shape[1] for part in model]


def test_the_other_blocks_are_split_all_the_same(on_ranks):
    (remark,), widths = on_ranks(2, beside_a_whole_one)[1]
    assert (remark.module, widths) == ("0", [16, 16])
    assert remark.source.startswith(blocks.__file__)


def test_a_layer_that_no_traced_call_runs_gets_a_remark():
    layers = torch.nn.ModuleList([SPLIT["packed gate"][0]() for _ in range(2)])
    plan = make_plan(blocks.Part(lambda m, x: m.layers[0](x), layers=layers), 2, (torch.randn(2, WIDTH),), {})
    assert sorted(plan.projections) == ["layers.0.a", "layers.0.z"]
    assert [(remark.module, "no traced call" in remark.reason) for remark in plan.remarks] == [("layers.1", True)]


def test_a_cache_that_is_passed_in_and_returned_may_be_a_ranks_own():
    def step(m, x, keys, values):
        q, k, v = blocks.projected(m, x)
        k, v = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        return blocks.attend(m, q, k, v), k, v

    plan = make_plan(blocks.separate(step), 2, (torch.randn(2, 1, WIDTH), *torch.randn(2, 2, 4, 3, 4).clone()), {})
    assert (plan.remarks, sorted(plan.projections), plan.around("").cuts) == ([], ["a", "b", "c", "z"], [])


def test_a_cache_in_buffers_is_split_by_heads():
    def step(m, x):
        q, k, v = blocks.projected(m, x)
        m.k[:, :, 2:5], m.v[:, :, 2:5] = k, v
        return blocks.attend(m, q, m.k[:, :, :5], m.v[:, :, :5])

    model = blocks.separate(step, **{name: torch.nn.Buffer(torch.zeros(4, 4, 8, 4)) for name in "kv"})
    plan = make_plan(model, 2, (torch.randn(4, 3, WIDTH),), {})
    assert [plan.splits[name].local_shape for name in "kv"] == [(4, 2, 8, 4)] * 2
    assert not model.k.any()
