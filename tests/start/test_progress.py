"""What the user sees of the wait."""

import io
import re
import sys
import time
from types import SimpleNamespace

import pytest

import fxfuse
from fxfuse.runtime.tuning import progress
from tests.usage.pairs import Pair, mlp, rows


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_phase_does_not_count_those_inside_it(monkeypatch):
    clock, seconds, own = SimpleNamespace(now=0.0), {}, progress.Progress()
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with own.phase(seconds, "outer"):
        clock.now += 1
        for _ in range(2):
            with own.phase(seconds, "inner"):
                clock.now += 10
    assert seconds == {"outer": 1, "inner": 20}


@pytest.mark.parametrize(
    ("stream", "quiet", "is_shown"), [(Terminal, 0.05, True), (Terminal, 60, False), (io.StringIO, 0.05, False)]
)
def test_a_long_wait_shows_its_phases_on_a_terminal(monkeypatch, stream, quiet, is_shown):
    monkeypatch.setattr(sys, "stderr", shown := stream())
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    own = progress.Progress()
    with own.phase({}, "tracing"):
        time.sleep(0.3)
        with own.phase({}, "fusing"):
            time.sleep(0.3)
    lines = [line.strip() for line in shown.getvalue().split("\r")]
    assert list(dict.fromkeys(filter(None, lines))) == ["fxfuse is tracing", "fxfuse is fusing"] * is_shown
    assert lines[-1] == ""


def test_the_report_says_where_the_time_went():
    pair, start = Pair(mlp(), compiler="inductor", kernels="torch"), time.monotonic()
    rows(pair.ours)
    report = fxfuse.report(pair.ours)
    assert report.seconds.keys() >= {"tracing", "fusing", "compiling with Inductor"}
    assert 0 < sum(report.seconds.values()) <= time.monotonic() - start
    assert re.search(r"Starting took [\d.]+ seconds: .*[\d.]+ tracing", str(report))
