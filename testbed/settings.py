"""The dtypes and precisions that the models run in."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import fxfuse
from fxfuse.backend import backend

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp16": torch.float16}
PRECISIONS: dict[str, Any] = {"int8": "int8", "fp8": "fp8", "recipe": fxfuse.FP8Recipe()}


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def backend_with(**options: Any) -> Callable[..., Any]:
    """torch.compile refuses `mode` together with `options`, and a bare checkout has no entry point."""
    return functools.partial(backend, options=options)
