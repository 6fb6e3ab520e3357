import http.server
import json
import socket
import threading

import pytest

from tests.cli.running import FACTORIES, factory, fxfuse
from tests.integrations.configs import config_folder


@pytest.fixture(autouse=True)
def no_progress_lines(monkeypatch):
    """A busy machine would add one to the message."""
    monkeypatch.setattr("fxfuse.cli.terminal.QUIET_SECONDS", 600)


def refusal(*arguments):
    result = fxfuse(*arguments, code=2)
    assert result.stdout == ""
    assert result.stderr.startswith("error: ")
    assert len(result.stderr.splitlines()) <= 2
    return result.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["inspect", "./no/[such] folder"], "there is no folder or file './no/[such] folder'"),
        (["inspect", "absent/config.json"], "there is no folder or file"),
        (["inspect", "x" * 5000 + "/ /y"], "there is no folder or file"),
        (["inspect", FACTORIES.parents[2] / "README.md"], "is a file"),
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
        (["bench", factory("block"), "--mode", "fast"], "reduce-overhead"),
        (["bench", factory("block"), "--mode", "default", "--compiler", "eager"], "has no modes"),
        (["inspect", factory("with_args"), "--decode"], "returns its own inputs"),
        (["inspect", factory("stack"), "--module", "blocks.*"], "such as 'layers.0'"),
        (["inspect", factory("block"), "--rule", "softmax"], "attention"),
        (["inspect", factory("block"), "--min-coverage", 90], "from 0 to 1"),
        (["inspect", factory("block"), "--min-coverage", "nan"], "from 0 to 1"),
        (["inspect", factory("bare_transformer"), "--batch", 10**12], "smaller --batch"),
        (["inspect", factory("bare_transformer"), "--decode"], "does not decode"),
        (["graph", factory("block"), "--after", "fusion"], "canonicalise"),
        (["graph", factory("block"), "--format", "png"], "html, dot, text"),
        (["graph", factory("block"), "--format", "html", "--after", "group"], "Leave out --after"),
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
        ("", "as JSON"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000000}', "num_hidden_layers = 1000000000"),
        ('{"model_type": "gpt2", "n_layer": -3}', "n_layer = -3"),
        ('{"model_type": "clip", "vision_config": {"num_hidden_layers": 513}}', "0 to 512 layers"),
        ('{"model_type": "bart", "decoder_layers": 1e9}', "decoder_layers"),
        ('{"model_type": "swin", "depths": [2, 2, 99999, 2]}', "depths"),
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


def use_hub(monkeypatch, tmp_path, port):
    template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries


@pytest.mark.parametrize(
    ("status", "code", "named"),
    [
        (404, "RepoNotFound", "neither a local folder nor a model on the Hub"),
        (403, "GatedRepo", "is gated"),
        (404, "EntryNotFound", "has no config.json on the Hub"),
        (503, "", "the Hub answers 503"),
    ],
)
def test_what_the_hub_says_of_an_id_is_named(monkeypatch, tmp_path, status, code, named):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response_only(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            use_hub(monkeypatch, tmp_path, hub.server_port)
            assert named in refusal("inspect", "nobody/nothing")
        finally:
            hub.shutdown()


def test_no_network_is_told_from_an_unknown_id(monkeypatch, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        use_hub(monkeypatch, tmp_path, deaf.getsockname()[1])
        assert "the Hub cannot be reached" in refusal("inspect", "nobody/nothing")


@pytest.mark.parametrize(
    ("command", "output"), [("graph", "absent/page.html"), ("graph", "."), ("graph", "file/a.dot"), ("kernels", "file")]
)
def test_an_unwritable_output_is_refused_before_the_model_is_built(tmp_path, command, output):
    (tmp_path / "file").touch()
    assert f"cannot write {tmp_path}" in refusal(command, factory("raising"), "--output", tmp_path / output)


def test_a_failure_leaves_no_output_and_spoils_none(tmp_path):
    (tmp_path / "old.html").write_text("kept")
    for name in ("old.html", "new.html"):
        refusal("graph", factory("raising"), "--output", tmp_path / name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.html": "kept"}


def test_weights_that_cannot_fit_in_memory_are_refused(tmp_path):
    assert "GB of memory" in refusal("verify", config_folder(tmp_path, "llama", intermediate_size=2**40))


def test_a_step_needs_an_earlier_token(tmp_path):
    assert "--length 2 or more" in refusal("inspect", config_folder(tmp_path, "gpt2"), "--decode", "--length", 1)


def test_a_length_past_the_positions_gives_the_limit(tmp_path):
    config_folder(tmp_path, "gpt2")
    assert "--length 24 or less" in refusal("inspect", tmp_path / "config.json", "--length", 25)


def test_broken_weights_are_not_replaced_with_random_ones(tmp_path):
    (tmp_path / "model.safetensors").write_text("cut short")
    assert "cannot load" in refusal("verify", config_folder(tmp_path, "gpt2"))


def test_debug_adds_the_traceback_into_the_users_code():
    assert 'factories.py", line' in fxfuse("inspect", factory("raising"), "--debug", code=2).stderr
