import json
from dataclasses import asdict
from pathlib import Path

import pytest
import transformers

from fxfuse import explain
from fxfuse.reports.text import escaped
from tests.cli import factories
from tests.cli.factories import MARKUP
from tests.cli.running import FACTORIES, as_json, factory, fxfuse, line_of, python
from tests.integrations.configs import LLAMA_70B, SETTINGS, config_folder
from tests.support import check, observe, swept

SOFTMAX = "return self.mlp((q @ k.mT).softmax(-2) @ v)"


def fused(document):
    return {remark["module"]: remark["rule"] for remark in document["remarks"] if remark["kind"] == "fused"}


@pytest.mark.oldest
def test_a_model_too_large_for_memory_is_inspected_from_its_config(tmp_path):
    folder = config_folder(tmp_path / "modèle [big]", "llama", intermediate_size=2**33)
    (tmp_path / "modèle [big]" / "model.safetensors").write_text("never read")
    document = as_json("inspect", folder)
    assert document["graphs"] == 1
    assert {remark["kind"] for remark in document["remarks"]} == {"fused"}
    assert all(remark.keys() == {"kind", "rule", "module", "source", "reason"} for remark in document["remarks"])
    rules = fused(document)
    assert [each["module"] for each in document["remarks"] if each["rule"] == "attention"] == [
        "model.layers.0.self_attn"
    ]
    assert rules["model.layers.0.mlp.down_proj"] == "mlp"
    assert rules["model.norm"] == "norm"


@pytest.mark.parametrize("name", ["block", "with_args", "with_kwargs", "with_both"])
def test_a_factory_returns_its_inputs_in_any_form(name):
    assert fused(as_json("inspect", factory(name))) == {"norm": "norm", "up": "mlp", "down": "mlp"}


def test_a_bare_transformers_model_gets_inputs_and_follows_the_flags():
    flags = ["--batch", 3, "--length", 5, "--dtype", "bf16", "--attention", "eager", "--disable", "norm,mlp"]
    lines = fxfuse("inspect", factory("bare_transformer"), *flags).stdout.splitlines()
    assert lines[0].endswith("bfloat16, input_ids [3, 5], attention_mask [3, 5]")
    rows = {line.split()[1]: line for line in lines if line.startswith("fused")}
    assert rows.keys() == {"projection", "attention"}
    assert "SDPA" not in rows["attention"]


def test_a_module_named_like_markup_stays_text():
    assert escaped(MARKUP) in fxfuse("inspect", factory("named_like_markup")).stdout
    assert fused(as_json("inspect", factory("named_like_markup"))).keys() == {MARKUP}


def test_like_layers_are_folded_onto_one_screen():
    lines = [" ".join(line.split()) for line in fxfuse("inspect", factory("stack")).stdout.splitlines()]
    assert "fused mlp layers.*.mlp.up 3 linear + bias + activation" in lines
    miss = lines.index("missed attention in layers.* (3 times): the softmax runs over axis 1, not over the keys")
    assert lines[miss + 1].endswith(f"{line_of(FACTORIES, 'softmax(-2)').rpartition('/')[2]}: {SOFTMAX}")
    assert "launches (counts, not times) layers before after generated left to torch" in lines
    assert lines[-3:-1] == ["Fused: 3 norm, 4 projection, 6 mlp.", "Coverage: 81.2% (13 fused, 3 missed)."]
    assert len(lines) <= 24


def test_the_launch_counts_are_those_of_a_real_run():
    model, x = factories.stack()
    eager, ours = observe(model, x), check(model, x)
    document = as_json("inspect", factory("stack"))
    assert [entry["layers"] for entry in document["launches"]] == [["layers.0", "layers.1", "layers.2"], []]

    def total(field):
        return sum(entry[field] * (len(entry["layers"]) or 1) for entry in document["launches"])

    def launched(ran):
        return sum(count for op, count in ran.work.items() if op != "mT")

    assert (total("before"), total("generated"), total("left")) == (
        launched(eager),
        ours.kernels.total(),
        launched(ours),
    )


def test_each_call_of_a_shared_layer_counts():
    layers, _ = as_json("inspect", factory("one_block_three_times"))["launches"]
    assert layers["layers"] == ["layers.0"] * 3


@pytest.mark.parametrize(
    ("flags", "modules"),
    [
        (["--rule", "attention"], ["layers.0", "layers.1", "layers.2"]),
        (["--module", "layers.1.mlp"], ["layers.1.mlp.norm", "layers.1.mlp.up", "layers.1.mlp.down"]),
        (
            ["--module", "*.0", "--module", "head", "--rule", "norm,projection"],
            ["layers.0.qkv", "layers.0.mlp.norm", "head"],
        ),
    ],
)
def test_filters_pick_modules_and_rules(flags, modules):
    assert [remark["module"] for remark in as_json("inspect", factory("stack"), *flags)["remarks"]] == modules


def test_the_gate_fails_under_the_share_and_still_prints_the_result():
    result = fxfuse("inspect", factory("stack"), "--min-coverage", 0.82, "--format", "json", code=1)
    assert json.loads(result.stdout)["coverage"] == 13 / 16
    assert "coverage is 81.2%, under the 82%" in result.stderr
    fxfuse("inspect", factory("stack"), "--min-coverage", 13 / 16)
    fxfuse("inspect", factory("stack"), "--min-coverage", 1, "--rule", "mlp")


@pytest.mark.parametrize(
    ("name", "cause"), [("branching_on_meta", "not examined"), ("nothing_to_fuse", "nothing to fuse")]
)
def test_the_gate_does_not_pass_what_it_has_not_seen(name, cause):
    assert cause in fxfuse("inspect", factory(name), "--min-coverage", 0.1, "--rule", "projection", code=1).stderr


@pytest.mark.parametrize("flags", [[], swept(["--decode"])])
def test_the_gate_does_not_pass_a_quantized_checkpoint_for_its_plain_twin(tmp_path, flags):
    settings = {"quant_method": "gptq", "bits": 4}
    folder = config_folder(tmp_path, "gpt2", quantization_config=settings)
    result = fxfuse("inspect", folder, *flags, "--min-coverage", 1, code=1)
    assert "quantized with gptq" in result.stdout and "Coverage: unknown" in result.stdout


def test_a_module_that_the_inputs_do_not_reach_is_named_and_fails_the_gate():
    result = fxfuse("inspect", factory("with_an_idle_tower"), "--min-coverage", 0.1, "--rule", "mlp", code=1)
    assert result.stdout.count("untraced") == 1
    assert "untraced in tower: the inputs do not reach its 1,172 parameters" in result.stdout
    fxfuse("inspect", factory("with_an_idle_tower"), "--min-coverage", 1, "--module", "layers")


@pytest.mark.sweep
def test_a_vision_tower_that_gets_no_image_is_named(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen2_5_VLConfig(
        text_config=SETTINGS["llama"] | {"rope_parameters": rope},
        vision_config=vision,
        architectures=["Qwen2_5_VLForConditionalGeneration"],
    )
    config.save_pretrained(tmp_path)
    document = as_json("inspect", tmp_path)
    assert [each["module"] for each in document["remarks"] if each["rule"] == "untraced"] == ["model.visual"]
    assert document["coverage"] is None


def test_a_decode_step_need_not_reach_the_encoder(tmp_path):
    assert "untraced in encoder" in fxfuse("inspect", config_folder(tmp_path, "t5"), "--decode").stdout
    assert as_json("inspect", tmp_path, "--decode")["coverage"] > 0.9


@pytest.mark.oldest
def test_a_linear_that_dynamo_skips_is_not_silent():
    document = as_json("inspect", factory("skipping"))
    (remark,) = (remark for remark in document["remarks"] if remark["kind"] != "fused")
    assert (remark["module"], document["coverage"]) == ("down", 2 / 3)
    assert "no captured graph holds it" in remark["reason"]
    assert [each["source"] for each in document["graph_breaks"]] == [line_of(FACTORIES, "return self.hidden(")]


def test_a_graph_that_several_layers_share_is_said_to():
    assert "ran up to 3 times, and each is counted once" in fxfuse("inspect", factory("breaks_in_each_layer")).stdout


@pytest.mark.oldest
def test_a_decode_step_is_inspected_without_weights(tmp_path):
    document = as_json("inspect", config_folder(tmp_path, "llama", intermediate_size=2**33), "--decode")
    rules = ("norm", "projection", "rotary", "attention", "cache", "mlp")
    assert {(remark["kind"], remark["rule"]) for remark in document["remarks"]} == {("fused", rule) for rule in rules}
    assert document["launches"][0]["generated"] == 5


def test_dynamic_shapes_give_the_report_of_explain():
    remarks = as_json("inspect", factory("blocks"), "--dynamic")["remarks"]
    assert remarks == [asdict(remark) for remark in explain(*factories.blocks(), strict=True).remarks]


def test_the_json_has_the_documented_fields():
    document = as_json("inspect", factory("branching"))
    page = (FACTORIES.parents[2] / "docs/internals/cli-output.md").read_text()
    fields = [*document, *(key for name in ("remarks", "launches", "graph_breaks") for key in document[name][0])]
    assert [field for field in fields if f"`{field}`" not in page] == []


def test_a_config_saved_another_way_gives_the_same_result(tmp_path):
    fields = json.loads(Path(config_folder(tmp_path, "vit"), "config.json").read_text()) | {"note": "é"}
    expected = as_json("inspect", tmp_path)["remarks"]
    texts = {
        "crlf and tabs.json": json.dumps(fields, indent="\t").replace("\n", "\r\n") + "\r\n",
        "reversed on one line.json": json.dumps(dict(reversed(fields.items())), ensure_ascii=False),
    }
    assert expected
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode())
        assert as_json("inspect", tmp_path / name)["remarks"] == expected


@pytest.mark.sweep
def test_a_70b_config_takes_under_90_seconds_and_2_gb(tmp_path):
    script = "import resource; from fxfuse.cli.main import app; app(standalone_mode=False); " + (
        "used = resource.getrusage(resource.RUSAGE_SELF); peak = open('/proc/self/status').read().split('VmHWM:')[1]; "
        "print(used.ru_utime + used.ru_stime, peak.split()[0])"  # `ru_maxrss` starts at the parent's peak
    )
    done = python("-c", script, "inspect", config_folder(tmp_path, "llama", **LLAMA_70B))
    assert "70,553,706,496 parameters" in done.stdout
    assert "Coverage: 100%" in done.stdout
    seconds, kilobytes = map(float, done.stdout.splitlines()[-1].split())
    assert seconds < 90
    assert kilobytes < 2e6


@pytest.mark.oldest
def test_with_weights_the_report_passes_a_branch_on_values():
    document = as_json("inspect", factory("branching"))
    assert (document["graphs"], fused(document).keys()) == (2, {"before", "after"})
    branch = {"source": line_of(FACTORIES, "x.sum() > 0"), "reason": "Python branches on the value of a tensor"}
    assert document["graph_breaks"] == [branch]


def test_without_weights_the_report_ends_at_a_branch_on_values_and_says_so():
    document = as_json("inspect", factory("branching_on_meta"))
    assert fused(document).keys() == {"before"}
    assert "cannot be passed without weights" in document["remarks"][-1]["reason"]
