import pytest

from tests.cli.running import as_json, factory, fxfuse
from tests.integrations.configs import config_folder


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
    assert rules["model.layers.0.self_attn"] == "attention"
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
    assert "[bold]x[/red]\\n:smile:" in fxfuse("inspect", factory("named_like_markup")).stdout


def test_with_weights_the_report_passes_a_branch_on_values():
    document = as_json("inspect", factory("branching"))
    assert (document["graphs"], fused(document).keys()) == (2, {"before", "after"})


def test_without_weights_the_report_ends_at_a_branch_on_values_and_says_so():
    document = as_json("inspect", factory("branching_on_meta"))
    assert fused(document).keys() == {"before"}
    assert "cannot be passed without weights" in document["remarks"][-1]["reason"]
