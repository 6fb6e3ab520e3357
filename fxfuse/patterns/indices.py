"""Proves that a tensor which the graph builds from indices alone is constant, whatever its sizes are.

transformers looks for the ends of packed sequences even in positions that it has just made with `arange`, and writes
"no mask" as `index >= 0`. Without this proof, either would stop an attention from using the kernels that take no mask.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, is_op, is_tensor, rank, shape

_DEPTH = 16  # how many ops back the proof looks


@dataclass(frozen=True)
class _Ramp:
    """A tensor equal to `start + step * index` along `axis`, which is negative."""

    start: int
    step: int = 0
    axis: int = -1


def proven_constant(node: Node) -> int | None:
    """Returns the value that provably fills an int64 or boolean tensor, or None."""
    return _value(node, _DEPTH)


def as_arange_lookup(node: Node) -> tuple[Node, int] | None:
    """If `node` is `arange(start, ...)[index]` with every axis indexed, returns `(index, start)`."""
    if not is_op(node, aten.index) or (table := _ramp(first_input(node), _DEPTH)) is None or table.step != 1:
        return None
    indices = arguments(node)["indices"]
    if len(indices) != rank(first_input(node)) or not all(is_tensor(i) and dtype(i) == torch.int64 for i in indices):
        return None
    index = _ramp(indices[table.axis], _DEPTH)  # a negative index would count from the end
    return (indices[table.axis], table.start) if index and min(index.start, index.step) >= 0 else None


def _value(node: Any, depth: int) -> int | None:
    ramp = _ramp(node, depth)
    return None if ramp is None or ramp.step else ramp.start


def _ramp(node: Any, depth: int) -> _Ramp | None:
    if not is_tensor(node):
        return _Ramp(node) if type(node) is int else None
    if not depth or node.meta.get("is_written") or dtype(node) not in (torch.int64, torch.bool):
        return None
    ramp = _arange(node) if is_op(node, aten.arange) else _ramp_after_op(node, depth - 1)
    return _Ramp(ramp.start) if ramp and ramp.step and shape(node)[ramp.axis] == 1 else ramp


def _arange(node: Node) -> _Ramp | None:
    start, step = (arguments(node).get(name, default) for name, default in (("start", 0), ("step", 1)))
    return _Ramp(start, step) if type(start) is type(step) is int else None


def _ramp_after_op(node: Node, depth: int) -> _Ramp | None:
    """Returns the op's result as a ramp, given that its first input is one, or None."""
    ops = (aten.expand, aten.unsqueeze, aten.slice, aten.index, aten.add, aten.sub, aten.diff, aten.cumsum)
    if not is_op(node, *ops, aten.eq, aten.ne, aten.ge) or (ramp := _ramp(first_input(node), depth)) is None:
        return None
    named = arguments(node)
    axis = named["dim"] % rank(node) - rank(node) if "dim" in named and rank(node) else None
    if is_op(node, aten.expand) or (not ramp.step and is_op(node, aten.unsqueeze, aten.slice, aten.index)):
        return ramp
    if is_op(node, aten.unsqueeze) and axis is not None:
        return replace(ramp, axis=ramp.axis - (axis >= ramp.axis))
    if is_op(node, aten.slice):
        return ramp if axis != ramp.axis or (named["start"] in (0, None) and named["step"] == 1) else None
    if is_op(node, aten.cumsum):
        return None if ramp.start or ramp.step else ramp
    if is_op(node, aten.diff) and (named["n"], named["append"], axis) == (1, None, ramp.axis):
        before = named["prepend"]
        continues = before is None or (
            shape(before)[ramp.axis] == 1 and _value(before, depth) == ramp.start - ramp.step
        )
        return _Ramp(ramp.step) if continues and dtype(node) == torch.int64 else None
    if (other := _value(named.get("other"), depth)) is None:
        return None
    if is_op(node, aten.add, aten.sub) and named["alpha"] == 1 and dtype(node) == torch.int64:
        return replace(ramp, start=ramp.start + (other if is_op(node, aten.add) else -other))
    if is_op(node, aten.eq, aten.ne) and not ramp.step:
        return _Ramp(int((ramp.start == other) == is_op(node, aten.eq)))
    return _Ramp(1) if is_op(node, aten.ge) and ramp.start >= other and ramp.step >= 0 else None
