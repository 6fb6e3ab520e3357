import copy
import os
import time

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

import fxfuse
from testbed.models import build, padded_batch
from tests.distributed import blocks
from tests.distributed.checks import ON_TORCH
from tests.distributed.ranks import Pool


def refused(mesh, model, *args):
    """The error of `shard`, which must have left the model as it was."""
    before, attributes = copy.deepcopy(model.state_dict()), [set(vars(module)) for module in model.modules()]
    with pytest.raises((ValueError, TypeError)) as caught:
        fxfuse.shard(model, mesh, args)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert attributes == [set(vars(module)) for module in model.modules()]
    return str(caught.value)


def small():
    return blocks.SPLIT["einsums"][0](), torch.randn(2, 3, blocks.WIDTH)


def uneven_heads(mesh):
    return refused(mesh, build("gpt2", layers=1))


def uneven_groups(mesh):
    def grouped(m, x):
        q, k, v = blocks.projected(m, x)
        return m.z(
            torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)
        )

    model = torch.nn.Sequential(blocks.Part(grouped, a=(8, 24), b=(8, 12), c=(8, 12), z=(24, 8)))
    return refused(mesh, model, torch.randn(2, 3, 8))


def bad_inputs_on_one_rank(mesh):
    model, x = small()
    return refused(mesh, model, x[..., mesh.get_local_rank() :])


def other_weights(mesh):
    torch.manual_seed(mesh.get_local_rank())
    return refused(mesh, *small())


def twice(mesh):
    model, x = small()
    return refused(mesh, fxfuse.shard(model, mesh, x), x)


def no_inputs(mesh):
    return refused(mesh, small()[0])


def no_mesh(mesh):
    return refused(mesh.get_group(), *small())


def two_dimensions(mesh):
    return refused(DeviceMesh("cpu", [[0, 1], [2, 3]]), *small())


@pytest.mark.parametrize(
    ("size", "case", "message"),
    [
        (3, uneven_heads, "transformer.h.0.attn has 4 attention heads, which cannot be divided among 3 ranks"),
        (2, uneven_groups, "0 has 3 key and value heads"),
        (2, bad_inputs_on_one_rank, "cannot trace Part on these inputs, at a "),
        (2, other_weights, "the model differs between ranks 0 and 1 in z.bias"),
        (2, twice, "the model is already sharded"),
        (2, no_inputs, "cannot make up inputs for Part"),
        (2, no_mesh, "mesh must be a DeviceMesh"),
        (4, two_dimensions, "mesh has 2 dimensions"),
    ],
)
def test_every_rank_gets_the_error_and_keeps_its_model(on_ranks, size, case, message):
    assert [error for error in on_ranks(size, case) if message not in error] == []


@torch.no_grad()
def call_on_meta(mesh):
    with torch.device("meta"):
        sharded, optimised = build("gpt2", layers=1), build("gpt2", layers=1)
    inputs = padded_batch(build("gpt2", layers=1))
    fxfuse.shard(sharded, mesh)
    fxfuse.optimize(optimised, **ON_TORCH)
    for call in (sharded, sharded.generate, optimised, optimised.generate):
        with pytest.raises(RuntimeError, match=r"transformer\.wte\.weight of GPT2LMHeadModel is still on the meta"):
            call(**inputs)
    with pytest.raises(RuntimeError, match=r"transformer\.h\.0\.mlp\.c_fc is still on the meta device"):
        sharded.transformer.h[0].mlp(torch.ones(1, 64))


def test_a_call_on_meta_weights_names_one(on_ranks):
    on_ranks(2, call_on_meta)


def outlive(mesh):
    model, x = small()
    fxfuse.shard(model, mesh, x)
    if mesh.get_local_rank() == 1:
        os._exit(1)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        model(x)
    return time.monotonic() - start


def test_when_a_rank_dies_the_others_fail_within_the_timeout():
    pool = Pool(2, timeout=30)
    try:
        assert pool.run(2, outlive, may_die={1})[0] < 30
    finally:
        pool.close()
