"""What a matmul kernel computes, and the names of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Generic

import torch
from torch import Tensor

from fxfuse.codegen.kernel import Linear, Spec, T
from fxfuse.codegen.matmul.low_rank_spec import LowRankProduct, LowRankTensors
from fxfuse.codegen.row.spec import Factor, Operand, RowSpec
from fxfuse.ir.quantisation import Quantisation
from fxfuse.ir.recipe import FP8Recipe


@dataclass(frozen=True)
class Product:
    """`inputs[input] @ weight.T + bias`."""

    input: int
    bias: bool


@dataclass(frozen=True)
class Branch:
    """Products of one width, and the epilogue that takes them as its first operands.

    If `summed` is set, each product has its own input and no bias, and the epilogue gets their sum as one operand.
    """

    products: tuple[Product, ...]
    epilogue: RowSpec
    summed: bool = False

    @property
    def accumulators(self) -> int:
        return 1 if self.summed else len(self.products)

    @property
    def operands(self) -> tuple[Operand, ...]:
        """The epilogue's operands that follow the products."""
        return self.epilogue.operands[self.accumulators :]


@dataclass(frozen=True)
class Adapter:
    """The down product of a low-rank adapter on `inputs[input]`. An epilogue holds its up product."""

    input: int
    down: LowRankProduct


@dataclass(frozen=True)
class Loss:
    """The cross-entropy of each row of the output number `logits`. The op returns only the first `returns` outputs."""

    logits: int
    returns: int
    smoothing: float


@dataclass(frozen=True)
class BranchTensors(Generic[T]):
    linears: list[Linear[T]]  # the weights are [N, K]
    operands: list[T]  # the epilogue's operands that follow the products


@dataclass(frozen=True)
class MatmulTensors(Generic[T]):
    inputs: list[T]
    branches: list[BranchTensors[T]]
    prologue: list[T]  # the prologue's operands, the first of which is the only input
    order: T | None = None
    downs: list[LowRankTensors[T]] = field(default_factory=list)  # their weights are among the branches' operands

    def flat(self) -> list[T]:
        tensors = list(self.inputs)
        for branch in self.branches:
            tensors += [t for linear in branch.linears for t in _tensors_of(linear) if t is not None]
            tensors += branch.operands
        tensors += self.prologue[1:] + [tensor for own in self.downs for tensor in own.flat()[2:]]
        return tensors + ([] if self.order is None else [self.order])


def _tensors_of(linear: Linear[T]) -> tuple[T | None, ...]:
    return linear.weight, linear.bias, *linear.scales


@dataclass(frozen=True)
class MatmulSpec(Spec):
    """Branches that share a launch. Inputs and weights are rounded to `dtype` as they are read, unless that is FP8.

    With a `prologue`, the products read its result in place of the only input. A kernel is compiled for a fixed K
    unless `any_depth` is set, as for a weight's gradient, whose K is the number of tokens. With a `recipe`, it trains
    in FP8.

    With `adapters`, the tensor in the place of each left `Factor` is an adapter's down weight, and the epilogue reads
    the down product instead. Their masks and scales follow the prologue's operands.

    With `skips_rows`, a last tensor lists the rows as int32: first those that are wanted, then `~row` for each other.
    For those others, a schedule may take any part of a product to be zero in the branches with these numbers.

    With a `loss`, a last tensor holds each row's label as [..., 1], and a last output its loss. Such a spec has one
    branch, and runs as several others.

    With a `quantisation`, each weight is its codes, and its scales follow it and its bias.
    """

    skeleton = "matmul"
    dtype: torch.dtype
    inputs: int
    branches: tuple[Branch, ...]
    prologue: RowSpec | None = None
    any_depth: bool = False
    recipe: FP8Recipe | None = None
    skips_rows: tuple[int, ...] = ()
    loss: Loss | None = None
    adapters: tuple[Adapter, ...] = ()
    quantisation: Quantisation | None = None

    @property
    def branch_of_outputs(self) -> list[int]:
        """The number of the branch that stores each output."""
        return [number for number, branch in enumerate(self.branches) for _ in branch.epilogue.outputs]

    def split(self, tensors: Sequence[T]) -> MatmulTensors[T]:
        inputs, rest, branches = list(tensors[: self.inputs]), iter(tensors[self.inputs :]), []
        left: list[T] = []
        scales = self.quantisation.tensors if self.quantisation else 0
        for branch in self.branches:
            linears = [
                Linear(inputs[p.input], next(rest), next(rest) if p.bias else None, tuple(islice(rest, scales)))
                for p in branch.products
            ]
            operands = [(kind, next(rest)) for kind in branch.operands]
            left += [tensor for kind, tensor in operands if isinstance(kind, Factor) and kind.rows]
            branches.append(BranchTensors(linears, [tensor for _, tensor in operands]))
        prologue = [*inputs, *(next(rest) for _ in self.prologue.operands[1:])] if self.prologue else []
        downs = [each.down.named(inputs[each.input], left[i], rest) for i, each in enumerate(self.adapters)]
        return MatmulTensors(inputs, branches, prologue, next(rest) if self.skips_rows else None, downs)

    def linears(self, tensors: Sequence[T]) -> list[Linear[T]]:
        return [linear for branch in self.split(tensors).branches for linear in branch.linears]

    def after_prologue(self, tensors: Sequence[T], x: T) -> tuple[MatmulSpec, list[T]]:
        """Returns the spec and tensors of the remaining matmul, given the prologue's result `x`."""
        return replace(self, prologue=None), replace(self.split(tensors), inputs=[x], prologue=[]).flat()

    def with_weights(
        self, tensors: Sequence[T], change: Callable[[Linear[T]], Linear[T]], quantisation: Quantisation | None
    ) -> tuple[MatmulSpec, list[T]]:
        """Returns the spec and tensors of this matmul on other weights, which have that `quantisation`."""
        named = self.split(tensors)
        branches = [replace(branch, linears=list(map(change, branch.linears))) for branch in named.branches]
        return replace(self, quantisation=quantisation), replace(named, branches=branches).flat()

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        rows = tensors[0].shape[:-1]
        outputs = [
            tensors[0].new_empty((*rows, named.linears[0].weight.shape[0]), dtype=output.dtype)
            for branch, named in zip(self.branches, self.split(tensors).branches, strict=True)
            for output in branch.epilogue.outputs
        ]
        return [*outputs[: self.loss.returns], tensors[-1].new_empty((*rows, 1))] if self.loss else outputs
