"""Sends a logger's once-only messages while Dynamo traces, which would otherwise break the graph at each of them.

transformers warns so in training, as when checkpointing turns the cache off, or just before GPT-2's loss.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

from fxfuse.private.layer_traces import Constant
from fxfuse.private.names import find

_Logger: Any = find("torch._dynamo.variables.misc.LoggingLoggerVariable")


@contextlib.contextmanager
def sent_while_tracing() -> Iterator[None]:
    """Patches Dynamo. Hold its lock."""
    stock = _Logger.call_method

    def call_method(logger: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        method = getattr(logger.value, name, None)
        # Under `functools.cache`, only the first of the calls with these arguments does anything.
        if hasattr(method, "cache_info") and not kwargs and all(each.is_python_constant() for each in args):
            return Constant(method(*(each.as_python_constant() for each in args)))  # type: ignore[misc]
        return stock(logger, tx, name, args, kwargs)

    with mock.patch.object(_Logger, "call_method", call_method):
        yield
