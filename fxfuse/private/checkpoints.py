"""Detects the activation checkpoints that Dynamo fails to trace, of which it keeps no record."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from fxfuse.private import frames


@contextlib.contextmanager
def breaks_inside() -> Iterator[list[Sequence[Any]]]:
    """Yields a list that collects the user's stack for each graph break inside an activation checkpoint."""
    found: list[Sequence[Any]] = []
    variable = getattr(torch._dynamo.variables.higher_order_ops, "CheckpointHigherOrderVariable", None)
    if not hasattr(variable, "_call_function"):
        yield found
        return

    def trace(*args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except torch._dynamo.exc.Unsupported as error:
            found.append(error.real_stack)
            raise

    with frames.compile_lock:  # so that no other thread's trace is seen
        stock = variable._call_function  # type: ignore[union-attr]
        with mock.patch.object(variable, "_call_function", trace):
            yield found
