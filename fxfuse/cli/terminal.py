"""A command's output, progress display, error messages and exit codes."""

from __future__ import annotations

import contextlib
import json
import logging
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

import typer
from rich.console import Console, RenderableType

from fxfuse.integrations.errors import BadInput
from fxfuse.reports.remarks import Remark
from fxfuse.reports.text import as_text, printable, summary

CHECK_FAILED, BAD_INPUT, INTERNAL_ERROR = 1, 2, 3
QUIET_SECONDS = 10.0  # off a terminal, a step that takes longer than this prints a line
_PIPE_WIDTH = 160


class CheckFailed(Exception):
    """The command ran, but what it checked did not pass."""


class Terminal:
    """Prints results to stdout, and all else to stderr. A `str` is always plain text, never markup."""

    def __init__(self) -> None:
        self._out, self._err = _console(sys.stdout), _console(sys.stderr)

    def result(self, item: RenderableType = "") -> None:
        if isinstance(item, str):
            self._out.print(printable(item), soft_wrap=True)
        elif self._out.is_terminal:
            self._out.print(item, crop=False)
        else:
            self.verbatim(as_text(item, _PIPE_WIDTH) + "\n")

    def paragraphs(self, *items: RenderableType | list[str]) -> None:
        """Prints `items` with a blank line between them. A list holds the lines of one paragraph."""
        for index, item in enumerate(items):
            for part in [*[""] * (index > 0), *(item if isinstance(item, list) else [item])]:
                self.result(part)

    def source(self, text: str) -> None:
        """Prints Python source. It is never wrapped or cropped, so that it can be copied."""
        from rich.syntax import Syntax

        if self._out.is_terminal:
            self._out.print(Syntax("", "python", theme="ansi_dark").highlight(text), soft_wrap=True)
        else:
            self.verbatim(text + "\n")

    def json(self, **fields: Any) -> None:
        self.verbatim(json.dumps({"version": 1, **fields}, indent=2) + "\n")

    def verbatim(self, text: str) -> None:
        self._out.file.write(text)
        self._out.file.flush()

    def notice(self, text: str) -> None:
        self._err.print(printable(text), soft_wrap=True)

    def note_unfused(self, remarks: Iterable[Remark]) -> None:
        """Prints a notice for each failure or unfused graph in `remarks`, for the commands that do not list remarks."""
        for reason in dict.fromkeys(each.reason for each in remarks if each.kind == "failed" or each.rule == "graph"):
            self.notice(f"A part of the model is left out: {reason}")

    def starting(self) -> contextlib.AbstractContextManager[Any]:
        return self.progress("Importing torch") if self._err.is_terminal else contextlib.nullcontext()

    @contextlib.contextmanager
    def progress(self, text: str) -> Iterator[None]:
        """Shows a spinner on a terminal while the block runs. Elsewhere it prints one line, if the block takes long."""
        if self._err.is_terminal:
            with self._err.status(printable(text)):
                yield
            return
        timer = threading.Timer(QUIET_SECONDS, self.notice, [f"{text} ..."])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


@contextlib.contextmanager
def command(*, debug: bool) -> Iterator[Terminal]:
    """Turns every failure into a short message and an exit code."""
    terminal = Terminal()
    try:
        # What a model or a factory prints must not land in the JSON.
        with contextlib.redirect_stdout(sys.stderr), _logging() if debug else _quiet():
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
    """Silences logs and warnings. torch's tracebacks and transformers' advice would bury a two-line error."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def _logging() -> Iterator[None]:
    log, handler = logging.getLogger("fxfuse"), logging.StreamHandler(sys.stderr)
    before = log.level
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(before)


def _verdict(error: Exception) -> tuple[int, str, str]:
    if isinstance(error, BadInput):
        return BAD_INPUT, error.cause, error.remedy
    if isinstance(error, CheckFailed):
        return CHECK_FAILED, str(error), ""
    return INTERNAL_ERROR, f"fxfuse failed ({summary(error)})", "--debug prints the traceback."


def _console(stream: TextIO) -> Console:
    width = None if stream.isatty() else _PIPE_WIDTH
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)
