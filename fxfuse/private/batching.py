"""Runs backward passes under vmap. Kernels take only plain tensors, so the samples run one by one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.private.names import find

_functorch = find("torch._C._functorch")


def is_batched(value: Any) -> bool:
    """Returns whether `value` is batched by `torch.func.vmap`, or by the older vmap behind `is_grads_batched=True`."""
    return isinstance(value, Tensor) and (
        _functorch.is_legacy_batchedtensor(value) or _functorch.is_batchedtensor(value)
    )


def for_each_sample(function: Callable[[list[Any]], Sequence[Any]], values: Sequence[Any]) -> Sequence[Any]:
    """Calls `function` on each sample of the batched `values`, and batches its results, which are tensors or None."""
    level = max((_level(value) for value in values if is_batched(value)), default=None)
    if level is None:
        return function(list(values))
    stacks = {place: _unbatched(value, level) for place, value in enumerate(values) if is_batched(value)}
    stacks = {place: stack for place, stack in stacks.items() if stack is not None}
    samples = (dict(zip(stacks, sample, strict=True)) for sample in zip(*stacks.values(), strict=True))
    results = [for_each_sample(function, [sample.get(i, v) for i, v in enumerate(values)]) for sample in samples]
    is_legacy = _functorch.is_legacy_batchedtensor(values[next(iter(stacks))])
    batched = torch._add_batch_dim if is_legacy else _functorch._add_batch_dim
    return [None if each[0] is None else batched(torch.stack(each), 0, level) for each in zip(*results, strict=True)]


def _level(tensor: Tensor) -> int:
    """Returns the level of the innermost vmap that has batched `tensor`."""
    if _functorch.is_batchedtensor(tensor):
        return _functorch.maybe_get_level(tensor)
    return next(level for level in itertools.count(1) if _unbatched(tensor, level) is not None)


def _unbatched(tensor: Tensor, level: int) -> Tensor | None:
    """Returns the samples stacked along axis 0, or None if the vmap at `level` has not batched `tensor`."""
    if _functorch.is_batchedtensor(tensor):
        stack, axis = _functorch._unwrap_batched(tensor, level)
        return None if axis is None else stack.movedim(axis, 0)
    stack = torch._remove_batch_dim(tensor, level, 0, 0)  # a tensor with no such level gets a first axis of size 0
    return stack if len(stack) else None
