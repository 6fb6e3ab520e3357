import pytest
import torch

from fxfuse.cli.bench import timings_table
from fxfuse.cli.memory import peak_bytes
from fxfuse.inspection.timing import Timing, time_interleaved
from fxfuse.runtime.schedules import launches
from tests.cli import running
from tests.cli.running import factory, fxfuse
from tests.integrations.configs import config_folder

QUICK = (*running.QUICK, "--rounds", 2)


def test_on_the_cpu_all_three_are_timed_and_no_speed_up_is_claimed():
    with launches() as launched:
        text = fxfuse("bench", factory("block"), "--kernels", "triton", *QUICK).stdout
    rows = [line.split() for line in text.split("\n\n")[1].splitlines()[1:]]
    assert [row[0] for row in rows] == ["eager", "torch.compile", "fxfuse"]
    assert all(float(row[-4]) > 0 and float(row[-1]) > 0 for row in rows)
    assert "2 generated launches a call" in text
    assert len(launched) > 2 * 2
    assert "mean nothing for the kernels" in text
    assert "speed-up" not in text


def test_wrong_outputs_are_not_timed():
    result = fxfuse("bench", factory("unfaithful"), *QUICK, code=1)
    assert "MISMATCH" in result.stdout
    assert "median" not in result.stdout


def test_the_speed_up_is_over_eager():
    timings = {"eager": Timing(3, 0, 0), "fxfuse": Timing(2, 0, 9)}
    column = timings_table(timings, dict.fromkeys(timings, 0), with_speed_up=True).columns[-1]
    assert (column.header, list(column.cells)) == ("speed-up", ["1.00x", "1.50x"])


def test_each_round_starts_with_another_run():
    calls = []
    runs = {"a": lambda: calls.append("a"), "b": lambda: calls.append("b")}
    assert time_interleaved(runs, torch.device("cpu"), rounds=3).keys() == {"a", "b"}
    assert "".join(calls) == "aaabbb" + "ab" + "ba" + "ab"


def test_the_peak_is_the_most_that_is_alive_at_once():
    def run():
        first = torch.empty(1000)
        torch.empty(2000)
        return first, torch.empty(500)

    assert peak_bytes(run, torch.device("cpu")) == 4 * 3000


@pytest.mark.parametrize("model_type", ["gpt2", pytest.param("t5", marks=pytest.mark.sweep)])
def test_every_timed_step_starts_from_the_same_cache(tmp_path, model_type):
    """The rounds outnumber the cache's empty slots."""
    flags = ["--decode", "--length", 15, *running.QUICK, "--rounds", 20]
    assert "outputs match" in fxfuse("bench", config_folder(tmp_path, model_type), *flags).stdout


@pytest.mark.sweep
def test_each_mode_of_torch_compile_gets_a_row():
    text = fxfuse("bench", factory("block"), "--device", "cpu", "--mode", "default,reduce-overhead").stdout
    assert "torch.compile (default)" in text
    assert "torch.compile (reduce-overhead)" in text
