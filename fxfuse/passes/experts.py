"""Rewrites each spelling of routed experts as calls of `ROUTED`, which take in the steps around their products."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import Any, cast

import torch
from torch.fx import Graph, Node

from fxfuse.ir.routed import ROUTED
from fxfuse.passes.edit import Builder, erase_with_inputs, remove_dead
from fxfuse.passes.spellings.quantised import rows_of
from fxfuse.patterns.dense_experts import DenseExperts, as_dense_experts
from fxfuse.patterns.effects import mark_written, written_nodes
from fxfuse.patterns.experts import (
    Routed,
    Selected,
    as_routed,
    as_selected,
    before_reshapes,
    is_below,
    is_grouped_product,
    multiplies_by_experts,
    selected_rows,
    selects_weights,
)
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
    only_user,
    rank,
    shape,
    value,
    why_unsupported,
)
from fxfuse.patterns.pointwise import is_pointwise, reduced_axes
from fxfuse.patterns.sorting import Role, Sorting, find_sorting


def specialise_top_k(graph: Graph) -> None:
    """Guards on the number of experts that each token has. It is an input of the graph if a list held it."""
    counts = []
    for top in graph.find_nodes(op="call_function", target=aten.topk.default):
        scores, count, axis, *_ = arguments(top).values()
        if isinstance(count, Node) and rank(scores) and isinstance(shape(scores)[axis], int):
            counts.append(count)
    if counts and any(map(multiplies_by_experts, graph.nodes)):
        for count in counts:
            int(value(count))


def route_experts(graph: Graph) -> None:
    matmuls = graph.find_nodes(op="call_function", target=aten.matmul.default)
    if (selected := list(filter(selects_weights, matmuls))) or any(map(_is_routed, graph.nodes)):
        _route(graph, selected)
    sums = [node for node in graph.nodes if is_op(node, aten.sum)]
    sums = [node for node in sums if is_op(before_reshapes(first_input(node)), aten.matmul)]
    frozen = written_nodes(graph) if sums else set()
    for dense in filter(None, (as_dense_experts(node, frozen) for node in sums)):
        _from_dense(dense, frozen)


def _is_routed(node: Node) -> bool:
    return node.target is ROUTED or is_grouped_product(node)


def _route(graph: Graph, matmuls: list[Node]) -> None:
    """`frozen` gains the nodes that replace its members, since each rewrite may feed the next."""
    sorts, frozen = [node for node in graph.nodes if is_op(node, aten.sort)], mark_written(graph)
    for sorting in filter(None, (find_sorting(sort, frozen) for sort in sorts)):
        _unsort(sorting, frozen)
    frozen = mark_written(graph) if sorts else frozen
    for node in list(graph.nodes):
        _drop_range_check(node, frozen)
    for found in filter(None, (as_selected(matmul, frozen) for matmul in matmuls)):
        _from_selected_weights(found, frozen)
    for take_in in (_take_repeats, _take_bias, _take_weighted_sum, _take_slices):
        for node in graph.find_nodes(op="call_function", target=ROUTED):
            if frozen.isdisjoint([node, *node.all_input_nodes]):  # since the call may move
                take_in(as_routed(node), frozen)


def _put(routed: Routed, old: Node) -> Node:
    """Adds the call before `old`, and returns it. Its autocast state and its module are those of `routed.root`."""
    args = routed.x, routed.ids, routed.weight, routed.bias, routed.gates, routed.repeats, routed.dtype
    return Builder(old, origin=routed.root).call(ROUTED, *args)


def _redirect(old: Node, new: Node, frozen: set[Node]) -> None:
    """Lets the users of `old` read `new`. Any write to the one now goes to the other."""
    new = Builder(old).with_strides_of(new, old)
    old.replace_all_uses_with(new)
    if old in frozen:
        frozen.add(new)


def _replace(old: Node, new: Node, frozen: set[Node]) -> None:
    _redirect(old, new, frozen)
    erase_with_inputs(old)


def _put_product(product: Node, x: Node, ids: Node, weight: Node) -> Node:
    """Adds a call that computes only `product`, with one row of `x` and one id for each pair."""
    pairs = Builder(product).call(aten.unsqueeze.default, ids, 1)
    return _put(Routed(product, x, weight, ids=pairs, gates=None, repeats=False, dtype=dtype(product)), product)


def _unsort(sorting: Sorting, frozen: set[Node]) -> None:
    """Lets the steps between the sort and its inverse run on the rows as they come."""
    is_copied = len(sorting.having(Role.RESTORED)) > 1  # or two results could become one tensor
    for node, role in sorting.roles.items():
        new = Builder(node)
        if role is Role.IDS and is_getitem(node):
            node.replace_all_uses_with(sorting.ids)
        elif role is Role.GATHERED:
            table, index = node.all_input_nodes
            is_repeated = sorting.role(index) is Role.TOKENS
            rows = new.call(aten.repeat_interleave.self_int, table, index.args[1], 0) if is_repeated else table
            _redirect(node, rows, frozen)
        elif role is Role.PRODUCT:
            x, weight, *_ = arguments(node).values()
            _redirect(node, _put_product(node, x, sorting.ids, new.swap_last_axes(weight)), frozen)
        elif role is Role.RESTORED:
            rows = arguments(node)["source" if is_op(node, aten.index_copy_) else "self"]
            _redirect(node, new.copy_like(rows, node) if is_copied else rows, frozen)
    for node in reversed(sorting.roles):
        if not node.users:
            node.graph.erase_node(node)
    remove_dead(sorting.ids.graph)


def _drop_range_check(node: Node, frozen: set[Node]) -> None:
    """Removes a clamp of ids that are in range anyway, or the masking of rows whose ids are out of it."""
    if not is_op(node, aten.clamp, aten.masked_fill) or node in frozen or (source := first_input(node)) in frozen:
        return
    if is_op(node, aten.clamp):
        _, low, high = arguments(node).values()
        is_idle = low in (None, 0) and isinstance(high, int) and is_below(source, high + 1)
    else:
        mask = before_reshapes(arguments(node)["mask"])
        is_idle = mask.target is aten.ge.Scalar and mask not in frozen and is_below(*mask.args)  # type: ignore[arg-type]
    if is_idle and not is_returned(node) and (dtype(source), shape(source)) == (dtype(node), shape(node)):
        _replace(node, source, frozen)


def _from_selected_weights(found: Selected, frozen: set[Node]) -> None:
    product, new, (weight, ids) = found.product, Builder(found.product), found.selection.all_input_nodes
    if not is_below(ids, count := shape(weight)[0]):  # these wrap around, or raise, as the weights' selection would
        every = new.call(aten.arange.default, count, device=value(ids).device)
        is_index = is_op(found.selection, aten.index)
        ids = new.call(found.selection.target, every, *([[ids]] if is_index else [0, ids]))
    x = found.rows if rank(found.rows) == 2 else new.call(aten.squeeze.dim, found.rows, found.axis)
    if found.rows in frozen:
        frozen.add(x)
    rows = _put_product(product, x, ids, new.swap_last_axes(weight) if found.transposed else weight)
    _replace(found.root, rows if rank(found.root) == 2 else new.call(aten.unsqueeze.default, rows, found.axis), frozen)


def _from_dense(found: DenseExperts, frozen: set[Node]) -> None:
    """Scales the products in place of the input, which saves a launch, unless an unscaled one could overflow."""
    new, (_, _, ids, scores) = Builder(found.root, origin=found.up), arguments(found.scatter).values()
    chosen = {found.scatter: scores}
    for node in found.gating:
        chosen[node] = Builder(found.root, origin=node).again(node, chosen)
    scales = new.call(aten.reshape.default, [*chosen.values()][-1], [-1, 1])
    up, down = (new.swap_last_axes(arguments(each)["other"]) for each in (found.up, found.down))
    routed = Routed(found.up, found.x, up, ids=ids, gates=None, repeats=True, dtype=dtype(found.up))
    if routed.dtype == torch.float16:
        rows = new.call(aten.repeat_interleave.self_int, found.x, shape(ids)[1], 0)
        routed = replace(routed, x=new.call(aten.mul.Tensor, rows, scales), repeats=False)
    for half in found.halves:
        product = _put(replace(routed, weight=new.call(aten.slice.Tensor, up, 1, *_bounds(half))), found.root)
        chosen[half] = new.call(aten.mul.Tensor, product, scales) if routed.repeats else product
    for node in found.activation:
        chosen[node] = new.again(node, chosen)
    ones = new.call(aten.ones_like.default, scores, dtype=routed.dtype) if shape(ids)[1] > 1 else None
    total = replace(routed, root=found.down, x=chosen[found.activation[-1]], weight=down, gates=ones, repeats=False)
    _replace(found.root, _put(total, found.root), frozen)


def _in_pairs(tensor: Node, choices: int, place: Node, frozen: Container[Node]) -> Node:
    """Returns the ids or the gates as [tokens, choices]. That is how they usually began."""
    source = before_reshapes(tensor)
    if rank(source) == 2 and shape(source)[1] == choices and source not in frozen:
        return source
    return Builder(place).call(aten.reshape.default, tensor, [-1, choices])


def _take_repeats(routed: Routed, frozen: set[Node]) -> None:
    x = first_input(routed.x) if is_cast(routed.x) and dtype(routed.x) == routed.dtype else routed.x
    if x.target is not aten.repeat_interleave.self_int or any(each in frozen for each in (x, first_input(x))):
        return
    tokens, choices, axis, _ = arguments(x).values()
    if isinstance(choices, int) and choices and axis in (0, -2) and not why_unsupported(tokens):
        ids = _in_pairs(routed.ids, choices, routed.root, frozen)
        _replace(routed.root, _put(replace(routed, x=tokens, ids=ids, repeats=True), routed.root), frozen)


def _take_bias(routed: Routed, frozen: set[Node]) -> None:
    total = only_user(routed.root)
    if total is None or total.target is not aten.add.Tensor or arguments(total)["alpha"] != 1:
        return
    for side in total.all_input_nodes:
        if not selected_rows(side) or side in frozen or first_input(side) in frozen:
            continue
        table, ids = side.all_input_nodes
        is_own = before_reshapes(ids) is before_reshapes(routed.ids) and is_below(ids, shape(table)[0])
        if is_own and shape(table) == shape(routed.weight)[:2] and dtype(table) == dtype(total) == routed.dtype:
            _replace(total, _put(replace(routed, bias=table), total), frozen)


def _take_weighted_sum(routed: Routed, frozen: set[Node]) -> None:
    node, gates, width = routed.root, None, shape(routed.root)[-1]
    while (user := only_user(node)) is not None and user not in frozen and is_tensor(user):
        others = [side for side in user.all_input_nodes if side is not node and is_tensor(side)]
        if user.target is aten.mul.Tensor and gates is None and [*map(shape, others)] == [(*shape(node)[:-1], 1)]:
            (gates,) = others
        elif not is_op(user, *RESHAPES) or shape(user)[-1:] != (width,) or dtype(user) != dtype(node):
            break
        node = user
    if not is_op(user, aten.sum) or gates is None or rank(node) != 3 or reduced_axes(user) != [1] or rank(user) != 2:
        return
    choices = shape(node)[1]
    if gates in frozen or user in frozen or why_unsupported(gates):
        return
    if not isinstance(choices, int) or (routed.repeats and choices != shape(routed.ids)[1]):
        return
    if arguments(user)["dtype"] not in (None, dtype(node)):
        return
    ids, gates = (_in_pairs(each, choices, user, frozen) for each in (routed.ids, gates))
    total = _put(replace(routed, ids=ids, gates=gates), user)
    if dtype(total) != dtype(user):
        total = Builder(user).call(aten.to.dtype, total, dtype(user))
    _replace(user, total, frozen)


def _bounds(piece: Node) -> tuple[int, int]:
    """Returns the columns of one result of a split."""
    index, widths = cast(int, piece.args[1]), [int(each.shape[-1]) for each in value(first_input(piece))]
    return sum(widths[:index]), sum(widths[: index + 1])


def _take_slices(routed: Routed, frozen: set[Node]) -> None:
    """Rewrites two slices of a product's columns, such as gate and up, as products with slices of the weights."""
    pieces, split = dict[Node, Any](), only_user(routed.root)
    if is_op(split, aten.chunk, aten.split, aten.split_with_sizes) and arguments(split)["dim"] % 2:
        pieces = {user: _bounds(user) for user in split.users}
    elif all(is_op(user, aten.slice) and arguments(user)["dim"] % 2 for user in routed.root.users):
        pieces = {user: tuple(arguments(user).values())[2:] for user in routed.root.users}
    if len(pieces) != 2 or not all(isinstance(shape(piece)[1], int) and shape(piece)[1] for piece in pieces):
        return
    if not all(is_pointwise(user) for piece in pieces for user in piece.users):
        return
    new = Builder(routed.root)
    weights = [rows_of(routed.weight, bounds, new) for bounds in pieces.values()]
    if not all(weights):
        return
    for (piece, bounds), weight in zip(pieces.items(), filter(None, weights), strict=True):
        bias = routed.bias and new.call(aten.slice.Tensor, routed.bias, 1, *bounds)
        piece.replace_all_uses_with(_put(replace(routed, weight=weight, bias=bias), routed.root))
    for piece in pieces:
        erase_with_inputs(piece)
