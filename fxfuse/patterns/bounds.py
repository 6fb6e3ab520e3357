"""Reads a comparison of key and query indices, or a triangle, as a bound on the keys that a query sees."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fxfuse.patterns.indices import as_arange_lookup
from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, is_op, is_tensor, rank, shape, value
from fxfuse.patterns.pointwise import constant
from fxfuse.private import formula

# Each comparison as `sign * (left - right) + margin <= 0`, on integers.
AT_MOST = {aten.le: (1, 0), aten.lt: (1, 1), aten.ge: (-1, 0), aten.gt: (-1, 1)}
_KEYS, _QUERIES = -1, -2


@dataclass(frozen=True)
class Bound:
    """A bound on the key index: a key is visible if `sign * (left - right) + margin <= 0`.

    That expression grows by `slope` with each key. A bound such as a `tril` or `triu` has its node as `triangle` and no
    `left`: it compares the key's index with the query's index plus `right`.
    """

    left: Any
    right: Any
    sign: int
    margin: int
    slope: int
    triangle: Node | None = None
    lacks_heads: bool = False  # as for a mask's `Term`

    @property
    def reach(self) -> int | None:
        """The number `n` for which the bound is `slope * (key index - query index) <= n`, if there is one."""
        left, right = affine(self.left) if self.triangle is None else Affine(keys=1, offset=0), affine(self.right)
        assert left is not None and right is not None
        if left.offset is None or right.offset is None:
            return None
        queries = left.queries - (right.queries if self.triangle is None else 1)
        reach = self.sign * (right.offset - left.offset) - self.margin
        return int(reach) if self.sign * queries == -self.slope and getattr(reach, "is_number", True) else None

    def negated(self) -> Bound:
        return replace(self, sign=-self.sign, margin=1 - self.margin, slope=-self.slope)


def as_bound(node: Node) -> Bound | None:
    if triangle := triangle_of(node):
        return triangle if constant(first_input(node)) == 1 else None
    if not is_op(node, *AT_MOST):
        return None
    left, right = node.args[:2]
    sign, margin = AT_MOST[node.target.overloadpacket]  # type: ignore[union-attr]
    sides = affine(left), affine(right)
    if sides[0] is None or sides[1] is None or abs(slope := sign * (sides[0].keys - sides[1].keys)) != 1:
        return None
    return Bound(left, right, sign, margin, slope)


def triangle_of(node: Node) -> Bound | None:
    """For `tril` or `triu`, returns the bound of the triangle that is kept."""
    if not is_op(node, aten.tril, aten.triu) or node.meta.get("is_written") or shape(node)[-2] == 1:
        return None
    sign = 1 if is_op(node, aten.tril) else -1
    return Bound(None, arguments(node)["diagonal"], sign, 0, sign, node)


@dataclass(frozen=True)
class Affine:
    """`keys * key index + queries * query index + offset`. An offset of None is unknown, but equal for all keys."""

    keys: int = 0
    queries: int = 0
    offset: Any = None


def affine(node: Any, axis_of: tuple[int, ...] = (_QUERIES, _KEYS)) -> Affine | None:
    """Returns `node` as an affine function of the key and query indices, or None if it is not known to be one.

    `axis_of` says which of the mask's axes the node's last axes become; 0 stands for any other axis.
    """
    if not is_tensor(node):
        number = value(node) if isinstance(node, Node) else node
        return Affine(offset=formula(number)) if isinstance(number, int | torch.SymInt) else None
    if dtype(node) != torch.int64 or node.meta.get("is_written"):
        return None
    axes = ((0,) * rank(node) + axis_of)[len(axis_of) :] if rank(node) else ()
    found = _affine_step(node, axes)
    varies = any(axis == _KEYS and size != 1 for axis, size in zip(axes, shape(node), strict=True))
    return found or (None if varies else Affine())


def _affine_step(node: Node, axes: tuple[int, ...]) -> Affine | None:
    named = arguments(node) if is_op(node, aten.arange, aten.unsqueeze, aten.add, aten.sub) else {}
    if is_op(node, aten.arange) and named.get("step", 1) == 1 and axes[0] and shape(node) != (1,):
        start = affine(named.get("start", 0))
        return None if start is None else Affine(int(axes[0] == _KEYS), int(axes[0] == _QUERIES), start.offset)
    if (lookup := as_arange_lookup(node)) and (index := affine(lookup[0], axes)):
        return replace(index, offset=None if index.offset is None else index.offset + lookup[1])
    if is_op(node, aten.unsqueeze):
        place = named["dim"] % rank(node)
        return affine(named["self"], axes[:place] + axes[place + 1 :])
    if is_op(node, aten.add, aten.sub) and named["alpha"] == 1:
        left, right = affine(named["self"], axes), affine(named["other"], axes)
        if left is None or right is None:
            return None
        sign = 1 if is_op(node, aten.add) else -1
        offset = None if left.offset is None or right.offset is None else left.offset + sign * right.offset
        return Affine(left.keys + sign * right.keys, left.queries + sign * right.queries, offset)
    return None
