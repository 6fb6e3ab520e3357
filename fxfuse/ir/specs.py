"""What each kind of kernel computes. A spec holds no sizes, so all layers and all batches share it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import ClassVar, Literal

import torch
from torch import Tensor

from fxfuse.ir.derivative import gradients
from fxfuse.ir.expr import D_COUNT, DELTA, RESULT, WEIGHT, WIDTH, Expr, operand, walk

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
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
    """A tensor to store. Without `columns` it has one element a row. Without `rows` it is the sum of all rows."""

    value: Expr
    dtype: torch.dtype
    columns: bool = True
    rows: bool = True

    def shape(self, full: Sequence[int]) -> tuple[int, ...]:
        return (*(full[:-1] if self.rows else ()), full[-1] if self.columns else 1)


@dataclass(frozen=True)
class RowSpec:
    """Formulas over tensors of shape [..., width], which may sum along the row. The first operand has that shape."""

    skeleton: ClassVar[str] = "row"
    operands: tuple[Operand, ...]
    outputs: tuple[Output, ...]

    @cached_property
    def reduces(self) -> bool:
        steps = walk(output.value for output in self.outputs)
        return any(expr.op in ("row_sum", "row_max") or expr == WIDTH for expr in steps)

    @property
    def sums_rows(self) -> bool:
        return not all(output.rows for output in self.outputs)

    @property
    def is_identity(self) -> bool:
        return self.outputs == (Output(operand(0), self.operands[0].dtype),)

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[0].new_empty(out.shape(tensors[0].shape), dtype=out.dtype) for out in self.outputs]


@dataclass(frozen=True)
class Product:
    """`inputs[input] @ weight.T + bias`."""

    input: int
    bias: bool


@dataclass(frozen=True)
class Branch:
    """Products of one width, and the epilogue whose first operands they are.

    `summed` products have no bias, and their sum is one operand.
    """

    products: tuple[Product, ...]
    epilogue: RowSpec
    summed: bool = False

    @property
    def accumulators(self) -> int:
        return 1 if self.summed else len(self.products)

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
    """Branches that share a launch. Inputs and weights are rounded to `dtype` as they are read, unless that is FP8.

    The tensors are the inputs, then for each branch: each product's weight [N, K] and bias, and the
    epilogue's other operands. With a `prologue`, the products read its result in place of the one input, which is its
    first operand. Its other operands come last.

    A kernel is compiled for its K, unless it takes `any_depth`, as a weight's gradient does: its K counts tokens.
    """

    skeleton: ClassVar[str] = "matmul"
    dtype: torch.dtype
    inputs: int
    branches: tuple[Branch, ...]
    prologue: RowSpec | None = None
    any_depth: bool = False

    def prologue_tensors(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        assert self.prologue is not None
        return [tensors[0], *tensors[len(tensors) + 1 - len(self.prologue.operands) :]]

    def after_prologue(self, tensors: Sequence[Tensor], x: Tensor) -> tuple[MatmulSpec, list[Tensor]]:
        """What is left to do once the prologue has given `x`."""
        assert self.prologue is not None
        return replace(self, prologue=None), [x, *tensors[1 : len(tensors) + 1 - len(self.prologue.operands)]]

    def split(self, tensors: Sequence[Tensor]) -> list[BranchTensors]:
        rest = iter(tensors[self.inputs :])
        parts = []
        for branch in self.branches:
            part = BranchTensors([tensors[product.input] for product in branch.products], [], [], [])
            for product in branch.products:
                part.weights.append(next(rest))
                part.biases.append(next(rest) if product.bias else None)
            part.operands.extend(next(rest) for _ in branch.epilogue.operands[branch.accumulators :])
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
    """Each head of each token as a formula of moved columns, such as a norm and a rotary embedding.

    Operand i of `value` is `reads[i]`. The tensors broadcast to the leading axes of the first.
    """

    value: Expr
    reads: tuple[Read, ...]
    tensors: tuple[torch.dtype, ...]
    width: int
    dtype: torch.dtype


@dataclass(frozen=True)
class HeadsSpec:
    """A `HeadFormula` by itself. The result's axes lie in memory in `order`.

    If it `scatters`, two more tensors follow the formula's: a position for each token, and the cache to store it in.
    """

    skeleton: ClassVar[str] = "heads"
    formula: HeadFormula
    order: tuple[int, ...] = ()
    scatters: bool = False

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.scatters:
            return [tensors[-1]]
        shape = (*tensors[0].shape[:-1], self.formula.width)
        order = self.order or tuple(range(len(shape)))
        return [torch.empty_permuted(shape, order, dtype=self.formula.dtype, device=tensors[0].device)]


class Span(IntEnum):
    """What a query's span says of its keys. A span is three int32: the first key, the end, and one of these."""

    SOLID = 0  # the mask hides every key outside it, and leaves the scores of those inside as they are
    MIXED = 1  # the mask hides every key outside it
    UNSURE = 2  # it may hide every key behind a finite number, so that all of them count


@dataclass(frozen=True)
class AttentionTensors:
    query: list[Tensor]
    k: Tensor
    v: Tensor
    operands: list[Tensor]
    spans: Tensor | None
    positions: Tensor | None
    new_key: list[Tensor]
    new_value: list[Tensor]

    def joined(self) -> list[Tensor]:
        q, *tables = self.query
        optional = [tensor for tensor in (self.spans, self.positions) if tensor is not None]
        return [q, self.k, self.v, *self.operands, *tables, *optional, *self.new_key, *self.new_value]


@dataclass(frozen=True)
class AttentionSpec:
    """`softmax(score(q @ k.T, *operands)) @ v`, on tensors of shape [batch, heads, length, head size].

    The tensors are q, k, v and the operands; leading axes may be absent. Operand 0 of `score` is the product, and
    `operands` are numbered from 1. Their rows are heads and queries, their columns keys. Consecutive query heads
    share a key head when there are fewer of those.

    `weight` is what a key counts for in the second product: a multiple of its `WEIGHT`. `finish` is what is stored,
    as a formula of the `RESULT`, the `PEAK` and the `TOTAL`. Both may read the operands, `finish` only those without
    columns.

    Three more parts are optional, and `split` says where their tensors stand.

    - `query` computes q from its tensors.
    - With `new`, k and v are caches. The two formulas give a key and a value for each query, which are first stored at
      its position.
    - With a `solid_score`, each query has a `Span`, and `score` may ask whether a key is `IN_SPAN`. Inside a solid
      span the two scores are equal.

    With `statistics`, a second result has two numbers for each query: that statistic of its scores, and the sum of
    `exp(score - that)`. After a log-sum-exp the sum is 1, but for rounding where a finite number hides every key.
    With the peak, the first result stays in fp32.
    """

    skeleton: ClassVar[str] = "attention"
    score: Expr
    operands: tuple[Operand, ...]
    key_dtype: torch.dtype  # of the first product's factors
    dtype: torch.dtype  # of the second product's factors, and of the result
    causal: bool = False  # query i sees keys 0 to i
    zero_if_all_masked: bool = False  # as in SDPA; a written-out softmax gives NaN
    heads_inner: bool = False  # the result lies in memory as [batch, length, heads, head size]
    query: HeadFormula | None = None
    new: tuple[HeadFormula, HeadFormula] | None = None
    solid_score: Expr | None = None
    weight: Expr = WEIGHT
    finish: Expr = RESULT
    statistics: Literal["", "log-sum-exp", "peak"] = ""

    @property
    def result(self) -> torch.dtype:
        return torch.float32 if self.statistics == "peak" else self.dtype

    def split(self, tensors: Sequence[Tensor]) -> AttentionTensors:
        q, k, v, *others = tensors
        rest = iter(others)
        operands = [next(rest) for _ in self.operands]
        tables = [next(rest) for _ in self.query.tensors[1:]] if self.query else []
        spans = next(rest) if self.solid_score else None
        positions = next(rest) if self.new else None
        new_key = [next(rest) for _ in self.new[0].tensors] if self.new else []
        return AttentionTensors([q, *tables], k, v, operands, spans, positions, new_key, list(rest))

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        q, _, v = tensors[:3]
        shape = (*q.shape[:-1], v.shape[-1])
        out = _heads_inner(q, shape, self.result) if self.heads_inner else q.new_empty(shape, dtype=self.result)
        return [out, q.new_empty((*q.shape[:-1], 2), dtype=torch.float32)] if self.statistics else [out]


@dataclass(frozen=True)
class AttentionGradSpec:
    """The backward pass of an attention that has `statistics`, and no `query`, `new` or `finish`.

    The tensors are those of `forward`, with four axes, then its two results, the first one's gradient, and each
    query's `DELTA`. The results are the gradients of q, k and v, and of the `wanted` operands for each score.
    """

    skeleton: ClassVar[str] = "attention_grad"
    forward: AttentionSpec
    wanted: tuple[int, ...] = ()
    plain_delta: bool = True  # no gradient of the statistics is in it, so the vendor's library can do without it

    @cached_property
    def formulas(self) -> list[Expr]:
        """From a key's probability as `WEIGHT`: what it counts for, and the gradients of its product and `wanted`."""
        forward, variables = self.forward, [operand(index) for index in (0, *self.wanted)]
        d_probability = gradients([(forward.weight, D_COUNT)], [WEIGHT])[WEIGHT]
        found = gradients([(forward.score, WEIGHT * (d_probability - DELTA)), (forward.weight, D_COUNT)], variables)
        return [forward.weight, *(found.get(variable, WEIGHT * 0.0) for variable in variables)]

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        q, k, _ = tensors[:3]
        factors = [_heads_inner(q, (q.shape[0], *t.shape[1:]), t.dtype) for t in tensors[:3]]
        return [*factors, *(q.new_empty((*q.shape[:-1], k.shape[-2]), dtype=torch.float32) for _ in self.wanted)]


def _heads_inner(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    _, heads, length, size = shape
    return like.new_empty_strided(shape, (length * heads * size, size, heads * size, 1), dtype=dtype)


@dataclass(frozen=True)
class MergeSpec:
    """Joins the results of an attention whose keys were split among programs. It is never an op of its own.

    The tensors are the unnormalised sums [..., splits, head size], their peaks and totals [..., splits, 2], and the
    attention's operands and output.
    """

    skeleton: ClassVar[str] = "merge"
    zero_if_all_masked: bool
    finish: Expr = RESULT
    operands: tuple[Operand, ...] = ()

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[-1]]


Spec = RowSpec | MatmulSpec | AttentionSpec | AttentionGradSpec | HeadsSpec
KernelSpec = Spec | MergeSpec


def writes_cache(spec: KernelSpec) -> bool:
    """Whether tensors 1 and 2 are written."""
    return isinstance(spec, AttentionSpec) and spec.new is not None
