"""Rewrites equivalent ops into one form, so that each pattern is written once. Skipping a step only loses matches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fxfuse.passes.axes import reorient
from fxfuse.passes.dropout import decompose_dropouts
from fxfuse.passes.edit import Builder, erase_with_inputs, has_strides_of, remove_dead
from fxfuse.passes.experts import route_experts, specialise_top_k
from fxfuse.passes.gates import hoist_gates
from fxfuse.passes.mixtures import repeat_norms, unflatten_inputs
from fxfuse.passes.modes import detach_into_no_grad
from fxfuse.passes.moves import bypass_views
from fxfuse.passes.native import decompose_native_ops, zero_padding
from fxfuse.passes.slices import join_assigned_slices
from fxfuse.passes.spellings import RESPELLINGS
from fxfuse.passes.spellings.elementary import SYNONYMS
from fxfuse.patterns.effects import Storages, changes_shape, is_pure, mark_written, written_by, written_nodes
from fxfuse.patterns.formulas import POINTWISE
from fxfuse.patterns.nodes import (
    agree,
    arguments,
    aten,
    dtype,
    first_input,
    is_op,
    is_tensor,
    layout,
    may_return_alias,
    rank,
    shape,
    sizes,
    value,
)
from fxfuse.private import ASSERT_METADATA, OpOverload, formula, storage_of, under_autocast

_VIEWS = (aten.alias, aten.view, aten.reshape, aten.slice, aten.expand, aten.permute, aten.flatten, aten.squeeze)
_CONVERSIONS = (aten.to, aten.type_as, aten.contiguous)
_DROPOUTS = (aten.dropout, aten.dropout_, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)


def canonicalise(
    graph: Graph, model: torch.nn.Module | None = None, grad_mode: bool | None = None, *, routes: bool = True
) -> None:
    """Runs all the steps in place. `grad_mode` is the graph's initial grad mode, or None if it needs no gradients."""
    for device_type in ("cpu", "cuda"):
        for node in under_autocast(graph, device_type):
            node.meta["under_autocast"] = True
    zero_padding(graph, model)
    decompose_native_ops(graph)
    specialise_top_k(graph)
    detach_sizes(graph)
    remove_no_ops(graph)
    if grad_mode is not None:
        detach_into_no_grad(graph, enabled=grad_mode)
    respell_assignments(graph)
    make_functional(graph)
    join_assigned_slices(graph)
    decompose_dropouts(graph)
    respell(graph)
    if routes:
        route_experts(graph)
        unflatten_inputs(graph)
    if reorient(graph, written_nodes(graph)):
        respell(graph)
    hoist_gates(graph, frozen := written_nodes(graph))
    bypass_views(graph, frozen)
    remove_dead(graph)
    if grad_mode is None:
        repeat_norms(graph)
    expose_mask_casts(graph)
    mark_written(graph)


def detach_sizes(graph: Graph) -> None:
    """Removes size queries and dtype assertions from intermediates, so that those need not be stored."""
    first_with: dict[Any, tuple[Node, int]] = {}
    sizes_last = not any(map(changes_shape, graph.nodes))
    for node in graph.nodes:
        if is_op(node, ASSERT_METADATA):  # the trace has checked it
            graph.erase_node(node)
        elif is_tensor(node) and not node.meta.get("is_parameter"):
            for axis, size in enumerate(shape(node)):
                first_with.setdefault(size, (node, axis))
        elif isinstance(value(node), torch.SymInt | torch.SymFloat):
            size = formula(value(node))
            if isinstance(size, int | float):
                for user in list(node.users):
                    user.args, user.kwargs = map_arg((user.args, user.kwargs), _substitution(node, size))
            elif node.target is aten.sym_size.int and size in first_with and sizes_last:
                node.args = first_with[size]
    remove_dead(graph)


def remove_no_ops(graph: Graph) -> None:
    reshaped: set[Node] = set()
    if reshapes := list(filter(changes_shape, graph.nodes)):
        storages = Storages(graph)
        changed = set(map(storages.of, reshapes))
        reshaped = {node for node in graph.nodes if storages.of(node) in changed}
    for node in reversed(graph.nodes):
        # A returned view is a tensor of its own, with its own hooks and `grad_fn`.
        is_returned_view = is_op(node, *_VIEWS) and any(user.op == "output" for user in node.users)
        if _is_no_op(node) and node not in reshaped and not is_returned_view:
            node.replace_all_uses_with(first_input(node))
            graph.erase_node(node)


def make_functional(graph: Graph) -> None:
    """Rewrites `x += y` as `x + y` if x is an intermediate, and no earlier alias of it is read afterwards."""
    # Untested: this only saves time.
    if not any(map(_out_of_place_op, graph.nodes)):
        return
    storages = Storages(graph)
    position = {node: index for index, node in enumerate(graph.nodes)}
    read_until: dict[Hashable, int] = defaultdict(int)
    for node in position:
        storage, last_use = storages.of(node), max((position[user] for user in node.users), default=0)
        twin = _out_of_place_op(node)
        if twin is not None and not storages.is_from_outside(node) and read_until[storage] <= position[node]:
            result = Builder(node).call(twin, *node.args, **node.kwargs)
            if dtype(result) == dtype(node):
                laid_out = Builder(node).with_strides_of(result, node)
                if has_strides_of(laid_out, node):
                    node.replace_all_uses_with(laid_out)
                    graph.erase_node(node)
        read_until[storage] = max(read_until[storage], last_use)
    remove_dead(graph)


def respell_assignments(graph: Graph) -> None:
    """Rewrites `cache[:, :, positions] = new` as `index_copy_`, and makes later reads of the cache use its result."""
    storages, position = Storages(graph), {node: index for index, node in enumerate(graph.nodes)}
    wrapped: dict[Node, tuple[Any, Node]] = {}  # positions -> (cache length, positions with negatives wrapped)
    for node in graph.find_nodes(op="call_function", target=aten.index_put_.default):
        cache, (*whole, positions), source, accumulates = arguments(node).values()
        if not accumulates and not any(whole) and dtype(positions) == torch.bool:
            _respell_masking(node, len(whole))
            _read_result(node, position)
            continue
        if accumulates or any(whole) or dtype(positions) not in (torch.int64, torch.int32):
            continue
        axis, full = len(whole), sizes(cache)
        if rank(positions) != 1 or not agree(sizes(source), (*full[:axis], *sizes(positions), *full[axis + 1 :])):
            continue
        if len({value(each).device for each in (cache, positions, source)}) > 1:
            continue
        if positions not in wrapped or storages.is_written(positions) or not agree(wrapped[positions][0], [full[axis]]):
            new = Builder(node)
            index = new.call(aten.to.dtype, positions, torch.int64)
            from_end = new.call(aten.add.Tensor, index, new.size_of(cache, axis))
            index = new.call(aten.where.self, new.call(aten.lt.Scalar, index, 0), from_end, index)
            wrapped[positions] = [full[axis]], index
        node.target, node.args, node.kwargs = aten.index_copy_.default, (cache, axis, wrapped[positions][1], source), {}
        _read_result(node, position)


def _read_result(write: Node, position: Mapping[Node, int]) -> None:
    target = first_input(write)
    for user in [user for user in target.users if position.get(user, -1) > position[write]]:
        user.replace_input_with(target, write)


def _respell_masking(node: Node, axis: int) -> None:
    """Rewrites `scores[:, mask] = number` as `masked_fill_`."""
    scores, (*_, mask), fill, _ = arguments(node).values()
    if rank(fill) or dtype(fill) != dtype(scores) or value(mask).device != value(scores).device:
        return
    for _ in range(rank(scores) - axis - rank(mask)):
        mask = Builder(node).call(aten.unsqueeze.default, mask, -1)
    node.target, node.args, node.kwargs = aten.masked_fill_.Tensor, (scores, mask, fill), {}


def respell(graph: Graph) -> None:
    frozen, waiting = written_nodes(graph), list(reversed(graph.nodes))
    while waiting:
        node = waiting.pop()
        # Untested: this only saves time, since what a rule makes of an unused node is removed again.
        if not node.users:
            continue
        if not isinstance(node.target, OpOverload) or not is_pure(node):
            continue
        before, rules = node.prev, RESPELLINGS.get(node.target.overloadpacket, ())
        replacement = next(filter(None, (rule(node, Builder(node), frozen) for rule in rules)), None)
        if replacement is None:
            continue
        added, latest = [], node
        while (latest := latest.prev) is not before:
            added.append(latest)
        frozen.update(each for each in added if not frozen.isdisjoint(each.all_input_nodes) and may_return_alias(each))
        frozen.update([replacement, *added] if node in frozen else [])
        node.replace_all_uses_with(replacement)
        erase_with_inputs(node)
        waiting += added
    remove_dead(graph)


def expose_mask_casts(graph: Graph) -> None:
    """Makes autocast's implicit cast of an SDPA mask explicit, because it can turn the fp32 minimum into -inf."""
    for device_type in ("cpu", "cuda"):
        for node in under_autocast(graph, device_type):
            if is_op(node, aten.scaled_dot_product_attention) and value(node).device.type == device_type:
                named = arguments(node)
                mask = named["attn_mask"]
                if mask is not None and dtype(mask) not in (torch.bool, dtype(node)):
                    named["attn_mask"] = Builder(node).call(aten.to.dtype, mask, dtype(node))
                    node.args, node.kwargs = tuple(map(named.pop, ("query", "key", "value"))), named


def _substitution(old: Node, new: Any) -> Any:
    return lambda node: new if node is old else node


def _is_no_op(node: Node) -> bool:
    if is_op(node, *_DROPOUTS):
        return not arguments(node)["train"] or arguments(node)["p"] == 0
    if is_op(node, aten.detach_):  # the trace of `torch.tensor(...)` ends with this op
        return is_op(first_input(node), aten.lift_fresh_copy)
    if not is_op(node, *_VIEWS, *_CONVERSIONS):
        return False
    before, after = value(first_input(node)), value(node)
    same_elements = (before.dtype, shape(first_input(node)), layout(before)) == (
        after.dtype,
        shape(node),
        layout(after),
    )
    same_place = storage_of(before) == storage_of(after) and before.device == after.device
    return same_elements and same_place


def _out_of_place_op(node: Node) -> Any:
    if not written_by(node) or node.meta.get("stays_in_place") or not isinstance(node.target, OpOverload):
        return None
    if node.target is aten.pow_.Scalar:  # `pow.Scalar` raises a number to a tensor
        return aten.pow.Tensor_Scalar
    name, _, overload = node.target.name().removeprefix("aten::").partition(".")  # type: ignore[union-attr]
    packet = getattr(aten, name[:-1], None) if name.endswith("_") and node.target.namespace == "aten" else None  # type: ignore[union-attr]
    is_fusible = SYNONYMS.get(packet, packet) in POINTWISE or packet in (aten.dropout, aten.scatter)
    return getattr(packet, overload or "default", None) if is_fusible else None
