"""The transformers library itself: which models are its own, and how much it prints."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator


def is_transformers_model(model: object) -> bool:
    """Without importing transformers' models, which takes seconds that a plain module should not pay."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its advice on checkpoints and token ids runs to many lines, and would bury an error of two."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    if bars and not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
