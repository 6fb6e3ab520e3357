import copy
import os
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

import fxfuse
from fxfuse.checkpoints import files, saving
from testbed.models import build, padded_batch
from tests.distributed import blocks
from tests.distributed.checks import assert_same_outputs, share_of_layers
from tests.distributed.ranks import watched
from tests.support import STRICT


def on_meta(model):
    with torch.device("meta"):
        return type(model)(model.config).eval()


def tensors_in(folder):
    return {name: each for file in Path(folder).glob("*.safetensors") for name, each in load_file(file).items()}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@torch.no_grad()
def round_trip(mesh, name, folder):
    whole, read = build(name, layers=1), []
    model, inputs = fxfuse.shard(on_meta(whole), mesh), padded_batch(whole)
    with pytest.MonkeyPatch.context() as patch:
        plain = files.Files.read
        patch.setattr(files.Files, "read", lambda *args: read.append(plain(*args)) or read[-1])
        patch.setattr(saving, "_MIN_FILE_BYTES", 0)
        fxfuse.load(model, folder / "original")
        fxfuse.save(model, folder / "again")
    assert sum(map(torch.numel, read)) == sum(map(torch.numel, model.parameters()))
    assert len(list(model.parameters())) == len(list(whole.parameters()))  # what was tied still is
    assert_same_outputs(model(**inputs), whole(**inputs))
    fxfuse.save(fxfuse.shard(copy.deepcopy(whole), mesh), folder / "never loaded")


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("gpt2", 2),
        pytest.param("llama", 4, marks=pytest.mark.sweep),
        *(pytest.param(n, 2, marks=pytest.mark.sweep) for n in ("gptj", "clip", "bert", "neox")),
    ],
)
def test_each_rank_reads_its_own_parts_and_they_are_saved_whole(on_ranks, tmp_path, name, size):
    whole = build(name, layers=1)
    whole.save_pretrained(tmp_path / "original", max_shard_size="50KB")
    (tmp_path / "again").mkdir()
    save_file({"stale": torch.ones(1)}, tmp_path / "again" / "model.safetensors")
    on_ranks(size, round_trip, name, tmp_path)
    for folder in (tmp_path / "again", tmp_path / "never loaded"):
        assert_equal(tensors_in(folder), tensors_in(tmp_path / "original"))
        assert_equal(type(whole).from_pretrained(folder).state_dict(), whole.state_dict())
    assert {"model.safetensors.index.json", "config.json"} <= set(os.listdir(tmp_path / "again"))


def spoiled(mesh, paths):
    model = blocks.SPLIT["einsums"][0]().to("meta")
    fxfuse.shard(model, mesh, torch.randn(2, 3, blocks.WIDTH))
    errors = []
    for path in paths:
        with pytest.raises((ValueError, FileNotFoundError)) as caught:
            fxfuse.load(model, path[mesh.get_local_rank()] if isinstance(path, tuple) else path)
        errors.append(str(caught.value))
    assert all(parameter.is_meta for parameter in model.parameters())
    with pytest.raises(RuntimeError, match="still on the meta device"):
        fxfuse.save(model, paths[0].parent)
    fxfuse.load(model, paths[-1][0])
    with pytest.raises(OSError, match="exists"):
        fxfuse.save(model, paths[0].with_suffix(".txt"))
    return errors


def test_a_bad_checkpoint_is_an_error_on_every_rank_and_changes_nothing(on_ranks, tmp_path):
    state = blocks.SPLIT["einsums"][0]().state_dict()
    good, lacking, misshapen, cut = (tmp_path / f"{name}.safetensors" for name in ("good", "few", "odd", "cut"))
    save_file(state, good)
    save_file({name: each for name, each in state.items() if name != "c.bias"}, lacking)
    save_file(state | {"z.weight": torch.ones(16, 8)}, misshapen)
    cut.write_bytes(good.read_bytes()[:-8])
    lacking.with_suffix(".txt").touch()
    expected = ["lacks c.bias", "z.weight as [16, 8] where the model needs [16, 16]", "not a whole", "there is no file"]
    for errors in on_ranks(2, spoiled, [lacking, misshapen, cut, (good, tmp_path / "absent")]):
        assert [error for error, part in zip(errors, expected, strict=True) if part not in error] == []


@pytest.mark.oldest
@torch.no_grad()
def test_one_process_loads_a_checkpoint_whose_tensors_transformers_converts(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=30, num_hidden_layers=1, num_local_experts=3, **sizes)
    whole = transformers.MixtralForCausalLM(config).eval()
    whole.save_pretrained(tmp_path / "original")
    model = fxfuse.load(on_meta(whole), tmp_path / "original")
    assert_equal(dict(model.named_buffers()) | model.state_dict(), dict(whole.named_buffers()) | whole.state_dict())
    fxfuse.save(model, tmp_path / "again")
    assert_equal(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "original"))


def test_a_buffer_that_nothing_can_fill_is_an_error(tmp_path):
    model = blocks.Part(None, a=(2, 2), table=torch.nn.Buffer(torch.ones(2), persistent=False))
    fxfuse.save(model, tmp_path / "weights.safetensors")
    assert_equal(fxfuse.load(blocks.Part(None, a=(2, 2)), tmp_path).state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="table is on the meta device, and checkpoints do not hold it"):
        fxfuse.load(model.to("meta"), tmp_path)


GPT2 = "openai-community/gpt2"


def pretrained(mesh, inputs, folder):
    def own_memory():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.AutoConfig.from_pretrained(GPT2)).eval()
    whole = copy.deepcopy(model)
    fxfuse.shard(model, mesh)
    before = own_memory()
    fxfuse.load(model, GPT2)
    grown = own_memory() - before
    fxfuse.optimize(model, **STRICT | {"kernels": "auto"})
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    _, ran = watched(model.generate, **inputs, max_new_tokens=1, do_sample=False)
    fxfuse.save(model, folder)
    return (
        tokens.tolist(),
        ran["all_reduce"],
        share_of_layers(model, whole),
        grown / sum(p.nbytes for p in whole.parameters()),
    )


@pytest.mark.sweep
def test_pretrained_gpt2_goes_from_meta_onto_two_ranks_and_back(on_ranks, tmp_path):
    inputs = dict(transformers.AutoTokenizer.from_pretrained(GPT2)("The capital of France is", return_tensors="pt"))
    whole = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    expected = whole.generate(**inputs, max_new_tokens=12, do_sample=False).tolist()
    for tokens, all_reduces, layers, memory in on_ranks(2, pretrained, inputs, tmp_path):
        print(f"{layers:.4f} of the layers' weights; memory grew by {memory:.3f} of the model's size")
        assert (tokens, all_reduces) == (expected, 24)
        assert layers < 0.501
        assert memory < 0.75  # the embeddings, which stay whole, are 0.32 of it
    original = load_file(hf_hub_download(GPT2, "model.safetensors"))
    masks = [name for name in original if name.endswith(".attn.bias")]  # which the model no longer has
    assert_equal(tensors_in(tmp_path), {name: each for name, each in original.items() if name not in masks})
    assert_equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), whole.state_dict())
