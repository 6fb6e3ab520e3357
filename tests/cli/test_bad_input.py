import json

import pytest

from tests.cli.running import FACTORIES, factory, fxfuse
from tests.integrations.configs import config_folder


def refusal(*arguments):
    result = fxfuse(*arguments, code=2)
    assert result.stdout == ""
    assert result.stderr.startswith("error: ")
    assert len(result.stderr.splitlines()) <= 2
    return result.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["inspect", "./no/[such] folder"], "there is no folder './no/[such] folder'"),
        (["inspect", ""], "there is no folder"),
        (["inspect", "missing.py:build"], "there is no file missing.py"),
        (["inspect", FACTORIES], "without a factory"),
        (["inspect", factory("blok")], "block"),
        (["inspect", factory("raising")], "OSError: no [weights] here"),
        (["inspect", factory("exiting")], "SystemExit"),
        (["inspect", factory("swapped")], "returned (Tensor, Block)"),
        (["inspect", factory("no_inputs")], "Block without inputs"),
        (["inspect", factory("wrong_width")], "same reduction dim"),
        (["verify", factory("wrong_width")], "the untouched Linear fails on its inputs"),
        (["verify", factory("branching_on_meta")], "meta device"),
        (["inspect", factory("with_args"), "--batch", 4], "returns its own inputs"),
        (["inspect", factory("with_args"), "--attention", "eager"], "is for transformers models"),
        (["inspect", factory("block"), "--batch", 0], "--batch 0"),
        (["inspect", factory("block"), "--length", -1], "--length -1"),
        (["inspect", factory("block"), "--dtype", "int8"], "bfloat16"),
        (["inspect", factory("block"), "--disable", "nrom"], "'norm'"),
        (["inspect", factory("block"), "--format", "xml"], "text, json"),
        (["kernels", factory("block"), "--target", "sm_1"], "sm_90"),
        (["verify", factory("block"), "--kernels", "cuda"], "'triton'"),
        (["verify", factory("block"), "--device", "cuda:99"], "cpu"),
        (["bench", factory("block"), "--rounds", 0], "--rounds 0"),
    ],
)
def test_a_bad_argument_is_named(arguments, named):
    assert named in refusal(*arguments)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (None, "holds no config.json"),
        ('{"model_type": "gpt2",\n', "line 2"),
        ('\ufeff{"model_type": "gpt2"}', "BOM"),
        ("[]", "no JSON object"),
        ("{}", "no model_type"),
        ('{"model_type": "gpt-99"}', "unknown model_type 'gpt-99'"),
        ('{"model_type": "gpt2", "n_embd": "wide"}', "n_embd"),
        (json.dumps({"model_type": "gpt2", "n_embd": 10, "n_head": 3}), "divisible"),
    ],
)
def test_a_bad_config_is_named(tmp_path, content, named):
    if content is not None:
        (tmp_path / "config.json").write_text(content, encoding="utf-8")
    assert named in refusal("inspect", tmp_path)


def test_a_hub_id_that_cannot_be_had_is_named(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "nobody/nothing is not a local folder" in refusal("inspect", "nobody/nothing")


def test_a_length_past_the_positions_gives_the_limit(tmp_path):
    config_folder(tmp_path, "gpt2")
    assert "--length 24 or less" in refusal("inspect", tmp_path / "config.json", "--length", 25)


def test_broken_weights_are_not_replaced_with_random_ones(tmp_path):
    (tmp_path / "model.safetensors").write_text("cut short")
    assert "cannot load" in refusal("verify", config_folder(tmp_path, "gpt2"))


def test_debug_adds_the_traceback_into_the_users_code():
    assert 'factories.py", line' in fxfuse("inspect", factory("raising"), "--debug", code=2).stderr
