import torch

from fxfuse.cli.bench import timings_table
from fxfuse.runtime.schedules import launches
from fxfuse.timing import Timing, time_interleaved
from tests.cli.running import factory, fxfuse

QUICK = ("--compiler", "eager", "--device", "cpu", "--rounds", 2)


def test_on_the_cpu_all_three_are_timed_and_no_speed_up_is_claimed():
    with launches() as launched:
        text = fxfuse("bench", factory("block"), "--kernels", "triton", *QUICK).stdout
    rows = [line.split() for line in text.split("\n\n")[1].splitlines()[1:]]
    assert [row[0] for row in rows] == ["eager", "torch.compile", "fxfuse"]
    assert all(float(row[-3]) > 0 for row in rows)
    assert "2 generated launches a call" in text
    assert len(launched) > 2 * 2
    assert "say nothing about the kernels" in text
    assert "speed-up" not in text


def test_wrong_outputs_are_not_timed():
    result = fxfuse("bench", factory("unfaithful"), *QUICK, code=1)
    assert "MISMATCH" in result.stdout
    assert "median" not in result.stdout


def test_the_speed_up_is_over_eager():
    column = timings_table({"eager": Timing(3, 0, 0), "fxfuse": Timing(2, 0, 9)}, with_speed_up=True).columns[-1]
    assert (column.header, list(column.cells)) == ("speed-up", ["1.00x", "1.50x"])


def test_each_round_starts_with_another_run():
    calls = []
    runs = {"a": lambda: calls.append("a"), "b": lambda: calls.append("b")}
    assert time_interleaved(runs, torch.device("cpu"), rounds=3).keys() == {"a", "b"}
    assert "".join(calls) == "aaabbb" + "ab" + "ba" + "ab"
