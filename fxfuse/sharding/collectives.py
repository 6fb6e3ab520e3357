"""The autograd functions at the two ends of a sharded block (Megatron's f and g). Each is the other's backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxfuse.private.distributed import all_reduce
from fxfuse.sharding.plan import Split


def needs_gradient(x: Tensor) -> bool:
    return torch.is_grad_enabled() and x.requires_grad


def reduce_output(term: Tensor, group: str) -> Tensor:
    """All-reduces `term`. The backward pass is the identity, since every rank has the whole gradient of the sum."""
    return _ReduceOutput.apply(term, group) if needs_gradient(term) else all_reduce(term, group)


def reduce_gradient(x: Tensor, group: str) -> Tensor:
    """Returns `x`, which every rank holds, and all-reduces its gradient in the backward pass."""
    return _ReduceGradient.apply(x, group) if needs_gradient(x) else x


def reduce_shard_gradient(x: Tensor, split: Split | None, rank: int, group: str) -> Tensor:
    """Returns a rank's shard of a weight, and all-reduces the gradient of the rows that other ranks hold too."""
    if split is None or not needs_gradient(x):
        return reduce_gradient(x, group)
    own = torch.cat([torch.arange(start, stop, device=x.device) for start, stop in split.runs[rank]])
    whole = x.new_zeros(split.shape).index_copy(split.axis, own, x)
    return reduce_gradient(whole, group).index_select(split.axis, own)


class _ReduceOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group: str) -> Tensor:
        ctx.group = group
        # The wait returns its input. Traced by torch 2.11, an output that aliases an earlier node gets no gradient.
        return all_reduce(term, group).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return reduce_gradient(gradient, ctx.group), None


class _ReduceGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return reduce_output(gradient, ctx.group), None
