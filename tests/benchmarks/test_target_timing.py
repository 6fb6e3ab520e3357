"""The timing of a target, from warm-up to report. The interpreter's times serve only to carry figures through."""

import multiprocessing
from types import SimpleNamespace

import pytest
import torch

from benchmarks import attention, contender_process, kernel_timings, report, target_timing
from benchmarks.bench import Bench
from benchmarks.ceilings import Ceilings, Work, kernel_work, model_work
from benchmarks.contenders import EAGER, HAND_WRITTEN, OURS, RIVALS, Contender
from benchmarks.results import Results
from benchmarks.workloads import TARGETS, Workload
from fxfuse.codegen.attention.spec import AttentionSpec, Span
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.expr import operand
from testbed.calls import Layout, Sample
from testbed.checks import CheckFailed
from testbed.models import build
from testbed.settings import default_dtype
from tests.support import swept

BENCH = Bench(gpu=False)
BY_NAME = {target.name: target for target in TARGETS}


class Keeping(Bench):
    keeps_times = True


class InThisProcess:
    """A worker that saves the imports. It never answers for the contenders that are `stuck`."""

    stuck = ()

    def __init__(self, log, run, variables):
        self._ours, self._theirs = multiprocessing.Pipe()
        self._run, self._state = run, {}
        self.pipe = SimpleNamespace(send=self._send, fileno=self._ours.fileno, poll=self._ours.poll)
        self.answer = self._ours.recv

    def _send(self, case):
        if case.name in self.stuck:
            return
        vars(contender_process).update(self._state)
        try:
            self._theirs.send(self._run(case))
        except CheckFailed as failure:
            self._theirs.send((str(failure), ""))
        self._state = {name: vars(contender_process).pop(name, None) for name in ("_contender", "_kernels")}

    def stop(self):
        pass


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Times a target, and returns the records."""
    monkeypatch.setattr(target_timing, "Worker", InThisProcess)
    monkeypatch.setattr(
        contender_process, "_peak_bytes", lambda bench, real=contender_process._peak_bytes: real(bench) + 1
    )  # 0 on a CPU

    def run(name, stages=None, quick=False):
        target, results = BY_NAME[name], Results(tmp_path / "results.jsonl", {"device": "cpu (interpreter)"})
        wanted = {target: stages or target_timing.stages(target)}
        for part, result in target_timing.TargetTiming(
            Keeping(False, tmp_path), wanted, tmp_path / "log", quick=quick
        ).run(3600):
            results.add(part, result)
        return results

    return run


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("target", "quick"),
    [
        ("bert-padded", True),
        swept("llama-decode", False),
        swept("llama-ragged", False),
        swept("flux-block", False),
        swept("qwen3-moe-decode", False),
    ],
)
def test_a_target_goes_from_warm_up_to_the_report(run, target, quick):
    results = run(target, quick=quick)
    records = results.of()
    assert results.of(status="passed") == records
    (row,) = report.rows(records)
    assert list(row.contenders) == [EAGER, *RIVALS, *[HAND_WRITTEN] * (target == "llama-decode"), OURS]
    assert row.verdicts() == [None] * 4  # it is no H100

    count = 1 + len(row.contenders)
    lines = [line.split(" | ") for line in report.markdown(records) if line.startswith(f"| `{target}`")]
    assert [line[1] for line in lines[1:count]] == list(row.contenders)
    kernels = {line[1].split("_")[0]: line[-4:] for line in lines[count:]}
    for kind in ("matmul", "attention"):  # a quick run leaves Inductor's kernel out
        assert ["±" in cell for cell in kernels[kind]] == [True, True, True, not quick]
    assert sum("(µs): floor" in line for line in report.brief(records)) == len(lines) - count


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["bert-small", swept("gpt2-decode")])
def test_a_rival_that_is_late_or_wrong_is_named_and_not_timed(run, monkeypatch, target):
    class Wrong(Contender):
        def __init__(self, bench, workload, model, inputs, name):
            if name == "default":
                model.get_input_embeddings().weight.neg_()
            super().__init__(bench, workload, model, inputs, name)

    def wait(pipes, timeout, real=target_timing.wait):
        if not (answered := real(pipes, 0)):  # and none will, so the time passes
            monkeypatch.setattr(target_timing, "time", SimpleNamespace(monotonic=lambda: 1e12))
        return answered

    monkeypatch.setattr(contender_process, "Contender", Wrong)
    monkeypatch.setattr(InThisProcess, "stuck", ["max-autotune"])
    monkeypatch.setattr(target_timing, "wait", wait)
    results = run(target, ["time"])
    (row,) = report.rows(results.of(status="passed"))
    assert list(row.contenders) == [EAGER, "reduce-overhead", OURS]
    assert [record["case"] for record in results.of(status="failed")] == [f"check/{target}/default"]
    assert [record["part"] for record in results.of(status="not run")] == [f"{target}.max-autotune"]
    text = "\n".join(report.brief(results.of(status="passed")))
    assert "max-autotune is absent (it was not ready in time)" in text
    assert "default is absent (default, " in text


def test_a_warm_up_gives_its_time_only_from_a_cold_start(tmp_path, monkeypatch):
    def seconds(folder):
        return contender_process.warm_up(Keeping(False, tmp_path), Workload("bert", 1, 5), EAGER, folder).details[
            "warm_up_s"
        ]

    with torch.no_grad():
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Contender, "warm_up", lambda _: 1 / 0)
            seconds(tmp_path / "cut short")
        assert seconds(tmp_path / "cut short") is None
        assert 0 < seconds(tmp_path / "whole") == seconds(tmp_path / "whole")


def test_a_wrong_rival_kernel_is_not_timed(monkeypatch):
    monkeypatch.setattr(kernel_timings, "_compiled_reference", lambda bench, spec, tensors: lambda: tensors)
    spec = RowSpec((Operand(torch.float32),), (Output(operand(0) * 2.0, torch.float32),))
    with pytest.raises(CheckFailed, match="Inductor is off by"):
        kernel_timings.Kernel(BENCH, Sample("row", spec, (Layout((3, 5), (5, 1), torch.float32),)), with_inductor=True)


@pytest.mark.parametrize(("queries", "mask_rows"), [(1, 1), (3, 1), (3, 3)])
def test_the_bare_attention_reads_keys_once_and_gives_sdpas_values(monkeypatch, queries, mask_rows):
    q, (k, v), mask = torch.randn(2, 6, queries, 8), torch.randn(2, 2, 2, 5, 8), torch.randn(2, 1, mask_rows, 5)
    sdpa, seen = torch.nn.functional.scaled_dot_product_attention, []
    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", lambda *args: seen.append(args) or sdpa(*args))
    torch.testing.assert_close(attention.masked_sdpa(q, k, v, mask), sdpa(q, k, v, mask, enable_gqa=True))
    assert [(args[1] is k, args[2] is v) for args in seen] == [(True, True)]


def test_a_rival_that_lost_its_attention_kernel_fails():
    attention.require_called("flash", "torch.ops.aten._scaled_dot_product_flash_attention.default(q, k, v)")
    with pytest.raises(CheckFailed, match="given cudnn attention"):
        attention.require_called("cudnn", "torch.ops.aten._scaled_dot_product_flash_attention.default(q, k, v)")


def test_a_llama_step_reads_its_weights_in_the_time_that_the_target_assumes():
    with default_dtype(torch.bfloat16), torch.device("meta"):
        model = build("llama", tiny=False)
    model.forward = lambda **_: [
        m(m.weight.new_empty(1, m.in_features)) for m in model.modules() if hasattr(m, "in_features")
    ]
    work = model_work(model, TARGETS[0].workload, {"input_ids": torch.empty(1, 32)})
    assert Ceilings(798e12, 3e12).floor(work) == {"floor_ms": pytest.approx(0.82, abs=0.01), "bound": "memory"}


def test_an_attention_counts_only_the_keys_in_its_spans():
    spec = AttentionSpec(operand(0), (), torch.float32, torch.float32, solid_score=operand(0))
    q, k = torch.empty(1, 4, 1, 16), torch.empty(1, 2, 64, 16)
    spans = torch.tensor([[[[8, 24, Span.SOLID]]]], dtype=torch.int32)
    assert kernel_work(spec, [q, k, k, spans]) == Work(flops=4 * 4 * 16 * 16, bytes=2 * q.nbytes + 2 * k.nbytes / 4)
