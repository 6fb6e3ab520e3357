"""The router's steps in PyTorch's ops."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def _group_scores(x: Tensor, width: int, size: int, count: int, _: int) -> Tensor:
    """Returns the sum of the `count` largest scores in each group of `size` columns."""
    return x.unflatten(-1, (width // size, size)).topk(count).values.sum(-1)


STEPS: dict[str, Callable[..., Tensor]] = {
    "top": lambda x, width, count: x.topk(count).indices,
    "take": lambda x, index, width: x.gather(-1, index.long()),
    "total": lambda x, width: x.sum(-1, keepdim=True),
    "log_total": lambda x, width: x.logsumexp(-1, keepdim=True),
    "sliced": lambda x, width, start, step, count: x[..., start::step][..., :count],
    "softmax": lambda x, width: x.softmax(-1),
    "detached": lambda x, width: x.detach(),
    "group_scores": _group_scores,
    "put": lambda x, index, fill, width, count: x.scatter(-1, index.long(), fill.expand_as(index)),
    "repeated": lambda x, width, size: x.repeat_interleave(size, -1),
    "joined": lambda x, y, width, other: torch.cat([x, y.expand(*y.shape[:-1], other)], -1),
}
# `topk` may choose any of several equal scores.
WITH_FIRST_OF_EQUALS = STEPS | {"top": lambda x, width, count: x.argsort(stable=True, descending=True)[..., :count]}
