"""The checks that the GPU tests and the timings rest on fail on each fault that they look for."""

import math

import pytest
import torch

from benchmarks.bench import Bench, InterpretedH100, require_generated, require_no_setback
from fxfuse import Remark, Report
from fxfuse.codegen.attention.spec import AttentionSpec
from fxfuse.codegen.heads.spec import HeadFormula, Read
from fxfuse.codegen.kernel import reference
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.expr import operand
from fxfuse.runtime.devices import Interpreter
from testbed.calls import Layout, Sample
from testbed.checks import CheckFailed
from tests.benchmarks.running import run_part
from tests.gpu.schedules import check_sample
from tests.gpu.support import setbacks

CPU = torch.device("cpu")


def first_problem(sample, reruns=0):
    return check_sample(InterpretedH100(), sample, CPU, reruns)[1][0]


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
    assert message in first_problem(Sample("row", spec, (Layout((99, 99), (99, 1), torch.bfloat16),)), reruns=1)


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
    problem = first_problem(Sample("attention", spec, layouts))
    assert (problem.startswith("tile"), message in problem) == (True, True)


def test_a_kept_tensor_comes_back_with_its_strides_and_values():
    mask = (torch.rand(3, 1, 9) < 0.5)[1:, :, 2:].expand(-1, 4, -1)
    for tensor in (mask, torch.randn(4, 6).bfloat16().T[1:], torch.tensor(2.5)):
        again = Layout.of(tensor, keep=True).tensor(CPU)
        assert torch.equal(again, tensor)
        assert again.stride() == tensor.stride()


def test_a_model_that_ran_no_kernel_or_lost_a_schedule_fails():
    with pytest.raises(CheckFailed, match="no generated kernel"):
        require_generated([], "auto")
    for kind, reason in [("failed", "did not run"), ("declined", "tile 16x16/1/4 was dropped: it is off")]:
        report = Report([Remark(kind, "mlp", "h.0", "", reason)])
        assert setbacks(report) == [reason]
        with pytest.raises(CheckFailed, match=reason):
            require_no_setback(report)


@pytest.mark.sweep
def test_an_fp8_training_step_is_timed():
    assert run_part(Bench(gpu=False), "wide-fp8.recipe") == {"compare/wide-fp8/recipe": {}}


@pytest.mark.sweep
@pytest.mark.parametrize(
    "part",
    [
        "gemma-window.default",
        "gemma-window.fxfuse",
        "whisper-decode.default",
        "whisper-decode.fxfuse",
        "llama-chat.second-turn",
    ],
)
def test_a_window_an_encoder_and_a_second_turn_are_timed(part):
    assert run_part(Bench(gpu=False), part) == {f"compare/{part.replace('.', '/')}": {}}
