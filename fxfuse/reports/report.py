"""A model's remarks, and how they print."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from fxfuse.reports.remarks import Choice, GraphBreak, Remark
from fxfuse.reports.text import as_text, at_source, counted, escaped, folded_paths, printable, table, unnumbered

_STYLES = {"fused": "green", "missed": "yellow", "declined": "yellow", "failed": "red"}


@dataclass(frozen=True)
class Report:
    """Holds a model's `remarks`, its number of `graphs`, the tuner's `choices` so far, and its `graph_breaks`.

    `seconds` has the time that each phase of its start took. When it is printed, or displayed in a notebook,
    identical layers share one row.
    """

    remarks: list[Remark] = field(default_factory=list)
    graphs: int = 0
    choices: list[Choice] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    # Only a running model's graphs add up from call to call, so only its report prints their number.
    _is_running: bool = field(default=False, repr=False, compare=False)
    seconds: dict[str, float] = field(default_factory=dict, repr=False, compare=False)

    def __rich__(self) -> Group:
        alike = _folded(self.remarks)
        fused = {remark: count for remark, count in alike if remark.kind == "fused"}
        parts: list[Table | Text] = [_fusion_table(fused)] if fused else []
        if not self.remarks:
            parts.append(Text("Nothing to fuse was found." if self.graphs else "Nothing has been compiled yet."))
        parts += [_unfused_line(remark, count) for remark, count in alike if remark.kind != "fused"]
        parts += map(_graph_break, self.graph_breaks)
        parts += [self._choice_table()] if self.choices else []
        if self._is_running and self.seconds:
            phases = ", ".join(f"{spent:.1f} {name}" for name, spent in self.seconds.items())
            parts.append(Text(f"Starting took {sum(self.seconds.values()):.1f} seconds: {phases}."))
        if self._is_running and (self.graphs or self.graph_breaks):
            parts.append(
                Text(f"{counted(self.graphs, 'graph')}, with {counted(len(self.graph_breaks), 'graph break')}.")
            )
        return Group(*[each for part in parts for each in ("", part)][1:])

    def _choice_table(self) -> Table:
        timed = any(choice.milliseconds for choice in self.choices)
        made = table("kernel", "bucket", "schedule", "origin", *["microseconds"] * timed)
        for choice in self.choices:
            cells = (choice.kernel, choice.bucket, choice.schedule, choice.origin, *[choice.times] * timed)
            made.add_row(*map(printable, cells))
        return made

    def __str__(self) -> str:
        return as_text(self, width=140)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        console = Console(file=io.StringIO(), width=140, record=True, force_jupyter=False)
        console.print(self, crop=False)
        return console.export_html(inline_styles=True, code_format='<pre style="overflow-x: auto">{code}</pre>')


def _folded(remarks: Iterable[Remark]) -> list[tuple[Remark, int]]:
    """Merges the remarks that differ only in their layer numbers, and returns each with its count."""
    alike: dict[Remark, list[str]] = defaultdict(list)
    for remark in remarks:
        source = "" if remark.kind == "fused" else remark.source
        alike[replace(remark, module=unnumbered(remark.module), source=source)].append(remark.module)
    return [(replace(remark, module=folded_paths(paths)), len(paths)) for remark, paths in alike.items()]


def _fusion_table(counts: Mapping[Remark, int]) -> Table:
    made = table("kind", "rule", "module", "count", "reason", numbers=("count",))
    for remark, count in counts.items():
        kind = Text(remark.kind, _STYLES[remark.kind])
        made.add_row(kind, remark.rule, printable(remark.module), str(count), printable(remark.reason))
    return made


def _unfused_line(remark: Remark, count: int) -> Text:
    times = f" ({count} times)" if count > 1 else ""
    what = f" {remark.rule} in {remark.module or 'the model'}{times}: {remark.reason}"
    return at_source(Text.assemble((remark.kind, _STYLES[remark.kind]), escaped(what)), remark.source)


def _graph_break(place: GraphBreak) -> Text:
    return at_source(Text.assemble(("graph break", "yellow"), f": {escaped(place.reason)}"), place.source)
