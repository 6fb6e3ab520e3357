"""Shows on stderr that tuning is under way, once it has gone on for long enough to look like a hang."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

QUIET_SECONDS = 2.0
_PAUSE_SECONDS = 10.0  # a first call tunes many buckets in a row, and they count as one wait


class _CompileTime(threading.local):
    seconds = 0.0


compile_time = _CompileTime()  # the time that this thread has spent compiling and tuning


class Progress:
    def __init__(self) -> None:
        self._waited, self._ended = 0.0, -math.inf

    @contextlib.contextmanager
    def over(self, items: Sequence[Item], title: str) -> Iterator[Iterable[Item]]:
        start = time.monotonic()
        if start - self._ended > _PAUSE_SECONDS:
            self._waited = 0.0
        delay = max(QUIET_SECONDS - self._waited, 0.0)
        try:
            with tqdm(items, f"fxfuse is tuning {title}", unit="schedule", leave=False, delay=delay) as bar:
                yield bar
        finally:
            self._ended = time.monotonic()
            self._waited += self._ended - start
            compile_time.seconds += self._ended - start
