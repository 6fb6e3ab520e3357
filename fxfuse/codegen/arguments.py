"""Tensors as kernels take them: a pointer with its strides, in a named tuple."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# These Triton options turn on `tl.device_assert`, and nothing else.
WITH_ASSERTS = {"debug": True, "sanitize_overflow": False}


class Constant(int):
    """An int inside a tuple argument that reaches Triton as a `tl.constexpr`, so that the kernel specialises on it."""


class Vector(NamedTuple):
    pointer: Tensor
    stride: int


class Matrix(NamedTuple):
    pointer: Tensor
    row: int
    column: int


class Repeated(NamedTuple):
    """A matrix whose row `r // repeat % period` serves row r, such as one with a row for each sample."""

    pointer: Tensor
    row: int
    column: int
    repeat: int
    period: int


class FactorMatrix(NamedTuple):
    """A factor of a low-rank product, whose columns run along the rank."""

    pointer: Tensor
    row: int
    column: int
    rank: Constant
    whole: Constant  # the block that covers the rank
    step: Constant  # and the block that a tile of several rows takes at a time


class Strided(NamedTuple):
    """A tensor of shape [batch, heads, rows, columns]."""

    pointer: Tensor
    batch: int
    head: int
    row: int
    column: int


def vector(tensor: Tensor) -> Vector:
    return Vector(tensor, tensor.stride(0))


def matrix(tensor: Tensor) -> Matrix:
    """Flattens the leading axes into one. That copies the tensor only if its rows are unevenly spaced."""
    if tensor.dim() != 2:
        tensor = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)
    return Matrix(tensor, *tensor.stride())


def fixed_strides(tensor: Tensor) -> Matrix:
    """Returns a matrix with compile-time strides. Triton would load single elements unless 16 divides a stride."""
    pointer, row, column = matrix(tensor)
    return Matrix(pointer, Constant(row), Constant(column))


def strided(tensor: Tensor) -> Strided:
    """Returns the tensor with four strides, which are 0 along the axes that it lacks or broadcasts."""
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return Strided(tensor, *(0, 0, 0, 0, *strides)[-4:])


def map_arguments(tree: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Replaces each value of this `kind` in nested tuples, lists and dicts. torch's pytree is too slow for a launch."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_arguments(each, kind, function) for key, each in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([map_arguments(each, kind, function) for each in tree])
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_arguments(tree, Tensor, found.append)
    return found


def dot_precision() -> str:
    """Returns the `input_precision` for `tl.dot`. Triton defaults to TF32, but only torch's setting may allow that."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
