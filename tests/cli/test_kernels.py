import ast

import pytest

from tests.cli.running import as_json, factory, fxfuse
from tests.integrations.configs import config_folder


@pytest.mark.oldest
def test_like_layers_share_kernels_that_compile_without_a_gpu(tmp_path):
    folder = config_folder(tmp_path, "gpt2", n_layer=2)
    document = as_json("kernels", folder, "--target", "sm_80", "--dtype", "float16", "--disable", "projection,mlp")
    assert document["target"] == "sm_80"
    for kernel in document["kernels"]:
        assert kernel["name"] in [getattr(node, "name", None) for node in ast.parse(kernel["source"]).body]
        assert 0 < kernel["registers"] <= 255
        assert kernel["spill_bytes"] == 0
    (attention,) = (kernel for kernel in document["kernels"] if kernel["name"].startswith("attention"))
    assert attention["modules"] == ["transformer.h.0.attn", "transformer.h.1.attn"]
    assert attention["calls"] == 2
    assert attention["tensor_cores"]
    assert attention["shared_bytes"] > 0


def test_the_text_holds_each_whole_source_and_a_row_for_it():
    (kernel,) = as_json("kernels", factory("named_like_markup"))["kernels"]
    text = fxfuse("kernels", factory("named_like_markup")).stdout
    assert f"# Serves [bold]x[/red]\\n:smile:\n{kernel['source']}" in text
    (row,) = (line.split() for line in text.splitlines() if line.startswith(kernel["name"]))
    assert row[1:5] == ["10x16x16", kernel["tile"], "1", str(kernel["registers"])]


def test_a_model_with_nothing_to_fuse_has_no_kernels():
    assert "no kernels" in fxfuse("kernels", factory("nothing_to_fuse")).stdout
