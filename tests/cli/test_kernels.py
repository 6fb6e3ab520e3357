import ast
import copy
import runpy

import numpy as np
import pytest
import torch

from fxfuse.codegen.arguments import map_arguments, tensors_in
from fxfuse.frontend.analysis import analyse
from fxfuse.inspection.launches import launches_of
from fxfuse.inspection.standalone import as_script
from fxfuse.integrations.checkpoints import open_checkpoint
from fxfuse.integrations.inputs import decode_inputs, made_up_inputs
from fxfuse.options import Options
from fxfuse.private.triton_api import interpret
from fxfuse.reports.text import escaped
from tests.cli.factories import MARKUP
from tests.cli.running import as_json, factory, fxfuse, python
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
    assert f"# Serves {escaped(MARKUP)}\n{kernel['source']}" in text
    (row,) = (line.split() for line in text.splitlines() if line.startswith(kernel["name"]))
    assert row[1:5] == ["10x16x16", kernel["tile"], "1", str(kernel["registers"])]


def test_a_model_with_nothing_to_fuse_has_no_kernels():
    assert "no kernels" in fxfuse("kernels", factory("nothing_to_fuse")).stdout


def test_a_written_kernel_runs_by_itself_and_keeps_a_modules_name_as_a_comment(tmp_path):
    fxfuse("kernels", factory("named_like_markup"), "--output", tmp_path / "noyaux générés")
    (script,) = (tmp_path / "noyaux générés").iterdir()
    text = script.read_text()
    assert [line for line in text.splitlines() if "alert" in line] == [f"# Serves {escaped(MARKUP)}"]
    assert "import fxfuse" not in text
    assert "from fxfuse" not in text
    done = python("-I", script)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("output 0: [2, 5, 16], torch.float32, mean 0.")


def test_the_scripts_of_a_decode_step_make_arguments_that_stay_in_bounds(tmp_path):
    model = open_checkpoint(config_folder(tmp_path, "llama")).build(torch.device("cpu"), None, None)
    step = decode_inputs(model, made_up_inputs(model, length=300))
    uses = analyse(model, (), step, Options(kernels="triton", strict=True), dynamic=False).uses
    launched = {call.source.name: (call, tile) for use in uses for call, tile in launches_of(use)}
    assert {name.partition("_")[0] for name in launched} == {"matmul", "attention"}
    for name, launch in launched.items():
        assert name.startswith("matmul") or launch[1].splits > 1
        (script := tmp_path / f"{name}.py").write_text(as_script([launch], "a module"))
        made = runpy.run_path(str(script))
        (((programs,), arguments),) = made["launches"]()
        tensors = tensors_in(arguments := map_arguments(arguments, torch.Tensor, torch.Tensor.cpu))
        before, touched = copy.deepcopy(tensors), []
        interpret(made[name], programs, arguments, touched.append)
        ranges = [(t.data_ptr(), t.data_ptr() + t.untyped_storage().nbytes()) for t in tensors]
        addresses = np.concatenate(touched)
        assert np.any([(first <= addresses) & (addresses < end) for first, end in ranges], axis=0).all()
        assert not all(map(torch.equal, tensors, before))
