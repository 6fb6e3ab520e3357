"""A fused graph as Python source that calls our kernels and Inductor's pieces."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxfuse.private import OpOverload, dynamo
from fxfuse.private.dynamo import InductorCode
from fxfuse.runtime.ops import Op


@dataclass(frozen=True)
class Program:
    """`source` defines the function `run`. It holds only our own names and numbers; all else is a constant `c<i>`."""

    source: str
    constants: Sequence[Any]

    @classmethod
    def of(cls, whole: Callable[..., Any] | InductorCode) -> Program:
        return cls("run = c0", [whole])

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (
            self.source,
            [_Named(each) if isinstance(each, OpOverload) else each for each in self.constants],
        )

    def load(self) -> Callable[..., Any]:
        functions = (each.function if isinstance(each, Op | InductorCode) else each for each in self.constants)
        namespace: dict[str, Any] = {f"c{index}": each for index, each in enumerate(functions)} | {
            "math": math,
            "torch": torch,
            "view": dynamo.reinterpret,
            "with_strides": with_strides,
        }
        exec(compile(self.source, "<fxfuse program>", "exec", dont_inherit=True), namespace)
        return namespace["run"]


@dataclass(frozen=True)
class _Named:
    """Pickles one of torch's ops by its name."""

    op: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _op_named, (str(self.op),)


def _op_named(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Returns a result of Inductor's with the strides that later pieces were built for. It nearly always has them."""
    if tensor.stride() == strides:
        return tensor
    if all(size <= 1 or got == want for size, got, want in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    return tensor.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(tensor.shape)
