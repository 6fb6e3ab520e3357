"""The tuner with the real timer, which captures each candidate in a CUDA graph."""

import pytest
import torch

import fxfuse
from fxfuse.runtime import devices
from fxfuse.runtime.schedules import launches
from tests.gpu.support import CUDA, REAL, first_captures, optimized, randn, reserved, rows, setbacks
from tests.support import Block, assert_same

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("new_process")]


def layers(m, x):
    for _ in range(8):
        x = torch.nn.functional.linear(x, m.w).tanh()
    return x


def does_not_launch(call):
    raise RuntimeError("out of resource: shared memory")


def is_wrong(call):
    call.outputs[0].add_(1)


def raises_in_a_capture(call):
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("not in a capture")


def waits_for_the_device(call):
    """CUDA then invalidates the timer's capture."""
    call.outputs[0].sum().item()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (does_not_launch, "out of resource"),
        (is_wrong, "its result is off"),
        (raises_in_a_capture, "not in a capture"),
        (waits_for_the_device, "captur"),
    ],
)
def test_a_failing_candidate_is_dropped_and_breaks_nothing(monkeypatch, graphs, fault, reason):
    def launcher(self, source, call, tile, stock=devices.Gpu.launcher):
        launch, arguments = stock(self, source, call, tile)
        if tile != self.tiles(call.spec, call.sizes)[0]:
            return launch, arguments
        faulty.add(tile)
        return lambda *arguments: (launch(*arguments), fault(call)), arguments

    monkeypatch.setattr(devices.Gpu, "launcher", launcher)
    faulty, untouched, x = set(), Block(layers, w=(64, 64)).to(CUDA), randn(21, 64)
    untouched.w.mul_(0.4)  # or the layers would magnify rounding errors
    model, stream = optimized(untouched, kernels="triton", compiler="eager"), torch.cuda.current_stream()
    state = torch.cuda.get_rng_state()
    draw = torch.rand(4, device=CUDA)
    torch.cuda.set_rng_state(state)

    assert_same(model(x), untouched(x))
    assert (torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()) == (stream, False)
    assert torch.equal(torch.rand(4, device=CUDA), draw)
    before = reserved()
    torch.empty(1 << 24, device=CUDA)
    assert reserved() <= before

    with launches() as seen:
        assert_same([model(x), model(x)], [untouched(x)] * 2)
    (tile,), report = faulty, fxfuse.report(model)
    assert (len(seen), tile in {launch.tile for launch in seen}, graphs.replays) == (8 * first_captures(), False, 2)
    (setback,), (choice,) = setbacks(report), report.choices
    assert f"tile {tile} was dropped" in setback
    assert reason in setback
    assert (choice.origin, f"tile {tile}" in choice.milliseconds) == ("measured", False)


def test_a_second_process_reads_the_stored_times_and_tunes_nothing(monkeypatch):
    untouched, x = Block(layers, w=(64, 64)).to(CUDA), randn(21, 64)
    first = optimized(untouched, compiler="eager")
    first(x)
    (measured,) = fxfuse.report(first).choices

    monkeypatch.setattr("fxfuse.runtime.ops._ops", {})
    monkeypatch.setattr("fxfuse.runtime.ops.fingerprint", lambda: "the second process")
    monkeypatch.setattr(devices.Gpu, "time", lambda *_: pytest.fail("a candidate was timed"))
    torch.compiler.reset()
    second = optimized(untouched, compiler="eager")
    second(x)
    (stored,) = fxfuse.report(second).choices
    assert (measured.origin, stored.origin, "vendor library" in stored.milliseconds) == ("measured", "stored", True)
    assert stored.milliseconds == measured.milliseconds


def test_the_timer_runs_in_graphs_on_its_own_stream_and_gives_its_memory_back():
    x, calls, gpu = rows(4), [], devices.device_for(CUDA)

    def run():
        calls.append((torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing(), gpu.can_time()))
        x.sin_().cos_().tan_()

    milliseconds, before = gpu.time(run), reserved()
    assert {(capturing, can_time) for _, capturing, can_time in calls} == {(False, True), (True, False)}
    assert torch.cuda.current_stream() not in {stream for stream, *_ in calls}
    gpu.time(run)
    assert reserved() <= before
    # The simulator's clock gives each launch 1 ms, so the launches that empty L2 must have been subtracted.
    assert REAL or milliseconds == 3
