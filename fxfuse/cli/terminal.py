"""Where a command's words go, and how it ends."""

from __future__ import annotations

import contextlib
import json
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

import typer
from rich.console import Console, RenderableType
from rich.table import Table

from fxfuse.integrations.errors import BadInput
from fxfuse.remarks import printable, summary

CHECK_FAILED, BAD_INPUT, INTERNAL_ERROR = 1, 2, 3
_PIPE_WIDTH = 160


class CheckFailed(Exception):
    """The command did its work, and the answer is no."""


class Terminal:
    """Results go to stdout, and all else to stderr. A `str` is always plain text, never markup."""

    def __init__(self) -> None:
        self._out, self._err = _console(sys.stdout), _console(sys.stderr)

    def result(self, item: RenderableType = "") -> None:
        if isinstance(item, str):
            self._out.print(printable(item), soft_wrap=True)
        elif self._out.is_terminal:
            self._out.print(item)
        else:
            for line in self._out.render_lines(item, pad=False):
                self._out.print("".join(segment.text for segment in line).rstrip(), soft_wrap=True)

    def source(self, text: str) -> None:
        """Never wrapped or cropped, so that it can be copied."""
        from rich.syntax import Syntax

        self._out.print(Syntax("", "python", theme="ansi_dark").highlight(text), soft_wrap=True)

    def json(self, **fields: Any) -> None:
        self._out.file.write(json.dumps({"version": 1, **fields}, indent=2) + "\n")

    def notice(self, text: str) -> None:
        self._err.print(printable(text), soft_wrap=True)

    def progress(self, text: str) -> contextlib.AbstractContextManager[Any]:
        """Shown on a terminal only, and gone afterwards."""
        return self._err.status(printable(text)) if self._err.is_terminal else contextlib.nullcontext()


def table(*titles: str, numbers: tuple[str, ...] = ()) -> Table:
    """In the look of `Report`. The columns named in `numbers` align on the right."""
    made = Table(box=None, pad_edge=False)
    for title in titles:
        made.add_column(title, overflow="fold", justify="right" if title in numbers else "left")
    return made


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


@contextlib.contextmanager
def command(*, debug: bool) -> Iterator[Terminal]:
    """Turns every failure into a short message and an exit code."""
    terminal = Terminal()
    try:
        # What a model or a factory prints must not land in the JSON.
        with contextlib.redirect_stdout(sys.stderr), contextlib.nullcontext() if debug else _quiet():
            yield terminal
    except BrokenPipeError:
        raise  # typer ends quietly when a reader such as `head` has left
    except Exception as error:
        if debug:
            traceback.print_exc()
        code, cause, remedy = _verdict(error)
        terminal.notice(f"error: {cause}")
        if remedy:
            terminal.notice(remedy)
        raise typer.Exit(code) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """torch logs a traceback before it raises, and transformers a page of advice. Both would bury a two-line error."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _verdict(error: Exception) -> tuple[int, str, str]:
    if isinstance(error, BadInput):
        return BAD_INPUT, error.cause, error.remedy
    if isinstance(error, CheckFailed):
        return CHECK_FAILED, str(error), ""
    return INTERNAL_ERROR, f"fxfuse failed ({summary(error)})", "--debug prints the traceback."


def _console(stream: TextIO) -> Console:
    width = None if stream.isatty() else _PIPE_WIDTH
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)
