import copy
import importlib
import sys

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import fxfuse
from fxfuse.sharding import whole_state
from testbed.models import build, padded_batch
from tests.distributed import blocks
from tests.distributed.checks import assert_same_outputs, own_part
from tests.distributed.test_adapters import adapted
from tests.distributed.test_checkpoints import assert_equal, tensors_in
from tests.distributed.test_clipping import Mlp


def saved(mesh, name, folder):
    whole, is_first = build(name, layers=1), mesh.get_local_rank() == 0
    model = fxfuse.shard(copy.deepcopy(whole), mesh)
    model.save_pretrained(folder / "plain")
    assert_equal(type(whole).from_pretrained(folder / "plain").state_dict(), whole.state_dict())
    copies = {name: tensor.clone() for name, tensor in model.state_dict().items() if "lm_head" not in name}
    model.save_pretrained(folder / "given", is_main_process=is_first, state_dict=copies, max_shard_size="50KB")
    assert_equal(tensors_in(folder / "given"), {n: t for n, t in whole.state_dict().items() if n in copies})
    assert_equal(model.state_dict(), {n: own_part(model, n, t, mesh) for n, t in whole.state_dict().items()})

    if is_first:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(whole_state, "RENDEZVOUS_SECONDS", 0.1)
            with pytest.raises(RuntimeError, match=r"split this model among .* on every rank"):
                model.save_pretrained(folder / "alone")
        assert not (folder / "alone").exists()
        model.save_pretrained(folder / "whole", state_dict=whole.state_dict())
    dist.barrier(mesh.get_group())

    model, whole, inputs = adapted(model), adapted(whole), padded_batch(whole)
    model.save_pretrained(folder / "adapter")
    again = peft.PeftModel.from_pretrained(build(name, layers=1), folder / "adapter")
    assert_same_outputs(again(**inputs), whole(**inputs))


@pytest.mark.parametrize(
    ("name", "size"),
    [pytest.param("gpt2", 2, marks=pytest.mark.oldest), pytest.param("llama", 4, marks=pytest.mark.sweep)],
)
def test_it_writes_the_whole_model_and_raises_on_a_rank_that_calls_it_alone(on_ranks, tmp_path, name, size):
    on_ranks(size, saved, name, tmp_path)
    build(name, layers=1).save_pretrained(tmp_path / "original")
    for folder in ("plain", "whole"):
        assert_equal(tensors_in(tmp_path / folder), tensors_in(tmp_path / "original"))


def around_a_sharded_module(mesh, folder):
    inner = Mlp()
    expected = {f"inner.{name}": tensor.clone() for name, tensor in inner.state_dict().items()}
    fxfuse.shard(inner, mesh, torch.randn(2, blocks.WIDTH))
    sys.modules.pop("huggingface_hub.hub_mixin", None)

    class Outer(torch.nn.Module, importlib.import_module("huggingface_hub.hub_mixin").PyTorchModelHubMixin):
        pass

    model = Outer()
    model.inner = inner
    model.save_pretrained(folder)
    assert_equal(load_file(folder / "model.safetensors"), expected)
    with pytest.raises(OSError, match="exists"):  # on the rank that does not write, too
        model.save_pretrained(folder / "model.safetensors")


def test_a_model_around_a_sharded_one_is_saved_whole_by_a_library_that_is_imported_later(on_ranks, tmp_path):
    on_ranks(2, around_a_sharded_module, tmp_path)
