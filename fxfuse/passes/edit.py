"""Graph edits that keep each node's traced value and origin."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fxfuse.patterns.effects import changes_shape, is_pure
from fxfuse.patterns.nodes import agree, aten, dtype, memory_order, rank, shape, value
from fxfuse.private import faking, schema, tree_flatten

_ORIGIN = ("stack_trace", "nn_module_stack", "source_fn_stack", "under_autocast")


class Builder:
    """Inserts nodes before `place`. They get the stack trace, module stack and autocast state of `origin`."""

    def __init__(self, place: Node, origin: Node | None = None) -> None:
        self.place, self.origin = place, origin or place

    def call(self, target: Any, *args: Any, traced: Any = None, **kwargs: Any) -> Node:
        """Inserts a call. Autocast is not applied here, so pass the `traced` value if it would change the op."""
        if traced is None:
            fake_args, fake_kwargs = map_arg((args, kwargs), value)
            with faking(value(self.origin)):
                traced = target(*fake_args, **fake_kwargs)
        with self.place.graph.inserting_before(self.place):
            node = self.place.graph.call_function(target, args, kwargs)
        node.meta.update({key: self.origin.meta[key] for key in _ORIGIN if key in self.origin.meta}, val=traced)
        return node

    def again(
        self, node: Node, inputs: Mapping[Node, Node | None] | None = None, traced: Any = None, **changed: Any
    ) -> Node:
        """Repeats the op of `node` on other `inputs` or with `changed` arguments, keeping the dtype of its result."""
        names = [argument.name for argument in schema(node.target).arguments]
        args = [changed.pop(name, given) for name, given in zip(names, node.args, strict=False)]
        args, kwargs = map_arg((args, node.kwargs | changed), lambda source: (inputs or {}).get(source) or source)
        result = self.call(node.target, *args, traced=traced, **kwargs)
        if dtype(result) != dtype(node):
            with faking(value(node)):
                result.meta["val"] = value(result).to(dtype(node))
        return result

    @staticmethod
    def empty_like(node: Node, sizes: Sequence[Any] | None = None) -> torch.Tensor:
        """Returns a contiguous fake tensor like the node's value, to pass as `traced`."""
        with faking(value(node)):
            return value(node).new_empty(value(node).shape if sizes is None else sizes)

    def padded(self, node: Node, count: int) -> Node:
        """Returns `node` with leading axes of size 1 added until it has `count` axes."""
        while rank(node) < count:
            node = self.call(aten.unsqueeze.default, node, 0)
        return node

    def flatten(self, node: Node, first: int, count: int) -> Node:
        return self.call(aten.flatten.using_ints, node, first, first + count - 1) if count > 1 else node

    def size_of(self, node: Node, axis: int) -> Node | int:
        """Returns an axis's size. A dynamic one is read from the first tensor that has it, to not keep `node` alive."""
        size = shape(node)[axis]
        if isinstance(size, int):
            return size
        having = (other for other in node.graph.nodes if size in shape(other))
        earliest = next((other for other in having if not any(map(changes_shape, other.users))), node)
        return self.call(aten.sym_size.int, earliest, shape(earliest).index(size))

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        return node if list(order) == sorted(order) else self.call(aten.permute.default, node, list(order))

    def swap_last_axes(self, node: Node) -> Node:
        count = rank(node)
        return self.permute(node, [*range(count - 2), count - 1, count - 2])

    def with_strides_of(self, node: Node, model: Node) -> Node:
        """Returns `node`, or a copy of it if that is needed to give it the strides of `model`."""
        return node if has_strides_of(node, model) else self.copy_like(node, model)

    def copy_like(self, node: Node, model: Node) -> Node:
        order = memory_order(value(model))
        dense = self.call(aten.clone.default, self.permute(node, order), memory_format=torch.contiguous_format)
        return self.permute(dense, inverse(order))


def has_strides_of(node: Node, model: Node) -> bool:
    axes = [axis for axis, size in enumerate(shape(model)) if size != 1]
    return agree(*([value(each).stride(axis) for axis in axes] for each in (node, model)))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def is_repeat(node: Node, other: Node, frozen: Container[Node], depth: int = 6) -> bool:
    """Returns whether two nodes compute the same value by the same ops, from memory that is never written."""
    if node is other:
        return node not in frozen
    if not depth or node.target is not other.target or not is_pure(node):
        return False
    if node in frozen or other in frozen or getattr(value(node), "dtype", 0) != getattr(value(other), "dtype", 0):
        return False
    return has_same_arguments(node, other, frozen, depth - 1)


def has_same_arguments(node: Node, other: Node, frozen: Container[Node], depth: int = 6) -> bool:
    """Returns whether each argument of one node equals the other's, or is a repeat of it."""
    (ours, structure), (theirs, their_structure) = (tree_flatten((n.args, dict(n.kwargs))) for n in (node, other))
    return structure == their_structure and all(
        is_repeat(a, b, frozen, depth) if isinstance(a, Node) and isinstance(b, Node) else repr(a) == repr(b)
        for a, b in zip(ours, theirs, strict=True)
    )


def erase_with_inputs(node: Node) -> None:
    """Erases the node and the inputs that only it used, so that the remaining nodes have exact user counts."""
    waiting = [node]
    while waiting:
        sources = (node := waiting.pop()).all_input_nodes
        node.graph.erase_node(node)
        waiting += [source for source in sources if not source.users and is_pure(source)]


def remove_dead(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and (is_pure(node) or node.meta.get("is_replaced")):
            graph.erase_node(node)
