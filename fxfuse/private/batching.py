"""Backward passes under vmap. Kernels take plain tensors, so each sample runs alone."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.private.names import find

_functorch = find("torch._C._functorch")


def is_batched(value: Any) -> bool:
    """`torch.func.vmap` has one kind of batched tensor, and `is_grads_batched=True` an older one."""
    return isinstance(value, Tensor) and (
        _functorch.is_legacy_batchedtensor(value) or _functorch.is_batchedtensor(value)
    )


def for_each_sample(function: Callable[[list[Any]], Sequence[Any]], values: Sequence[Any]) -> Sequence[Any]:
    """`function(values)`, where the function cannot take batched tensors. Its results are tensors or None."""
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
    """Of the innermost vmap that has batched the tensor."""
    if _functorch.is_batchedtensor(tensor):
        return _functorch.maybe_get_level(tensor)
    return next(level for level in itertools.count(1) if _unbatched(tensor, level) is not None)


def _unbatched(tensor: Tensor, level: int) -> Tensor | None:
    """With the samples along its first axis. None if the vmap at this level has not batched it."""
    if _functorch.is_batchedtensor(tensor):
        stack, axis = _functorch._unwrap_batched(tensor, level)
        return None if axis is None else stack.movedim(axis, 0)
    stack = torch._remove_batch_dim(tensor, level, 0, 0)  # which expands any other tensor to the size that it is given
    return stack if len(stack) else None


def compile_graph(gm: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Inductor's compiler for one graph. A backward graph also takes batched gradients."""
    from torch._inductor.compile_fx import compile_fx_inner

    gradients = [i for i, node in enumerate(gm.graph.find_nodes(op="placeholder")) if node.name.startswith("tangents")]
    compiled: Any = compile_fx_inner(gm, *args, **kwargs)
    if kwargs.get("is_backward") and hasattr(compiled, "current_callable"):
        compiled.current_callable = functools.partial(_run_backward, compiled.current_callable, gradients)
    return compiled


def _run_backward(run: Callable[[list[Any]], Any], gradients: Sequence[int], inputs: list[Any]) -> Any:
    if not any(is_batched(inputs[place]) for place in gradients):
        return run(inputs)
    # The graph may overwrite its inputs, and under CUDA graphs the next run overwrites its results.
    return for_each_sample(lambda sample: _copies(run(_copies(sample))), inputs)


def _copies(values: Sequence[Any]) -> list[Any]:
    from torch._inductor.utils import clone_preserve_strides

    return [clone_preserve_strides(value) if isinstance(value, Tensor) else value for value in values]
