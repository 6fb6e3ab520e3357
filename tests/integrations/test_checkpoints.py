import json

import pytest
import torch

from fxfuse.integrations.checkpoints import open_checkpoint
from fxfuse.integrations.errors import BadInput
from tests.integrations.configs import config_folder

META, CPU = torch.device("meta"), torch.device("cpu")
OWN_CODE = """
import pathlib
import transformers

pathlib.Path({marker!r}).touch()

class OwnConfig(transformers.GPT2Config):
    model_type = "own"

class OwnModel(transformers.GPT2Model):
    config_class = OwnConfig
"""


@pytest.mark.parametrize(
    ("model_type", "architectures", "built"),
    [
        ("bert", ["BertForTokenClassification"], "BertForTokenClassification"),
        ("bert", None, "BertModel"),
        ("gpt2", None, "GPT2LMHeadModel"),
        ("gpt2", ["NoSuchClass"], "GPT2LMHeadModel"),
        ("t5", None, "T5ForConditionalGeneration"),
    ],
)
def test_the_class_comes_from_architectures_or_else_from_an_auto_class(tmp_path, model_type, architectures, built):
    model = open_checkpoint(config_folder(tmp_path, model_type, architectures=architectures)).build(META, None, None)
    assert type(model).__name__ == built
    assert all(parameter.is_meta for parameter in model.parameters())
    assert not model.training


@pytest.mark.parametrize(("asked", "built"), [(None, torch.bfloat16), (torch.float16, torch.float16)])
def test_the_dtype_is_the_configs_unless_one_is_asked_for(tmp_path, asked, built):
    assert open_checkpoint(config_folder(tmp_path, "llama", dtype="bfloat16")).build(META, asked, None).dtype == built


def test_saved_weights_are_loaded(tmp_path):
    bare = open_checkpoint(config_folder(tmp_path, "gpt2"))
    assert not bare.has_weights
    saved = bare.build(CPU, None, None)
    saved.save_pretrained(tmp_path)
    checkpoint = open_checkpoint(str(tmp_path))
    loaded, missing = checkpoint.load(None, "eager")
    assert checkpoint.has_weights
    assert missing == []
    assert loaded.config._attn_implementation == "eager"
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_folders_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    marker, folder = tmp_path / "ran", tmp_path / "model"
    config_folder(folder, "gpt2")
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))

    with pytest.raises(BadInput, match="code of its own") as refusal:
        open_checkpoint(str(folder))
    assert "--trust-remote-code" in refusal.value.remedy
    assert not marker.exists()
    assert type(open_checkpoint(str(folder), trust_remote_code=True).build(META, None, None)).__name__ == "OwnModel"
    assert marker.exists()
