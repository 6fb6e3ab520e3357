import copy
import pickle

import pytest
import torch

import fxfuse
from fxfuse.runtime.accuracy import compare, in_fp32
from testbed.models import build, padded_batch
from tests.distributed.checks import (
    ON_TORCH,
    assert_same_gradients,
    assert_same_outputs,
    loss_of,
    own_part,
    share_of_layers,
)
from tests.distributed.ranks import watched
from tests.support import STRICT

sweep = pytest.mark.sweep
# For one layer. CLIP has two towers, and GPT-J and NeoX a parallel block.
ALL_REDUCES = {"gpt2": 2, "gptj": 1, "clip": 4, "bert": 2, "llama": 2, "neox": 1, "qwen3": 2}


def pair(name, mesh, **settings):
    whole = build(name, **{"layers": 1} | settings)
    return fxfuse.shard(copy.deepcopy(whole), mesh), whole


@torch.no_grad()
def fused(mesh, name, layers, options):
    model, whole = pair(name, mesh, layers=layers)
    inputs, size = padded_batch(whole, 2, 5), mesh.size()
    fxfuse.optimize(model, **options)(**inputs)
    output, ran = watched(model, **inputs)
    assert_same_outputs(output, whole(**inputs))
    towers = 2 if name == "clip" else 1
    assert (ran["all_reduce"], ran["attention"]) == (ALL_REDUCES[name] * layers, towers * layers)
    assert ran["matmul"] >= towers * layers * (2 if name == "gptj" else 3)
    assert set(ran) <= {"all_reduce", "attention", "matmul", "row", "merge", "heads"}, ran
    report = fxfuse.report(model)
    assert (report.graphs, {remark.kind for remark in report.remarks}) == (1, {"fused"})
    # Norms and the last biases stay whole, and two of four ranks hold each of Llama's key and value heads.
    assert 1 / size <= share_of_layers(model, whole) <= 1 / size + (0.04 if (name, size) == ("llama", 4) else 0.015)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        pytest.param(name, size, marks=() if (name, size) == ("gptj", 2) else sweep)
        for name in ("gpt2", "gptj", "clip", "bert", "llama", "neox")
        for size in (2, 4)
    ],
)
def test_a_sharded_model_matches_the_whole_one_on_generated_kernels(on_ranks, name, size):
    on_ranks(size, fused, name, 1, STRICT)


@sweep
@pytest.mark.parametrize("name", ["gpt2", "gptj"])
def test_two_layers_match_under_inductor(on_ranks, name):
    on_ranks(2, fused, name, 2, STRICT | {"compiler": "inductor"})


def unfused(mesh, name, attention):
    model, whole = pair(name, mesh, attention=attention)
    inputs = padded_batch(whole, 3, 7)
    output, forward = watched(model, **inputs)
    expected = whole(**inputs)
    assert_same_outputs(output, expected)
    assert forward == {"all_reduce": ALL_REDUCES[name]}
    assert fxfuse.report(model).remarks == []
    _, backward = watched(loss_of(output).backward)
    loss_of(expected).backward()
    assert_same_gradients(model, whole, lambda name, gradient: own_part(model, name, gradient, mesh))
    return backward["all_reduce"]


@pytest.mark.parametrize(
    ("name", "size", "attention", "in_backward"),
    [
        pytest.param("gpt2", 2, "sdpa", 2, marks=sweep),
        pytest.param("gptj", 2, "eager", 1, marks=pytest.mark.oldest),
        pytest.param("bert", 2, "sdpa", 2, marks=sweep),
        pytest.param("clip", 2, "eager", 4, marks=sweep),
        pytest.param("neox", 2, "eager", 2, marks=sweep),
        # also for the norms of q and k, and for k and v, which two ranks hold
        pytest.param("qwen3", 4, "sdpa", 6, marks=sweep),
        pytest.param("gptj", 4, "eager", 1, marks=sweep),
        pytest.param("llama", 2, "eager", 2, marks=sweep),
    ],
)
def test_outputs_and_gradients_match_without_the_compiler(on_ranks, name, size, attention, in_backward):
    assert on_ranks(size, unfused, name, attention) == [in_backward] * size


def trained(mesh, name, options):
    model, whole = pair(name, mesh)
    inputs = padded_batch(whole, 2, 5)
    fxfuse.optimize(model, **options)
    (output, forward), expected = watched(model, **inputs), whole(**inputs)
    assert_same_outputs(output, expected)
    _, backward = watched(loss_of(output).backward)
    loss_of(expected).backward()
    assert_same_gradients(model, whole, lambda name, gradient: own_part(model, name, gradient, mesh))
    report = fxfuse.report(model)
    assert (report.graphs, {remark.kind for remark in report.remarks}) == (1, {"fused"}), report
    assert (forward["all_reduce"], forward["attention"]) == (ALL_REDUCES[name], 1)
    assert backward["matmul"], backward
    return backward["all_reduce"]


@sweep
@pytest.mark.parametrize(
    ("name", "size", "compiler", "in_backward"),
    [("gptj", 2, "eager", 1), ("qwen3", 4, "eager", 6), ("bert", 2, "inductor", 2)],
)
def test_gradients_match_on_generated_kernels(on_ranks, name, size, compiler, in_backward):
    assert on_ranks(size, trained, name, STRICT | {"compiler": compiler}) == [in_backward] * size


def with_dropout(mesh):
    torch.manual_seed(0)
    model = build("gpt2", layers=1).train()
    inputs = padded_batch(model, 2, 5)
    torch.manual_seed(mesh.get_local_rank())
    return fxfuse.shard(model, mesh)(**inputs, labels=inputs["input_ids"]).loss.item()


def test_ranks_that_were_seeded_apart_drop_out_alike(on_ranks):
    assert len(set(on_ranks(2, with_dropout))) == 1


def generate(mesh, name, options):
    model, whole = pair(name, mesh)
    inputs, settings = padded_batch(whole, 2, 5), {"max_new_tokens": 4, "min_new_tokens": 4}
    expected = whole.generate(**inputs, **settings, return_dict_in_generate=True)
    plain = model.generate(**inputs, **settings, return_dict_in_generate=True)
    assert torch.equal(plain.sequences, expected.sequences)
    ours, theirs = (next(v for v in each.values() if hasattr(v, "layers")).layers[0].keys for each in (plain, expected))
    heads = max(theirs.shape[1] // mesh.size(), 1)
    first = mesh.get_local_rank() * theirs.shape[1] // mesh.size()
    torch.testing.assert_close(ours, theirs[:, first : first + heads])

    fxfuse.optimize(model, **options)
    assert torch.equal(model.generate(**inputs, **settings), expected.sequences)
    assert model.generate.caches.idle.cache.layers[0].keys.shape[1] == heads
    assert {remark.kind for remark in fxfuse.report(model).remarks} == {"fused"}
    assert "cache" in {remark.rule for remark in fxfuse.report(model).remarks}

    torch.manual_seed(mesh.get_local_rank())
    sampled = model.generate(**inputs, **settings, do_sample=True)
    torch.manual_seed(0)
    assert torch.equal(sampled, whole.generate(**inputs, **settings, do_sample=True))

    fxfuse.restore(model)
    for other in (settings | {"num_beams": 2}, settings | {"cache_implementation": "static"}):
        assert torch.equal(model.generate(**inputs, **other), whole.generate(**inputs, **other))


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        pytest.param("gpt2", 2, ON_TORCH, marks=sweep),
        pytest.param("llama", 4, STRICT, marks=sweep),
        pytest.param("gptj", 2, STRICT, marks=sweep),
        pytest.param("neox", 2, STRICT, marks=sweep),
    ],
)
def test_generate_gives_the_same_tokens_on_a_cache_of_the_ranks_own_heads(on_ranks, name, size, options):
    on_ranks(size, generate, name, options)


@torch.no_grad()
def one_rank_fused(mesh):
    whole = build("gptj", layers=1)
    model, inputs = copy.deepcopy(whole), padded_batch(whole, 2, 5)
    if mesh.get_local_rank() == 0:
        fxfuse.optimize(model, **ON_TORCH)(**inputs)
    fxfuse.shard(model, mesh)
    assert_same_outputs(model(**inputs), whole(**inputs))
    assert torch.equal(model.generate(**inputs, max_new_tokens=3), whole.generate(**inputs, max_new_tokens=3))
    return fxfuse.report(model).graphs > 0


@sweep
def test_ranks_stay_in_step_when_only_one_compiles(on_ranks):
    assert on_ranks(2, one_rank_fused) == [True, False]


@torch.no_grad()
def copies_and_hooks(mesh):
    model, whole = pair("gptj", mesh)
    inputs, seen = padded_batch(whole, 2, 5), []
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_outputs(twin(**inputs), whole(**inputs))
    for each in (model, whole):
        each.transformer.h[0].attn.register_forward_hook(lambda module, args, output: seen.append(output[0]))
    output, ran = watched(model, **inputs)
    assert_same_outputs(output, whole(**inputs))
    assert_same_outputs(*seen)
    return ran


def test_copies_stay_sharded_and_a_hook_inside_a_parallel_block_sees_the_whole_sum(on_ranks):
    assert on_ranks(2, copies_and_hooks) == [{"all_reduce": 2}] * 2


@torch.no_grad()
def in_half_precision(mesh, name):
    whole = build(name).bfloat16()
    model, inputs = fxfuse.shard(copy.deepcopy(whole), mesh), padded_batch(whole) | {"use_cache": False}
    (comparison,) = compare(model(**inputs), whole(**inputs), in_fp32(whole, (), inputs))
    assert comparison.passed, comparison


@sweep
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_bfloat16_stays_within_twice_the_whole_models_error(on_ranks, name):
    on_ranks(4, in_half_precision, name)
