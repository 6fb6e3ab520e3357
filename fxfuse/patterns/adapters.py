"""Finds low-rank adapters, as in LoRA: `base(x) + up(down(dropout(x))) * scale`, and sums with several of them."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Node

from fxfuse.ir.limits import FLOATS, MAX_RANK
from fxfuse.patterns.effects import is_barrier
from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, is_cast, is_op, is_tensor, shape
from fxfuse.patterns.pointwise import constant, is_pointwise
from fxfuse.patterns.projections import Adapter, Linear

_MAX_ADAPTERS = 4  # on one linear, whose epilogue holds a block of each
_SCALES = (2.0**-32, 2.0**32)  # a constant outside these could overflow or vanish when it is applied earlier


@dataclass
class _Scaling:
    """The casts and the products with numbers, one-element tensors and masks that lead from `source` to a node."""

    source: Node
    nodes: list[Node] = field(default_factory=list)
    constant: float = 1.0
    scales: list[Node] = field(default_factory=list)
    masks: list[Node] = field(default_factory=list)


def with_adapters(linears: Sequence[Linear], taken: Container[Node]) -> list[Linear]:
    """Returns the linears, with each adapter's two as a part of the linear that they adapt."""
    plain = {linear.root: linear for linear in linears}
    found, absorbed = [], set[Node]()
    for linear in linears:
        found.append(adapted := linear if linear.root in absorbed else _adapted(linear, plain, taken))
        absorbed |= adapted.steps
    return [linear for linear in found if linear.root not in absorbed]


def _adapted(base: Linear, linears: Mapping[Node, Linear], taken: Container[Node]) -> Linear:
    """Follows the base's result through sums, casts and copies. The match ends in the base's dtype if it can."""
    best, grown = base, replace(base, product=base.root)
    while len(grown.root.users) == 1 and is_pointwise(user := next(iter(grown.root.users))):
        steps = grown.steps | {grown.root}
        if is_cast(user) or (is_op(user, aten.clone) and not grown.adapters):
            grown = replace(grown, root=user, steps=steps)
        elif len(grown.adapters) < _MAX_ADAPTERS and (term := _term(user, grown, linears)):
            grown = replace(grown, root=user, steps=steps | term[1], adapters=(*grown.adapters, term[0]))
        else:
            break
        is_better = dtype(user) == dtype(base.root) or len(grown.adapters) > len(best.adapters)
        if is_better and grown.adapters and _can_fuse(grown, base, taken):
            best = grown
    return best


def _term(total: Node, base: Linear, linears: Mapping[Node, Linear]) -> tuple[Adapter, set[Node]] | None:
    """Returns the adapter that `total` adds to `base`, and its nodes."""
    if not is_op(total, aten.add) or len(total.all_input_nodes) != 2 or shape(total) != shape(base.root):
        return None
    first, second, alpha = arguments(total).values()
    if not isinstance(alpha, int | float) or (second is base.root and alpha != 1):
        return None
    after = _scaling(first if second is base.root else second)
    if (up := linears.get(after.source)) is None or shape(up.root) != shape(total):
        return None
    between = _scaling(up.x)
    if (down := linears.get(between.source)) is None or down.bias is not None or dtype(down.root) != dtype(up.root):
        return None
    if down.quantised or up.quantised:
        return None
    before, width = _scaling(down.x, base.x), shape(down.root)[-1]
    if before.source is not base.x or not isinstance(width, int) or not 0 < width <= MAX_RANK:
        return None
    if after.masks or between.masks or between.scales or before.scales or len(after.scales) > 1:
        return None
    outer, inner = after.constant * alpha, between.constant * before.constant
    if len(before.masks) > 1 or not _SCALES[0] <= abs(inner) <= _SCALES[1] or not abs(outer) <= _SCALES[1]:
        return None
    adapter = Adapter(down, up, inner, outer, next(iter(after.scales), None), next(iter(before.masks), None))
    return adapter, {down.root, up.root, *after.nodes, *between.nodes, *before.nodes}


def _scaling(node: Node, stop: Node | None = None) -> _Scaling:
    found = _Scaling(node)
    while (node := found.source) is not stop and is_pointwise(node):
        if is_cast(node):
            source = first_input(node)
        elif is_op(node, aten.mul):
            source, factor = list(arguments(node).values())[:: 1 if _is_factor(node.args[1], node) else -1]
            if not _is_factor(factor, node) or not is_tensor(source) or shape(source) != shape(node):
                break
            if (number := constant(factor)) is not None:
                found.constant *= number
            else:
                (found.masks if dtype(factor) == torch.bool else found.scales).append(factor)
        elif is_op(node, aten.div) and not node.kwargs and (number := constant(node.args[1])):
            source = first_input(node)
            found.constant /= number
        else:
            break
        found.nodes.append(node)
        found.source = source
    return found


def _is_factor(side: object, product: Node) -> bool:
    if constant(side) is not None:
        return True
    if not isinstance(side, Node) or not is_tensor(side):
        return False
    if dtype(side) == torch.bool:
        return shape(side) == shape(product)
    return dtype(side) in FLOATS and all(size == 1 for size in shape(side))


def _can_fuse(match: Linear, base: Linear, taken: Container[Node]) -> bool:
    # A kernel keeps no step, and skips only the rounding to the dtype of its result.
    if any(not match.nodes.issuperset(step.users) for step in match.steps) or any(n in taken for n in match.nodes):
        return False
    if any(dtype(step) not in (dtype(base.root), torch.float32) for step in match.nodes):
        return False
    if not match.nodes.isdisjoint(match.others):
        return False
    # It reads all its tensors at one time, and in one mode.
    if any(node.meta.get("is_written") for node in match.sources):
        return False
    node, first = match.root, min(match.steps)
    while node is not first and not is_barrier(node):
        node = node.prev
    return node is first
