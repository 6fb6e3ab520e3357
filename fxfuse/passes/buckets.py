"""Splits a fused graph into pieces that each produce about one DDP gradient bucket.

A compiled graph returns all of its gradients at once. Once it is split, the all-reduces of the later layers overlap the
backward pass of the earlier ones. Each fusion group is one node by now, so no cut goes through a group.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxfuse import private
from fxfuse.passes.pieces import eager_spans
from fxfuse.patterns.effects import Storages
from fxfuse.patterns.nodes import is_parameter
from fxfuse.private import ddp, hint


def cut_into_buckets(
    gm: GraphModule, inputs: Sequence[Any], first_bytes: int, later_bytes: int, losses: Container[Any] = ()
) -> tuple[GraphModule, int]:
    """Returns the split module and its number of pieces. As in DDP, the first bucket holds the last layers.

    Each of the `eager_spans` gets a piece of its own, for which `is_eager` holds.
    """
    calls = [node for node in gm.graph.nodes if node.op.startswith("call_")]
    position = {node: index for index, node in enumerate(calls)}
    # A gradient is complete once the backward pass has reached the parameter's first use.
    completed: Counter[Node] = Counter()
    for node, given in zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if ddp.is_reduced(given) and (users := [user for user in node.users if user in position]):
            completed[min(users, key=position.__getitem__)] += given.nbytes
    allowed, starts = set(_allowed_starts(gm.graph, position)), set[Node]()
    bucket_bytes, remaining = 0, completed.total()
    for node in reversed(calls):
        bucket_bytes, remaining = bucket_bytes + completed[node], remaining - completed[node]
        if remaining and node in allowed and bucket_bytes >= (later_bytes if starts else first_bytes):
            starts.add(node)
            bucket_bytes = 0
    if not starts:
        return gm, 1
    for start, end in eager_spans(calls, set(map(position.__getitem__, allowed)), losses):
        starts = starts.difference(calls[start:end]).union(calls[start : start + 1], calls[end : end + 1]) - {calls[0]}
        calls[start].meta["is_eager"] = True
    pieces, number = {}, 0
    for node in gm.graph.nodes:
        pieces[node] = number = number + (node in starts)
    return ddp.split(gm, pieces), number + 1


def is_eager(piece: GraphModule) -> bool:
    return any(node.meta.get("is_eager") for node in piece.graph.nodes)


def _allowed_starts(graph: Graph, position: Mapping[Node, int]) -> Iterator[Node]:
    """Yields the nodes at which a piece may start, because every live value can pass from one graph to the next."""
    storages, without_gradients = Storages(graph), set(private.without_gradients(graph, enabled=True))
    barred_until = -1
    for node, index in position.items():
        if index > barred_until and node not in without_gradients:
            yield node
        if not _can_cross(node, storages):
            barred_until = max([barred_until, *(position.get(user, index) for user in node.users)])


def _can_cross(node: Node, storages: Storages) -> bool:
    value = ddp.traced_value(node)
    if not isinstance(value, torch.Tensor):  # `split` enters an autocast region again in each piece
        return private.switches_mode(node) or (isinstance(value, torch.SymInt) and hint(value) is not None)
    return None not in map(hint, value.shape) and not storages.is_written(node) and not is_parameter(node)
