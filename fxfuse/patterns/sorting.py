"""Finds rows that are sorted by expert only for the sake of grouped products, and put back afterwards.

If every step in between works row by row, the sort changes nothing, and the steps can run on the unsorted rows.
"""

from __future__ import annotations

import enum
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from fxfuse.patterns.effects import is_pure
from fxfuse.patterns.experts import is_below, is_grouped_product, is_stack, selected_rows
from fxfuse.patterns.formulas import NORMS
from fxfuse.patterns.nodes import (
    agree,
    arguments,
    aten,
    dtype,
    first_input,
    is_cast,
    is_getitem,
    is_op,
    rank,
    shape,
    sizes,
    why_unsupported,
)
from fxfuse.patterns.pointwise import is_pointwise, reduced_axes

_ALONG_ONE_AXIS = (aten.slice, aten.chunk, aten.split, aten.split_with_sizes, aten.softmax)


class Role(enum.Enum):
    SORT = enum.auto()
    IDS = enum.auto()  # the sorted ids, or a lossless cast of them
    ORDER = enum.auto()  # for each sorted row, its place before the sort
    TOKENS = enum.auto()  # the order, divided by the number of rows of each token
    GATHERED = enum.auto()  # rows that the order or the tokens select
    ROWS = enum.auto()  # any other sorted rows
    PRODUCT = enum.auto()
    COUNTS = enum.auto()
    ENDS = enum.auto()
    SIGN = enum.auto()  # a step that wraps negative indices, of which the order has none
    EMPTY = enum.auto()
    INVERSE = enum.auto()  # of the order
    RESTORED = enum.auto()  # rows that are back in their old order


_SORTED = (Role.IDS, Role.GATHERED, Role.ROWS, Role.PRODUCT)


@dataclass
class Sorting:
    """The role of each node from a sort of `ids` to the rows that are put back, in the graph's order."""

    ids: Node
    roles: dict[Node, Role] = field(default_factory=dict)

    def having(self, role: Role) -> list[Node]:
        return [node for node, own in self.roles.items() if own is role]

    def role(self, node: Any) -> Role | None:
        return self.roles.get(node)


def find_sorting(sort: Node, frozen: Container[Node]) -> Sorting | None:
    """Returns None unless a grouped product reads the sorted rows, and nothing else can see their order."""
    ids = first_input(sort)
    if rank(ids) != 1 or dtype(ids) not in (torch.int64, torch.int32) or arguments(sort)["descending"] or ids in frozen:
        return None
    found, waiting, node = Sorting(ids, {sort: Role.SORT}), set(sort.users), sort
    while waiting:
        if (node := node.next) not in waiting:
            continue
        waiting.remove(node)
        if (role := _role_of(node, found)) is None or (role is not Role.RESTORED and _is_changed(node, role, frozen)):
            return None
        found.roles[node] = role
        waiting.update(() if role is Role.RESTORED else node.users)
    return found if found.having(Role.PRODUCT) else None


def _is_changed(node: Node, role: Role, frozen: Container[Node]) -> bool:
    if role is Role.EMPTY:  # a write other than the one that fills it would have no role
        return False
    if role is Role.INVERSE:  # likewise, but the numbers that fill it have no role
        return arguments(node).get("source") in frozen
    return node in frozen or (role is Role.GATHERED and first_input(node) in frozen)


def _role_of(node: Node, found: Sorting) -> Role | None:
    first = found.role(next(iter(node.args), None))
    if is_getitem(node):
        return (Role.IDS, Role.ORDER)[node.args[1]] if first is Role.SORT else first  # type: ignore[index]
    if is_grouped_product(node):
        return _of_product(node, found)
    if (selection := selected_rows(node)) is not None:
        return _of_selection(*selection, found)
    if is_op(node, aten.empty_like) and first in (*_SORTED, Role.ORDER):
        return Role.EMPTY
    if node.target is aten.index_copy_.default:
        return _of_write(node, found)
    if not is_pure(node):
        return None
    if first in (Role.ORDER, Role.SIGN):
        return _from_order(node, found)
    if first is Role.IDS and is_cast(node) and dtype(node) in (torch.float32, torch.int32, torch.int64):
        return Role.IDS
    if first is Role.IDS and is_op(node, aten.histc):
        _, bins, low, high = arguments(node).values()
        has_range = high > 0 or is_below(found.ids, 1)  # or torch takes the range from the data
        return Role.COUNTS if low == 0 and high == bins - 1 and has_range else None
    if first is Role.COUNTS:
        return Role.ENDS if is_op(node, aten.cumsum) else None
    return Role.ROWS if _works_by_row(node, found) else None


def _of_product(node: Node, found: Sorting) -> Role | None:
    x, weight, ends, *others = arguments(node).values()
    if any(others) or found.role(x) not in _SORTED or found.role(weight) or found.role(ends) is not Role.ENDS:
        return None
    # The op itself demands a matrix of rows and an integer end for each weight of a stack.
    return Role.PRODUCT if is_stack(weight) and not why_unsupported(node, x) else None


def _of_selection(table: Node, index: Node, found: Sorting) -> Role | None:
    by, count = found.role(index), sizes(found.ids)
    if found.role(table) is not None:
        return Role.RESTORED if found.role(table) in _SORTED and by is Role.INVERSE else None
    if by in (Role.ORDER, Role.TOKENS):
        repeats = 1 if by is Role.ORDER else index.args[1]
        return Role.GATHERED if agree([sizes(table)[0] * repeats], count) else None
    return Role.ROWS if by in _SORTED else None


def _of_write(node: Node, found: Sorting) -> Role | None:
    target, axis, index, source = arguments(node).values()
    if found.role(target) is not Role.EMPTY or len(target.users) > 1 or axis or found.role(index) is not Role.ORDER:
        return None
    if source.target is aten.arange.default:
        return Role.INVERSE
    return Role.RESTORED if found.role(source) in (Role.ROWS, Role.PRODUCT) else None


def _from_order(node: Node, found: Sorting) -> Role | None:
    named, source = arguments(node), first_input(node)
    if found.role(source) is Role.SIGN:
        is_unwrapped = is_op(node, aten.where) and is_op(source, aten.lt) and found.role(named["other"]) is Role.ORDER
        is_order = is_unwrapped and (shape(node), dtype(node)) == (shape(source), torch.int64)
        return Role.ORDER if is_order else None
    if is_cast(node):
        return Role.ORDER if dtype(node) == torch.int64 else None
    if is_op(node, aten.floor_divide) or (is_op(node, aten.div) and named.get("rounding_mode")):
        return Role.TOKENS if type(named["other"]) is int else None
    if is_op(node, aten.argsort):
        return None if named["descending"] else Role.INVERSE
    return Role.SIGN if is_op(node, aten.add) or (is_op(node, aten.lt) and named["other"] == 0) else None


def _works_by_row(node: Node, found: Sorting) -> bool:
    """Returns whether each row of the result comes from the same row of the sorted inputs, and from no other rows."""
    source = first_input(node)
    if is_op(node, aten.unsqueeze):
        has_rows = arguments(node)["dim"] % rank(node) > 0
    elif is_op(node, *_ALONG_ONE_AXIS):
        has_rows = arguments(node)["dim"] % rank(source) > 0
    elif is_op(node, *NORMS):
        has_plain_weights = not any(map(found.role, node.all_input_nodes[1:]))
        has_rows = has_plain_weights and len(arguments(node)["normalized_shape"]) < rank(node)
    elif is_op(node, aten.sum, aten.mean):
        has_rows = 0 not in reduced_axes(node)
    elif is_pointwise(node) or is_cast(node) or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return all(
            found.role(each) in _SORTED and rank(each) == rank(node) and shape(each)[0] == shape(node)[0]
            if found.role(each)
            else rank(each) < rank(node) or shape(each)[0] == 1
            for each in node.all_input_nodes
        )
    else:
        return False
    return has_rows and found.role(source) in _SORTED
