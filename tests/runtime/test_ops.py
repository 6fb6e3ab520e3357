"""An op's choice of schedule, and what it does when a kernel fails."""

import pytest
import torch

from fxfuse.codegen.kernel import reference
from fxfuse.codegen.row.spec import Operand
from fxfuse.reports.remarks import UnfusedWarning
from fxfuse.runtime.schedules import launches
from fxfuse.runtime.tuning import tuner
from tests.codegen import specs
from tests.runtime import stand_in
from tests.runtime.stand_in import DEFAULT, SECOND, THIRD, TILES

pytestmark = pytest.mark.oldest

F32 = torch.float32
LINEAR = specs.matmul(F32, specs.linear(F32))
GATED = specs.matmul(F32, specs.gated(F32))
NORM = specs.add_and_layer_norm(F32)
ATTENTION = specs.attention(F32, Operand(torch.bool), zero_if_all_masked=True, heads_inner=True)


def tensors_for(spec, rows=5, width=20, dtype=F32):
    if spec.skeleton == "attention":
        factors = [torch.randn(1, 2, length, 8, dtype=dtype) for length in (rows, width, width)]
        return [*factors, torch.randn(rows, width) > -0.5]
    if spec.skeleton == "row":
        shapes = [(rows, width), (rows, width), (width,), (width,)]
    else:
        shapes = [(rows, 24), (width, 24), (width,) if spec.branches[0].products[0].bias else (width, 24)]
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def run(op, tensors):
    """Checks the result, and returns the launches."""
    with launches() as seen:
        outputs = op.overload(tensors)
    torch.testing.assert_close(outputs, reference(op.spec, tensors), rtol=1e-4, atol=1e-4)
    return seen


def tiles(seen):
    return [launch.tile for launch in seen]


class TestTuning:
    @pytest.mark.parametrize("spec", [LINEAR, ATTENTION], ids=["matmul", "attention"])
    @pytest.mark.parametrize("fastest", TILES, ids=str)
    def test_the_fastest_tile_wins(self, gpu, new_op, spec, fastest):
        gpu.costs[fastest] = 0.5
        op = new_op(spec)
        assert tiles(run(op, tensors_for(spec)))[-1] == fastest
        assert tiles(run(op, tensors_for(spec))) == [fastest]
        assert gpu.timed == list(TILES)
        assert not op.problems

    @pytest.mark.parametrize(
        ("fault", "reason"),
        [
            (stand_in.refuses_to_compile, "RuntimeError: out of resource: shared memory"),
            (stand_in.stores_nothing, "its result is off by inf"),
            (stand_in.swaps_rows, "its result is off by 1."),
        ],
    )
    def test_a_faulty_candidate_is_dropped_and_reported(self, gpu, new_op, fault, reason):
        gpu.faults[SECOND] = fault
        op, tensors = new_op(LINEAR), tensors_for(LINEAR)
        tensors[0].zero_()  # as in a warm-up, where all rows are alike
        assert tiles(run(op, tensors))[-1] == THIRD
        assert gpu.timed == [DEFAULT, THIRD]
        ((kind, report),) = op.problems
        assert kind == "declined"
        assert report.startswith(f"tile {SECOND} was dropped: {reason}")

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
    def test_rounding_drops_no_candidate(self, gpu, new_op, dtype):
        masked = specs.attention(dtype, Operand(torch.bool), torch.finfo(dtype).min)
        for spec in (specs.matmul(dtype, specs.gated(dtype)), masked):
            op = new_op(spec, "auto")
            op.overload(tensors_for(spec, dtype=dtype))
            assert not op.problems
        assert gpu.timed == [*TILES, None] * 2

    @pytest.mark.parametrize(
        ("spec", "sizes", "tunings"),
        [
            (LINEAR, [(5, 20), (7, 20), (8, 20)], 1),
            (LINEAR, [(8, 20), (9, 20), (8, 20)], 2),
            (LINEAR, [(5, 20), (5, 21)], 2),
            (ATTENTION, [(1, 17), (1, 18), (1, 32)], 1),
            (ATTENTION, [(1, 32), (1, 33)], 2),
        ],
    )
    def test_a_bucket_is_tuned_once(self, gpu, new_op, spec, sizes, tunings):
        op = new_op(spec)
        for rows, width in sizes:
            run(op, tensors_for(spec, rows, width))
        assert gpu.timed == list(TILES) * tunings

    def test_a_weight_layout_is_a_bucket_of_its_own(self, gpu, new_op):
        op, (x, weight, bias) = new_op(LINEAR), tensors_for(LINEAR)
        run(op, [x, weight, bias])
        run(op, [x, weight.T.contiguous().T, bias])
        assert gpu.timed == list(TILES) * 2

    def test_a_capture_runs_the_default_and_leaves_tuning_for_later(self, gpu, new_op):
        op, tensors = new_op(LINEAR), tensors_for(LINEAR)
        gpu.capturing = True
        assert tiles(run(op, tensors)) == [DEFAULT]
        assert not gpu.timed
        gpu.capturing = False
        run(op, tensors)
        gpu.capturing = True
        assert tiles(run(op, tensors)) == [SECOND]

    @pytest.mark.parametrize("spec", [GATED, NORM, ATTENTION], ids=["matmul", "row", "attention"])
    def test_inputs_and_the_random_state_are_left_alone(self, gpu, new_op, spec):
        tensors = tensors_for(spec)
        before = [*(tensor.clone() for tensor in tensors), torch.get_rng_state()]
        run(new_op(spec, "auto"), tensors)
        assert gpu.timed
        assert all(map(torch.equal, before, [*tensors, torch.get_rng_state()]))

    @pytest.mark.parametrize(
        ("spec", "kernels", "skeletons"),
        [
            (LINEAR, "auto", []),
            (ATTENTION, "auto", []),
            (GATED, "auto", ["row"]),
            (NORM, "auto", ["row"]),
            (GATED, "triton", ["matmul"]),
            (ATTENTION, "triton", ["attention"]),
            (GATED, "torch", []),
        ],
    )
    def test_only_auto_offers_the_vendor_library(self, gpu, new_op, spec, kernels, skeletons):
        gpu.costs[None] = 0.1
        op, tensors = new_op(spec, kernels), tensors_for(spec)
        run(op, tensors)
        assert [launch.spec.skeleton for launch in run(op, tensors)] == skeletons
        assert (None in gpu.timed) == (kernels == "auto")
        assert [t.stride() for t in op.overload(tensors)] == [t.stride() for t in spec.allocate(tensors)]

    @pytest.mark.parametrize("where", ["reference", "candidate"])
    def test_without_memory_to_tune_in_the_default_runs(self, gpu, new_op, monkeypatch, where):
        if where == "reference":
            monkeypatch.setattr(tuner, "expected", lambda *args: stand_in.runs_out_of_memory(*args, None))
        else:
            gpu.faults[THIRD] = stand_in.runs_out_of_memory
        op = new_op(LINEAR)
        assert tiles(run(op, tensors_for(LINEAR)))[-1] == DEFAULT
        assert list(op.problems) == [("declined", "there was no memory to tune in, so the default tile runs")]


class TestFailure:
    @pytest.mark.parametrize("capturing", [False, True])
    def test_it_warns_once_and_falls_back(self, gpu, new_op, capturing):
        gpu.capturing, gpu.faults = capturing, dict.fromkeys(TILES, stand_in.refuses_to_compile)
        op, other = new_op(LINEAR, strict=False), new_op(GATED, strict=False)
        with pytest.warns(UnfusedWarning, match="shared memory") as caught:
            assert run(op, tensors_for(LINEAR)) == []
            assert run(other, tensors_for(GATED)) == []
            attempts = len(gpu.launched)
            assert run(op, tensors_for(LINEAR)) == []
        assert len(caught) == 1
        assert len(gpu.launched) == attempts
        assert all([kind for kind, _ in each.problems].count("failed") == 1 for each in (op, other))

    def test_it_raises_under_strict(self, gpu, new_op):
        gpu.faults = dict.fromkeys(TILES, stand_in.refuses_to_compile)
        with pytest.raises(RuntimeError, match=r"every schedule was dropped.*shared memory"):
            run(new_op(LINEAR), tensors_for(LINEAR))

    def test_running_out_of_memory_is_the_callers_to_handle(self, gpu, new_op):
        op, tensors = new_op(LINEAR, strict=False), tensors_for(LINEAR)
        run(op, tensors)
        gpu.faults[SECOND] = stand_in.runs_out_of_memory
        with pytest.raises(torch.OutOfMemoryError):
            run(op, tensors)
        gpu.faults.clear()
        assert tiles(run(op, tensors)) == [SECOND]


@pytest.mark.parametrize("spec", [LINEAR, GATED, NORM, ATTENTION], ids=["linear", "gated", "norm", "attention"])
@pytest.mark.parametrize(("rows", "width"), [(0, 20), (5, 0)])
def test_empty_tensors_launch_nothing(gpu, new_op, spec, rows, width):
    tensors = tensors_for(spec, rows, width)
    outputs = new_op(spec).overload(tensors)
    assert [(t.shape, t.dtype) for t in outputs] == [(t.shape, t.dtype) for t in spec.allocate(tensors)]
    assert not gpu.launched


@pytest.mark.parametrize("spec", [GATED, NORM, ATTENTION], ids=["matmul", "row", "attention"])
def test_an_op_keeps_the_contract_of_torch_library(new_op, spec):
    op, tensors = new_op(spec), tensors_for(spec)
    assert [launch.kernel for launch in run(op, tensors)] == [op.source.name]
    torch.library.opcheck(op.overload, (tensors,), test_utils=("test_schema", "test_faketensor"))
