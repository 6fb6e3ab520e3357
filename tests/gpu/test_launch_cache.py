"""A call with the layouts of an earlier one repeats its steps, and any other call does not."""

import pytest
import torch

from fxfuse.codegen.kernel import Schedule, candidates, reference
from fxfuse.codegen.row.spec import Operand
from fxfuse.runtime import ops
from fxfuse.runtime.schedules import launches
from fxfuse.runtime.tuning import chooser
from fxfuse.runtime.tuning.chooser import Chooser
from tests.codegen import specs
from tests.gpu.support import CUDA, randn

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("new_process")]

F32 = torch.float32
GATED = specs.matmul(F32, specs.gated(F32))
MASKED = specs.attention(F32, Operand(torch.bool), zero_if_all_masked=True, heads_inner=True)
TENSORS = {
    GATED: lambda: [randn(2, 3, 32), randn(16, 32), randn(16, 32)],
    MASKED: lambda: [randn(1, 2, 1, 16), randn(1, 2, 300, 16), randn(1, 2, 300, 16), randn(1, 300) > -0.5],
}


@pytest.fixture
def bindings(monkeypatch):
    """Grows with each call that takes the long way."""
    seen = []
    monkeypatch.setattr(Chooser, "run", lambda *args, real=Chooser.run: seen.append(None) or real(*args))
    return seen


def run(op, tensors):
    with launches() as seen:
        outputs = op.overload(tensors)
    torch.testing.assert_close(outputs, reference(op.spec, tensors, exact=True), rtol=1e-4, atol=1e-4)
    return seen


def op_for(spec):
    return ops.op_for(spec, ops.Policy("auto", strict=True, tune=False))


@pytest.mark.parametrize("vendor", [False, True], ids=["generated", "vendor"])
@pytest.mark.parametrize("spec", TENSORS, ids=["matmul", "attention in splits"])
def test_later_calls_bind_nothing_and_launch_the_same(monkeypatch, bindings, spec, vendor):
    if vendor:
        monkeypatch.setattr(chooser, "candidates", lambda device, call, vendor: call.kernel.vendor_schedules(call))
    first, *later = (run(op_for(spec), TENSORS[spec]()) for _ in range(3))
    assert later == [first] * 2
    assert [each.tile.splits > 1 for each in first] == {GATED: [False], MASKED: [] if vendor else [True]}[spec]
    assert len(bindings) == 1


def test_one_tensor_in_two_places_is_not_assumed_again(bindings):
    x, weight, other = TENSORS[GATED]()
    run(op_for(GATED), [x, weight, weight])
    run(op_for(GATED), [x, weight, other])
    assert len(bindings) == 1


def test_a_copy_of_uneven_rows_is_made_on_every_call(bindings):
    for _ in range(2):
        run(op_for(GATED), [randn(2, 5, 32)[:, :3], *TENSORS[GATED]()[1:]])
    assert len(bindings) == 1


def test_another_stride_alignment_or_setting_takes_the_long_way(bindings):
    x, *weights = TENSORS[GATED]()
    shifted = [randn(x.numel() + offset)[offset:].view_as(x) for offset in (4, 1)]
    for given in (x, *shifted, randn(2, 3, 64)[..., ::2]):
        run(op_for(GATED), [given, *weights])
    assert len(bindings) == 4
    with torch.autocast("cuda"):
        run(op_for(GATED), [x, *weights])
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        op_for(GATED).overload([x, *weights])
    finally:
        matmul.fp32_precision = before
    assert len(bindings) == 6


def test_a_repeated_launch_goes_to_the_current_stream():
    tensors, graph = TENSORS[GATED](), torch.cuda.CUDAGraph()
    run(op_for(GATED), tensors)
    with torch.cuda.graph(graph):
        outputs = op_for(GATED).overload(tensors)
    tensors[0].copy_(torch.randn_like(tensors[0]))
    graph.replay()
    torch.testing.assert_close(outputs, reference(GATED, tensors), rtol=1e-4, atol=1e-4)


def test_the_number_of_layouts_is_bounded(monkeypatch):
    monkeypatch.setattr(chooser, "_MAX_LAYOUTS", 2)
    for rows in range(5, 9):
        run(op_for(GATED), [randn(rows, 32), *TENSORS[GATED]()[1:]])
    assert len(op_for(GATED).chooser._recorded) <= 2


def test_a_schedule_whose_result_has_other_strides_is_dropped(monkeypatch):
    def transposed(device, call):
        return [torch.zeros(call.outputs[0].shape[::-1], device=CUDA).permute(2, 1, 0)]

    first = Schedule("transposed", transposed)
    monkeypatch.setattr(chooser, "candidates", lambda *args, **kwargs: [first, *candidates(*args, **kwargs)])
    assert run(op_for(GATED), TENSORS[GATED]())
    assert ["does not lie in memory" in reason for _, reason in op_for(GATED).problems] == [True]
