"""Puts module paths, counts, source lines and errors into text."""

from __future__ import annotations

import io
import linecache
import os
import re
from collections import defaultdict
from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text


def at_source(message: Text, source: str) -> Text:
    """Appends the `file:line` and its code to `message`. The text is never wrapped, so an editor can follow it."""
    file, here = source.rpartition(":")[0], os.path.join(os.getcwd(), "")
    place = [f"  {escaped(source.removeprefix(here))}: {escaped(code_at(source))}".rstrip()] if file else []
    return Text("\n", no_wrap=True, overflow="ignore").join([message, *map(Text, place)])


def code_at(source: str) -> str:
    """Returns the line of code that `file:line` names."""
    file, _, line = source.rpartition(":")
    return linecache.getline(file, int(line)).strip() if line.isdigit() else ""


def folded_paths(paths: Iterable[str]) -> str:
    """Merges paths that differ only in their numbers, with a `*` for each number that varies."""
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
    """Returns `text` on one line, with its control characters escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable(text: str) -> Text:
    """Returns `text` escaped for a terminal, in a form that rich never reads as markup."""
    return Text(escaped(text))


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def table(*titles: str, numbers: tuple[str, ...] = ()) -> Table:
    made = Table(box=None, pad_edge=False)
    for title in titles:
        made.add_column(title, overflow="fold", justify="right" if title in numbers else "left")
    return made
