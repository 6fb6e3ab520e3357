"""Rewrites a new tensor that is filled through slices of its last axis as a `cat` or a `stack`, with no writes.

Some rotary embeddings are written so: `out = empty_like(x); out[..., 0::2] = even; out[..., 1::2] = odd`.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from fxfuse.passes.edit import Builder
from fxfuse.patterns.effects import Storages, is_barrier
from fxfuse.patterns.nodes import (
    agree,
    arguments,
    aten,
    dtype,
    first_input,
    is_op,
    is_tensor,
    only_user,
    rank,
    sizes,
    value,
)

_NEW = (aten.empty, aten.empty_like, aten.new_empty, aten.zeros, aten.zeros_like, aten.new_zeros)


def join_assigned_slices(graph: Graph) -> None:
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    views = (first_input(copy) for copy in copies if is_op(first_input(copy), aten.slice))
    tensors = [tensor for tensor in dict.fromkeys(map(first_input, views)) if is_op(tensor, *_NEW)]
    # Untested: this only saves time.
    if not tensors:
        return
    storages = Storages(graph)
    # All are judged before the first edit, since `storages` does not know the new nodes.
    for tensor, writes in [(tensor, _writes(tensor, storages)) for tensor in tensors]:
        if writes and (joined := _joined(tensor, writes)):
            for write in writes.values():
                view = first_input(write)
                graph.erase_node(write)
                graph.erase_node(view)
            tensor.replace_all_uses_with(joined)


def _writes(tensor: Node, storages: Storages) -> dict[range, Node]:
    """Returns the copies that fill `tensor` before anything reads it, by their columns, or nothing if they do not."""
    writes: dict[range, Node] = {}
    users = sorted(tensor.users)
    while users and is_op(view := users[0], aten.slice) and is_op(write := only_user(view), aten.copy_):
        _, axis, *bounds = arguments(view).values()
        source = arguments(write)["src"]  # if that is the view, it is written
        if write.users or axis % rank(tensor) != rank(tensor) - 1:
            return {}
        if not is_tensor(source) or storages.is_written(source) or value(source).device != value(tensor).device:
            return {}
        if write.meta.get("under_autocast") and value(tensor).is_cpu and dtype(tensor) != torch.float32:
            return {}  # the CPU's autocast refuses to join tensors of the other half precision
        if not agree(sizes(source), sizes(view)):
            return {}
        # A dynamic width gets a guard, which the heads kernel would need anyway.
        columns = range(int(sizes(tensor)[-1]))[slice(*(int(value(n)) if isinstance(n, Node) else n for n in bounds))]
        if columns in writes:
            return {}
        writes[columns] = write
        users.pop(0)
    if not writes or any(user < max(writes.values()) for user in users):
        return {}
    node, last = tensor, max(writes.values())
    while (node := node.next) is not last:
        if is_barrier(node):  # such as a switch of grad mode
            return {}
    return writes


def _joined(tensor: Node, writes: dict[range, Node]) -> Node | None:
    width, ranges = int(sizes(tensor)[-1]), sorted(writes, key=lambda columns: columns.start)
    are_runs = [column for columns in ranges for column in columns] == list(range(width))
    interleave = ranges == [range(start, width, len(ranges)) for start in range(len(ranges))]
    if not (are_runs or (interleave and width % len(ranges) == 0)):
        return None
    new = Builder(max(writes.values()))
    sources = [arguments(writes[columns])["src"] for columns in ranges]
    parts = [s if dtype(s) == dtype(tensor) else new.call(aten.to.dtype, s, dtype(tensor)) for s in sources]
    if are_runs:
        return new.with_strides_of(new.call(aten.cat.default, parts, -1), tensor)
    return new.with_strides_of(new.flatten(new.call(aten.stack.default, parts, -1), rank(tensor) - 1, 2), tensor)
