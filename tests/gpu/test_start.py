"""The work of a first call does not grow with the depth, and later calls and processes do almost none."""

import json
import os
import random
import subprocess
import sys
from collections import Counter

import pytest
import torch

import fxfuse
from fxfuse.private import dynamo, triton_api
from fxfuse.runtime import devices, ops
from fxfuse.runtime.schedules import launches
from fxfuse.runtime.tuning import shortlist
from testbed import models
from tests.gpu.support import CUDA, first_captures, optimized, randn, setbacks
from tests.support import Block, assert_same

pytestmark = pytest.mark.gpu

STACK = """
import json, sys, torch, triton, fxfuse
from fxfuse.runtime.devices import Gpu
from fxfuse.runtime.schedules import launches
from tests.gpu.support import rows, stack
from tests.support import assert_same

counts = {"compiled": 0, "timed": 0}
def listener(*, cache_hit, **_): counts["compiled"] += not cache_hit
def time(*args, stock=Gpu.time): counts["timed"] += 1; return stock(*args)
triton.knobs.compilation.listener, Gpu.time = listener, time

torch.manual_seed(0)
model, x = stack(), rows(4)
model.register_module("last", torch.nn.LogSoftmax(0))  # which is left to Inductor
with torch.no_grad(), launches() as seen:
    expected = model(x)
    fxfuse.optimize(model, kernels="triton", strict=True)
    for _ in range(4):
        assert_same(model(x), expected)
print(json.dumps(counts | {"phases": list(fxfuse.report(model).seconds), "launches": len(seen)}))
"""


@pytest.fixture
def work(monkeypatch):
    """Counts the graphs that go to Inductor, the kernels that the tuner asks Triton for, and its timings."""
    counts, kernels = Counter(), set()

    def counted(name, function):
        return lambda *args: counts.update([name]) or function(*args)

    def compile_together(launches, stock=triton_api.compile_together):
        new = {(kernel, str([v for k, v in given.items() if k.isupper() and k != "M"])) for kernel, given in launches}
        counts.update(kernels=len(new - kernels))
        kernels.update(new)
        stock(launches)

    monkeypatch.setattr(dynamo, "inductor", counted("inductor", dynamo.inductor))
    monkeypatch.setattr(devices.Gpu, "time", counted("timings", devices.Gpu.time))
    monkeypatch.setattr(triton_api, "compile_together", compile_together)
    counts.kernels = kernels
    return counts


def generate(model, batch, length):
    return model.generate(**models.padded_batch(model, batch, length), max_new_tokens=3, min_new_tokens=3)


@pytest.mark.usefixtures("new_process")
def test_compilations_and_tunings_do_not_grow_with_the_depth(monkeypatch, tmp_path, work):
    seen = []
    for depth in (3, 6):
        monkeypatch.setattr(ops, "_ops", {})
        monkeypatch.setattr(ops, "fingerprint", lambda depth=depth: f"{tmp_path} {depth}")
        monkeypatch.setenv("FXFUSE_CACHE_DIR", str(tmp_path / str(depth)))
        work.clear(), work.kernels.clear()
        untouched = models.build("bert", layers=depth).to(CUDA)
        model, inputs = optimized(untouched, kernels="triton"), models.padded_batch(untouched, 2, 4)
        assert_same(model(**inputs), untouched(**inputs))
        seen.append(dict(work))
    assert seen[0] == seen[1]
    assert min(seen[0][name] for name in ("inductor", "kernels", "timings")) > 0


def test_twenty_varied_requests_add_no_graph(work):
    untouched, draw = models.build("llama", layers=3).to(CUDA), random.Random(0)
    model = optimized(untouched, kernels="torch", compiler="eager")
    for batch, length in [(2, 9), *((draw.randint(2, 9), draw.randint(2, 150)) for _ in range(20))]:
        assert torch.equal(generate(model, batch, length), generate(untouched, batch, length))
        assert fxfuse.report(model).graphs == 2


def test_a_second_process_compiles_and_tunes_nothing(tmp_path):
    (tmp_path / "program.py").write_text(STACK)
    folders = {name: str(tmp_path / name) for name in ("FXFUSE_CACHE_DIR", "TRITON_CACHE_DIR")}
    environment = os.environ | folders | {"PYTHONPATH": os.pathsep.join([os.environ.get("PYTHONPATH", ""), "."])}
    command = [sys.executable, tmp_path / "program.py"]
    first, second = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(2))
    assert min(first["compiled"], first["timed"]) > 0
    assert (second["compiled"], second["timed"]) == (0, 0)
    assert second["phases"] == ["reading its cache", "compiling kernels"]  # which is Triton reading its own
    assert second["launches"] == (1 + first_captures()) * 6  # the other calls are replays


@pytest.mark.usefixtures("new_process")
class TestShortlist:
    @pytest.fixture(autouse=True)
    def few_tiles(self):
        """All of them, in place of the folder's fixture."""

    @pytest.fixture
    def run(self):
        untouched = Block(lambda m, x: torch.nn.functional.linear(x, m.w).tanh(), w=(256, 128)).to(CUDA).half()
        model = optimized(untouched, compiler="eager", cuda_graphs=False)

        def run(rows):
            x = randn(rows, 128).half() / 8
            with launches() as run.seen:
                torch.testing.assert_close(model(x), untouched(x), atol=1e-2, rtol=1e-2)
            run.report = fxfuse.report(model)
            return next(choice for choice in run.report.choices if choice.bucket.startswith(f"{rows} x"))

        run.untouched = untouched
        return run

    def test_a_new_bucket_starts_from_its_neighbours_kernels(self, work, run):
        first, compiled = run(32), work["kernels"]
        assert 1 < len(first.milliseconds) <= shortlist.LENGTH + 1
        second = run(64)
        assert work["kernels"] == compiled
        assert {"vendor library"} < second.milliseconds.keys() <= first.milliseconds.keys()

    def test_another_process_runs_a_borrowed_schedule_without_tuning(self, monkeypatch, work, run):
        run(32)
        measured, (op,) = run(64), ops._ops.values()
        op.chooser._decisions.clear(), op.chooser._recorded.clear(), work.clear()
        run(64)
        stored = op.chooser.decisions[0].choice()
        assert (stored.origin, stored.milliseconds, work) == ("stored", measured.milliseconds, {})

    def test_all_candidates_are_timed_on_request_even_if_a_shortlist_is_stored(self, run):
        few = run(32).milliseconds
        model = optimized(run.untouched, compiler="eager", cuda_graphs=False, tune="all")
        model(randn(32, 128).half())
        (choice,) = fxfuse.report(model).choices
        assert (choice.origin, len(choice.milliseconds), few.keys() < choice.milliseconds.keys()) == (
            "measured",
            6,
            True,
        )

    def test_the_others_are_checked_if_the_whole_shortlist_fails(self, monkeypatch, run):
        def launcher(gpu, source, call, tile, stock=devices.Gpu.launcher):
            if call.spec.skeleton == "matmul" and tile != gpu.tiles(call.spec, call.sizes)[-1]:
                raise RuntimeError("out of resource")
            return stock(gpu, source, call, tile)

        monkeypatch.setattr(devices.Gpu, "launcher", launcher)
        assert run(32).milliseconds.keys() == {"tile 16x32x32/2/4", "vendor library"}
        assert len(setbacks(run.report)) == 4
