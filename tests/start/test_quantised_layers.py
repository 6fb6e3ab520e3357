"""A quantised model's layers are traced once too, and each keeps its own format and scales."""

from collections import Counter

import pytest
import torch

import fxfuse
from testbed.models import build, padded_batch
from testbed.quantised import dequantised, quantised
from tests.start.test_layers import ON_TORCH
from tests.support import assert_same, swept


def assert_right(model):
    inputs = padded_batch(model) | {"use_cache": False}
    with torch.no_grad():
        assert_same(model(**inputs), fxfuse.restore(dequantised(model))(**inputs))


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("form", "other"),
    [("nf4", {"kind": "fp4"}), swept("torchao-int4", {"group": 16}), swept("block-fp8", {"block": (32, 16)})],
)
def test_a_layer_in_another_format_is_traced_and_a_change_to_a_copied_one_is_seen(layer_calls, form, other):
    model = build("llama", layers=4)
    for index, layer in enumerate(model.model.layers):
        quantised(layer.mlp, form, **(other if index == 1 else {}))
    assert_right(fxfuse.optimize(model, **ON_TORCH))
    assert layer_calls == Counter(traced=2, copied=2)
    changed, source = (model.model.layers[index].mlp.up_proj for index in (3, 1))
    for name, parameter in source.named_parameters():
        setattr(changed, name, parameter)
    changed.block_size = getattr(source, "block_size", None)
    assert_right(model)
    assert fxfuse.report(model).graphs == 2


@pytest.mark.sweep
def test_the_hook_of_gradient_checkpointing_does_not_make_each_frame_trace_the_layers(layer_calls):
    model = build("llama", layers=4).requires_grad_(False).train()
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    inputs = padded_batch(model)
    fxfuse.optimize(model, **ON_TORCH)(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
    assert layer_calls.total() == 4
