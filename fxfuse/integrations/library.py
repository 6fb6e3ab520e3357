"""The transformers library itself: which models are its own, and what it draws on the screen."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

import transformers


def is_transformers_model(model: object) -> bool:
    return isinstance(model, transformers.PreTrainedModel)


@contextlib.contextmanager
def no_bars_in_a_pipe() -> Iterator[None]:
    """Progress bars redraw a line, which in a log becomes hundreds."""
    hide = transformers.logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    if hide:
        transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if hide:
            transformers.logging.enable_progress_bar()
