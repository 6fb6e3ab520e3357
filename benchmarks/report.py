"""Prints the GPU check's timings as Markdown, with each target met, missed or unmeasured, and plots them."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if not __package__:  # run as a script, which puts this folder on the path in place of the checkout
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks import results
from benchmarks.comparisons import COMPARISONS
from benchmarks.contenders import EAGER, OURS, RIVALS
from benchmarks.kernel_timings import BARE, GENERATED, INDUCTOR, VENDOR
from benchmarks.training import COMPILED
from benchmarks.workloads import TARGETS, Target

MAX_MEMORY = 1.05  # over the rival's
_TARGET_GPU = "NVIDIA H100"

Record = dict[str, Any]


@dataclass(frozen=True)
class Row:
    """A target and what was measured for it. Each verdict is None if the figures cannot give one."""

    target: Target
    device: str
    details: dict[str, Any]

    @property
    def contenders(self) -> dict[str, dict[str, Any]]:
        return self.details["contenders"]

    @property
    def rival(self) -> str:
        """Eager PyTorch, if no mode of torch.compile was ready."""
        present = [name for name in RIVALS if name in self.contenders] or [EAGER]
        return min(present, key=lambda name: self.contenders[name]["median_ms"])

    @property
    def unbeaten(self) -> dict[str, str]:
        """Why each rival that did not show its best did not."""
        skipped = [name for name, figures in self.contenders.items() if figures.get("cuda_graph_skips")]
        absent = {name: f"is absent ({reason})" for name, reason in self.details.get("absent", {}).items()}
        return dict.fromkeys(skipped, "skipped its CUDA graphs") | absent

    def over_rival(self, figure: str) -> float:
        return self.contenders[OURS][figure] / self.contenders[self.rival][figure]

    @property
    def ratio(self) -> float:
        return 1 / self.over_rival("median_ms")

    def verdicts(self) -> list[bool | None]:
        """Speed, memory, warm-up, and whether the second process tuned nothing."""
        if _TARGET_GPU not in self.device:
            return [None] * 4
        ours, limit, origins = self.contenders[OURS], self.target.max_ms, self.details["origins"]
        is_fast = self.ratio >= self.target.ratio and (limit is None or ours["median_ms"] <= limit)
        is_fast &= self.details["floor_ms"] / ours["median_ms"] >= self.target.bandwidth
        return [
            None if is_fast and not self.unbeaten.keys().isdisjoint(RIVALS) else is_fast,
            self.over_rival("peak_bytes") <= MAX_MEMORY,
            None if None in self.warm_ups else self.warm_ups[0] <= self.warm_ups[1],
            ("stored" in origins and "measured" not in origins) if origins else None,
        ]

    @property
    def warm_ups(self) -> list[Any]:
        return [self.contenders.get(name, {}).get("warm_up_s") for name in (OURS, "max-autotune")]


def latest(path: Path) -> list[Record]:
    """Each case's last record in the file's last environment, so that no figure comes from older code."""
    records = list(results.read(path))
    current = {(r["part"], r["case"]): r for r in records if r["environment"] == records[-1]["environment"]}
    return [record for record in current.values() if record["status"] == "passed"]


def rows(records: Iterable[Record]) -> list[Row]:
    timed = {record["case"]: record for record in records if "floor_ms" in record["details"]}
    found = ((target, timed.get(f"measure/{target.name}")) for target in TARGETS)
    return [Row(target, record["environment"]["device"], record["details"]) for target, record in found if record]


def brief(records: Iterable[Record]) -> Iterator[str]:
    """A line for each target, each rival that it leaves unbeaten, and each kernel."""
    for record in records:
        for row in rows([record]):
            name, goal = row.target.name, row.target.goal
            times = ", ".join(f"{who} {figures['median_ms']:.3f}" for who, figures in row.contenders.items())
            yield f"{name}: {row.ratio:.2f}x over {row.rival}, for a target of {goal}"
            yield f"  ms: {times}, floor {row.details['floor_ms']:.3f}"
            yield from (f"  {who} {reason}" for who, reason in row.unbeaten.items())
        if "schedule" in (details := record["details"]):
            times = ", ".join(f"{who} {1e3 * each['median_ms']:.1f}" for who, each in details["contenders"].items())
            kernel = f"{record['part']} {details['kernel'].rpartition('_')[0]} {details['bucket']}"
            yield f"  {kernel} (µs): floor {1e3 * details['floor_ms']:.1f}, {times}"


def markdown(records: Sequence[Record]) -> Iterator[str]:
    measured, kernels = rows(records), [record for record in records if "schedule" in record["details"]]
    if measured or kernels:
        yield ", ".join(f"{key} {value}" for key, value in records[-1]["environment"].items()) + ".\n"
    yield from _targets(measured)
    yield from ("", *_comparisons(records))
    if measured:
        yield from ("", *_contenders(measured))
    if kernels:
        yield from ("", *_kernels(kernels))


def _targets(measured: Sequence[Row]) -> Iterator[str]:
    by_target, lines = {row.target: row for row in measured}, []
    for target in TARGETS:
        cells = ["unmeasured"] * 4
        if row := by_target.get(target):
            whole = f", {1 / row.over_rival('call_ms'):.2f}x with the prompt" if target.workload.new_tokens else ""
            figures = [
                f"{row.ratio:.2f}x over {row.rival}{whole}"
                + "".join(f"; {who} {why}" for who, why in row.unbeaten.items()),
                f"{row.over_rival('peak_bytes'):.2f} of the rival's",
                " against ".join(map(_seconds, row.warm_ups)),
                f"{row.details['origins'].get('measured', 0)} tuned",
            ]
            words = {True: "met", False: "**missed**", None: "unmeasured"}
            cells = [f"{words[verdict]}: {figure}" for verdict, figure in zip(row.verdicts(), figures, strict=True)]
        lines.append([f"`{target.name}`", target.title, target.goal, *cells])
    return _table(["Name", "Case", "Target", "Speed", "Memory", "Warm-up", "Second process"], lines)


def _comparisons(records: Sequence[Record]) -> Iterator[str]:
    timed = {
        r["case"]: r["details"] for r in records if r["details"] and _TARGET_GPU in r["environment"].get("device", "")
    }
    lines = []
    for each in COMPARISONS:
        ours, cells = timed.get(f"compare/{each.name}/{each.ours}"), []
        for name, goal in each.over.items():
            if ours and (theirs := timed.get(f"compare/{each.name}/{name}")):
                ratio, memory = theirs["median_ms"] / ours["median_ms"], ours["peak_bytes"] / theirs["peak_bytes"]
                verdict = "met" if ratio >= goal and (name != COMPILED or memory <= 1) else "**missed**"
                cells.append(f"{verdict}: {ratio:.2f}x over {name}, in {memory:.2f} of its memory")
        lines.append(
            [f"`{each.name}`", each.title, each.goal, "; ".join(cells + ["unmeasured"] * (len(cells) < len(each.over)))]
        )
    return _table(["Name", "Case", "Target", "Result"], lines)


def _contenders(measured: Sequence[Row]) -> Iterator[str]:
    lines = [
        [
            f"`{row.target.name}`",
            name + (f", {figures['attention']} attention" if "attention" in figures else ""),
            f"{figures['median_ms']:.3f}",
            f"{figures['spread_ms']:.3f}",
            f"{row.details['floor_ms'] / figures['median_ms']:.0%} of {row.details['bound']}",
            f"{figures['peak_bytes'] / 2**20:,.0f}" if "peak_bytes" in figures else "",
            *(
                _seconds(figures[key]) if key in figures and name != EAGER else ""
                for key in ("warm_up_s", "second_warm_up_s")
            ),
        ]
        for row in measured
        for name, figures in row.contenders.items()
    ]
    head = ["Name", "Contender", "Median (ms)", "Spread (ms)", "Ceiling", "Peak (MiB)", "Warm-up", "Second warm-up"]
    return _table(head, lines)


def _kernels(records: Sequence[Record]) -> Iterator[str]:
    lines = []
    for record in records:
        details, times = record["details"], record["details"]["contenders"]
        ours = times[GENERATED]["median_ms"]
        lines.append(
            [
                f"`{record['part'].partition('.')[0]}`",
                *(details[key] for key in ("kernel", "bucket", "schedule")),
                f"{1e3 * details['floor_ms']:.1f}",
                f"{details['floor_ms'] / ours:.0%} of {details['bound']}" if ours else "",
                *(_microseconds(times.get(name)) for name in (GENERATED, VENDOR, BARE, INDUCTOR)),
            ]
        )
    contenders = ["Generated", "Vendor schedule", "Bare cuBLAS or SDPA", "Inductor"]
    return _table(
        ["Name", "Kernel", "Bucket", "Schedule", "Floor (µs)", "Ceiling", *(f"{c} (µs)" for c in contenders)], lines
    )


def _microseconds(figures: dict[str, float] | None) -> str:
    return f"{1e3 * figures['median_ms']:.1f} ± {1e3 * figures['spread_ms'] / 2:.1f}" if figures else ""


def _seconds(seconds: float | None) -> str:
    return "none from a cold start" if seconds is None else f"{seconds:.0f} s"


def _table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> Iterator[str]:
    yield f"| {' | '.join(head)} |"
    yield "|---" * len(head) + "|"
    yield from (f"| {' | '.join(line)} |" for line in lines)


def plot(measured: Sequence[Row], path: Path) -> None:
    """Each contender's speed over the best rival's, with its spread, and a mark at the target."""
    from matplotlib.figure import Figure

    colours = dict(zip((*RIVALS, OURS), ("#c9ccd1", "#9aa0a8", "#666d77", "#1f6fd0"), strict=True))
    figure = Figure(figsize=(8, 1.4 + 0.8 * len(measured)), layout="constrained")
    axes, places, height = figure.subplots(), range(len(measured)), 0.8 / len(colours)
    absent = {"median_ms": math.inf, "spread_ms": 0.0}
    for index, (name, colour) in enumerate(colours.items()):
        times = [row.contenders.get(name, absent) for row in measured]
        speeds = [r.contenders[r.rival]["median_ms"] / t["median_ms"] for r, t in zip(measured, times, strict=True)]
        errors = [speed * t["spread_ms"] / t["median_ms"] / 2 for speed, t in zip(speeds, times, strict=True)]
        bars = axes.barh([p + index * height for p in places], speeds, height, xerr=errors, color=colour, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    goals, tops = [row.target.ratio for row in measured], [place - height / 2 for place in places]
    axes.vlines(goals, tops, [top + 0.8 for top in tops], colors="#d1342b", linestyles="dashed", label="target")
    axes.set_yticks([top + 0.4 for top in tops], [row.target.name for row in measured])
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set(xlabel="Speed over the fastest mode of torch.compile", title=f"{measured[0].device}, bf16")
    figure.legend(loc="outside lower center", ncols=len(colours) + 1, frameon=False)
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, help="a results.jsonl; without one, all is unmeasured")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="an .svg or .png to write; needs matplotlib")
    args = parser.parse_args(argv)
    try:
        records = latest(args.results) if args.results else []
        print(*markdown(records), sep="\n")
        if args.plot and not rows(records):
            parser.error("there is no timing to plot")
        if args.plot:
            plot(rows(records), args.plot)
    except (OSError, ImportError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
