"""Quantised checkpoints as MODEL, and in `explain`, `load`, `save` and `shard`."""

import importlib.util
import shutil
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch

import fxfuse as api
from fxfuse.integrations import headers
from fxfuse.integrations.checkpoints import open_checkpoint
from fxfuse.integrations.dequantising import dequantising
from fxfuse.integrations.source import Source
from fxfuse.options import Options
from fxfuse.sharding.apply import _check_is_whole
from testbed import models
from testbed.quantised import FORMATS, dequantised, quantised
from tests.cli.quantised_folders import DOWN, FORMS, damage, opened, save_all, set_method
from tests.cli.running import QUICK, as_json, fxfuse

TOKENS = torch.arange(2, 7)[None]
BITS = {"nf4": 4, "torchao-int8": 8, "torchao-int4": 4, "block-fp8": 8}


def swept_but(quick, values):
    return [pytest.param(each, marks=[pytest.mark.sweep] * (each not in quick)) for each in values]


def said(*arguments, code=0):
    return " ".join(fxfuse(*arguments, code=code).output.split())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    save_all(root := tmp_path_factory.mktemp("quantised"))
    return root


@pytest.fixture
def copied(saved, tmp_path):
    return lambda form: shutil.copytree(saved / form, tmp_path / form)


def adapter_on(base, folder):
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    model = peft.get_peft_model(opened(base.with_name("plain")), settings)
    model.peft_config["default"].base_model_name_or_path = str(base)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


@pytest.mark.parametrize("form", swept_but(["nf4"], FORMS))
def test_inspect_shows_what_the_loaded_model_gives(saved, form):
    model = quantised(opened(saved / "plain"), form) if form == "block-fp8" else opened(saved / form)
    loaded = api.explain(model, kwargs=models.padded_batch(model), kernels="triton").remarks
    shown = as_json("inspect", saved / form, "--dynamic")["remarks"]
    assert [(r["kind"], r["module"], r["reason"]) for r in shown] == [(r.kind, r.module, r.reason) for r in loaded]
    assert "untraced" not in {each.rule for each in loaded}
    ending = f"on {BITS[form]}-bit weights" if form in BITS else "is another library's op"
    assert any(each.module == DOWN and each.reason.endswith(ending) for each in loaded)


@pytest.mark.sweep
@pytest.mark.parametrize("form", FORMS)
def test_the_other_commands(saved, form):
    folder, small = saved / form, (*QUICK, "--length", 3)
    assert "fused cache" in said("inspect", folder, "--decode")
    assert "<svg" in said("graph", folder, "--format", "html")
    assert "fxfuse's outputs match" in (timed := said("bench", folder, *small, "--rounds", 1, "--decode"))
    assert "Passed" in (checked := said("verify", folder, *small))
    assert ("reference for 7 quantised linears" in checked) == (form in ("nf4", "torchao-int8", "torchao-int4"))
    assert ("no kernel reads FP8" in checked) == (form == "block-fp8")
    assert ("dequantise each weight in every call" in timed) == (form == "torchao-int4")


@pytest.mark.sweep
@pytest.mark.parametrize("form", BITS)
def test_the_kernels_are_not_those_of_the_plain_model(saved, form):
    ours, plain = (as_json("kernels", saved / each, "--decode")["kernels"] for each in (form, "plain"))
    (down,) = (kernel for kernel in ours if DOWN in kernel["modules"])
    assert down["source"] not in [kernel["source"] for kernel in plain]


@pytest.mark.sweep
@pytest.mark.parametrize("form", FORMS)
def test_an_adapter_on_a_quantised_base(saved, form, tmp_path):
    folder = adapter_on(saved / form, tmp_path / "adapter")
    if form == "torchao-int4":  # PEFT's own limit
        assert "only supports int8 weights" in said("inspect", folder, code=2)
        return
    remarks = as_json("inspect", folder)["remarks"]
    if form in BITS:
        assert any("adapter" in each["reason"] and f"{BITS[form]}-bit" in each["reason"] for each in remarks)
    assert "Passed" in said("verify", folder, *QUICK, "--length", 3)


@pytest.mark.parametrize("form", FORMATS)
def test_the_reference_has_the_values_that_the_library_gives(form):
    model = quantised(models.build("llama", layers=1), form)
    torch.testing.assert_close(dequantising(model, Options())(TOKENS).logits, dequantised(model)(TOKENS).logits)


SCALES = [
    *(("nf4", f"weight.{part}") for part in ("absmax", "quant_map", "nested_absmax", "nested_quant_map")),
    ("llm-int8", "SCB"),
    ("torchao-int8", "_weight_scale"),
    ("torchao-int4", "_weight_scale"),
    ("torchao-int4", "_weight_zero_point"),
    ("block-fp8", "weight_scale_inv"),
]


@pytest.mark.parametrize(
    ("form", "part", "drops"),
    [
        *((*each, drops) for each in SCALES for drops in (True, False)),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", True),
    ],
)
def test_a_bad_scale_is_refused_by_name(copied, form, part, drops):
    damage(folder := copied(form), key := f"{DOWN}.{part}", drops=drops)
    for command in (["inspect"], ["verify", *QUICK]):
        assert (f"lacks {key} " if drops else f"has {key} as [") in said(*command, folder, code=2)


def test_a_state_that_is_cut_short_is_refused_by_name(copied):
    damage(folder := copied("nf4"), key := f"{DOWN}.weight.quant_state.bitsandbytes__nf4", drops=False)
    assert f"{key} is damaged" in said("inspect", folder, code=2)


def test_a_bad_scale_in_an_adapters_base_is_refused(copied, tmp_path):
    copied("plain")
    damage(base := copied("block-fp8"), key := f"{DOWN}.weight_scale_inv", drops=True)
    assert f"lacks {key}" in said("verify", adapter_on(base, tmp_path / "adapter"), *QUICK, code=2)


def test_a_file_that_is_cut_short(copied):
    (file := copied("nf4") / "model.safetensors").write_bytes(file.read_bytes()[:-9])
    assert "cannot read the weight files" in said("inspect", file.parent, code=2)


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("gptq", "which is quantised with gptq"),
        ("compressed-tensors", "which is quantised with compressed-tensors"),
        (None, "quantised with an unnamed method"),
        ("newer", "quantised with newer, which transformers does not know"),
    ],
)
def test_another_method_is_named(copied, method, cause):
    set_method(folder := copied("plain"), quant_method=method, bits=4)
    assert cause in said("verify", folder, *QUICK, code=2)


def test_a_library_that_is_not_installed(saved, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *a: None if name == "torchao" else find(name, *a))
    assert "pip install torchao" in said("verify", saved / "torchao-int8", *QUICK, code=2)
    assert open_checkpoint(str(saved / "torchao-int8")).shell(None, None)[1] == "torchao, and torchao is not installed"


@pytest.mark.parametrize(("form", "is_plain"), [("nf4", False), ("block-fp8", False), ("torchao-int8", True)])
def test_a_config_alone(saved, form, is_plain):
    model, why_plain = open_checkpoint(str(saved / form / "config.json")).shell(None, None)
    assert (type(model.get_submodule(DOWN)) is torch.nn.Linear, bool(why_plain)) == (is_plain, is_plain)


def test_of_a_hub_id_only_the_headers_are_read(saved):
    local = headers.headers_of(Source(str(saved / "torchao-int4")))
    tensors = {key: SimpleNamespace(shape=list(shape), dtype=local.dtypes[key]) for key, shape in local.shapes.items()}
    answer = SimpleNamespace(files_metadata={"": SimpleNamespace(metadata=local.metadata, tensors=tensors)})
    with mock.patch.object(headers, "get_safetensors_metadata", return_value=answer) as ask:
        assert headers.headers_of(Source("some/model", "v2")) == headers.Headers(*[*vars(local).values()][:3])
        ask.assert_called_once_with("some/model", revision="v2")
        ask.side_effect = OSError("no network")
        assert headers.headers_of(Source("some/model")) == headers.Headers()


@pytest.mark.sweep
@pytest.mark.parametrize("form", ["torchao-int8", "torchao-fp8", "block-fp8"])
def test_explain_on_the_meta_device(form):
    model = quantised(models.build("llama", layers=1), form)
    shell = quantised(models.build("llama", layers=1).to("meta"), form)
    assert api.explain(shell, TOKENS).remarks == api.explain(model, TOKENS).remarks


def test_explain_says_why_it_cannot_trace_a_linear_that_has_no_codes_yet():
    from bitsandbytes.nn import Linear4bit

    model = torch.nn.Sequential(Linear4bit(64, 64, device="meta"))
    ended, cause = (each.reason for each in api.explain(model, torch.ones(2, 64)).remarks)
    assert "cannot be passed without weights" in ended and "its weight is not quantised yet" in cause


@pytest.mark.parametrize("form", FORMS)
def test_load_refuses_codes_for_a_plain_model(saved, form):
    model = models.build("llama", layers=1)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"quantization_config of .* names"):
        api.load(model, saved / form)
    alone = shutil.copy(saved / form / "model.safetensors", saved / f"{form}.safetensors")
    with pytest.raises(ValueError, match=r"model\.layers\.0\.\w+\.\w+_proj\."):
        api.load(model, alone)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("form", FORMS[:-1])
def test_load_and_save_refuse_scales_that_a_library_holds(saved, form, tmp_path):
    model, message = opened(saved / form), r"q_proj\.weight is quantised by (torchao|bitsandbytes)"
    for source in (form, "plain"):
        with pytest.raises(ValueError, match=message):
            api.load(model, saved / source)
    with pytest.raises(ValueError, match=message):
        api.save(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_block_fp8_is_saved_and_loaded_with_its_scales(saved, tmp_path):
    model, other = (quantised(models.randomise(models.build("llama", layers=1), gain), "block-fp8") for gain in (1, 2))
    api.save(model, tmp_path / "out")
    with pytest.raises(ValueError, match="cannot hold its values"):
        api.load(other, saved / "plain")
    api.load(other, tmp_path / "out")
    assert torch.equal(dequantised(other)(TOKENS).logits, dequantised(model)(TOKENS).logits)
    for drops in (False, True):
        damage(tmp_path / "out", key := f"{DOWN}.weight_scale_inv", drops=drops)
        with pytest.raises(ValueError, match=key):
            api.load(other, tmp_path / "out")


def test_save_writes_the_adapter_of_a_quantised_model(saved, tmp_path):
    api.save(peft.get_peft_model(opened(saved / "nf4"), peft.LoraConfig(r=2)), tmp_path)
    assert len(peft.load_peft_weights(str(tmp_path))) == 4


@pytest.mark.parametrize("form", ["nf4", "torchao-int8", "block-fp8"])
def test_sharding_is_refused_by_name(saved, form):
    with pytest.raises(ValueError, match=r"q_proj\.weight is quantised by"):
        _check_is_whole(quantised(models.build("llama", layers=1), form))
    assert "q_proj.weight is quantised by" in said("inspect", saved / form, "--ranks", 2, code=2)


@pytest.mark.sweep
def test_precision_int4(saved):
    plain, int4 = saved / "plain", ("--precision", "int4")
    assert any(each["reason"].endswith("in int4") for each in as_json("inspect", plain, *int4)["remarks"])
    assert "fxfuse runs in int4" in said("bench", plain, *int4, "--rounds", 1, *QUICK)
    assert "_codes" in said("graph", plain, *int4)
    assert as_json("kernels", plain, *int4)["kernels"] != as_json("kernels", plain)["kernels"]
    assert "its library has quantised it already" in said("inspect", saved / "nf4", *int4)


def test_the_help_names_everything_that_can_be_disabled():
    assert "recompute" in said("inspect", "--help")
