"""The vendor's schedules for a training step, and the tuner's check of them."""

import math

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.codegen.kernel import fused
from fxfuse.private import kernels, new_fake_mode
from fxfuse.runtime import devices
from tests.precision.support import Stack
from tests.support import STRICT, Block
from tests.training.support import check_step, leaves

pytestmark = pytest.mark.oldest


class FavoursVendor(devices.Interpreter):
    def can_time(self):
        return True

    def time(self, run):
        return 2.0 if run.func.__module__ == fused.__module__ else 1.0


@pytest.fixture
def tuned(monkeypatch):
    device = FavoursVendor()
    monkeypatch.setattr(devices, "device_for", lambda _: device)
    monkeypatch.setattr("fxfuse.passes.pipeline._kernels", lambda options, device: "auto")


def winners(model):
    report = fxfuse.report(model)
    assert "dropped" not in " ".join(remark.reason for remark in report.remarks)
    return {(choice.kernel.rpartition("_")[0], choice.schedule.partition(" ")[0]) for choice in report.choices}


def test_the_vendors_library_can_run_every_product_of_a_step(tuned):
    def block(m, x):
        x = F.rms_norm(x, (16,), m.w)
        q, k, v = (F.linear(x, w).unflatten(-1, (-1, 8)).transpose(1, 2) for w in (m.q, m.k, m.v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    model = Block(block, w=(16,), q=(16, 16), k=(8, 16), v=(8, 16))
    check_step(model, *leaves((2, 5, 16)))
    assert winners(model) == {
        ("row", "tile"),
        *((name, "vendor") for name in ("matmul", "attention", "attention_grad")),
    }


def test_an_overflowed_first_step_in_fp8_drops_no_schedule(tuned):
    model = fxfuse.optimize(Stack().bfloat16(), precision=fxfuse.FP8Recipe(), **STRICT)
    (model(torch.randn(7, 32).bfloat16()).sum() * math.inf).backward()
    assert ("matmul", "vendor") in winners(model)


@pytest.mark.parametrize("name", ["cudnn", "flash"])
def test_a_gpus_attention_kernels_take_the_arguments_that_they_are_given(name):
    with new_fake_mode():
        factors = torch.empty(3, 2, 4, 32, 64, dtype=torch.bfloat16).unbind()
        out, log_total = kernels.forward(name, *factors, True, 0.125)
        gradients = kernels.backward(name, out, factors, out, log_total, True, 0.125)
    assert [t.shape for t in (out, log_total, *gradients)] == [out.shape, (2, 4, 32, 1), *[out.shape] * 3]
