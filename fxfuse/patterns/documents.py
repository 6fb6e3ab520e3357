"""Finds the part of a mask that keeps packed sequences apart: a query sees only the keys that have its document id."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxfuse.patterns.bounds import AT_MOST, Bound, affine
from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, is_cast, is_op, is_tensor, rank, shape

_IDS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True)
class Documents:
    """A key is visible only where `queries == keys`, which are ids of shape [..., queries, 1] and [..., 1, keys]."""

    queries: Node
    keys: Node
    is_sorted: bool  # the keys' ids provably never fall, so each query's keys are adjacent
    lacks_heads: bool  # as for a mask's `Term`

    def as_bound(self, node: Node) -> Bound | None:
        """Returns a comparison of a key's and a query's positions as a bound that is equal to it within a document.

        That needs ids which change wherever a position is not one more than the position before it.
        """
        if not is_op(node, *AT_MOST):
            return None
        sides, offsets = zip(*map(_without_offset, node.args[:2]), strict=True)
        lookups = [lookup for each in (self.queries, self.keys, *sides) if (lookup := _as_lookup(each))]
        if len(lookups) < 4:
            return None
        query, key, left, right = lookups
        if query[:2] != key[:2] or {left[1:], right[1:]} != {query[1:], key[1:]}:
            return None
        if len({_unexpanded(each) for each in (left.table, right.table, _positions_of(key.table))}) > 1:
            return None
        sign, margin = AT_MOST[node.target.overloadpacket]  # type: ignore[union-attr]
        offset = right.start + offsets[1] - left.start - offsets[0]
        flip = 1 if left.ramp is key.ramp else -1  # whether the key is on the left
        return Bound(None, flip * offset, flip * sign, margin, flip * sign, node)


def varies(node: Node) -> tuple[bool, bool]:
    """Returns whether a part of a mask varies by query, and whether it varies by key."""
    queries, keys = (1, 1, *shape(node))[-2:]
    return queries != 1, keys != 1


def as_documents(node: Node, seen: bool, *, lacks_heads: bool) -> Documents | None:
    """Reads the condition that the boolean tensor `node` equals `seen`."""
    if not is_op(node, aten.eq if seen else aten.ne) or 0 in shape(node):
        return None
    sides = {varies(side): side for side in node.all_input_nodes if is_tensor(side)}
    if sides.keys() != {(True, False), (False, True)}:
        return None
    if any(dtype(side) not in _IDS or side.meta.get("is_written") for side in sides.values()):
        return None
    return Documents(sides[True, False], sides[False, True], _is_sorted(sides[False, True]), lacks_heads)


class _Lookup(NamedTuple):
    """`table[*others, ramp]`, where `ramp` counts up from `start` along the queries or the keys."""

    table: Node
    others: tuple[Node, ...]  # which are the same for all queries and keys
    ramp: Node
    start: int


def _as_lookup(node: Any) -> _Lookup | None:
    if not is_op(node, aten.index) or any(each.meta.get("is_written") for each in (node, *node.all_input_nodes)):
        return None
    table, (*others, index) = first_input(node), arguments(node)["indices"]
    if len(others) + 1 != rank(table) or not all(is_tensor(i) and dtype(i) == torch.int64 for i in (*others, index)):
        return None
    ramp = affine(index)
    if ramp is None or {ramp.keys, ramp.queries} != {0, 1} or any(any(varies(other)) for other in others):
        return None
    # A negative index would count from the end.
    return _Lookup(table, tuple(others), index, ramp.offset) if type(ramp.offset) is int and ramp.offset >= 0 else None


def _is_sorted(node: Node) -> bool:
    """Returns whether the integers provably never fall along the last axis, which has more than one element."""
    if lookup := _as_lookup(node):
        return _is_sorted(lookup.table)
    if node.meta.get("is_written"):
        return False
    if is_op(node, aten.unsqueeze) or abs(_without_offset(node)[1]) == 1:  # as when ids count from 0
        return _is_sorted(first_input(node))
    return _counted_flags(node) is not None


def _counted_flags(node: Node) -> Node | None:
    """Returns the boolean tensor of which `node` is the running count along the last axis."""
    if not is_op(node, aten.cumsum) or dtype(node) not in (torch.int32, torch.int64):
        return None
    flags = first_input(node)
    flags = first_input(flags) if is_cast(flags) and not flags.meta.get("is_written") else flags
    return flags if dtype(flags) == torch.bool and arguments(node)["dim"] in (-1, rank(node) - 1) else None


def _positions_of(ids: Node) -> Node | None:
    """Returns `positions` if `ids` is `(diff(positions, prepend=one more column) != 1).cumsum(-1)`."""
    flags = _counted_flags(ids)
    if not is_op(flags, aten.ne) or flags.args[1] != 1 or not is_op(steps := first_input(flags), aten.diff):
        return None
    named, positions = arguments(steps), first_input(steps)
    if named["n"] != 1 or named["append"] is not None or named["dim"] not in (-1, rank(steps) - 1):
        return None
    if flags.meta.get("is_written") or steps.meta.get("is_written") or shape(steps) != shape(positions):
        return None
    return positions if dtype(positions) == dtype(steps) == torch.int64 else None


def _without_offset(node: Any) -> tuple[Any, int]:
    """Splits an int64 tensor into another and the literal that is added to that."""
    if not is_op(node, aten.add, aten.sub) or node.meta.get("is_written") or dtype(node) != torch.int64:
        return node, 0
    named = arguments(node)
    if type(named["other"]) is not int or named["alpha"] != 1:
        return node, 0
    return named["self"], named["other"] if is_op(node, aten.add) else -named["other"]


def _unexpanded(node: Node | None) -> Node | None:
    return first_input(node) if is_op(node, aten.expand) else node
