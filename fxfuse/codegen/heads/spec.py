"""What a heads kernel computes. An attention applies the same formulas to its query and its new keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.codegen.kernel import Spec
from fxfuse.ir.expr import Expr


@dataclass(frozen=True)
class Read:
    """Column c of a head reads column `(c + shift) // repeat * step + offset` of a tensor, if `first <= c < end`."""

    tensor: int
    first: int
    end: int
    step: int = 1
    offset: int = 0
    repeat: int = 1
    shift: int = 0


@dataclass(frozen=True)
class HeadFormula:
    """A formula, such as a norm and a rotary embedding, that computes each head from rearranged input columns.

    Operand i of `value` is `reads[i]`. The tensors broadcast to the leading axes of the first.
    """

    value: Expr
    reads: tuple[Read, ...]
    tensors: tuple[torch.dtype, ...]
    width: int
    dtype: torch.dtype


@dataclass(frozen=True)
class HeadsSpec(Spec):
    """A `HeadFormula` that runs as its own kernel. `order` is the memory order of the result's axes.

    If `scatters` is set, two more tensors follow the formula's: each token's position, and the KV cache to store it in.
    """

    skeleton = "heads"
    formula: HeadFormula
    order: tuple[int, ...] = ()
    scatters: bool = False

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.scatters:
            return [tensors[-1]]
        shape = (*tensors[0].shape[:-1], self.formula.width)
        order = self.order or tuple(range(len(shape)))
        return [torch.empty_permuted(shape, order, dtype=self.formula.dtype, device=tensors[0].device)]
