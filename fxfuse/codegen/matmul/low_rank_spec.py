"""What a low-rank kernel computes: several products whose results are only as wide as an adapter's rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from fxfuse.codegen.kernel import Spec, T
from fxfuse.codegen.row.spec import RowSpec


@dataclass(frozen=True)
class LowRankTensors(Generic[T]):
    x: T
    weight: T
    mask: T | None = None  # booleans in the shape of x
    scale: T | None = None  # one element

    def flat(self) -> list[T]:
        return [each for each in (self.x, self.weight, self.mask, self.scale) if each is not None]


@dataclass(frozen=True)
class LowRankProduct:
    """`(x * mask) @ weight.T * scale * constant`, stored in `dtype`.

    The weight is rounded as x is, unless `split` is set. Then each factor is taken as the sum of two bf16 parts.
    """

    dtype: torch.dtype
    split: bool
    constant: float = 1.0
    masked: bool = False
    scaled: bool = False
    transposed: bool = False  # the result is stored with the rank first

    def named(self, x: T, weight: T, rest: Iterator[T]) -> LowRankTensors[T]:
        return LowRankTensors(x, weight, next(rest) if self.masked else None, next(rest) if self.scaled else None)


@dataclass(frozen=True)
class LowRankSpec(Spec):
    """Products that share a launch. Each x has the same number of rows, and is rounded to `dtype` as it is read.

    With a `prologue`, they all have the same x, and read the prologue's result in its place. With `over_rows`, they
    are `(x * mask).T @ weight` instead, as the gradients of an adapter's weights are.
    """

    skeleton = "low_rank"
    dtype: torch.dtype
    products: tuple[LowRankProduct, ...]
    prologue: RowSpec | None = None
    over_rows: bool = False

    def split(self, tensors: Sequence[T]) -> tuple[list[LowRankTensors[T]], list[T]]:
        """Returns the tensors of each product, and the prologue's operands."""
        rest = iter(tensors)
        named = [product.named(next(rest), next(rest), rest) for product in self.products]
        return named, [tensors[0], *rest] if self.prologue else []

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        outputs = []
        for product, own in zip(self.products, self.split(tensors)[0], strict=True):
            x, weight = own.x.shape, own.weight.shape
            shape = (x[-1], weight[-1]) if self.over_rows else (*x[:-1], weight[0])
            outputs.append(own.x.new_empty(shape[::-1] if product.transposed else shape, dtype=product.dtype))
        return outputs
