"""The two ends of a split block, for autograd. Each is the other's backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxfuse.private.distributed import all_reduce
from fxfuse.sharding.plan import Split


def needs_gradient(x: Tensor) -> bool:
    return torch.is_grad_enabled() and x.requires_grad


def summed(term: Tensor, group: str) -> Tensor:
    """The sum of all ranks' terms. Every rank goes on with it alike, so each has the whole gradient."""
    return _Sum.apply(term, group) if needs_gradient(term) else all_reduce(term, group)


def shared(x: Tensor, group: str) -> Tensor:
    """A tensor that every rank has, and of whose gradient each computes a term."""
    return _Share.apply(x, group) if needs_gradient(x) else x


def shared_part(x: Tensor, split: Split | None, rank: int, group: str) -> Tensor:
    """The same for a rank's part of a weight, of which other ranks hold some rows too."""
    if split is None or not needs_gradient(x):
        return shared(x, group)
    own = torch.cat([torch.arange(start, stop, device=x.device) for start, stop in split.runs[rank]])
    whole = x.new_zeros(split.shape).index_copy(split.axis, own, x)
    return shared(whole, group).index_select(split.axis, own)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group: str) -> Tensor:
        ctx.group = group
        # The wait returns its input. Traced by torch 2.11, a result that is also a step before it gets no gradient.
        return all_reduce(term, group).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return shared(gradient, ctx.group), None


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return summed(gradient, ctx.group), None
