"""What an attention and its backward pass compute, and the names of their tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Generic, Literal

import torch
from torch import Tensor

from fxfuse.codegen.heads.spec import HeadFormula
from fxfuse.codegen.kernel import Attention, CacheWrite, Run, Spec, T
from fxfuse.codegen.row.spec import Operand, RowSpec
from fxfuse.ir.derivative import gradients
from fxfuse.ir.expr import D_COUNT, DELTA, RESULT, WEIGHT, Expr, operand


class Span(IntEnum):
    """The kind of a query's span of keys. A span is three int32 numbers: the first key, the end, and the kind."""

    SOLID = 0  # keys outside the span are masked, and the scores inside it are unchanged
    MIXED = 1  # keys outside the span are masked, and some inside it may be masked or biased
    UNSURE = 2  # a finite mask may cover every key, so no key can be skipped


@dataclass(frozen=True)
class AttentionTensors(Generic[T]):
    q: T
    k: T
    v: T
    operands: list[T] = field(default_factory=list)
    tables: list[T] = field(default_factory=list)  # other inputs of the query's formula, such as cos and sin
    spans: T | None = None
    positions: T | None = None
    new_key: list[T] = field(default_factory=list)
    new_value: list[T] = field(default_factory=list)
    gates: list[T] = field(default_factory=list)  # the epilogue's operands that follow the result

    def flat(self) -> list[T]:
        optional = [tensor for tensor in (self.spans, self.positions) if tensor is not None]
        new = [*self.new_key, *self.new_value]
        return [self.q, self.k, self.v, *self.operands, *self.tables, *self.gates, *optional, *new]


@dataclass(frozen=True)
class AttentionSpec(Spec):
    """`softmax(score(q @ k.T, *operands)) @ v`, on tensors of shape [batch, heads, length, head size].

    Leading axes may be absent. Operand 0 of `score` is `q @ k.T`, and `operands` are numbered from 1. Their rows are
    heads and queries, and their columns are keys. With fewer key heads (GQA), consecutive query heads share one.

    `weight` is a key's final weight in the matmul with v: a multiple of `WEIGHT`, as after dropout. `finish` is the
    output to store, as a formula of `RESULT`, `PEAK` and `TOTAL`. Both may read the operands, but `finish` only those
    that do not vary by key.

    Six more parts are optional.

    - `query` computes q from its tensors, for example with a rotary embedding.
    - `epilogue` computes what is stored from the result and from tensors that broadcast to it, such as a gate.
    - With `new`, k and v are KV caches. Its two formulas compute a key and a value for each query, which are stored at
      that query's position before the attention runs.
    - With a `solid_score`, each query has a `Span`, and `score` may read `IN_SPAN`. `solid_score` is the score without
      the mask, which is all that a solid span needs.
    - A `window` says what the spans were made from: query i sees this many keys before key i and after it, or all for
      None, unless the mask's one boolean operand hides them. Such a mask gives a hidden key the score `-inf`.
    - With `statistics`, a second result holds two numbers for each query: the log-sum-exp or the peak (maximum) of its
      scores, and the sum of `exp(score - statistic)`. For a log-sum-exp that sum is 1, except through rounding where a
      finite mask hides every key. With the peak, the first result stays in fp32.
    """

    skeleton = "attention"
    free_tensors = 3
    score: Expr
    operands: tuple[Operand, ...]
    key_dtype: torch.dtype  # the dtype of q and k in their matmul
    dtype: torch.dtype  # the dtype of the probabilities and v in their matmul, and of the result
    causal: bool = False  # query i sees keys 0 to i
    zero_if_all_masked: bool = False  # as in SDPA; a written-out softmax gives NaN
    heads_inner: bool = False  # the result lies in memory as [batch, length, heads, head size]
    query: HeadFormula | None = None
    new: tuple[HeadFormula, HeadFormula] | None = None
    solid_score: Expr | None = None
    weight: Expr = WEIGHT
    finish: Expr = RESULT
    statistics: Literal["", "log-sum-exp", "peak"] = ""
    epilogue: RowSpec | None = None
    window: tuple[int | None, int | None] | None = None

    @property
    def result(self) -> torch.dtype:
        return torch.float32 if self.statistics == "peak" else self.dtype

    @property
    def writes_cache(self) -> bool:
        return self.new is not None

    def cache_write(self, tensors: Sequence[Tensor]) -> CacheWrite | None:
        named = self.split(tensors)
        return None if named.positions is None else CacheWrite(named.positions, (named.k, named.v))

    def attention(self, tensors: Sequence[Tensor]) -> Attention:
        named = self.split(tensors)
        others = [*named.tables, *named.gates, *named.new_key, *named.new_value]
        return Attention(named.q, named.k, named.v, named.spans, others, self.dtype, self.causal)

    def split(self, tensors: Sequence[T]) -> AttentionTensors[T]:
        q, k, v, *others = tensors
        rest = iter(others)
        operands = [next(rest) for _ in self.operands]
        tables = [next(rest) for _ in self.query.tensors[1:]] if self.query else []
        gates = [next(rest) for _ in self.epilogue.operands[1:]] if self.epilogue else []
        spans = next(rest) if self.solid_score else None
        positions = next(rest) if self.new else None
        new_key = [next(rest) for _ in self.new[0].tensors] if self.new else []
        return AttentionTensors(q, k, v, operands, tables, spans, positions, new_key, list(rest), gates)

    def by_rows(self, tensor: Tensor) -> Tensor:
        """Permutes the axes into the memory order of the result. Applying it twice undoes it."""
        return tensor[(None,) * (4 - tensor.dim())].transpose(1, 2) if self.heads_inner else tensor

    def with_epilogue(self, run: Run, result: Tensor, gates: Sequence[Tensor]) -> Tensor:
        """Runs any epilogue on `result` as a row spec of its own."""
        if self.epilogue is None:
            return result
        return self.by_rows(*run(self.epilogue, list(map(self.by_rows, (result, *gates)))))

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        q, _, v = tensors[:3]
        shape = (*q.shape[:-1], v.shape[-1])
        out = _heads_inner(q, shape, self.result) if self.heads_inner else q.new_empty(shape, dtype=self.result)
        return [out, q.new_empty((*q.shape[:-1], 2), dtype=torch.float32)] if self.statistics else [out]


@dataclass(frozen=True)
class GradientTensors:
    forward: AttentionTensors[Tensor]  # each tensor has four axes
    out: Tensor
    statistics: Tensor
    d_out: Tensor
    delta: Tensor  # each query's `DELTA`

    def flat(self) -> list[Tensor]:
        return [*self.forward.flat(), self.out, self.statistics, self.d_out, self.delta]


@dataclass(frozen=True)
class AttentionGradSpec(Spec):
    """The backward pass of an attention that has `statistics`, and no `query`, `new`, `finish` or `epilogue`.

    The results are the gradients of q, k and v, then those of the `wanted` operands, with one element for each score.
    """

    skeleton = "attention_grad"
    free_tensors = 3
    forward: AttentionSpec
    wanted: tuple[int, ...] = ()
    plain_delta: bool = True  # `delta` includes no gradient of the statistics, so vendor kernels can be used

    @cached_property
    def formulas(self) -> list[Expr]:
        """A key's final weight, and the gradients of `q @ k.T` and of `wanted`. `WEIGHT` is the key's probability."""
        return self.derivatives(self.forward.score, self.wanted)

    def derivatives(self, score: Expr, wanted: Sequence[int] = ()) -> list[Expr]:
        """Returns the `formulas` for another score, such as that of a solid tile."""
        forward, variables = self.forward, [operand(index) for index in (0, *wanted)]
        d_probability = gradients([(forward.weight, D_COUNT)], [WEIGHT])[WEIGHT]
        found = gradients([(score, WEIGHT * (d_probability - DELTA)), (forward.weight, D_COUNT)], variables)
        return [forward.weight, *(found.get(variable, WEIGHT * 0.0) for variable in variables)]

    def split(self, tensors: Sequence[Tensor]) -> GradientTensors:
        return GradientTensors(self.forward.split(tensors[:-4]), *tensors[-4:])

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        q, k, _ = tensors[:3]
        factors = [_heads_inner(q, (q.shape[0], *t.shape[1:]), t.dtype) for t in tensors[:3]]
        return [*factors, *(q.new_empty((*q.shape[:-1], k.shape[-2]), dtype=torch.float32) for _ in self.wanted)]


def _heads_inner(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    _, heads, length, size = shape
    return like.new_empty_strided(shape, (length * heads * size, size, heads * size, 1), dtype=dtype)
