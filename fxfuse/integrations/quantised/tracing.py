"""Says when a quantised module runs as `DEQUANTISE`, and not in its library's kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from fxfuse.private import frames

_as_traced = ContextVar("fxfuse_as_traced", default=False)


@contextlib.contextmanager
def as_traced() -> Iterator[None]:
    """Makes this thread run the modules as a trace sees them, which needs none of their library's kernels."""
    token = _as_traced.set(True)
    try:
        yield
    finally:
        _as_traced.reset(token)


def is_traced() -> bool:
    return _is_our_trace() if torch.compiler.is_dynamo_compiling() else _as_traced.get()


@torch.compiler.assume_constant_result
def _is_our_trace() -> bool:
    """Another backend, or an export, would dequantise each weight in every call."""
    return frames.tracing_backend() is not None
