"""Graph edits that keep each node's traced value and origin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fxfuse.patterns.effects import is_pure
from fxfuse.patterns.nodes import agree, aten, memory_order, rank, shape, value
from fxfuse.torch_private import faking

_ORIGIN = ("stack_trace", "nn_module_stack", "source_fn_stack")


class Builder:
    """Adds nodes before `place`, with the origin of `origin`."""

    def __init__(self, place: Node, origin: Node | None = None) -> None:
        self.place, self.origin = place, origin or place

    def call(self, target: Any, *args: Any, traced: Any = None, **kwargs: Any) -> Node:
        """Pass the `traced` value of an op that autocast changes, since its region is not entered here."""
        if traced is None:
            fake_args, fake_kwargs = map_arg((args, kwargs), value)
            with faking(value(self.origin)):
                traced = target(*fake_args, **fake_kwargs)
        with self.place.graph.inserting_before(self.place):
            node = self.place.graph.call_function(target, args, kwargs)
        node.meta.update({key: self.origin.meta[key] for key in _ORIGIN if key in self.origin.meta}, val=traced)
        return node

    def size_of(self, node: Node, axis: int) -> Node | int:
        """Asks the earliest tensor that has this size, so that `node` need not be computed for it."""
        size = shape(node)[axis]
        if isinstance(size, int):
            return size
        earliest = next(other for other in node.graph.nodes if size in shape(other))
        return self.call(aten.sym_size.int, earliest, shape(earliest).index(size))

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        return node if list(order) == sorted(order) else self.call(aten.permute.default, node, list(order))

    def swap_last_axes(self, node: Node) -> Node:
        count = rank(node)
        return self.permute(node, [*range(count - 2), count - 1, count - 2])

    def with_strides_of(self, node: Node, model: Node) -> Node:
        """`node`, copied if need be so that it lies in memory as `model` does."""
        axes = [axis for axis, size in enumerate(shape(model)) if size != 1]
        same = agree(*([value(each).stride(axis) for axis in axes] for each in (node, model)))
        return node if same else self.copy_like(node, model)

    def copy_like(self, node: Node, model: Node) -> Node:
        order = memory_order(value(model))
        dense = self.call(aten.clone.default, self.permute(node, order), memory_format=torch.contiguous_format)
        return self.permute(dense, inverse(order))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def remove_dead(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and is_pure(node):
            graph.erase_node(node)
