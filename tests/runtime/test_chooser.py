"""Running without tuning, recovering from a failed launch, and what the user sees of a choice."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import fxfuse
from fxfuse.runtime.tuning import progress, tuner
from tests.runtime import stand_in
from tests.runtime.stand_in import DEFAULT, SECOND, THIRD, TILES
from tests.runtime.test_ops import LINEAR, run, tensors_for, tiles
from tests.support import STRICT

pytestmark = pytest.mark.oldest


def test_without_tuning_the_default_runs_and_nothing_else(gpu, new_op, cache):
    op = new_op(LINEAR, "auto", tune=False)
    run(op, tensors_for(LINEAR))
    assert (gpu.launched, gpu.timed) == ([DEFAULT], [])
    assert not cache.exists()
    assert op.name != new_op(LINEAR, "auto").name


@pytest.mark.parametrize(
    ("origin", "failing", "next_best"), [("default", DEFAULT, SECOND), ("stored", SECOND, THIRD)], ids=str
)
def test_a_schedule_that_fails_to_launch_gives_way_to_the_next(gpu, new_op, origin, failing, next_best):
    if origin == "stored":
        run(new_op(LINEAR), tensors_for(LINEAR))
    gpu.launched, gpu.faults[failing] = [], stand_in.refuses_to_compile
    op = new_op(LINEAR, tune=origin == "stored")
    run(op, tensors_for(LINEAR))
    run(op, tensors_for(LINEAR))
    assert gpu.launched == [failing, next_best, next_best]
    assert op.problems == [("declined", f"tile {failing} was dropped: RuntimeError: out of resource: shared memory")]


def test_a_fault_in_tuning_itself_leaves_the_default(gpu, new_op, monkeypatch):
    monkeypatch.setattr(tuner, "test_inputs", lambda *args: 1 / 0)
    op = new_op(LINEAR, strict=False)
    assert tiles(run(op, tensors_for(LINEAR))) == [DEFAULT]
    assert op.problems == [("declined", "tuning failed, so the default tile runs: ZeroDivisionError: division by zero")]
    with pytest.raises(ZeroDivisionError):
        run(new_op(LINEAR), tensors_for(LINEAR))


def test_threads_that_meet_a_bucket_together_tune_it_once(gpu, new_op):
    op, tensors = new_op(LINEAR), tensors_for(LINEAR)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: run(op, tensors), range(3)))
    assert gpu.timed == list(TILES)
    assert gpu.launched[-3:] == [SECOND] * 3


def test_progress_shows_once_tunings_in_a_row_have_taken_long(gpu, new_op, monkeypatch, capsys):
    clock, op, shown = SimpleNamespace(now=0.0), new_op(LINEAR), []
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(progress, "QUIET_SECONDS", 100.0)

    def slow(run):
        clock.now += 20.0
        return 1.0

    gpu.time = slow
    for rows, pause in [(1, 0), (2, 1), (4, 1), (8, 60)]:
        clock.now += pause
        run(op, tensors_for(LINEAR, rows))
        out, err = capsys.readouterr()
        assert not out
        shown.append(err)
    assert [bool(text) for text in shown] == [False, False, True, False]
    assert f"fxfuse is tuning {op.source.name} at 4 x 20 x 24" in shown[2]


def test_a_report_has_the_choices_that_its_own_model_ran(gpu, monkeypatch):
    def choices(*sizes, **options):
        model = fxfuse.optimize(torch.nn.Linear(24, 20), **STRICT | options)
        with torch.no_grad():
            for rows in sizes:
                model(torch.randn(rows, 24))
        choices.report = fxfuse.report(model)
        return [(choice.bucket, choice.schedule, choice.origin) for choice in choices.report.choices]

    fastest = f"tile {SECOND}"
    assert choices(9, 5, 7) == [("8 x 20 x 24", fastest, "measured"), ("16 x 20 x 24", fastest, "measured")]
    assert choices(5) == [("8 x 20 x 24", fastest, "measured")]
    assert choices(5, 3, tune=False) == [
        ("4 x 20 x 24", f"tile {DEFAULT}", "default"),
        ("8 x 20 x 24", fastest, "stored"),
    ]
    assert gpu.timed == list(TILES) * 2

    default, stored = choices.report.choices
    assert default.milliseconds == {}
    assert list(stored.milliseconds.items()) == [(fastest, 1.0), (f"tile {THIRD}", 2.0), (f"tile {DEFAULT}", 3.0)]
    assert re.search(rf"{stored.kernel} +8 x 20 x 24 +{fastest} +stored +{fastest}: 1000.0, ", str(choices.report))
