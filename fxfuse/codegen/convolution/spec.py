"""What a convolution's kernel computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.codegen.kernel import Spec
from fxfuse.ir.expr import Expr


@dataclass(frozen=True)
class Result:
    value: Expr
    dtype: torch.dtype
    order: tuple[int, ...]  # its axes, from outermost to innermost in memory


@dataclass(frozen=True)
class ConvolutionSpec(Spec):
    """`y[t] = sum(weight[tap] * x[t + offsets[tap]])` in each channel, then formulas that read y as operand 0.

    The tensors are x as [batch, channels, tokens], the `terms` whose sum is the weight, any bias, and the other
    operands. x is zero outside its tokens, and y has `extra` tokens more. A term is [channels, 1, taps] or, with
    `groups`, broadcasts to [batch, tokens, groups, channels / groups, taps]. If `transposed`, y and the operands have
    the channels last.
    """

    skeleton = "convolution"
    offsets: tuple[int, ...]
    extra: int
    terms: int
    groups: int | None
    bias: bool
    transposed: bool
    operands: tuple[torch.dtype, ...]
    results: tuple[Result, ...]

    def shape(self, x: Tensor) -> tuple[int, int, int]:
        batch, channels, tokens = x.shape
        return (batch, tokens + self.extra, channels) if self.transposed else (batch, channels, tokens + self.extra)

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        x = tensors[0]
        return [torch.empty_permuted(self.shape(x), r.order, dtype=r.dtype, device=x.device) for r in self.results]

    def by_token(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the terms with all five axes, and the bias and the operands as [batch, tokens, channels]."""
        x, terms, rest = tensors[0], tensors[1 : 1 + self.terms], tensors[1 + self.terms :]
        batch, channels, tokens, groups = *x.shape[:2], x.shape[2] + self.extra, self.groups or 1
        full = batch, tokens, groups, channels // groups, len(self.offsets)
        terms = [(term if self.groups else term.squeeze(1)).expand(full) for term in terms]
        bias = [each.expand(batch, tokens, channels) for each in rest[: self.bias]]
        return terms, bias + [self.channels_last(each.expand(self.shape(x))) for each in rest[self.bias :]]

    def channels_last(self, tensor: Tensor) -> Tensor:
        return tensor if self.transposed else tensor.mT
