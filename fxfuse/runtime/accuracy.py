"""Defines when two results count as the same, for `fxfuse verify`, the GPU check and the tests alike."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

FP32_TOLERANCE = 1e-4
HALF_FACTOR = 2.0


@dataclass(frozen=True)
class Comparison:
    """The result of comparing one output tensor. `mismatch` names a difference that no tolerance covers."""

    name: str
    error: float
    allowed: float
    mismatch: str = ""

    @property
    def passed(self) -> bool:
        return not self.mismatch and self.error <= self.allowed


def compare(actual: Any, untouched: Any, exact: Any = None) -> list[Comparison]:
    """Compares every tensor in a model's output, those of a returned cache included.

    In fp32, the error is against the `untouched` model. For half precision pass `exact`, the output of `in_fp32`: the
    error against it may then be twice the untouched model's.
    """
    got, want = dict(tensors_in(actual)), dict(tensors_in(untouched))
    if type(actual) is not type(untouched) or got.keys() != want.keys():
        return [Comparison("output", math.inf, 0.0, "its type or structure differs")]
    truth = want if exact is None else dict(tensors_in(exact))
    comparisons = []
    for name, expected in want.items():
        if mismatch := _mismatch(got[name], expected):
            comparisons.append(Comparison(name, math.inf, 0.0, mismatch))
        elif expected.is_floating_point():
            allowed = max(HALF_FACTOR * relative_error(expected, truth[name]), FP32_TOLERANCE)
            comparisons.append(Comparison(name, relative_error(got[name], truth[name]), allowed))
        else:
            comparisons.append(Comparison(name, float(not torch.equal(got[name], expected)), 0.0))
    return comparisons


def in_fp32(model: torch.nn.Module, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
    """Returns the output of an fp32 copy of `model`, which has the same rounded weights but rounds nothing further."""

    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else copy.deepcopy(value)

    with torch.no_grad():
        return copy.deepcopy(model).float()(*map(widened, args), **{k: widened(v) for k, v in (kwargs or {}).items()})


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the relative error in the 2-norm, over the elements that are finite in both tensors."""
    finite = actual.isfinite() & expected.isfinite()
    actual, expected = (torch.where(finite, tensor.float(), 0.0) for tensor in (actual, expected))
    error, size = (torch.linalg.vector_norm(t, dtype=torch.float64).item() for t in (actual - expected, expected))
    return error / size if size else math.inf if error else 0.0


def tensors_in(output: Any, name: str = "", depth: int = 8) -> Iterator[tuple[str, Tensor]]:
    if isinstance(output, Tensor):
        yield name or "output", output
    elif depth and not isinstance(output, type | torch.nn.Module):
        fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        for key, part in enumerate(output) if isinstance(output, tuple | list) else fields.items():
            yield from tensors_in(part, f"{name}.{key}" if name else str(key), depth - 1)


def _mismatch(got: Tensor, want: Tensor) -> str:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"it is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
    if got.numel() and any(n > 1 and a != b for n, a, b in zip(got.shape, got.stride(), want.stride(), strict=True)):
        return f"its strides are {got.stride()}, not {want.stride()}"
    if not all(torch.equal(test(got), test(want)) for test in (torch.isnan, torch.isposinf, torch.isneginf)):
        return "NaN or infinity stands in other places"
    return ""
