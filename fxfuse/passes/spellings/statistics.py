"""Rules that canonicalise the reductions in a norm or a softmax."""

from __future__ import annotations

import operator
from collections.abc import Container

from torch.fx import Node

from fxfuse.passes.edit import Builder, is_repeat
from fxfuse.passes.spellings.registry import respells
from fxfuse.patterns.formulas import REDUCTIONS
from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, is_getitem, is_op, is_tensor, rank, shape, value
from fxfuse.patterns.pointwise import is_pointwise, operands_of, reduced_axes

_ALONG_AN_AXIS = (*REDUCTIONS, aten.amax, aten.logsumexp)
_MAX_STEPS = 8


@respells(aten.var_mean, aten.std_mean)
def split_var_mean(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    named = arguments(node)
    x, spread = named.pop("self"), aten.var if is_op(node, aten.var_mean) else aten.std
    if named.get("dim") is None or not all(is_getitem(user) and user not in frozen for user in node.users):
        return None
    overload = getattr(spread, node.target.name().partition(".")[2])  # type: ignore[union-attr]
    moments = [
        new.call(overload, x, named.pop("dim"), **named),
        new.call(aten.mean.dim, x, reduced_axes(node), named["keepdim"]),
    ]
    for user in list(node.users):
        user.replace_all_uses_with(moments[user.args[1]])  # type: ignore[index]
    return None


@respells(aten.unsqueeze, aten.view, aten.reshape)
def kept_axis(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Rewrites `f(x.mean(-1)).unsqueeze(-1)` as `f(x.mean(-1, keepdim=True))`."""
    source = first_input(node)
    axis = arguments(node)["dim"] % rank(node) if is_op(node, aten.unsqueeze) else rank(node) - 1
    if shape(node) != (*shape(source)[:axis], 1, *shape(source)[axis:]):
        return None
    return _with_axis(source, axis, frozen, _MAX_STEPS)


def _with_axis(node: Node, axis: int, frozen: Container[Node], steps: int) -> Node | None:
    if not steps or len(node.users) != 1 or any(each in frozen for each in (node, *node.all_input_nodes)):
        return None
    new = Builder(node)
    if is_op(node, *_ALONG_AN_AXIS):
        if arguments(node).get("keepdim", True) or reduced_axes(node) != [axis]:
            return None
        return new.again(node, keepdim=True)
    # `max` must not become `amax`, whose gradient differs at a tie.
    if is_getitem(node) and (peak := first_input(node)).target is aten.max.dim:
        x, along, keepdim = arguments(peak).values()
        if keepdim or reduced_axes(peak) != [axis]:
            return None
        return new.call(operator.getitem, Builder(peak).call(aten.max.dim, x, along, True), node.args[1])
    if not is_pointwise(node):
        return None
    sides = [side for side in operands_of(node) if shape(side)]
    kept = {side: _with_axis(side, axis, frozen, steps - 1) for side in sides if shape(side) == shape(node)}
    if not any(kept.values()):
        return None
    others = [side for side in node.all_input_nodes if shape(side) and not kept.get(side)]
    unsqueezed = {side: new.call(aten.unsqueeze.default, new.padded(side, rank(node)), axis) for side in others}
    return new.again(node, kept | unsqueezed)


@respells(aten.div, aten.mul)
def computed_twice(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Merges a repeated subexpression, as in `exp(x - m) / exp(x - m).sum(-1, keepdim=True)` or `(x - m) * (x - m)`."""
    left, right = node.args[:2]
    if not (isinstance(left, Node) and isinstance(right, Node) and is_tensor(left) and is_tensor(right)):
        return None
    reader = right if is_op(right, aten.sum) and len(right.users) == 1 else node
    twin = first_input(right) if reader is right else right
    if twin is not left and is_repeat(left, twin, frozen):
        earlier, later = sorted([left, twin])
        for user in {node, reader}:
            user.replace_input_with(later, earlier)
    return None


@respells(aten.mul, aten.div)
def times_one(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Drops the multiplication from `reciprocal(x) * 1`, which is how `1 / x` is traced."""
    source, factor = node.args[:2]
    if factor != 1 or not is_op(source, aten.reciprocal):
        return None
    is_same = len(source.users) == 1 and value(source).dtype == dtype(node) and not node.kwargs
    return source if is_same and source not in frozen else None
