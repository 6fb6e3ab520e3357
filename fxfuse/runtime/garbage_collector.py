"""Holds off Python's garbage collector."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

_lock = threading.Lock()
_pauses, _was_enabled = 0, False


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Pauses garbage collection. Pauses in several threads may overlap: the last to end restores the setting."""
    global _pauses, _was_enabled
    with _lock:
        if not _pauses:
            _was_enabled = gc.isenabled()
        _pauses += 1
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            _pauses -= 1
            if not _pauses and _was_enabled:
                gc.enable()
