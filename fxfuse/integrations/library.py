"""Helpers that need transformers itself: recognising its models, and hiding its progress bars."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

import transformers


def is_transformers_model(model: object) -> bool:
    return isinstance(model, transformers.PreTrainedModel)


@contextlib.contextmanager
def no_bars_in_a_pipe() -> Iterator[None]:
    """Hides transformers' progress bars unless stderr is a terminal. In a log, each redraw would be a new line."""
    hide = transformers.logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    if hide:
        transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if hide:
            transformers.logging.enable_progress_bar()
