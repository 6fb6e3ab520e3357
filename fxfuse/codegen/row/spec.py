"""What a row kernel computes. A matmul's prologue and epilogues are row specs too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fxfuse.codegen.kernel import Spec
from fxfuse.ir.expr import WIDTH, Expr, operand, walk


@dataclass(frozen=True)
class Operand:
    """A tensor that an `Expr` reads, and the axes along which it varies. It is broadcast along the others."""

    dtype: torch.dtype
    rows: bool = True
    columns: bool = True


@dataclass(frozen=True)
class Factor(Operand):
    """A factor of `add_product`: the left one is [..., rank], and the right one, which follows it, [width, rank]."""

    @classmethod
    def pair(cls, left: torch.dtype, right: torch.dtype) -> tuple[Factor, Factor]:
        return cls(left, columns=False), cls(right, rows=False)


@dataclass(frozen=True)
class Output:
    """A tensor to store. If `columns` is false it has one element per row. If `rows` is false it sums all rows."""

    value: Expr
    dtype: torch.dtype
    columns: bool = True
    rows: bool = True

    def shape(self, full: Sequence[int]) -> tuple[int, ...]:
        return (*(full[:-1] if self.rows else ()), full[-1] if self.columns else 1)


@dataclass(frozen=True)
class RowSpec(Spec):
    """Formulas over tensors of shape [..., width], which may sum along the row. The first operand has that shape."""

    skeleton = "row"
    operands: tuple[Operand, ...]
    outputs: tuple[Output, ...]

    @cached_property
    def reduces(self) -> bool:
        steps = walk(output.value for output in self.outputs)
        return any(expr.op in ("row_sum", "row_max") or expr == WIDTH for expr in steps)

    @cached_property
    def multiplies(self) -> bool:
        return any(isinstance(each, Factor) for each in self.operands)

    @cached_property
    def summed(self) -> list[int]:
        """The indices of the outputs that are summed over all rows."""
        return [index for index, output in enumerate(self.outputs) if not output.rows]

    @property
    def is_identity(self) -> bool:
        return self.outputs == (Output(operand(0), self.operands[0].dtype),)

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[0].new_empty(out.shape(tensors[0].shape), dtype=out.dtype) for out in self.outputs]
