"""A mixture of experts in block FP8, as transformers loads it."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear
from typer.testing import CliRunner

import fxfuse
from fxfuse.cli.main import app
from fxfuse.codegen.kernel import bind
from fxfuse.integrations.dequantising import dequantising
from fxfuse.options import Options
from fxfuse.runtime.offline import TARGETS, OfflineGpu, compile_launch
from fxfuse.runtime.schedules import launches
from testbed import models
from tests.support import STRICT, assert_same, observe, swept


def in_fp8(block, width=32, dtype=torch.float32):
    """The model with random codes and scales, and a plain one with their products as its weights."""
    config = copy.deepcopy(models.build("qwen3_moe", layers=1).config)
    config.moe_intermediate_size = width
    plain = models.randomise(transformers.Qwen3MoeForCausalLM(config), gain=5.0).to(dtype).eval()
    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    model = replace_with_fp8_linear(copy.deepcopy(plain), ["lm_head"], config).eval()
    for name, old in list(model.named_parameters()):
        if old.dtype == torch.float8_e4m3fn:
            path, _, own = name.rpartition(".")
            module = model.get_submodule(path)
            codes = torch.randn(old.shape).to(old.dtype)
            scales = 0.05 + 0.2 * torch.rand(getattr(module, f"{own}_scale_inv").shape)
            setattr(module, own, nn.Parameter(codes))
            setattr(module, f"{own}_scale_inv", nn.Parameter(scales))
            for axis, size in zip((-2, -1), block, strict=True):
                scales = scales.repeat_interleave(size, axis).narrow(axis, 0, old.shape[axis])
            plain.get_parameter(name).data = (codes.float() * scales).to(dtype)
    return model, plain


@pytest.mark.parametrize(
    ("block", "tokens", "options"),
    [
        pytest.param((16, 16), (1, 1), {}, marks=pytest.mark.oldest),
        swept((16, 48), (3, 50), {}),
        swept((24, 16), (2, 3), {}),  # the up projection starts inside a block
        swept((16, 16), (2, 3), {"kernels": "torch", "compiler": "inductor"}),
    ],
    ids=str,
)
def test_the_experts_codes_are_read_in_place(block, tokens, options):
    (model, plain), ids = in_fp8(block), torch.randint(99, tokens)
    fxfuse.optimize(model, **STRICT | options)
    observe(model, ids, use_cache=False)
    with launches() as launched:
        ran = observe(model, ids, use_cache=False)
    assert_same(ran.output, observe(plain, ids, use_cache=False).output)
    experts = [launch.spec for launch in launched if launch.spec.skeleton == "experts"]
    expected = [] if options else [(True, 2 if block[0] == 16 else 1), (True, 1)]
    assert [(spec.quantisation is not None, spec.stacks) for spec in experts] == expected
    assert any("dequantise" in event.name for event in ran.trace.events()) == bool(options)
    fused = {remark.rule for remark in fxfuse.report(model).remarks if remark.kind == "fused"}
    assert fused >= {"experts", "router", "projection", "attention"}


def test_the_reference_of_the_command_line_dequantises_the_experts():
    (model, plain), ids = in_fp8((16, 16)), torch.randint(99, (2, 5))
    assert_same(observe(dequantising(model, Options()), ids).output.logits, observe(plain, ids).output.logits)


@pytest.mark.sweep
def test_inspect_shows_the_experts_of_a_checkpoint_on_their_codes(tmp_path):
    config = in_fp8((16, 16))[1].config
    config.quantization_config = transformers.FineGrainedFP8Config(weight_block_size=(16, 16)).to_dict()
    config.architectures = ["Qwen3MoeForCausalLM"]
    config.save_pretrained(tmp_path)
    result = CliRunner().invoke(app, ["inspect", str(tmp_path), "--format", "json"])
    assert result.exit_code == 0, result.output
    assert "2 routed linears in one launch + activation, on 8-bit weights" in result.output


def test_scales_of_the_wrong_shape_are_refused_by_name():
    model, _ = in_fp8((16, 16))
    experts = model.model.layers[0].mlp.experts
    experts.down_proj_scale_inv = nn.Parameter(experts.down_proj_scale_inv[1:])
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts is damaged: its scales have the shape \(7, 4, 2\)"):
        fxfuse.optimize(model)


@pytest.mark.sweep
@pytest.mark.oldest
@pytest.mark.parametrize("tokens", [1, 16, 2048])
def test_the_kernels_compile_at_the_size_of_qwen3(tokens):
    model, _ = in_fp8((128, 128), width=128, dtype=torch.bfloat16)
    fxfuse.optimize(model, **STRICT)
    with launches() as launched:
        observe(model, torch.ones(1, 1).long(), use_cache=False)
    gated = next(launch.spec for launch in launched if launch.spec.skeleton == "experts")
    with torch.device("meta"):
        stack = [torch.empty(128, 768, 2048, dtype=torch.float8_e4m3fn), torch.empty(128, 6, 16)]
        x, norm = torch.empty(tokens, 2048, dtype=torch.bfloat16), torch.empty(2048, dtype=torch.bfloat16)
        tensors = [x, torch.empty(tokens, 8).long(), *stack * gated.stacks, *[norm] * bool(gated.prologue)]
    assert bind(gated, tensors).sizes.rows == 8 * tokens
    for call, tile in OfflineGpu("sm_90").launches(gated, tensors):
        compiled = compile_launch(call, tile, "sm_90")
        assert compiled.spill_bytes == 0
        assert compiled.shared_bytes <= TARGETS["sm_90"].shared_bytes
