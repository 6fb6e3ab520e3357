"""What an indexer's kernel computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.codegen.kernel import Spec
from fxfuse.ir.expr import Expr


@dataclass(frozen=True)
class IndexerSpec(Spec):
    """`weights @ score(q @ k)`, where `score` reads the product as operand 0, and q and k are rounded to `dtype`.

    q is [batch, queries, heads, size], the weights are [batch, queries, 1, heads], and k is [batch, size, keys],
    with or without an axis of size 1 for the queries.
    """

    skeleton = "indexer"
    dtype: torch.dtype
    score: Expr
    result: torch.dtype

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        q, k, _ = tensors
        return [q.new_empty((*q.shape[:2], 1, k.shape[-1]), dtype=self.result)]
