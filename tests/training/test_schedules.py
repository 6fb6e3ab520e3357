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
from tests.support import STRICT, Block, swept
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


def padded_attention(causal):
    def attend(m, q, k, v, real):
        index = torch.arange(q.shape[2])
        seen = real[:, None, None] & (index <= index[:, None]) if causal else real[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)

    return Block(attend), leaves((4, 4, 19, 8), (4, 2, 19, 8), (4, 2, 19, 8))


@pytest.mark.parametrize("causal", [True, swept(False)])
def test_the_vendors_attention_is_tuned_on_a_mask_of_ones_and_then_takes_any_padding(tuned, causal):
    (model, factors), index = padded_attention(causal), torch.arange(19)
    for real in (torch.ones(4, 19, dtype=torch.bool), torch.stack([index > 6, index < 9, index % 3 > 0, index < 0])):
        ran = check_step(model, *factors, real)
        assert {("attention", "vendor"), ("attention_grad", "vendor")} < winners(model)
        fxfuse.restore(model)
    assert (ran.forward, ran.backward) == ({}, {"row": 1})  # nothing was tuned again


@pytest.mark.sweep
def test_a_kernel_that_ignores_the_padding_is_dropped_even_on_a_mask_of_ones(tuned, monkeypatch):
    def forward(name, q, k, v, mask, scale, real=kernels.forward):
        return real(name, q, k, v, mask._replace(bias=None), scale)

    monkeypatch.setattr(kernels, "forward", forward)
    model, factors = padded_attention(causal=True)
    ran = check_step(model, *factors, torch.ones(4, 19, dtype=torch.bool))
    assert (ran.forward, "vendor library, cpu was dropped" in ran.reasons("declined")) == ({"attention": 1}, True)


def test_an_overflowed_first_step_in_fp8_drops_no_schedule(tuned):
    model = fxfuse.optimize(Stack().bfloat16(), precision=fxfuse.FP8Recipe(), **STRICT)
    (model(torch.randn(7, 32).bfloat16()).sum() * math.inf).backward()
    assert ("matmul", "vendor") in winners(model)


@pytest.mark.parametrize(("name", "window"), [("cudnn", (None, 0)), ("flash", (None, 0)), ("flash", (7, 0))])
def test_a_gpus_attention_kernels_take_the_arguments_that_they_are_given(name, window):
    with new_fake_mode():
        factors = torch.empty(3, 2, 4, 32, 64, dtype=torch.bfloat16).unbind()
        mask = kernels.Mask(window, torch.empty(2, 1, 1, 32, dtype=torch.bfloat16) if name == "cudnn" else None)
        out, log_total = kernels.forward(name, *factors, mask, 0.125)
        gradients = kernels.backward(name, out, factors, out, log_total, mask, 0.125)
    assert [t.shape for t in (out, log_total, *gradients)] == [out.shape, (2, 4, 32, 1), *[out.shape] * 3]
