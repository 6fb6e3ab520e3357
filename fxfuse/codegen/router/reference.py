"""The router's steps in PyTorch's ops."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def _group_scores(x: Tensor, width: int, size: int, count: int, _: int) -> Tensor:
    """Returns the sum of the `count` largest scores in each group of `size` columns."""
    return x.unflatten(-1, (width // size, size)).topk(count).values.sum(-1)


def _in_groups(index: Tensor, count: int, size: int, groups: int) -> Tensor:
    """Returns 1 in the columns of the groups that `index` lists, and 0 in the others."""
    return (index[..., None] == torch.arange(groups * size, device=index.device) // size).any(-2).float()


STEPS: dict[str, Callable[..., Tensor]] = {
    "top": lambda x, width, count: x.topk(count).indices,
    "take": lambda x, index, width: x.gather(-1, index.long()),
    "total": lambda x, width: x.sum(-1, keepdim=True),
    "softmax": lambda x, width: x.softmax(-1),
    "detached": lambda x, width: x.detach(),
    "group_scores": _group_scores,
    "in_groups": _in_groups,
}
# `topk` may choose any of several equal scores.
WITH_FIRST_OF_EQUALS = STEPS | {"top": lambda x, width, count: x.argsort(stable=True, descending=True)[..., :count]}
