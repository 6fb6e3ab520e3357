"""What each kind of kernel computes. A spec holds no sizes, so all layers and all batches share it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fxfuse.ir.expr import Expr, operand, walk

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
MAX_ROW_WIDTH = 32_768  # a row stays in one block's registers
MAX_HEAD_SIZE = 256  # a tile of queries and its accumulator stay in one block's registers


@dataclass(frozen=True)
class Operand:
    """A tensor that an `Expr` reads, and the axes along which it varies. It is broadcast along the others."""

    dtype: torch.dtype
    rows: bool = True
    columns: bool = True


@dataclass(frozen=True)
class Output:
    """A tensor to store. Without `columns` it has one element a row."""

    value: Expr
    dtype: torch.dtype
    columns: bool = True


@dataclass(frozen=True)
class RowSpec:
    """Formulas over tensors of shape [..., width], which may sum along the row. The first operand has that shape."""

    skeleton: ClassVar[str] = "row"
    operands: tuple[Operand, ...]
    outputs: tuple[Output, ...]

    @property
    def reduces(self) -> bool:
        return any(expr.op == "row_sum" for expr in walk(output.value for output in self.outputs))

    @property
    def is_identity(self) -> bool:
        return self.outputs == (Output(operand(0), self.operands[0].dtype),)

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        *rows, width = tensors[0].shape
        return [tensors[0].new_empty((*rows, width if out.columns else 1), dtype=out.dtype) for out in self.outputs]


@dataclass(frozen=True)
class Product:
    """`inputs[input] @ weight.T + bias`."""

    input: int
    bias: bool


@dataclass(frozen=True)
class Branch:
    """Products of one width, and the epilogue whose first operands they are."""

    products: tuple[Product, ...]
    epilogue: RowSpec

    def readers(self, index: int) -> list[int]:
        """The products that read input number `index`."""
        return [place for place, product in enumerate(self.products) if product.input == index]


@dataclass(frozen=True)
class BranchTensors:
    inputs: list[Tensor]
    weights: list[Tensor]
    biases: list[Tensor | None]
    operands: list[Tensor]


@dataclass(frozen=True)
class MatmulSpec:
    """Branches that share a launch. Inputs and weights are rounded to `dtype` as they are read.

    The tensors are the inputs, then for each branch: each product's weight [N, K] and bias, and the
    epilogue's other operands.
    """

    skeleton: ClassVar[str] = "matmul"
    dtype: torch.dtype
    inputs: int
    branches: tuple[Branch, ...]

    def split(self, tensors: Sequence[Tensor]) -> list[BranchTensors]:
        rest = iter(tensors[self.inputs :])
        parts = []
        for branch in self.branches:
            part = BranchTensors([tensors[product.input] for product in branch.products], [], [], [])
            for product in branch.products:
                part.weights.append(next(rest))
                part.biases.append(next(rest) if product.bias else None)
            part.operands.extend(next(rest) for _ in branch.epilogue.operands[len(branch.products) :])
            parts.append(part)
        return parts

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        rows = tensors[0].shape[:-1]
        return [
            tensors[0].new_empty((*rows, part.weights[0].shape[0]), dtype=output.dtype)
            for branch, part in zip(self.branches, self.split(tensors), strict=True)
            for output in branch.epilogue.outputs
        ]


@dataclass(frozen=True)
class AttentionSpec:
    """`softmax(score(q @ k.T, *operands)) @ v`, on tensors of shape [batch, heads, length, head size].

    The tensors are q, k, v and the operands; leading axes may be absent. Operand 0 of `score` is the product, and
    `operands` are numbered from 1. Their rows are heads and queries, their columns keys. Consecutive query heads
    share a key head when there are fewer of those.
    """

    skeleton: ClassVar[str] = "attention"
    score: Expr
    operands: tuple[Operand, ...]
    key_dtype: torch.dtype  # of the first product's factors
    dtype: torch.dtype  # of the second product's factors, and of the result
    causal: bool = False  # query i sees keys 0 to i
    zero_if_all_masked: bool = False  # as in SDPA; a written-out softmax gives NaN
    heads_inner: bool = False  # the result lies in memory as [batch, length, heads, head size]

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        q, _, v = tensors[:3]
        if not self.heads_inner:
            return [q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=self.dtype)]
        batch, heads, length, _ = q.shape
        size = v.shape[-1]
        strides = (length * heads * size, size, heads * size, 1)
        return [q.new_empty_strided((batch, heads, length, size), strides, dtype=self.dtype)]


Spec = RowSpec | MatmulSpec | AttentionSpec
