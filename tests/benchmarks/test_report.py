"""All figures here are made up."""

from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.comparisons import COMPARISONS
from benchmarks.results import Results
from benchmarks.workers import Result
from benchmarks.workloads import TARGETS


def write(path, *, target="llama-decode", device="NVIDIA H100", source="new", origins=None, rival=None, **ours):
    def figures(ms, **changes):
        return {"median_ms": ms, "call_ms": ms, "spread_ms": 0.1, "peak_bytes": 100, "warm_up_s": 60} | changes

    times = {"eager": 0.5, "default": 4.0, "reduce-overhead": 2.0, "max-autotune": 3.0}
    contenders = {name: figures(ms) for name, ms in times.items()} | {"fxfuse": figures(0.9, **ours)}
    contenders["max-autotune"] |= rival or {}
    absent = {"max-autotune": contenders.pop("max-autotune")["absent"]} if rival and "absent" in rival else {}
    details = {
        **({"absent": absent} if absent else {}),
        "contenders": {name: each | {"second_warm_up_s": 9} for name, each in contenders.items()},
        "origins": origins or {"stored": 5},
        "floor_ms": 0.8,
        "bound": "memory",
    }
    result = Result(f"measure/{target}", "passed", details=details)
    Results(path, {"device": device, "source": source}).add(f"{target}.time", result)
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.jsonl"


def test_the_ratio_is_over_the_fastest_compiled_rival_and_the_other_targets_are_unmeasured(path, capsys):
    report.main([str(write(path))])
    page = capsys.readouterr().out
    assert "| met: 2.22x over reduce-overhead" in page
    assert "| fxfuse | 0.900 | 0.100 | 89% of memory |" in page
    assert page.count("| unmeasured " * 4) == len(TARGETS) - 1


@pytest.mark.parametrize(
    ("changes", "verdicts"),
    [
        ({}, [True, True, True, True]),
        ({"median_ms": 1.2}, [False, True, True, True]),  # 1.67x, but over 0.95 ms
        ({"peak_bytes": 106}, [True, False, True, True]),
        ({"warm_up_s": 61}, [True, True, False, True]),
        ({"warm_up_s": None}, [True, True, None, True]),
        ({"origins": {"stored": 4, "measured": 1}}, [True, True, True, False]),
        ({"rival": {"cuda_graph_skips": 1}}, [None, True, True, True]),
        ({"rival": {"cuda_graph_skips": 1}, "median_ms": 1.5}, [False, True, True, True]),
        ({"rival": {"absent": "it was not ready in time"}}, [None, True, None, True]),
        ({"device": "NVIDIA A100"}, [None] * 4),
        ({"device": "Simulated H100"}, [None] * 4),
    ],
)
def test_each_target_is_met_missed_or_unmeasured(path, changes, verdicts):
    (row,) = report.rows(report.latest(write(path, **changes)))
    assert row.verdicts() == verdicts


@pytest.mark.parametrize(("ms", "is_met"), [(0.88, True), (0.9, False)])
def test_a_target_may_be_a_share_of_the_bandwidth(path, ms, is_met):
    (row,) = report.rows(report.latest(write(path, target="gptj-decode", median_ms=ms)))
    assert row.verdicts()[0] is is_met


@pytest.mark.parametrize(("peak", "verdict"), [(100, "met"), (101, "**missed**")])
def test_a_training_step_must_also_fit_in_the_rivals_memory(path, capsys, peak, verdict):
    for name, ms, memory in (("compile", 1.1, 100), ("fxfuse", 1.0, peak)):
        result = Result(f"compare/bert-train/{name}", "passed", details={"median_ms": ms, "peak_bytes": memory})
        Results(path, {"device": "NVIDIA H100"}).add(f"bert-train.{name}", result)
    report.main([str(path)])
    assert (
        f"| {verdict}: 1.10x over compile, in {peak / 100:.2f} of its memory; unmeasured |" in capsys.readouterr().out
    )


def test_no_figure_comes_from_older_code(path):
    Results(write(path, source="old"), {"source": "new"}).add("replay", Result("replay/threads", "passed"))
    assert report.rows(report.latest(path)) == []


def test_the_plot_shows_each_contender_and_the_target(path, tmp_path):
    report.main([str(write(path)), "--plot", str(tmp_path / "plot.svg")])
    drawn = (tmp_path / "plot.svg").read_text()
    assert all(f"<!-- {label} -->" in drawn for label in ("llama-decode", "max-autotune", "fxfuse", "2.22", "target"))


@pytest.mark.parametrize(("argv", "message"), [(["--plot", "x.svg"], "no timing to plot"), (["absent"], "No such")])
def test_a_report_that_cannot_be_made_says_why(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        report.main(argv)
    assert message in capsys.readouterr().err


def test_the_docs_list_every_target():
    page = (Path(__file__).parents[2] / "docs/performance.md").read_text()
    assert [
        target.name for target in TARGETS if f"| `{target.name}` | {target.title} | {target.goal} |" not in page
    ] == []
    assert [each.name for each in COMPARISONS if f"| `{each.name}` | {each.title} | {each.goal} |" not in page] == []
