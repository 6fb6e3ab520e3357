"""What fxfuse did and did not do, as the API, the CLI, the logs and the tests all read it."""

from __future__ import annotations

import io
import linecache
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

Kind = Literal["fused", "missed", "declined", "failed"]
Origin = Literal["measured", "stored", "default"]
_STYLES = {"fused": "green", "missed": "yellow", "declined": "yellow", "failed": "red"}


class UnfusedWarning(UserWarning):
    """Something runs unfused, and so slower than it could. Its results are still right."""


@dataclass(frozen=True)
class Remark:
    """One fact about one place in the model.

    `kind` is `fused`, `missed` (looks like the pattern, but is not), `declined` (matched, but unsupported) or
    `failed`. `module` is the submodule's path, and `source` the model's `file:line`; either is empty if unknown.
    """

    kind: Kind
    rule: str
    module: str
    source: str
    reason: str


@dataclass(frozen=True)
class GraphBreak:
    """Where Dynamo ended a graph, as the model's `file:line`, and why."""

    source: str
    reason: str


@dataclass(frozen=True)
class Choice:
    """The `schedule` that a `kernel` runs with in one `bucket` of sizes.

    `origin` is `measured` (by this process), `stored` (read from disk) or `default` (not timed). `milliseconds` has
    the time of each candidate that passed, the fastest first.
    """

    kernel: str
    bucket: str
    schedule: str
    origin: Origin
    milliseconds: dict[str, float]

    @property
    def times(self) -> str:
        return ", ".join(f"{name}: {1e3 * time:.1f}" for name, time in self.milliseconds.items())

    def __str__(self) -> str:
        detail = f"{self.origin}; microseconds for {self.times}" if self.milliseconds else self.origin
        return f"{self.kernel} at {self.bucket} runs with {self.schedule} ({detail})"


@dataclass(frozen=True)
class Report:
    """`remarks`, the number of `graphs`, the `choices` for the sizes that have run, and the `graph_breaks`.

    Prints, and displays in a notebook, with like layers folded.
    """

    remarks: list[Remark] = field(default_factory=list)
    graphs: int = 0
    choices: list[Choice] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    # Only a running model's graphs add up from call to call, so only its report prints their number.
    _is_running: bool = field(default=False, repr=False, compare=False)

    def __rich__(self) -> Group:
        alike = _folded(self.remarks)
        fused = {remark: count for remark, count in alike if remark.kind == "fused"}
        parts: list[Table | Text] = [_fusion_table(fused)] if fused else []
        if not self.remarks:
            parts.append(Text("Nothing to fuse was found." if self.graphs else "Nothing has been compiled yet."))
        parts += [_setback(remark, count) for remark, count in alike if remark.kind != "fused"]
        parts += map(_graph_break, self.graph_breaks)
        parts += [self._choice_table()] if self.choices else []
        if self._is_running and (self.graphs or self.graph_breaks):
            parts.append(
                Text(f"{counted(self.graphs, 'graph')}, with {counted(len(self.graph_breaks), 'graph break')}.")
            )
        return Group(*[each for part in parts for each in ("", part)][1:])

    def _choice_table(self) -> Table:
        timed = any(choice.milliseconds for choice in self.choices)
        table = Table(box=None, pad_edge=False)
        for title in ("kernel", "bucket", "schedule", "origin", *["microseconds"] * timed):
            table.add_column(title, overflow="fold")
        for choice in self.choices:
            cells = (choice.kernel, choice.bucket, choice.schedule, choice.origin, *[choice.times] * timed)
            table.add_row(*map(printable, cells))
        return table

    def __str__(self) -> str:
        return as_text(self, width=140)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        console = Console(file=io.StringIO(), width=140, record=True, force_jupyter=False)
        console.print(self, crop=False)
        return console.export_html(inline_styles=True, code_format='<pre style="overflow-x: auto">{code}</pre>')


def _folded(remarks: Iterable[Remark]) -> list[tuple[Remark, int]]:
    """One remark for those that like layers share, and their number."""
    alike: dict[Remark, list[str]] = defaultdict(list)
    for remark in remarks:
        source = "" if remark.kind == "fused" else remark.source
        alike[replace(remark, module=unnumbered(remark.module), source=source)].append(remark.module)
    return [(replace(remark, module=folded_paths(paths)), len(paths)) for remark, paths in alike.items()]


def _fusion_table(counts: Mapping[Remark, int]) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in ("kind", "rule", "module", "count", "reason"):
        table.add_column(title, overflow="fold", justify="right" if title == "count" else "left")
    for remark, count in counts.items():
        kind = Text(remark.kind, _STYLES[remark.kind])
        table.add_row(kind, remark.rule, printable(remark.module), str(count), printable(remark.reason))
    return table


def _setback(remark: Remark, count: int) -> Text:
    times = f" ({count} times)" if count > 1 else ""
    what = f" {remark.rule} in {remark.module or 'the model'}{times}: {remark.reason}"
    return at_source(Text.assemble((remark.kind, _STYLES[remark.kind]), escaped(what)), remark.source)


def _graph_break(place: GraphBreak) -> Text:
    return at_source(Text.assemble(("graph break", "yellow"), f": {escaped(place.reason)}"), place.source)


def at_source(message: Text, source: str) -> Text:
    """As a compiler would say it. It is never wrapped, so that an editor can follow the `file:line`."""
    file, here = source.rpartition(":")[0], os.path.join(os.getcwd(), "")
    place = [f"  {escaped(source.removeprefix(here))}: {escaped(code_at(source))}".rstrip()] if file else []
    return Text("\n", no_wrap=True, overflow="ignore").join([message, *map(Text, place)])


def code_at(source: str) -> str:
    """The line that `file:line` names."""
    file, _, line = source.rpartition(":")
    return linecache.getline(file, int(line)).strip() if line.isdigit() else ""


def folded_paths(paths: Iterable[str]) -> str:
    """Paths that differ only in their numbers become one, with a `*` for each number that varies."""
    alike: dict[str, dict[str, None]] = defaultdict(dict)
    for path in paths:
        alike[unnumbered(path)][path] = None
    return ", ".join(_starred(list(same)) for same in alike.values())


def _starred(paths: list[str]) -> str:
    if len(paths) <= 4 and paths[0].isdigit():  # a `*` alone says little
        return ", ".join(paths)
    columns = zip(*(path.split(".") for path in paths), strict=True)
    return ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)


def unnumbered(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


def as_text(item: RenderableType, width: int) -> str:
    page = io.StringIO()
    Console(file=page, width=width, color_system=None, force_jupyter=False).print(item, crop=False)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def escaped(text: str) -> str:
    """A user's text on one line, with control characters spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable(text: str) -> Text:
    """A user's text for a terminal, where it is never markup."""
    return Text(escaped(text))


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def summary(error: BaseException) -> str:
    """An exception in one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
