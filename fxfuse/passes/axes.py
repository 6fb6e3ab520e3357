"""Permutes attentions and norms that are written with another order of axes into the order that patterns expect."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Container, Mapping

from torch.fx import Graph, Node

from fxfuse.passes.edit import Builder, inverse, remove_dead
from fxfuse.patterns.attention import product_before
from fxfuse.patterns.formulas import REDUCTIONS
from fxfuse.patterns.nodes import (
    arguments,
    aten,
    first_input,
    is_getitem,
    is_op,
    is_tensor,
    only_user,
    rank,
    shape,
    value,
)
from fxfuse.patterns.norm import find_scalings
from fxfuse.patterns.pointwise import between, is_pointwise, reduced_axes
from fxfuse.patterns.softmax import Softmax, as_softmax

# A new layout: for each new axis, the old axes that are flattened into it. An empty entry is a new axis of size 1.
Frame = tuple[tuple[int, ...], ...]
_AXIS_VIEWS = (aten.permute, aten.squeeze, aten.unsqueeze)
_ALONG_AN_AXIS = (aten.softmax, aten.log_softmax, aten.logsumexp, aten.amax, *REDUCTIONS)
_MAX_STEPS = 8  # the most ops allowed between a softmax and the matmul with the values


class _CannotReorient(Exception):
    pass


def reorient(graph: Graph, frozen: Container[Node]) -> bool:
    """Reorients attentions and norms, and returns whether it found any. A failed attempt leaves only dead nodes."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    rebuilt: dict[Node, Node] = {}
    for node in position:
        if is_op(node, aten.scaled_dot_product_attention) and rank(node) > 4:
            found = _folded_sdpa(node)
        else:
            found = _attention(softmax, position, frozen) if (softmax := as_softmax(node)) else None
        rebuilt.update([found] if found else [])
    for moment, x, root in find_scalings(position):
        if root not in rebuilt and (norm := _norm(moment, x, root, position, frozen)):
            rebuilt[root] = norm
    for old, new in rebuilt.items():
        if old not in frozen:
            old.replace_all_uses_with(new)
    remove_dead(graph)
    return bool(rebuilt)


def _norm(moment: Node, x: Node, root: Node, position: Mapping[Node, int], frozen: Container[Node]) -> Node | None:
    axes, count = reduced_axes(moment), rank(root)
    if len(axes) != 1 or axes == [count - 1] or not isinstance(shape(root)[axes[0]], int):
        return None
    order = [*(other for other in range(count) if other not in axes), *axes]
    region = between(x, root, position)
    if not _is_private(region, root, frozen) or rank(x) != count or any(is_op(node, *_AXIS_VIEWS) for node in region):
        return None
    try:
        row = Builder(min(region), origin=root).permute(x, order)
        rebuilt = _Reorienter(region, {x: row}).rebuilt(root, tuple((each,) for each in order))
    except _CannotReorient:
        return None
    new = Builder(root)
    return new.with_strides_of(new.permute(rebuilt, inverse(order)), root)


def _attention(softmax: Softmax, position: Mapping[Node, int], frozen: Container[Node]) -> tuple[Node, Node] | None:
    product, probabilities = product_before(softmax.x, position), softmax.root
    for _ in range(_MAX_STEPS):
        pv = only_user(probabilities)
        if not (is_pointwise(pv) or is_op(pv, *_AXIS_VIEWS, aten.contiguous)):
            break
        probabilities = pv
    if product is None or not is_op(pv, aten.matmul) or min(map(rank, pv.all_input_nodes)) < 2:
        return None
    region, count = {product, *between(product, pv, position)}, rank(pv)
    on_the_right = pv.args[1] is probabilities
    if not (on_the_right or count > 4 or any(is_op(node, *_AXIS_VIEWS) for node in region)):
        return None
    if not _is_private(region, pv, frozen) or region.issuperset(pv.all_input_nodes):
        return None
    last = [count - 1, count - 2] if on_the_right else [count - 2, count - 1]
    frame = (*_leading(pv, pv.args[not on_the_right]), *((axis,) for axis in last))  # type: ignore[arg-type]
    try:
        rebuilt = _Reorienter(region).rebuilt(pv, frame)
    except _CannotReorient:
        return None
    return pv, _restore_axes(rebuilt, pv, frame)


def _folded_sdpa(node: Node) -> tuple[Node, Node] | None:
    named, count, new = arguments(node), rank(node), Builder(node)
    if named["dropout_p"] or named["enable_gqa"] or shape(named["query"])[:-1] != shape(node)[:-1]:
        return None
    frame = (*_leading(node, named["key"]), (count - 2,), (count - 1,))
    views = {side: _view(new, side, node, frame) for side in node.all_input_nodes if is_tensor(side)}
    sizes = [*value(views[named["query"]]).shape[:-1], value(node).shape[-1]]
    return node, _restore_axes(new.again(node, views, traced=new.empty_like(node, sizes)), node, frame)


def _leading(result: Node, values: Node) -> Frame:
    """Returns how to fold the leading axes into batch and heads. If the values are grouped, two axes form the heads."""
    axes = tuple(range(rank(result) - 2))
    if len(axes) <= 2:
        return tuple((axis,) for axis in axes)
    is_grouped = (1, *shape(values))[-3] != shape(result)[-3] or is_op(values, aten.expand)
    return axes[: -1 - is_grouped], axes[-1 - is_grouped :]


def _restore_axes(rebuilt: Node, old: Node, frame: Frame) -> Node:
    new = Builder(old)
    for place, axes in reversed(list(enumerate(frame))):
        if len(axes) > 1:
            rebuilt = new.call(aten.unflatten.int, rebuilt, place, [new.size_of(old, axis) for axis in axes])
    return new.with_strides_of(new.permute(rebuilt, inverse([axis for axes in frame for axis in axes])), old)


def _is_private(region: set[Node], root: Node, frozen: Container[Node]) -> bool:
    return all(node not in frozen and (node is root or region.issuperset(node.users)) for node in region)


class _Reorienter:
    """Rebuilds each node of a region, next to the original, with its axes laid out as a given `Frame`."""

    def __init__(self, region: set[Node], ready: Mapping[Node, Node] | None = None) -> None:
        self.region, self.ready = region, ready or {}
        self.rebuilt = functools.cache(self._rebuild)

    def _rebuild(self, node: Node, frame: Frame) -> Node:
        new, old_axes = Builder(node), [axis for axes in frame for axis in axes]
        if is_op(node, aten.permute):
            order = arguments(node)["dims"]
            return self._input(node, first_input(node), tuple(tuple(order[axis] for axis in axes) for axes in frame))
        if is_op(node, aten.unsqueeze):
            gone = arguments(node)["dim"] % rank(node)
            frame = tuple(tuple(axis - (axis > gone) for axis in axes if axis != gone) for axes in frame)
            return self._input(node, first_input(node), frame)
        if node.target is aten.squeeze.dim and rank(first_input(node)) > rank(node):
            gone = arguments(node)["dim"] % (rank(node) + 1)
            frame = tuple(tuple(axis + (axis >= gone) for axis in axes) for axes in frame)
            if () in frame:
                place = len(frame) - 1 - frame[::-1].index(())
                frame = (*frame[:place], (gone,), *frame[place + 1 :])
            return self._input(node, first_input(node), frame)
        if is_getitem(node) and (peak := first_input(node)).target is aten.max.dim and _is_along_last(peak, frame):
            rebuilt = Builder(peak).call(aten.max.dim, self._input(peak, first_input(peak), frame), -1, True)
            return new.call(operator.getitem, rebuilt, node.args[1])
        if len(old_axes) != rank(node) or any(rank(s) != rank(node) for s in node.all_input_nodes if s in self.region):
            raise _CannotReorient
        if is_op(node, aten.clone, aten.contiguous):
            return self._input(node, first_input(node), frame)
        if is_op(node, aten.matmul):
            return self._product(node, frame)
        tensors = {side: self._input(node, side, frame) for side in node.all_input_nodes if shape(side)}
        if is_pointwise(node) or is_op(node, aten.detach, aten.nan_to_num):
            return new.again(node, tensors)
        if is_op(node, *_ALONG_AN_AXIS) and _is_along_last(node, frame):
            return new.again(node, tensors, dim=-1 if isinstance(arguments(node)["dim"], int) else [-1])
        raise _CannotReorient

    def _input(self, reader: Node, node: Node, frame: Frame) -> Node:
        if node in self.region:
            return self.rebuilt(node, frame)
        return self.ready.get(node) or _view(Builder(reader), node, reader, frame)

    def _product(self, node: Node, frame: Frame) -> Node:
        count, (*leading, rows, columns) = rank(node), frame
        if sorted([rows, columns]) != [(count - 2,), (count - 1,)]:
            raise _CannotReorient
        sides = list(arguments(node).values())[:: 1 if rows < columns else -1]
        left, right = (self._input(node, side, frame) for side in sides)
        batch = [math.prod(value(node).shape[axis] for axis in axes) for axes in leading]
        sizes = [*batch, value(left).shape[-2], value(right).shape[-1]]
        new = Builder(node)
        return new.call(aten.matmul.default, left, right, traced=new.empty_like(node, sizes))


def _is_along_last(node: Node, frame: Frame) -> bool:
    """Returns whether the axis of a reduction comes last in `frame`."""
    return reduced_axes(node) == [*frame[-1]]


def _view(new: Builder, node: Node, reader: Node, frame: Frame) -> Node:
    """Returns `node`, which broadcasts against `reader`, with its axes laid out as the reader's new `frame`."""
    old_axes = [axis for axes in frame for axis in axes]
    node = new.permute(new.padded(node, rank(reader)), old_axes)
    for place, axes in enumerate(frame):
        sizes, full = shape(node)[place : place + len(axes)], tuple(shape(reader)[axis] for axis in axes)
        if len(axes) > 1 and sizes != full and set(sizes) != {1}:
            if sizes[-1] == 1:  # use GQA's usual unsqueeze and expand, which the kernel does without a copy
                last = place + len(axes) - 1
                node = new.call(aten.unsqueeze.default, new.call(aten.squeeze.dim, node, last), last)
            wanted = [*[-1] * place, *(new.size_of(reader, axis) for axis in axes)]
            node = new.call(aten.expand.default, node, wanted + [-1] * (rank(node) - len(wanted)))
        node = new.flatten(node, place, len(axes)) if axes else new.call(aten.unsqueeze.default, node, place)
    return node
