"""The five reference models, tiny, trained on generated kernels."""

import pytest
import torch

from testbed.models import NAMES, build, padded_batch
from tests.training.support import check_step

QUICK = {("gpt2", None, "float32"), ("gptj", None, "float16"), ("bert", None, "bfloat16")}
OLDEST = {("llama", None, "float32")}


def cases():
    for name in NAMES:
        for attention in (None, "eager"):  # None is the model's best
            for dtype in ("float32", "float16", "bfloat16"):
                case = name, attention, dtype
                marks = [pytest.mark.oldest] if case in OLDEST else [] if case in QUICK else [pytest.mark.sweep]
                yield pytest.param(*case, marks=marks)


@pytest.mark.parametrize(("name", "attention", "dtype"), list(cases()))
def test_every_gradient_comes_from_generated_kernels(name, attention, dtype):
    model = build(name, attention=attention, layers=1).to(getattr(torch, dtype))
    ran = check_step(model, **padded_batch(model))
    towers = 2 if name == "clip" else 1
    assert ran.backward["attention_grad"] == ran.forward["attention"] == towers
    assert ran.backward["matmul"] >= 2 * ran.forward["matmul"] > 0
    assert ran.backward["heads"] == ran.forward["heads"] == 2 * (name in ("gptj", "llama"))
    assert ran.heavy == ({"aten::mm": 3} if name == "clip" else {})  # its text-by-image logits
    assert {remark.kind for remark in ran.remarks} == {"fused"}
