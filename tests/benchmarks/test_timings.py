"""The timing parts from warm-up to report. The interpreter's times serve only to carry figures through."""

import pytest
import torch

from benchmarks import kernel_timings, report, timings, warm_ups
from benchmarks.bench import Bench, default_dtype
from benchmarks.calls import Layout, Sample
from benchmarks.cases import CheckFailed
from benchmarks.ceilings import Ceilings, Work, kernel_work, model_work
from benchmarks.contenders import EAGER, OURS, RIVALS, Contender
from benchmarks.models import build
from benchmarks.results import Results
from benchmarks.workers import Result
from benchmarks.workloads import TARGETS, Workload, prepare
from fxfuse.ir.expr import operand
from fxfuse.ir.specs import AttentionSpec, Operand, Output, RowSpec, Span
from tests.benchmarks.running import run_part

BENCH = Bench(gpu=False)


class Keeping(Bench):
    keeps_times = True


@pytest.mark.parametrize(
    "target",
    ["llama-ragged", pytest.param("bert-padded", marks=pytest.mark.sweep)],
)
def test_a_target_goes_from_warm_up_to_the_report(target, tmp_path, monkeypatch):
    monkeypatch.setattr(warm_ups, "_peak_bytes", lambda *args, real=warm_ups._peak_bytes: real(*args) + 1)  # 0 on a CPU
    bench, path = Keeping(False, tmp_path), tmp_path / "results.jsonl"
    results = Results(path, {"device": "cpu (interpreter)"})
    for stage in (*RIVALS, OURS, "time", "kernels"):
        for case, details in run_part(bench, f"{target}.{stage}").items():
            results.add(f"{target}.{stage}", Result(case, "passed", details=details))
    records = report.latest(path)
    (row,) = report.rows(records)
    assert list(row.contenders) == [EAGER, *RIVALS, OURS]
    assert row.verdicts() == [None] * 4  # it is no H100

    lines = [line.split(" | ") for line in report.markdown(records) if line.startswith(f"| `{target}`")]
    assert [line[1] for line in lines[1:6]] == list(row.contenders)
    kernels = {line[1].split("_")[0]: line[-4:] for line in lines[6:]}
    assert all("±" in cell for kind in ("matmul", "attention") for cell in kernels[kind])


def test_a_timing_needs_its_warm_ups(tmp_path):
    with pytest.raises(CheckFailed, match=r"the part \.default comes before"):
        timings.measure(Bench(False, tmp_path), Workload("bert", 1, 5))


def test_a_warm_up_resumes_and_one_that_was_cut_short_gives_no_time(tmp_path, monkeypatch):
    bench, workload = Keeping(False, tmp_path), Workload("bert", 1, 5)
    with torch.no_grad():
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Contender, "warm_up", lambda _: 1 / 0)
            warm_ups.warm_up(bench, workload, "default")
        first = warm_ups.warm_up(bench, workload, "default").details
    assert first["warm_up_s"] is None
    monkeypatch.delattr(Contender, "warm_up")
    assert warm_ups.warm_up(bench, workload, "default").details == first


@pytest.mark.parametrize("workload", [Workload("bert", 1, 5), Workload("gpt2", 1, 5, 2)], ids=str)
def test_a_wrong_contender_is_not_timed(workload, monkeypatch):
    class Wrong(Contender):
        def __init__(self, bench, workload, model, inputs, name):
            super().__init__(bench, workload, model, inputs, EAGER)
            if name == "max-autotune":
                self.model.get_input_embeddings().register_forward_hook(lambda *args: -args[-1])

    monkeypatch.setattr(timings, "Contender", Wrong)
    monkeypatch.setattr(timings, "require_generated", lambda *_: None)
    monkeypatch.setattr(timings.fxfuse, "report", lambda _: timings.fxfuse.Report())
    monkeypatch.setattr(warm_ups, "figures", lambda *_: {})
    monkeypatch.delattr(timings, "time_interleaved")
    with torch.no_grad(), pytest.raises(CheckFailed, match=r"^max-autotune, .*off by"):
        timings.measure(BENCH, workload)


def test_a_wrong_rival_kernel_is_not_timed(monkeypatch):
    monkeypatch.setattr(kernel_timings, "_compiled_reference", lambda bench, spec, tensors: lambda: tensors)
    monkeypatch.delattr(Bench, "kernel_ms")
    spec = RowSpec((Operand(torch.float32),), (Output(operand(0) * 2.0, torch.float32),))
    with pytest.raises(CheckFailed, match="Inductor is off by"):
        kernel_timings.time_kernel(BENCH, Sample("row", spec, (Layout((3, 5), (5, 1), torch.float32),)))


def test_contenders_share_the_weights():
    workload = Workload("gpt2", 1, 5, 2)
    model, inputs = prepare(BENCH, workload)
    for name in (EAGER, *RIVALS, OURS):
        theirs = Contender(BENCH, workload, model, inputs, name).model
        assert theirs is not model
        assert list(map(id, theirs.parameters())) == list(map(id, model.parameters()))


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
