"""What a router's kernel computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.codegen.kernel import Spec
from fxfuse.codegen.row.spec import Operand
from fxfuse.ir.expr import Expr


@dataclass(frozen=True)
class Step:
    """An op along the row. `skeleton.py` and `reference.py` each have a function of this `name`.

    They take the values of `args`, then the `sizes`, the first of which is the width of the first argument.
    """

    name: str
    args: tuple[Expr, ...]
    sizes: tuple[int, ...]


def step_result(index: int) -> Expr:
    """Returns the variable that stands for the result of step number `index`."""
    return Expr("variable", name=f"step{index}")


@dataclass(frozen=True)
class Result:
    value: Expr
    dtype: torch.dtype
    width: int


@dataclass(frozen=True)
class RouterSpec(Spec):
    """Formulas over short rows of different widths. An index is an fp32 number, like every other value.

    The first operand has all rows.
    """

    skeleton = "router"
    operands: tuple[Operand, ...]
    steps: tuple[Step, ...]
    results: tuple[Result, ...]
    widest: int

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[0].new_empty((*tensors[0].shape[:-1], each.width), dtype=each.dtype) for each in self.results]
