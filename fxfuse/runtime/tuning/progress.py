"""Times the phases of a first call, and shows them on stderr once the wait is long enough to look like a hang."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

QUIET_SECONDS = 2.0
_PAUSE_SECONDS = 10.0  # a first call has many phases in a row, and they count as one wait


class _CompileTime(threading.local):
    seconds = 0.0


compile_time = _CompileTime()  # the time that this thread has spent compiling and tuning


class Progress(threading.local):
    def __init__(self) -> None:
        self._began, self._ended = 0.0, -math.inf  # of the current wait
        self._inner: list[float] = []  # for each open phase, the seconds of the phases inside it
        self._line: Any = None

    def _delay(self) -> float:
        """Returns the seconds until the wait should show."""
        now = time.monotonic()
        if not self._inner and now - self._ended > _PAUSE_SECONDS:
            self._began = now
        self._ended = now
        return max(QUIET_SECONDS - (now - self._began), 0.0)

    @contextlib.contextmanager
    def over(self, items: Sequence[Item], title: str) -> Iterator[Iterable[Item]]:
        start, outer = time.monotonic(), self._line
        try:
            with tqdm(items, f"fxfuse is tuning {title}", unit="schedule", leave=False, delay=self._delay()) as bar:
                self._line = False  # the bar takes the place of the phases' line
                yield bar
        finally:
            self._line, self._ended = outer, time.monotonic()
            compile_time.seconds += self._ended - start

    @contextlib.contextmanager
    def phase(self, seconds: dict[str, float], name: str) -> Iterator[None]:
        """Adds the block's time to `seconds[name]`, without that of the phases inside it."""
        start = time.monotonic()
        with self._shown(f"fxfuse is {name}", self._delay()):
            self._inner.append(0.0)
            try:
                yield
            finally:
                self._ended = time.monotonic()
                seconds[name] = seconds.get(name, 0.0) + self._ended - start - self._inner.pop()
                self._inner[-1:] = [each + self._ended - start for each in self._inner[-1:]]

    @contextlib.contextmanager
    def _shown(self, text: str, delay: float) -> Iterator[None]:
        """Shows `text` on a terminal. In a log, each change of the line would be a new line."""
        if self._line is False or not (sys.stderr and sys.stderr.isatty()):
            yield
            return
        outer = self._line
        line = self._line = (
            outer if outer is not None else tqdm(total=1, bar_format="{desc}", leave=False, delay=delay, mininterval=0)
        )
        before, line.desc = line.desc if outer is not None else "", text
        timer = threading.Timer(delay + 0.01, line.update, [0])  # a bar is drawn only when it is updated
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            self._line, line.desc = outer, before
            if outer is None:
                line.close()
            else:
                line.update(0)


progress = Progress()
