"""What fxfuse did and did not do, as the API, the CLI, the logs and the tests all read it."""

from __future__ import annotations

import io
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from rich.console import Console, Group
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
    """`remarks`, the number of `graphs` that were captured, and the `choices` for the sizes that have run.

    Prints as tables, with like layers folded.
    """

    remarks: list[Remark] = field(default_factory=list)
    graphs: int = 0
    choices: list[Choice] = field(default_factory=list)

    def __rich__(self) -> Group | Table | Text:
        if not self.remarks:
            return Text("Nothing to fuse was found." if self.graphs else "Nothing has been compiled yet.")
        return Group(self._remark_table(), "", self._choice_table()) if self.choices else self._remark_table()

    def _choice_table(self) -> Table:
        timed = any(choice.milliseconds for choice in self.choices)
        table = Table(box=None, pad_edge=False)
        for title in ("kernel", "bucket", "schedule", "origin", *["microseconds"] * timed):
            table.add_column(title, overflow="fold")
        for choice in self.choices:
            cells = (choice.kernel, choice.bucket, choice.schedule, choice.origin, *[choice.times] * timed)
            table.add_row(*map(printable, cells))
        return table

    def _remark_table(self) -> Table:
        folded: dict[tuple[str, str, str, str], list[Remark]] = defaultdict(list)
        for remark in self.remarks:
            folded[remark.kind, remark.rule, re.sub(r"(?<![^.])\d+(?![^.])", "*", remark.module), remark.reason].append(
                remark
            )
        table = Table(box=None, pad_edge=False)
        for title in ("kind", "rule", "module", "count", "reason"):
            table.add_column(title, overflow="fold", justify="right" if title == "count" else "left")
        for (kind, rule, pattern, reason), remarks in folded.items():
            first = remarks[0]
            module = first.module if all(remark.module == first.module for remark in remarks) else pattern
            detail = f"{reason} ({first.source})" if kind != "fused" and first.source else reason
            table.add_row(Text(kind, _STYLES[kind]), rule, printable(module), str(len(remarks)), printable(detail))
        return table

    def __str__(self) -> str:
        page = io.StringIO()
        Console(file=page, width=140, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def printable(text: str) -> Text:
    """A user's text for a terminal: never markup, and with control characters spelled out."""
    return Text("".join(char if char.isprintable() else repr(char)[1:-1] for char in text))


def summary(error: BaseException) -> str:
    """An exception in one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
