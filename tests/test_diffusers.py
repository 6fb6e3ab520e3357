"""diffusers' transformers, tiny and at batch 2, where each sample has its own modulation."""

import copy

import pytest
import torch

import fxfuse
from testbed.models import randomise
from tests.support import STRICT, assert_same, check, observe

pytestmark = pytest.mark.sweep
# In fp32 and eval mode, these launch nothing.
FREE = {"empty_like", "split_with_sizes", "type_as", "to", "dropout"}
COPYING_VIEWS = ("aten::reshape", "aten::contiguous", "aten::flatten")


def flux(diffusers, double, single=0):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 3, "joint_attention_dim": 24, "pooled_projection_dim": 8}
    depths = {"num_layers": double, "num_single_layers": single}
    return diffusers.FluxTransformer2DModel(in_channels=4, axes_dims_rope=(4, 4, 8), **sizes, **depths), {
        "hidden_states": torch.randn(2, 21, 4),
        "encoder_hidden_states": torch.randn(2, 7, 24),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.randn(21, 3),
        "txt_ids": torch.randn(7, 3),
    }


def sd3(diffusers, layers, qk_norm=None):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 3, "joint_attention_dim": 24, "pooled_projection_dim": 8}
    sizes |= {"sample_size": 8, "in_channels": 4, "out_channels": 4, "caption_projection_dim": 48}
    return diffusers.SD3Transformer2DModel(num_layers=layers + 1, qk_norm=qk_norm, **sizes), {
        "hidden_states": torch.randn(2, 4, 6, 10),
        "encoder_hidden_states": torch.randn(2, 7, 24),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2) * 1000,
    }


def wan(diffusers, layers):
    sizes = {"attention_head_dim": 12, "num_attention_heads": 3, "text_dim": 24, "freq_dim": 16, "ffn_dim": 40}
    return diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=layers, **sizes), {
        "hidden_states": torch.randn(2, 4, 2, 6, 10),
        "encoder_hidden_states": torch.randn(2, 7, 24),
        "timestep": torch.rand(2) * 1000,
    }


MODELS = {
    "flux, two streams": flux,
    "flux, one stream": lambda diffusers, layers: flux(diffusers, 1, layers),
    "sd3": sd3,
    "sd3.5": lambda diffusers, layers: sd3(diffusers, layers, "rms_norm"),
    "wan": wan,
}


def build(name, layers):
    import diffusers

    model, inputs = MODELS[name](diffusers, layers)
    return randomise(model.eval(), gain=5.0), inputs


def launches(ran):
    parents = [event.cpu_parent for event in ran.trace.events() if event.name == "aten::clone" and event.cpu_parent]
    copies = sum(parent.name in COPYING_VIEWS for parent in parents)
    return ran.kernels.total() + copies + sum(count for op, count in ran.work.items() if op not in FREE)


@pytest.mark.parametrize("name", MODELS)
def test_a_block_is_right_in_at_most_half_of_the_launches(name):
    counts = []
    for layers in (1, 2):
        model, inputs = build(name, layers)
        eager, ran = observe(model, **inputs), check(model, **inputs)
        assert ran.heavy.keys() <= {"einsum"} and fxfuse.report(model).graphs == 1
        counts.append((launches(ran), launches(eager)))
    ours, eagers = (deep - shallow for shallow, deep in zip(*counts, strict=True))
    assert 0 < 2 * ours <= eagers


@pytest.mark.parametrize("name", ["flux, one stream", "sd3.5", "wan"])
def test_it_trains(name):
    model, inputs = build(name, 1)
    fused = fxfuse.optimize(copy.deepcopy(model), **STRICT)
    for each in (model, fused):
        each(**inputs).sample.square().sum().backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (fused, model)))
    assert any(remark.rule == "attention" and remark.kind == "fused" for remark in fxfuse.report(fused).remarks)
