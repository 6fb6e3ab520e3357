"""`load` gives what `from_pretrained` gives, or says why it cannot and leaves the model alone."""

import codecs
import copy
import json
import warnings

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import fxfuse
from tests.distributed.checks import assert_same_outputs
from tests.distributed.test_checkpoints import assert_equal, on_meta
from tests.support import STRICT

pytestmark = pytest.mark.oldest

TOKENS = torch.tensor([[3, 9, 4, 11]])
UP = "model.layers.0.mlp.up_proj"
SIZES = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def llama(**settings):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | HEADS | settings)).eval()


def t5():
    config = transformers.T5Config(vocab_size=30, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config).eval()


def edit_weights(folder, changes):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes, indent=2))


def assert_same_weights(model, expected):
    """Values, dtypes and ties."""
    assert_equal(model.state_dict(), expected.state_dict())
    assert list(dict(model.named_parameters())) == list(dict(expected.named_parameters()))
    assert model.all_tied_weights_keys == expected.all_tied_weights_keys


def assert_refused(model, path, cause):
    before, tensors = copy.deepcopy(model), list(model.parameters())
    with pytest.raises(ValueError, match=cause):
        fxfuse.load(model, path)
    assert list(map(id, model.parameters())) == list(map(id, tensors))
    assert_equal(model.state_dict(), before.state_dict())
    assert getattr(model, "generation_config", None) == getattr(before, "generation_config", None)


@pytest.mark.parametrize("inside", ["", "model.safetensors"])
def test_generation_stops_at_either_end_token_and_save_keeps_them(tmp_path, inside):
    whole = llama()
    whole.save_pretrained(tmp_path)
    first = whole.generate(TOKENS, max_new_tokens=1)[0, -1].item()
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, first], temperature=0.6)
    expected = type(whole).from_pretrained(tmp_path).generation_config
    model = fxfuse.load(on_meta(whole), tmp_path / inside)
    assert model.generation_config == expected
    assert model.generate(TOKENS, max_new_tokens=5).tolist() == [[*TOKENS[0].tolist(), first]]
    fxfuse.save(model, tmp_path)
    assert type(whole).from_pretrained(tmp_path).generation_config == expected


def test_without_a_generation_config_the_settings_come_from_the_config(tmp_path):
    llama().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    edit_json(tmp_path / "config.json", eos_token_id=[2, 7], repetition_penalty=1.5)
    settings = fxfuse.load(llama(), tmp_path).generation_config
    assert settings == transformers.LlamaForCausalLM.from_pretrained(tmp_path).generation_config
    assert (settings.eos_token_id, settings.repetition_penalty) == ([2, 7], 1.5)


def test_replacing_changed_generation_settings_warns(tmp_path):
    (model := llama()).save_pretrained(tmp_path)
    model.generation_config.max_new_tokens = 3
    with pytest.warns(UserWarning, match="replace the changes to model.generation_config"):
        fxfuse.load(model, tmp_path)


def test_a_hub_id_brings_its_generation_config(tmp_path, monkeypatch):
    def download(repository, name):
        if name == "adapter_config.json":
            raise huggingface_hub.errors.EntryNotFoundError(name)
        if not (tmp_path / name).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(name)
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    llama().save_pretrained(tmp_path)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, 7])
    assert fxfuse.load(llama(), "someone/tiny").generation_config.eos_token_id == [2, 7]
    (tmp_path / "generation_config.json").unlink()
    with pytest.warns(UserWarning, match="cannot be reached, so any generation_config.json"):
        fxfuse.load(llama(), "someone/tiny")


@pytest.mark.parametrize(("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")])
def test_json_files_that_windows_saved_load_alike(tmp_path, mark, encoding):
    (whole := llama()).save_pretrained(tmp_path, max_shard_size="5KB")
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, 7])
    for name in ("config.json", "generation_config.json", "model.safetensors.index.json"):
        (tmp_path / name).write_bytes(mark + (tmp_path / name).read_text().replace("\n", "\r\n").encode(encoding))
    model = fxfuse.load(on_meta(whole), tmp_path)
    assert_same_weights(model, whole)
    assert model.generation_config.eos_token_id == [2, 7]


@pytest.mark.parametrize(("text", "cause"), [('{"eos_token_id": [2,', "is not valid JSON"), ("[]", "holds no JSON")])
def test_a_broken_generation_config_is_refused(tmp_path, text, cause):
    llama().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(text)
    assert_refused(llama(), tmp_path, f"generation_config.json {cause}")


def codes(dtype, shape=(32, 16)):
    return torch.full(shape, 96).to(dtype)


FP8, ONE = codes(torch.float8_e4m3fn), torch.ones(1, 1)
NOT_PLAIN = {
    "fp8 by blocks": ({f"{UP}.weight": FP8, f"{UP}.weight_scale_inv": ONE}, "weight_scale_inv with.*quantised"),
    "fp8 with scales elsewhere": ({f"{UP}.weight": FP8, "scales.0": ONE}, "F8_E4M3.*with scales in .*scales.0"),
    "codes kept as floats": ({f"{UP}.weight": codes(torch.bfloat16), f"{UP}.scale": ONE}, "scale with.*quantised"),
    "int8": ({f"{UP}.weight": codes(torch.int8)}, "as I8.*quantised"),
    "4 bits": ({f"{UP}.weight": codes(torch.uint8, (256, 1)), f"{UP}.weight.absmax": ONE}, "absmax with.*quantised"),
    "gptq": ({f"{UP}.weight": None, f"{UP}.qweight": codes(torch.int32)}, r"lacks.*qweight \(I32\)"),
    "a bias": ({f"{UP}.bias": torch.ones(32)}, "up_proj.bias with.*config differs"),
    "an adapter": ({f"{UP}.lora_A.weight": ONE}, "lora_A.weight with"),
}


@pytest.mark.parametrize("case", NOT_PLAIN)
def test_a_weight_that_needs_more_than_a_cast_is_refused(tmp_path, case):
    changes, cause = NOT_PLAIN[case]
    llama(eos_token_id=7).save_pretrained(tmp_path)
    edit_weights(tmp_path, changes)
    for model in (llama(), on_meta(llama()), llama().model):
        assert_refused(model, tmp_path, cause)


def test_the_scales_of_experts_that_transformers_stacks_are_noticed(tmp_path):
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_local_experts=2, **SIZES | HEADS))
    model.save_pretrained(tmp_path)
    edit_weights(tmp_path, {"model.layers.0.block_sparse_moe.experts.1.w2.weight_scale_inv": ONE})
    assert_refused(model, tmp_path, "w2.weight_scale_inv with.*quantised")


def test_a_quantization_config_is_refused_and_not_saved_with_plain_weights(tmp_path):
    (model := llama(quantization_config={"quant_method": "bitnet"})).save_pretrained(tmp_path)
    assert_refused(llama(), tmp_path, "quantization_config of .* names bitnet")
    fxfuse.save(model, tmp_path)
    assert_same_weights(fxfuse.load(llama(), tmp_path), model)


def test_a_module_with_places_for_codes_and_scales_loads_them(tmp_path):
    model, file = nn.Module(), tmp_path / "own.safetensors"
    model.weight, model.weight_scale = nn.Parameter(codes(torch.int8) * 0, requires_grad=False), nn.Buffer(ONE * 0)
    save_file(state := {"weight": codes(torch.int8), "weight_scale": ONE}, file)
    assert_equal(dict(fxfuse.load(model, file).state_dict()), state)
    save_file(state | {"weight": torch.full((32, 16), 0.5)}, file)
    assert_refused(model, file, "as F32 where the model has torch.int8, which cannot hold its values")


def test_fp8_weights_without_scales_are_cast(tmp_path):
    llama().save_pretrained(tmp_path)
    edit_weights(tmp_path, {f"{UP}.weight": FP8})
    assert_equal(fxfuse.load(llama(), tmp_path).get_parameter(f"{UP}.weight"), FP8.float())


def test_other_unused_tensors_warn_unless_transformers_expects_them(tmp_path):
    (whole := llama()).save_pretrained(tmp_path)
    edit_weights(tmp_path, {"model.layers.0.self_attn.rotary_emb.inv_freq": ONE})
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        fxfuse.load(llama(), tmp_path)
    edit_weights(tmp_path, {"model.layers.0.self_attn.q_norm.weight": ONE})
    with pytest.warns(UserWarning, match="no place for model.layers.0.self_attn.q_norm.weight of"):
        assert_same_weights(fxfuse.load(llama(), tmp_path), whole)


def test_a_missing_buffer_warns(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    edit_weights(tmp_path, {"embedder.embedder.normalization.running_var": None})
    with pytest.warns(UserWarning, match=r"lacks the buffers embedder.embedder.normalization.running_var,"):
        fxfuse.load(transformers.ResNetModel(config), tmp_path)


def test_the_config_may_name_the_file_of_the_weights(tmp_path):
    llama().save_pretrained(tmp_path)
    save_file((named := llama()).state_dict(), tmp_path / "other.safetensors", metadata={"format": "pt"})
    edit_json(tmp_path / "config.json", transformers_weights="other.safetensors")
    assert_same_weights(fxfuse.load(llama(), tmp_path), named)
    edit_json(tmp_path / "config.json", transformers_weights="../other.safetensors")
    with pytest.raises(ValueError, match="outside its folder"):
        fxfuse.load(llama(), tmp_path)


def test_the_config_beside_a_plain_modules_weights_is_not_read(tmp_path):
    fxfuse.save(saved := nn.Linear(2, 2), tmp_path)
    (tmp_path / "config.json").write_text("[1, 2]")
    assert_equal(fxfuse.load(nn.Linear(2, 2), tmp_path).state_dict(), saved.state_dict())


def test_saving_a_model_that_holds_an_adapter_warns_that_from_pretrained_cannot_open_it(tmp_path):
    model, twin = llama(), llama()
    for each in (model, twin):
        each.add_adapter(peft.LoraConfig(init_lora_weights=False, target_modules=["v_proj"]))
    with pytest.warns(UserWarning, match="holds a PEFT adapter"):
        fxfuse.save(model, tmp_path)
    assert_same_weights(fxfuse.load(twin, tmp_path), model)


def test_an_adapter_beside_the_weights_warns(tmp_path):
    llama().save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.warns(UserWarning, match="the adapter in .* is not loaded"):
        fxfuse.load(llama(), tmp_path)


def test_a_weight_that_overflows_float16_warns(tmp_path):
    llama().save_pretrained(tmp_path)
    edit_weights(tmp_path, {f"{UP}.weight": torch.full((32, 16), 1e5)})
    with pytest.warns(UserWarning, match="up_proj.weight overflows float16"):
        fxfuse.load(llama().half(), tmp_path)


HEAD, OTHER = torch.arange(480.0).view(30, 16).sin(), torch.arange(480.0).view(30, 16).cos()


def tied_llama():
    return llama(tie_word_embeddings=True)


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize(
    ("build", "changes", "unties"),
    [
        (tied_llama, {"lm_head.weight": HEAD}, True),
        (tied_llama, {"lm_head.weight": HEAD, "model.embed_tokens.weight": HEAD}, False),
        (tied_llama, {"lm_head.weight": HEAD, "model.embed_tokens.weight": None}, False),
        (t5, {"lm_head.weight": HEAD}, True),
        (t5, {"lm_head.weight": HEAD, "shared.weight": OTHER, "encoder.embed_tokens.weight": OTHER}, True),
    ],
)
def test_tied_weights_stay_tied_only_if_the_file_agrees(tmp_path, build, changes, unties, device):
    (whole := build()).save_pretrained(tmp_path)
    edit_weights(tmp_path, changes)
    expected = type(whole).from_pretrained(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = fxfuse.load(on_meta(whole) if device == "meta" else build(), tmp_path)
    assert_same_weights(model, expected)
    assert any("no longer tied" in str(each.message) for each in caught) == unties
    fxfuse.save(model, tmp_path)
    assert_same_weights(type(whole).from_pretrained(tmp_path), expected)


@torch.no_grad()
def test_a_model_that_has_run_fused_follows_the_untied_weights(tmp_path):
    model, whole = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
    model[1].weight, x = model[0].weight, torch.randn(3, 4)
    fxfuse.optimize(model, **STRICT | {"kernels": "torch"})(x)
    fxfuse.save(whole, tmp_path)
    with pytest.warns(UserWarning, match="0.weight and 1.weight, so they are no longer tied"):
        fxfuse.load(model, tmp_path)
    torch.testing.assert_close(model(x), whole(x))


def test_two_values_for_a_module_that_is_held_twice_are_refused(tmp_path):
    model, file = nn.Sequential(*[nn.Linear(2, 2)] * 2), tmp_path / "own.safetensors"
    save_file(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).state_dict(), file)
    assert_refused(model, file, "different values for 0.weight and 1.weight, which belong to one module")


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize(("dtype", "of_wo"), [(torch.float16, torch.float32), (torch.bfloat16, torch.bfloat16)])
def test_t5_keeps_wo_in_fp32_where_from_pretrained_does(tmp_path, dtype, of_wo, device):
    (whole := t5()).save_pretrained(tmp_path)
    model = (on_meta(whole) if device == "meta" else t5()).to(dtype)
    before = model.get_parameter(name := "encoder.block.0.layer.1.DenseReluDense.wo.weight")
    assert_same_weights(fxfuse.load(model, tmp_path), type(whole).from_pretrained(tmp_path, dtype=dtype))
    assert model.get_parameter(name).dtype == of_wo
    assert (model.get_parameter(name) is before) == (device == "cpu")


@torch.no_grad()
def sharded_t5(mesh, folder):
    model = fxfuse.load(fxfuse.shard(on_meta(t5()).half(), mesh), folder)
    fxfuse.save(model, folder / "again")
    parts = [(p.dtype, p.shape) for name, p in model.named_parameters() if name.endswith("wo.weight")]
    assert parts == [(torch.float32, (16, 16))] * 2
    expected = type(model).from_pretrained(folder, dtype=torch.float16)
    inputs = {"input_ids": TOKENS, "decoder_input_ids": TOKENS, "use_cache": False}
    assert model(**inputs).logits.dtype == torch.float16
    assert_same_outputs(model.float()(**inputs), expected.float()(**inputs))


@pytest.mark.sweep
def test_a_sharded_t5_gets_its_own_head_and_wo_in_fp32(on_ranks, tmp_path):
    (whole := t5()).save_pretrained(tmp_path)
    edit_weights(tmp_path, {"lm_head.weight": HEAD})
    on_ranks(2, sharded_t5, tmp_path)
    again, original = (
        type(whole).from_pretrained(each, dtype=torch.float16) for each in (tmp_path / "again", tmp_path)
    )
    assert_same_weights(again, original)
