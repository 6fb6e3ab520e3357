import copy

import pytest
import torch

import fxfuse
from benchmarks.models import build, padded_batch
from fxfuse.accuracy import relative_error
from fxfuse.precision.quantised import is_freed
from fxfuse.sharding import files
from tests.distributed.checks import ON_TORCH, assert_same_outputs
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
        ("gpt2", "loaded", ON_TORCH, 3),  # the first linear keeps its precision
        pytest.param("llama", "kept", STRICT, 0, marks=sweep),
        pytest.param("llama", "loaded", STRICT, 6, marks=sweep),
        pytest.param("gpt2", "freed first", STRICT, 3, marks=sweep),
    ],
)
def test_int8_on_two_ranks_matches_int8_in_one_process(on_ranks, tmp_path, name, order, options, freed):
    build(name, layers=1).save_pretrained(tmp_path)
    assert on_ranks(2, in_int8, name, order, options, tmp_path) == [freed] * 2
