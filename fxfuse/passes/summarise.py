"""Adds one node for each mask that computes each query's range of visible keys. All layers share that node."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fxfuse.passes.edit import Builder
from fxfuse.patterns.bounds import Bound
from fxfuse.patterns.mask import Mask
from fxfuse.patterns.nodes import aten, is_op, is_tensor, rank, shape, value
from fxfuse.runtime.spans import RENUMBERED, SPANS


@dataclass(frozen=True)
class Summary:
    """A mask, each query's span of keys (None if causal or unmasked), and the conjunction `seen` of its key terms."""

    mask: Mask
    spans: Node | None = None
    seen: Node | None = None
    ids: tuple[Node, ...] = ()  # the queries' and the keys' document ids, if a span may hold keys of other documents
    window: tuple[int | None, int | None] | None = None  # as in `AttentionSpec`


def summarise(mask: Mask, current: Mapping[Node, Node], *, trains: bool) -> Summary:
    """Adds the nodes that compute a mask's spans. They read the mask's inputs, so the mask itself may become dead."""
    if mask.is_causal or mask.hides_nothing:
        return Summary(mask)
    new = Builder(mask.node.next, origin=mask.node)
    while new.place.op == "placeholder":
        new.place = new.place.next

    def placed(node: Node, lacks_heads: bool) -> Node:
        node = current.get(node, node)
        return new.call(aten.unsqueeze.default, node, 1) if lacks_heads and rank(node) == 3 else node

    firsts, ends = [], []
    for bound in mask.bounds:
        at_zero = placed(_at_first_key(bound, mask, new, current), bound.lacks_heads)
        if bound.slope < 0:
            firsts.append(at_zero)
        else:
            ends.append(new.call(aten.rsub.Scalar, at_zero, 1))
    rows: list[Node] = []
    keys: list[Node] = []
    for term in mask.terms:
        node = placed(term.node, term.lacks_heads)
        node = node if term.seen else new.call(aten.logical_not.default, node)
        (rows if shape(node)[-1:] in ((), (1,)) else keys).append(node)
    seen = functools.reduce(functools.partial(new.call, aten.logical_and.default), keys) if keys else None
    tensor = seen if mask.is_two_valued else mask.node
    sorted_ids: list[Node] = []
    ids: list[Node] = []
    for each in mask.documents:
        sides = [placed(side, each.lacks_heads) for side in (each.queries, each.keys)]
        if each.is_sorted:
            sorted_ids += sides
        else:
            both = new.call(RENUMBERED, *sides)
            ids = [new.call(operator.getitem, both, index) for index in range(2)]
    length, device = new.size_of(mask.node, -1), value(mask.node).device
    spans = new.call(SPANS, tensor, firsts, ends, rows, length, mask.is_finite, device, sorted_ids, ids)
    # Only training reads the window. Elsewhere it would give layers that differ in nothing else an op each.
    return Summary(mask, spans, seen, tuple(ids), mask.window if trains and not (rows or mask.is_finite) else None)


def _at_first_key(bound: Bound, mask: Mask, new: Builder, current: Mapping[Node, Node]) -> Node:
    """Returns `sign * (left - right) + margin` of the bound at key 0, for each query."""

    def first(side: Any) -> Any:
        if not is_tensor(side) or shape(side)[-1:] in ((), (1,)):
            return current.get(side, side)
        if is_op(side, aten.add, aten.sub):  # slice the inputs, since the result may be as large as the mask
            return new.call(side.target, *map(first, side.args))
        return new.call(aten.slice.Tensor, side, -1, 0, 1)

    if bound.triangle is not None:
        queries = new.call(aten.arange.default, new.size_of(bound.triangle, -2), device=value(mask.node).device)
        column = new.call(aten.unsqueeze.default, new.call(aten.add.Tensor, queries, bound.right), -1)
        difference = new.call(aten.neg.default, column)
    else:
        difference = new.call(aten.sub.Tensor, first(bound.left), first(bound.right))
    return new.call(aten.add.Tensor, new.call(aten.mul.Tensor, difference, bound.sign), bound.margin)
