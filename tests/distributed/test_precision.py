import copy

import pytest
import torch

import fxfuse
from fxfuse.checkpoints import files
from fxfuse.runtime.accuracy import relative_error
from fxfuse.weights.quantised import is_freed, quantise
from testbed.models import build, padded_batch
from tests.distributed import blocks
from tests.distributed.checks import ON_TORCH, assert_same_outputs, loss_of
from tests.distributed.ranks import watched
from tests.distributed.test_checkpoints import on_meta
from tests.support import STRICT

sweep = pytest.mark.sweep


def quantised_on_arrival(mesh, whole, options, folder):
    model, freed_so_far = fxfuse.optimize(fxfuse.shard(on_meta(whole), mesh), **options), []
    plain = files.Files.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            files.Files, "read", lambda *a: freed_so_far.append(sum(map(is_freed, model.parameters()))) or plain(*a)
        )
        fxfuse.load(model, folder)
    assert set(freed_so_far) >= set(range(sum(map(is_freed, model.parameters()))))  # one by one
    return model


@torch.no_grad()
def in_int8(mesh, name, order, options, folder):
    whole, options = build(name, layers=1), options | {"precision": "int8", "keep_weights": order == "kept"}
    inputs = padded_batch(whole, 2, 5)
    if order == "loaded":
        model = quantised_on_arrival(mesh, whole, options, folder)
    elif order == "freed first":
        model = fxfuse.shard(fxfuse.optimize(copy.deepcopy(whole), **options), mesh)
    else:
        model = fxfuse.optimize(fxfuse.shard(copy.deepcopy(whole), mesh), **options)
    exact = whole(**inputs)
    (output, ran), expected = watched(model, **inputs), fxfuse.optimize(whole, **options | ON_TORCH)(**inputs)
    assert_same_outputs(output, expected)
    assert 1e-3 < relative_error(output.logits, exact.logits) < 3e-2
    assert ran["all_reduce"] == 2 and (options["kernels"] == "torch" or ran["matmul"] >= 4)
    if order == "loaded":
        with pytest.warns(UserWarning, match="their quantised values are saved"):
            fxfuse.save(model, folder / "rounded")
        assert_same_outputs(type(whole).from_pretrained(folder / "rounded")(**inputs), expected)
    return sum(map(is_freed, model.parameters()))


@pytest.mark.parametrize(
    ("name", "order", "options", "freed"),
    [
        pytest.param("gpt2", "loaded", ON_TORCH, 3, marks=sweep),  # the first linear keeps its precision
        pytest.param("llama", "kept", STRICT, 0, marks=sweep),
        pytest.param("llama", "loaded", STRICT, 6, marks=sweep),
        pytest.param("gpt2", "freed first", STRICT, 3, marks=sweep),
    ],
)
def test_int8_on_two_ranks_matches_int8_in_one_process(on_ranks, tmp_path, name, order, options, freed):
    build(name, layers=1).save_pretrained(tmp_path)
    assert on_ranks(2, in_int8, name, order, options, tmp_path) == [freed] * 2


def rounded_alike(mesh, folder):
    whole, x = blocks.SPLIT["packed gate"][0](), torch.randn(2, blocks.WIDTH)
    fxfuse.save(whole, folder / str(mesh.get_local_rank()))
    loaded = fxfuse.load(fxfuse.shard(copy.deepcopy(whole).to("meta"), mesh, x), folder / str(mesh.get_local_rank()))
    codes, scales = quantise(whole.z.weight, torch.int8, 0)
    for model in (fxfuse.shard(whole, mesh, x), loaded):
        ours = quantise(model.z.weight, torch.int8, 0)
        assert torch.equal(ours[0], codes.chunk(2, 1)[mesh.get_local_rank()]) and torch.equal(ours[1], scales)
    whole.z.weight.data /= 100
    assert quantise(whole.z.weight, torch.int8, 0)[0].abs().amax(1).tolist() == [127] * blocks.WIDTH


def test_a_part_has_the_scales_of_the_whole_weight_until_it_changes(on_ranks, tmp_path):
    on_ranks(2, rounded_alike, tmp_path)


def in_fp8(mesh, trains):
    whole = build("llama", layers=1)
    inputs, precision = padded_batch(whole, 2, 8), fxfuse.FP8Recipe() if trains else "fp8"
    model = fxfuse.optimize(fxfuse.shard(copy.deepcopy(whole), mesh), **ON_TORCH, precision=precision)
    with torch.set_grad_enabled(trains):
        logits, exact = model(**inputs).logits, whole(**inputs).logits
    errors = [relative_error(logits, exact)]
    if trains:
        for each in (logits, exact):
            loss_of(each).backward()
        errors.append(relative_error(*(each.model.embed_tokens.weight.grad for each in (model, whole))))
    return errors


@sweep
@pytest.mark.parametrize("trains", [False, True])
def test_fp8_on_two_ranks_stays_close_and_is_the_same_on_both(on_ranks, trains):
    first, second = on_ranks(2, in_fp8, trains)
    assert first == second
    assert 1e-3 < min(first) <= max(first) < 0.2
