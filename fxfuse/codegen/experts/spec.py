"""What the experts' kernels compute, and the names of their tensors. `ir/routed.py` says what a pair is."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Literal

import torch
from torch import Tensor

from fxfuse.codegen.kernel import Spec, T
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.expr import operand
from fxfuse.ir.quantisation import Quantisation


@dataclass(frozen=True)
class Stack(Generic[T]):
    """Weights of shape [experts, out, in]. The `scale` of quantised ones and the `bias` are [experts, out]."""

    weight: T
    bias: T | None = None
    scale: T | None = None


@dataclass(frozen=True)
class ExpertsTensors(Generic[T]):
    x: T
    ids: T
    stacks: list[Stack[T]]
    gates: T | None
    operands: list[T]  # the epilogue's operands that follow the products
    prologue: list[T]  # the prologue's operands, the first of which is x

    def flat(self) -> list[T]:
        of_stacks = [tensor for stack in self.stacks for tensor in (stack.weight, stack.bias, stack.scale)]
        given = [self.x, self.ids, *of_stacks, self.gates, *self.operands, *self.prologue[1:]]
        return [tensor for tensor in given if tensor is not None]


@dataclass(frozen=True)
class ExpertsSpec(Spec):
    """One product for each pair and stack, in `dtype`, and an epilogue that takes the products as its first operands.

    With `repeats`, x has a row for each token, and otherwise one for each pair. A `prologue` is applied to those rows.
    With `sums`, the epilogue gets each token's sum over its pairs, which the gates may weight. An `interleaved` stack
    gives two products, from its even and its odd rows. With a `quantisation`, each `scale` is the one tensor of its
    blocks, with a first axis for the experts.
    """

    skeleton, reference_waits = "experts", True
    dtype: torch.dtype
    epilogue: RowSpec
    repeats: bool = False
    sums: Literal["weighted", "plain"] | None = None
    stacks: int = 1
    interleaved: bool = False
    biased: bool = False
    scaled: bool = False
    prologue: RowSpec | None = None
    quantisation: Quantisation | None = None

    @property
    def products(self) -> int:
        return self.stacks * (1 + self.interleaved)

    def split(self, tensors: Sequence[T]) -> ExpertsTensors[T]:
        x, ids, rest = tensors[0], tensors[1], iter(tensors[2:])
        stacks = [
            Stack(next(rest), next(rest) if self.biased else None, next(rest) if self.scaled else None)
            for _ in range(self.stacks)
        ]
        gates = next(rest) if self.sums == "weighted" else None
        operands = [next(rest) for _ in self.epilogue.operands[self.products :]]
        return ExpertsTensors(x, ids, stacks, gates, operands, [x, *rest] if self.prologue else [])

    def after_prologue(self, tensors: Sequence[T], x: T) -> tuple[ExpertsSpec, list[T]]:
        """Returns the spec and tensors of the remaining products, given the prologue's result `x`."""
        return replace(self, prologue=None), replace(self.split(tensors), x=x, prologue=[]).flat()

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        x, ids, weight = tensors[:3]
        sizes = ids.shape[0] if self.sums else ids.numel(), weight.shape[1] // (1 + self.interleaved)
        return [x.new_empty(sizes, dtype=output.dtype) for output in self.epilogue.outputs]


@functools.cache
def unchanged(dtype: torch.dtype) -> RowSpec:
    """Returns the epilogue that only stores a product."""
    return RowSpec((Operand(dtype),), (Output(operand(0), dtype),))


@dataclass(frozen=True)
class OrderSpec(Spec):
    """A stable sort of the pairs by their ids. It gives their numbers in that order, and where each expert's run ends.

    The pairs that select no expert come last, as a run of their own.
    """

    skeleton = "order"
    experts: int

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        (ids,) = tensors
        return [ids.new_empty(size, dtype=torch.int32) for size in (ids.numel(), self.experts + 1)]


@dataclass(frozen=True)
class GradientSpec(Spec):
    """The gradient of a stack of weights, from the gradient of the pairs' products, x and the ids."""

    skeleton = "gradient"
    dtype: torch.dtype
    experts: int
    repeats: bool

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        gradient, x, _ = tensors
        return [x.new_empty((self.experts, gradient.shape[1], x.shape[1]), dtype=self.dtype)]
