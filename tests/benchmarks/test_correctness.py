"""The correctness parts pass on the interpreter, and fail on each fault that they look for."""

import math

import pytest
import torch

from benchmarks import kernel_checks
from benchmarks.bench import Bench, require_generated, require_no_setback
from benchmarks.calls import Layout, Sample
from benchmarks.cases import CheckFailed
from fxfuse import Remark, Report
from fxfuse.ir.expr import operand
from fxfuse.ir.reference import reference
from fxfuse.ir.specs import AttentionSpec, HeadFormula, Operand, Output, Read, RowSpec
from fxfuse.runtime.devices import Interpreter
from tests.benchmarks.running import run_part

BENCH = Bench(gpu=False)


class Rerunning(Bench):
    reruns = 1


def test_a_decode_step_checks_every_kind_of_kernel_and_schedule():
    checked = [details for details in run_part(BENCH, "kernels.bf16-decode").values() if "errors" in details]
    assert {name for details in checked for name in details["skeletons"]} == {
        *("row", "matmul", "heads", "attention", "merge")
    }
    schedules = {name for details in checked for name in details["errors"]}
    for kind in ("tile 1x", "staged", "splits", "vendor library"):
        assert any(kind in name for name in schedules)


@pytest.mark.sweep
def test_a_prompt_checks_the_cache_write_as_a_launch_of_its_own():
    details = run_part(BENCH, "kernels.bf16-forward")
    (attention,) = (found for name, found in details.items() if name.startswith("attention_"))
    assert attention["skeletons"] == ["attention", "heads"]
    assert {"nan_survives", "no_tf32/matmul", "spans/additive"} < details.keys()


@pytest.mark.parametrize("skeleton", ["matmul", "attention"])
def test_fp32_products_are_held_against_fp64(skeleton):
    assert 0 < max(kernel_checks.check_no_tf32(BENCH, skeleton).details["errors"].values()) < 1e-5


def test_nan_is_followed_through_every_tile():
    assert set(kernel_checks.check_nan_survives(BENCH).details["errors"].values()) == {0}


@pytest.mark.sweep
@pytest.mark.parametrize("part", ["inductor", "generate"])
def test_a_model_reports_its_error_and_its_launches(part):
    first, *_ = run_part(BENCH, part).values()
    assert first["error"] < 1e-4
    assert {"matmul", "attention"} <= first["launches"].keys()


def test_the_replay_part_runs_with_no_cuda_graph():
    assert run_part(BENCH, "replay")["replay/threads"]["error"] < 1e-4


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda out, launch: out[-1, -1].fill_(torch.nan), "off by inf"),
        (lambda out, launch: out[-1, -1].add_(1.0), "off by"),
        (lambda out, launch: out[0, 0].add_(launch % 2 / 32), "changes from run to run"),
    ],
    ids=["unwritten", "one wrong element", "race"],
)
def test_a_faulty_kernel_fails_its_case(fault, message, monkeypatch):
    count = iter(range(100))

    def launch(self, source, call, tile):
        fault(call.outputs[0].copy_(call.tensors[0] * 2), next(count))

    monkeypatch.setattr(Interpreter, "launch", launch)
    spec = RowSpec((Operand(torch.bfloat16),), (Output(operand(0) * 2.0, torch.bfloat16),))
    with pytest.raises(CheckFailed, match=message):
        kernel_checks.check_kernel(
            Rerunning(gpu=False), Sample("row", spec, (Layout((99, 99), (99, 1), torch.bfloat16),))
        )


@pytest.mark.parametrize(("slot", "value", "message"), [(2, math.nan, "off by inf"), (3, 1.0, "another slot")])
def test_a_faulty_cache_write_fails_its_case(slot, value, message, monkeypatch):
    def launch(self, source, call, tile):
        call.outputs[0].copy_(reference(call.spec, call.tensors)[0])
        call.tensors[2][..., slot, 0] += value

    monkeypatch.setattr(Interpreter, "launch", launch)
    copy = HeadFormula(operand(0), (Read(0, 0, 16),), (torch.float32,), 16, torch.float32)
    spec = AttentionSpec(operand(0) * 0.25, (), torch.float32, torch.float32, new=(copy, copy))
    token, cache = (Layout.of(torch.empty(1, 1, length, 16), keep=False) for length in (1, 5))
    layouts = (token, cache, cache, Layout.of(torch.tensor([2]), keep=True), token, token)
    with pytest.raises(CheckFailed, match=f"^tile [^;]*{message}"):
        kernel_checks.check_kernel(BENCH, Sample("attention", spec, layouts))


@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_spans_pass_until_they_are_one_key_short(kind, monkeypatch):
    spans = kernel_checks.SPANS
    kernel_checks.check_spans(BENCH, kind)
    monkeypatch.setattr(kernel_checks, "SPANS", lambda *args: spans(*args) - torch.tensor([0, 1, 0]))
    with pytest.raises(CheckFailed, match="a span is"):
        kernel_checks.check_spans(BENCH, kind)


def test_a_kept_tensor_comes_back_with_its_strides_and_values():
    mask = (torch.rand(3, 1, 9) < 0.5)[1:, :, 2:].expand(-1, 4, -1)
    for tensor in (mask, torch.randn(4, 6).bfloat16().T[1:], torch.tensor(2.5)):
        again = Layout.of(tensor, keep=True).tensor(BENCH.device)
        assert torch.equal(again, tensor)
        assert again.stride() == tensor.stride()


def test_a_model_that_ran_no_kernel_or_lost_a_schedule_fails():
    with pytest.raises(CheckFailed, match="no generated kernel"):
        require_generated([], "auto")
    for kind, reason in [("failed", "did not run"), ("declined", "tile 16x16/1/4 was dropped: it is off")]:
        with pytest.raises(CheckFailed, match=reason):
            require_no_setback(Report([Remark(kind, "mlp", "h.0", "", reason)]))


def test_a_training_step_checks_every_kind_of_kernel_and_is_timed():
    checked = [details for details in run_part(BENCH, "training.bf16-kernels").values() if "errors" in details]
    assert {name for each in checked for name in each["skeletons"]} >= {"row", "matmul", "heads", "attention_grad"}
    assert run_part(BENCH, "wide-fp8.recipe") == {"compare/wide-fp8/recipe": {}}
