"""PEFT adapters and diffusers models as MODEL, and the flags `--revision` and `--precision`."""

import json
from unittest import mock

import peft
import pytest
import torch

from fxfuse.integrations import source
from fxfuse.integrations.formats import open_any
from testbed import models
from tests import test_diffusers
from tests.cli.running import QUICK, as_json, fxfuse


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def base(tmp_path):
    models.build("llama", layers=1).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def adapted(base, tmp_path):
    model = models.build("llama", layers=1).from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    return model, tmp_path / "adapter"


def test_an_adapter_is_inspected_on_its_base_model(adapted):
    remarks = as_json("inspect", adapted[1])["remarks"]
    fused = {each["module"]: each["reason"] for each in remarks if each["kind"] == "fused"}
    assert fused["model.layers.0.self_attn.q_proj"] == "3 linears in one launch + adapter"


def test_an_adapter_loads_with_its_weights(adapted):
    expected, folder = adapted
    model, missing = open_any(source.Source(str(folder)), trust_remote_code=False).load(None, None)
    tokens = torch.arange(5)[None]
    assert torch.equal(model(tokens).logits, expected(tokens).logits) and not missing


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/model"}, "adapts /no/such/model, but"),
        ({"target_modules": ["nothing"]}, "does not fit its base model"),
        ({"peft_type": "NEWER"}, "adapter_config.json of"),
    ],
)
def test_a_bad_adapter(adapted, changes, cause):
    edit(adapted[1] / "adapter_config.json", **changes)
    assert cause in " ".join(fxfuse("inspect", adapted[1], code=2).output.split())


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["flux, one stream", "sd3.5", "wan"])
def test_a_diffusers_model(name, tmp_path):
    test_diffusers.build(name, 1)[0].save_pretrained(tmp_path / "transformer")
    (tmp_path / "model_index.json").write_text('{"transformer": ["diffusers", "Model"]}')
    remarks = as_json("inspect", tmp_path / "transformer")["remarks"]
    assert {each["kind"] for each in remarks if each["rule"] == "attention"} == {"fused"}
    assert "Passed" in (output := fxfuse("verify", tmp_path, *QUICK).output) and "random" not in output
    assert "does not decode" in fxfuse("inspect", tmp_path, "--decode", code=2).output


def test_a_diffusers_model_without_diffusers(tmp_path):
    (tmp_path / "config.json").write_text('{"_class_name": "FluxTransformer2DModel"}')
    with mock.patch.dict("sys.modules", diffusers=None):
        assert "pip install diffusers" in fxfuse("inspect", tmp_path, code=2).output


def test_a_pipeline_without_a_denoiser(tmp_path):
    (tmp_path / "model_index.json").write_text('{"vae": ["diffusers", "AutoencoderKL"]}')
    assert "has no transformer or unet" in " ".join(fxfuse("inspect", tmp_path, code=2).output.split())


def test_the_revision_reaches_every_download(base):
    read = models.transformers.AutoConfig.from_pretrained(base)
    with (
        mock.patch.object(source, "hf_hub_download", return_value=base / "config.json") as download,
        mock.patch("transformers.AutoConfig.from_pretrained", return_value=read) as config,
        mock.patch("transformers.LlamaForCausalLM.from_pretrained", side_effect=OSError("no weights")) as weights,
    ):
        assert "no weights" in fxfuse("verify", "some/model", "--revision", "v2", *QUICK, code=2).output
    assert [each.call_args.kwargs["revision"] for each in (download, config, weights)] == ["v2"] * 3


def test_a_folder_has_no_revision(base):
    assert "--revision is for a Hub id" in fxfuse("inspect", base, "--revision", "main", code=2).output


def test_precision(base):
    found = as_json("inspect", base, "--precision", "int8")
    assert found["coverage"] and any(each["reason"].endswith("in int8") for each in found["remarks"])
    assert "Choose one of int8, int4, fp8" in fxfuse("inspect", base, "--precision", "int3", code=2).output


@pytest.mark.sweep
def test_precision_in_the_other_commands(base):
    assert "fxfuse runs in int8" in fxfuse("bench", base, "--precision", "int8", "--rounds", 1, *QUICK).output
    assert "/ 448.0" in fxfuse("kernels", base, "--precision", "fp8", "--dtype", "bf16").output  # the scale of a row
    assert "_codes" in fxfuse("graph", base, "--precision", "int8").output
    assert "<svg" in fxfuse("graph", base, "--precision", "int8", "--format", "html").output
