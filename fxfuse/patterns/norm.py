"""Finds norms, in which a row is scaled by a function of its own second moment.

A written-out norm is not compared with a list of known forms. Every node between the row and its scaled result goes
into the kernel unchanged, so eps inside or outside the root, or an unbiased variance, keeps its meaning.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch.fx import Graph, Node

from fxfuse.ir.limits import MAX_ROW_WIDTH
from fxfuse.patterns.effects import written_by
from fxfuse.patterns.formulas import NORMS, POINTWISE, REDUCTIONS
from fxfuse.patterns.nodes import (
    Miss,
    arguments,
    aten,
    first_input,
    is_cast,
    is_op,
    is_tensor,
    rank,
    shape,
    value,
    why_unsupported,
)
from fxfuse.patterns.pointwise import between, constant, is_pointwise, is_row_reduction, operands_of, reduced_axes
from fxfuse.private import hint

_MAX_STEPS = 12  # ops from the statistic to the scaled row; real norms have up to five


@dataclass(frozen=True)
class Norm:
    root: Node
    x: Node
    nodes: frozenset[Node]
    centred: bool


def find_norms(graph: Graph, position: Mapping[Node, int]) -> Iterator[Norm | Miss]:
    yield from (_builtin(node) for node in graph.nodes if is_op(node, *NORMS))
    for node in (node for node in graph.nodes if is_op(node, aten.group_norm, aten.instance_norm)):
        yield Miss(node, "norm", f"{node.target} normalises over other axes than the last")
    yield from (_written_out(*scaling, position) for scaling in find_scalings(position))


def find_scalings(position: Mapping[Node, int]) -> Iterator[tuple[Node, Node, Node]]:
    """Yields (moment, input, scaled result) for each second moment that is used to scale a tensor."""
    for node in position:
        if _is_second_moment(node) and (root := _scaled_row(node)) is not None and root in position:
            x = source = _row_of(node)
            # The moment may be of a function of the row, such as its absolute value or a multiple.
            while not _scales(source, root, position) and is_pointwise(source) and len(operands_of(source)) == 1:
                source = operands_of(source)[0]
            yield node, source if _scales(source, root, position) else x, root


def _scales(x: Node, root: Node, position: Mapping[Node, int]) -> bool:
    nodes = between(x, root, position)
    return any(shape(side) == shape(x) and (side is x or side in nodes) for side in operands_of(root))


def _builtin(node: Node) -> Norm | Miss:
    axes = len(arguments(node)["normalized_shape"])
    if axes != 1:
        return Miss(node, "norm", f"it normalises over {axes} axes, not the last alone", "declined")
    return _within_limits(Norm(node, first_input(node), frozenset([node]), centred=is_op(node, aten.layer_norm)))


def _written_out(moment: Node, x: Node, root: Node, position: Mapping[Node, int]) -> Norm | Miss:
    axes = reduced_axes(moment)
    if axes != [rank(first_input(moment)) - 1]:
        return Miss(moment, "norm", f"the statistic runs over axis {', '.join(map(str, axes))}, not the last alone")
    if not arguments(moment).get("keepdim"):
        return Miss(moment, "norm", "the statistic drops its axis; keepdim=True would keep it")
    nodes = between(x, root, position)
    if reason := why_unsupported(x, root):
        return Miss(root, "norm", reason, "declined")
    if not _scales(x, root, position):
        return Miss(root, "norm", "the statistic of one tensor scales another")
    for node in sorted(nodes, key=position.__getitem__):
        if written_by(node):
            return Miss(node, "norm", "a write in place comes between its steps", "declined")
        sums_row = is_row_reduction(node) and shape(first_input(node)) == shape(x)
        if not (is_pointwise(node) or sums_row) or shape(node) not in (shape(x), (*shape(x)[:-1], 1)):
            return Miss(node, "norm", f"{node.target} is not a step that a row kernel can take")
    centred = any(is_op(node, aten.sub) and shape(node) == shape(x) for node in nodes)
    return _within_limits(Norm(root, x, frozenset(nodes), centred))


def _within_limits(norm: Norm) -> Norm | Miss:
    if reason := why_unsupported(norm.x, norm.root):
        return Miss(norm.root, "norm", reason, "declined")
    if value(norm.x).shape[-1] > MAX_ROW_WIDTH:  # on a dynamic width, this becomes a guard
        return Miss(norm.root, "norm", f"the row is wider than {MAX_ROW_WIDTH:,}", "declined")
    return norm


def _is_square(node: Node) -> bool:
    if is_op(node, aten.mul):
        return node.args[0] is node.args[1]
    return is_op(node, aten.square) or (is_op(node, aten.pow) and constant(node.args[1]) == 2)


def _is_second_moment(node: Node) -> bool:
    if is_op(node, aten.mean, aten.sum):
        return _is_square(_uncast(first_input(node)))
    return is_op(node, *REDUCTIONS)


def _uncast(node: Node) -> Node:
    while is_cast(node):
        node = first_input(node)
    return node


def _row_of(moment: Node) -> Node:
    """Returns the tensor that `moment` is computed from, looking through casts, the square and mean subtraction."""
    node = _uncast(first_input(moment))
    if is_op(moment, aten.mean, aten.sum):
        node = _uncast(first_input(node))
    if is_op(node, aten.sub) and len(sides := operands_of(node)) == 2:
        row, centre = map(_uncast, sides)
        if is_op(centre, aten.div, aten.mul) and len(operands_of(centre)) == 1:
            centre = operands_of(centre)[0]
        if is_op(centre, aten.mean, aten.sum) and _uncast(first_input(centre)) is row:
            return row
    return node


def _scaled_row(moment: Node) -> Node | None:
    """Returns the node at which the statistic multiplies or divides a tensor as large as its input, if any."""
    full, frontier = _traced_shape(first_input(moment)), [moment]
    for _ in range(_MAX_STEPS):
        users = [user for node in frontier for user in node.users]
        for user in users:
            rows = [side for side in operands_of(user) if side not in frontier and _traced_shape(side) == full]
            if is_op(user, aten.mul, aten.div) and _traced_shape(user) == full and rows:
                return user
        frontier = list(dict.fromkeys(u for u in users if is_op(u, aten.unsqueeze, aten.expand) or _is_step(u)))
    return None


def _traced_shape(node: Node) -> list[int]:
    return [hint(size) for size in value(node).shape] if is_tensor(node) else []


def _is_step(node: Node) -> bool:
    """Returns whether the op is pointwise, in any dtype, so that a float64 norm is still found and reported."""
    return is_cast(node) or is_op(node, *POINTWISE)
