"""Tracks where each column of a head comes from, through ops that rearrange columns, such as slices and `cat`.

A node's `tail` is the number of its last axes that hold the head. It is usually 1, and more between a view as pairs and
the `flatten` that undoes that view. Columns are numbered as if the tail were flattened.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Node, map_arg

from fxfuse.patterns.nodes import (
    RESHAPES,
    arguments,
    aten,
    dtype,
    first_input,
    is_op,
    is_tensor,
    rank,
    shape,
    sizes,
    value,
)

_SPLITS = (aten.chunk, aten.split, aten.split_with_sizes, aten.unbind)
SELECTIONS = (aten.slice, aten.narrow, aten.select, *_SPLITS)
_SHUFFLES = (aten.cat, aten.concat, aten.stack, aten.flip, aten.roll, aten.repeat_interleave)


def is_shuffle(node: Node) -> bool:
    """Returns whether the op rearranges columns in a way that a view cannot, as `cat` and `flip` do."""
    return is_op(node, *_SHUFFLES)


def is_split(node: Node) -> bool:
    return is_op(node, *_SPLITS)


def moved_from(node: Node, tail: int) -> tuple[list[Node], int] | None:
    """If `node` only rearranges the columns in its last `tail` axes, returns its input tensors and their tail."""
    op = _op_of(node)
    if not is_op(op, *RESHAPES, *SELECTIONS, *_SHUFFLES):
        return None
    sources = [source for source in op.all_input_nodes if is_tensor(source)]
    their_tail = tail + rank(sources[0]) - rank(node)
    if their_tail < 1 or any(shape(s)[:-their_tail] != shape(node)[:-tail] or dtype(s) != dtype(node) for s in sources):
        return None
    if not is_op(op, *RESHAPES):
        named = arguments(op)
        axes = named.get("dim", named.get("dims"))
        count = max(rank(node), rank(sources[0]))
        if axes in (None, []) or min(axis % count for axis in ([axes] if isinstance(axes, int) else axes)) < (
            rank(node) - tail
        ):
            return None
    return sources, their_tail


def origins(node: Node, tail: int) -> list[tuple[Node, int]]:
    """Returns (source tensor, source column) for each column of a node that `moved_from` accepts."""
    found = moved_from(node, tail)
    assert found is not None
    sources, their_tail = found
    places = [(source, column) for source in sources for column in range(width(source, their_tail))]
    if is_op(node, *RESHAPES):
        return places

    def probe(argument: Node) -> Any:
        """Replaces an input with its column numbers, so that running the op shows where each column goes."""
        if argument not in sources:
            return int(value(argument))
        first = places.index((argument, 0))
        return _numbered(argument, their_tail) + first

    op = _op_of(node)
    args, kwargs = map_arg((op.args, op.kwargs), probe)
    result = op.target(*args, **kwargs)  # type: ignore[operator]
    return [places[place] for place in (result if op is node else result[node.args[1]]).flatten().tolist()]


def broadcast(source: Node, node: Node, tail: int) -> list[int]:
    """Returns, for each column of the pointwise `node`, the column of `source` that it reads."""
    return list(_numbered(source, tail).expand_as(_numbered(node, tail) + _numbered(source, tail)).flatten().tolist())


def width(node: Node, tail: int) -> int:
    """Returns the number of elements in the last `tail` axes. Adds a guard if that size is dynamic."""
    return math.prod(map(int, sizes(node)[-tail:])) if is_tensor(node) else 1


def _numbered(node: Node, tail: int) -> torch.Tensor:
    tail_sizes = [int(size) for size in sizes(node)[-tail:]] if is_tensor(node) else []
    return torch.arange(math.prod(tail_sizes), device="cpu").view([1] * (rank(node) - len(tail_sizes)) + tail_sizes)


def _op_of(node: Node) -> Node:
    return first_input(node) if node.target is operator.getitem else node
