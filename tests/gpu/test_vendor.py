"""When the vendor's kernels run in place of generated ones."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxfuse
from fxfuse.codegen.kernel import candidates
from fxfuse.private import kernels
from fxfuse.runtime import ops
from fxfuse.runtime.schedules import launches
from fxfuse.runtime.tuning import chooser
from fxfuse.runtime.tuning.chooser import Chooser
from tests import simgpu
from tests.codegen import specs
from tests.support import assert_same

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("capability", "choice", "generated"), [((7, 5), "auto", False), ((7, 5), "triton", True), ((8, 0), "auto", True)]
)
def test_below_sm_80_torch_runs_by_default(monkeypatch, capability, choice, generated):
    untouched, x = torch.nn.LayerNorm(16).cuda(), torch.randn(3, 16, device="cuda")
    options = {"kernels": choice, "compiler": "eager", "tune": False, "cuda_graphs": False, "strict": True}
    fxfuse.optimize(copy.deepcopy(untouched), **options)(x)  # so that Triton's driver keeps the real capability
    model = fxfuse.optimize(copy.deepcopy(untouched), **options)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    with launches() as seen:
        assert_same(model(x), untouched(x))
    assert len(seen) == generated
    reasons = [remark.reason for remark in fxfuse.report(model).remarks if remark.kind != "fused"]
    assert ["compute capability 7.5" in reason for reason in reasons] == [True] * (not generated)


@contextlib.contextmanager
def without_cudnn():
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture
def attend(monkeypatch):
    """Calls training's attention, for which the vendor's kernels rank first, and names those that ran."""
    spec = specs.attention(torch.bfloat16, zero_if_all_masked=True, heads_inner=True, statistics="log-sum-exp")
    op, ran = ops.op_for(spec, ops.Policy("auto", strict=True, tune=False)), []
    factors = list(torch.randn(3, 2, 2, 16, 16, device="cuda", dtype=torch.bfloat16))

    def vendor_first(*args, **kwargs):
        return sorted(candidates(*args, **kwargs), key=lambda schedule: schedule.tile is not None)

    def forward(name, *args, real=kernels.forward):
        ran.append(name)
        return real("flash" if simgpu.ACTIVE else name, *args)  # the simulator has no cuDNN

    def attend():
        ran.clear()
        with launches() as seen:
            result, _ = op.run(factors)
        exact = F.scaled_dot_product_attention(*(t.cpu().float() for t in factors), scale=0.25)
        untouched = F.scaled_dot_product_attention(*(t.cpu() for t in factors), scale=0.25)
        assert_same(result.cpu().contiguous(), untouched.contiguous(), exact.contiguous())
        return ran + ["generated"] * bool(seen)

    monkeypatch.setattr(op, "chooser", Chooser(vendor=True, tune=False, strict=True))
    monkeypatch.setattr(chooser, "candidates", vendor_first)
    monkeypatch.setattr(kernels, "forward", forward)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        yield attend


@pytest.mark.parametrize(
    ("setting", "kernel"),
    [(without_cudnn, "flash"), (deterministic, "flash"), (lambda: sdpa_kernel(SDPBackend.MATH), "generated")],
    ids=["without cuDNN", "deterministic", "without either"],
)
@pytest.mark.parametrize("after_a_call", [False, True])
def test_the_vendors_attention_follows_torchs_settings(attend, setting, kernel, after_a_call):
    if after_a_call:
        assert attend() == ["cudnn"]
    with setting():
        assert attend() == [kernel]
    if not after_a_call:
        assert attend() == ["cudnn"]
