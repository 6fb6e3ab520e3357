"""Finds routers: the steps from each token's scores to the ids and the gates of its experts.

A router is not compared with a list of known forms. It is whatever pointwise ops and ops along the row lead to those.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from fxfuse.ir.limits import MAX_ROUTER_WIDTH
from fxfuse.patterns.experts import TOP_SCORES, Routed, before_reshapes, is_below
from fxfuse.patterns.nodes import (
    RESHAPES,
    arguments,
    aten,
    dtype,
    first_input,
    is_cast,
    is_getitem,
    is_op,
    is_returned,
    is_tensor,
    rank,
    shape,
    why_unsupported,
)
from fxfuse.patterns.pointwise import constant, is_pointwise, is_readable, reduced_axes


@dataclass(frozen=True)
class RowOp:
    """An op along the row, by the name that the router's kernel has for it. `inner` are its other nodes."""

    name: str
    args: tuple[Node | RowOp | float, ...]
    sizes: tuple[int, ...]
    inner: tuple[Node, ...] = ()


@dataclass(frozen=True, eq=False)
class Router:
    """`values` has the nodes whose results are rows, in the graph's order, with None for the pointwise ones."""

    root: Node
    values: Mapping[Node, RowOp | None]

    @property
    def nodes(self) -> frozenset[Node]:
        return frozenset(each for node, op in self.values.items() for each in (node, *(op.inner if op else ())))

    @property
    def inputs(self) -> list[Node]:
        nodes = self.nodes
        return [source for node in sorted(nodes) for source in node.all_input_nodes if source not in nodes]


def find_routers(experts: Sequence[Routed], position: Mapping[Node, int], taken: set[Node]) -> Iterator[Router]:
    """Adds each router's nodes to `taken`."""
    ends: dict[Node, list[Node]] = {}
    for each in experts:
        ends.setdefault(before_reshapes(each.ids), []).extend([before_reshapes(each.gates)] if each.gates else [])
    for ids, gates in ends.items():
        steps = sorted(_leading_to([ids, *gates], taken), key=position.__getitem__)
        tops = [node for node in steps if (op := _as_row_op(node)) and op.name == "top"]
        if tops and (router := _router_among(steps, shape(tops[-1])[:-1])):
            taken |= router.nodes
            yield router


def _sources(node: Node, op: RowOp | None) -> list[Node]:
    return [source for each in (node, *(op.inner if op else ())) for source in each.all_input_nodes]


def _leading_to(ends: list[Node], taken: set[Node]) -> set[Node]:
    found: set[Node] = set()
    while ends:
        node = ends.pop()
        if node in found or node in taken or not is_tensor(node) or not _width(node):
            continue
        op = _as_row_op(node)
        if op or is_pointwise(node) or not dtype(node).is_floating_point:
            found.add(node)
            ends += _sources(node, op)
            ends += [user for each in (op.inner if op else ()) for user in each.users]  # both results of a `topk`
    return found


def _router_among(steps: Sequence[Node], rows: tuple[object, ...]) -> Router | None:
    """Leaves out each step that the kernel cannot take, and each that needs such a step's result."""
    ops = {node: _as_row_op(node) for node in steps}
    inner = {each for op in ops.values() if op for each in op.inner}
    values: dict[Node, RowOp | None] = {}
    later: set[Node] = set()
    for node, op in ops.items():
        sources = _sources(node, op)
        if node in inner:
            continue
        fits = shape(node)[:-1] == rows if op else is_pointwise(node) and shape(node)[:-1] in (rows, ())
        if fits and later.isdisjoint(sources) and not node.meta.get("is_written"):
            values[node] = op
        elif any(source in values or source in later for source in sources):
            later.add(node)
    for node in reversed(list(values)):  # a result without rows would have no place in the kernel's outputs
        if shape(node)[:-1] != rows and not values.keys() >= node.users.keys():
            del values[node]
    return Router(list(values)[-1], values) if any(op and op.name == "top" for op in values.values()) else None


def _width(node: Node) -> int:
    """Returns the size of the last axis, or 0 unless that is fixed and small."""
    width = (1, *shape(node))[-1]
    return width if isinstance(width, int) and width <= MAX_ROUTER_WIDTH else 0


def _as_row_op(node: Node) -> RowOp | None:
    if rank(node) < 2 or not node.all_input_nodes:
        return None
    if op := _group_scores(node) or _repeated(node):
        return op
    x = first_input(node)
    if is_getitem(node):
        if (top := _top(x)) is None:
            return None
        return top if node.args[1] else RowOp("take", (top.args[0], top), top.sizes[:1], top.inner)
    if is_op(node, aten.cat):
        parts = arguments(node)["tensors"]
        fits = all(
            shape(part)[:-1] == shape(node)[:-1] and _width(part) and dtype(part) == dtype(node) for part in parts
        )
        is_exact = not why_unsupported(node) or is_below(node, MAX_ROUTER_WIDTH)
        return (
            RowOp("joined", tuple(parts), tuple(map(_width, parts))) if len(parts) == 2 and fits and is_exact else None
        )
    if not is_tensor(x) or why_unsupported(x) or not _width(x) or shape(x)[:-1] != shape(node)[:-1]:
        return None
    if node.target in (aten.gather.default, aten.scatter.value):
        index, fill = arguments(node)["index"], constant(arguments(node).get("value"))
        if not _is_along_rows(node, x) or shape(index)[:-1] != shape(x)[:-1] or not is_below(index, _width(x)):
            return None
        if is_op(node, aten.gather):
            return RowOp("take", (x, index), (_width(x),))
        return None if fill is None else RowOp("put", (x, index, fill), (_width(x), _width(index)))
    if is_op(node, aten.detach):
        return RowOp("detached", (x,), (_width(x),))
    if why_unsupported(node):
        return None
    if is_op(node, aten.sum, aten.logsumexp) and reduced_axes(node) == [rank(x) - 1]:
        return RowOp("total" if is_op(node, aten.sum) else "log_total", (x,), (_width(x),))
    if is_op(node, aten.contiguous) and is_op(x, aten.slice) and len(x.users) == 1 and (part := _as_row_op(x)):
        return replace(part, inner=(x,))
    if is_op(node, aten.slice) and is_pointwise(x) and _is_along_rows(node, x) and not is_returned(node):
        bounds = [arguments(node)[name] for name in ("start", "end", "step")]
        if not any(isinstance(bound, Node) for bound in bounds) and (kept := range(_width(x))[slice(*bounds)]):
            return RowOp("sliced", (x,), (_width(x), kept.start, kept.step, len(kept)))
    return RowOp("softmax", (x,), (_width(x),)) if is_op(node, aten.softmax) and _is_along_rows(node, x) else None


def _is_along_rows(node: Node, x: Node) -> bool:
    return bool(arguments(node)["dim"] % rank(x) == rank(x) - 1)


def _top(node: Node) -> RowOp | None:
    if node.target not in TOP_SCORES:
        return None
    x, named = first_input(node), arguments(node)
    count, is_top = named.get("k", 1), named.get("largest") or named.get("keepdim")
    fits = is_top and isinstance(count, int) and count and _is_along_rows(node, x) and not why_unsupported(x)
    return RowOp("top", (x,), (_width(x), count), (node,)) if fits and _width(x) else None


def _group_scores(node: Node) -> RowOp | None:
    """Matches the maximum, or the sum of the top scores, in each group of adjacent columns."""
    source = first_input(node)
    if is_op(node, aten.sum) and is_getitem(source) and source.args[1] == 0 and (top := _top(first_input(source))):
        inner, count, axes = [source, first_input(source)], top.sizes[1], reduced_axes(node)
    elif is_getitem(node) and node.args[1] == 0 and source.target is aten.max.dim:
        inner, count, axes = [source], 1, reduced_axes(source)
    else:
        return None
    groups = first_input(inner[-1])
    if not is_op(groups, *RESHAPES) or axes != [rank(node)]:
        return None
    x, inner = first_input(groups), [*inner, groups]
    if shape(x)[:-1] != shape(node)[:-1] or why_unsupported(x, node) or not _width(x):
        return None
    sizes = _width(x), _width(groups), count, 1 << (_width(node) - 1).bit_length()
    return RowOp("group_scores", (x,), sizes, tuple(inner)) if all(len(n.users) == 1 for n in inner) else None


def _repeated(node: Node) -> RowOp | None:
    """Matches a row in which each element is repeated for the columns of its group, and any cast of that to bool."""
    inner = [node, *([first_input(node)] if is_cast(node) and dtype(node) == torch.bool else ())]
    for ops in (RESHAPES, (aten.expand,), (aten.unsqueeze,)):
        if not is_op(inner[-1], *ops):
            return None
        inner.append(first_input(inner[-1]))
    *_, expanded, column, x = inner
    rows, count, size = shape(node)[:-1], _width(x), _width(expanded)
    wanted = [(*rows, count * size), (*rows, count, size), (*rows, count, 1), (*rows, count)]
    if [*map(shape, (node, expanded, column, x))] != wanted:
        return None
    if dtype(node) != torch.bool and why_unsupported(node):  # the kernel would round large integers to fp32
        return None
    is_private = all(len(each.users) == 1 for each in inner[1:-1])
    return RowOp("repeated", (x,), (count, size), tuple(inner[1:-1])) if is_private and is_readable(x) else None
