import copy

import peft
import pytest
import torch

import fxfuse
from testbed.models import build, padded_batch
from tests.distributed import blocks
from tests.distributed.checks import assert_same_gradients, assert_same_outputs, loss_of, own_part
from tests.distributed.ranks import watched
from tests.support import STRICT

sweep = pytest.mark.sweep


def adapted(model, **settings):
    torch.manual_seed(1)
    is_gpt2 = "GPT2" in type(model).__name__
    settings = {
        "r": 4,
        "target_modules": "all-linear",
        "init_lora_weights": False,
        "fan_in_fan_out": is_gpt2,
    } | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()


def lora(mesh, name, order, options, folder):
    whole, base = adapted(build(name, layers=1)), build(name, layers=1)
    if order == "before":
        model = fxfuse.shard(adapted(base), mesh)
    elif order == "after":
        model = adapted(fxfuse.shard(base, mesh))
    else:
        whole.save_pretrained(own := folder / str(mesh.get_local_rank()))
        model = peft.PeftModel.from_pretrained(fxfuse.shard(base, mesh), own, is_trainable=True).eval()
    assert fxfuse.report(model).remarks == []
    inputs = padded_batch(whole, 2, 5)
    if options:
        fxfuse.optimize(model, **options)
    (output, ran), expected = watched(model, **inputs), whole(**inputs)
    assert_same_outputs(output, expected)
    assert ran["all_reduce"] == 4  # the adapter of a last linear has a narrow one of its own
    assert bool(ran["attention"] and ran["matmul"]) == bool(options)
    for each in (output, expected):
        loss_of(each).backward()
    assert_same_gradients(model, whole, lambda name, gradient: own_part(model, name, gradient, mesh))

    fxfuse.save(fxfuse.restore(model), folder / "saved")
    with torch.no_grad():
        assert_same_outputs(peft.PeftModel.from_pretrained(build(name, layers=1), folder / "saved")(**inputs), expected)
        assert_same_outputs(model.merge_and_unload()(**inputs), expected)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "size", "order", "options"),
    [
        ("gpt2", 2, "after", None),
        pytest.param("llama", 2, "before", None, marks=sweep),
        pytest.param("llama", 4, "after", None, marks=sweep),
        pytest.param("llama", 2, "loaded", None, marks=sweep),
        pytest.param("gpt2", 2, "before", STRICT, marks=sweep),
        pytest.param("llama", 2, "after", STRICT, marks=sweep),
    ],
)
def test_lora_matches_in_outputs_and_gradients_and_is_saved_whole(on_ranks, tmp_path, name, size, order, options):
    on_ranks(size, lora, name, order, options, tmp_path)


def other_adapters(mesh):
    model = fxfuse.shard(blocks.SPLIT["packed gate"][0](), mesh, torch.randn(2, blocks.WIDTH))
    with pytest.raises(ValueError, match="needs the whole weight of z, which is split"):
        adapted(copy.deepcopy(model), target_modules=["z"], use_dora=True)
    with pytest.raises(ValueError, match="a Part cannot wrap z, which is split among ranks"):
        model.z = blocks.Part(lambda m, x: m.base(x) + m.side(x), base=model.z, side=(16, 16))


def test_an_adapter_that_would_be_wrong_on_a_split_linear_is_an_error(on_ranks):
    on_ranks(2, other_adapters)
