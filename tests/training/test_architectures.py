"""Gradients in architectures beyond the reference five, in training mode with their own dropout."""

import pytest

from testbed.architectures import build
from tests.training.support import check_step

NAMES = [
    *("seq2seq/t5", "causal/bloom", "causal/gemma2", "causal/gpt_oss", "causal/qwen3", "causal/gpt_neox"),
    *("causal/phi3", "causal/falcon", "masked/modernbert", "image/swin"),
]


@pytest.mark.sweep
@pytest.mark.parametrize("name", NAMES)
def test_every_gradient_is_eagers(name):
    model, inputs = build(name)
    ran = check_step(model.train(), **inputs)
    assert ran.backward["attention_grad"] == ran.forward["attention"] > 0
