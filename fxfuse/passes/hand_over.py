"""Replaces the nodes of a fusion group with one call of its fused op."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from fxfuse.codegen.snapshot import SNAPSHOT
from fxfuse.passes.edit import Builder, inverse
from fxfuse.passes.lower import Lowered
from fxfuse.patterns.nodes import arguments, aten, first_input, is_op, is_returned, is_tensor, rank, value
from fxfuse.private import OpOverload, faking, storage_of
from fxfuse.runtime.ops import Op


def hand_over(
    lowered: Lowered, call: Callable[..., list[Node]], members: set[Node], current: dict[Node, Node], *, trains: bool
) -> None:
    """Adds the call of a fused op to the graph, and redirects the users of the group's results to it.

    The old nodes stay until nothing reads them, so a failure leaves a correct graph. `call` adds the nodes that compute
    a spec from its tensors. `current` maps the results of earlier groups to their replacements, and is updated here.
    """
    last = lowered.results[0]
    while last.next in members:
        last = last.next
    new = Builder(last.next, origin=lowered.results[-1])
    order = lowered.order

    def cloned_if_written(node: Node, old: Node) -> Node:
        """Clones a tensor that is written in place, since the fused op may save it for backward when torch did not."""
        is_needed = trains and old.meta.get("is_written") and not lowered.writes
        return _for_backward(aten.clone.default, node, new) if is_needed else node

    tensors = []
    for argument in lowered.arguments:
        node = cloned_if_written(current.get(argument.node, argument.node), argument.node)
        if trains and argument.is_operand and _views_an_input(node):
            node = _snapshot(node, new)
        if not is_tensor(node):
            node = new.call(aten.scalar_tensor.default, node, dtype=torch.float32, device=value(new.origin).device)
        if argument.tail > 1 and rank(node) > 1:
            node = new.call(aten.flatten.using_ints, node, max(rank(node) - argument.tail, 0))
        axes = list(order or argument.order or ())
        if axes != sorted(axes) and rank(node) > 1:
            node = new.permute(new.padded(node, len(axes)), axes)
        if argument.heads is not None:
            node = new.call(aten.unflatten.int, node, 0, [-1, argument.heads])
        tensors.append(new.swap_last_axes(node) if argument.transposed else node)
    outputs = call(lowered.spec, tensors, new)

    replacements = {}
    for old, node in zip(lowered.results, outputs, strict=True):
        node = cloned_if_written(node, old)
        if trains and lowered.saves_result and is_returned(old):  # the caller may write to it
            node = _for_backward(SNAPSHOT, node, new)
        if lowered.folds_result:
            node = new.call(aten.flatten.using_ints, node, 0, 1)
        node = node if order is None else new.permute(node, inverse(order))
        replacements[old] = new.with_strides_of(node, old) if _is_layout_observable(old) else node
    for old, node in replacements.items():
        old.replace_all_uses_with(node, delete_user_cb=lambda user: user not in members)
    for write in lowered.writes:
        replacements[write] = first_input(write)
        write.replace_all_uses_with(first_input(write))
        write.graph.erase_node(write)
    for draw in lowered.draws:
        draw.meta["is_replaced"] = True
    current.update(replacements)


def _views_an_input(node: Node) -> bool:
    """Returns whether the tensor aliases a graph input other than a bias or a norm's weight."""
    if not is_tensor(node):
        return False
    storage = storage_of(value(node))
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
        if is_tensor(node) and storage_of(value(node)) != storage:
            return False
    if node.op != "placeholder" or not is_tensor(node):
        return False
    return not (node.meta.get("is_parameter") and rank(node) <= 1 and value(node).is_floating_point())


def _snapshot(node: Node, new: Builder) -> Node:
    """Returns a copy, shared by all layers, of an input such as a mask that the caller may refill before backward."""
    if "snapshot" not in node.meta or node.meta.get("is_written"):
        node.meta["snapshot"] = _for_backward(SNAPSHOT, node, new)
    return node.meta["snapshot"]


def _for_backward(copy: OpOverload, node: Node, new: Builder) -> Node:
    """Adds a copy of `node`, which a graph from `rewrite` skips in a call without gradients."""
    made = new.call(copy, node)
    made.meta["is_for_backward"] = True
    return made


def call_op(op: Op, tensors: Sequence[Node], new: Builder, extras: Sequence[Node] = ()) -> list[Node]:
    """Adds a call of `op` and returns its output nodes. `extras` are passed after the tensors of its spec."""
    with faking(value(new.origin)):
        traced = op.spec.allocate([value(node) for node in tensors])
    if op.spec.writes_cache:
        q, k, v, *others = tensors
        return [new.call(op.overload, q, k, v, others, traced=traced[0])]
    call = new.call(op.overload, [*tensors, *extras], traced=traced)
    return [new.call(operator.getitem, call, index) for index in range(len(traced))]


def _is_layout_observable(node: Node) -> bool:
    """Returns whether a user could observe a change in the tensor's strides, or that a copy has become a view."""
    for user in node.users:
        if is_op(user, aten.permute, aten.reshape, aten.flatten):
            shows = _is_layout_observable(user)
        elif is_op(user, aten.contiguous, aten.clone):
            shows = is_op(user, aten.clone) and arguments(user)["memory_format"] != torch.contiguous_format
        else:
            shows = not is_op(user, aten.linear)
        if shows or user.meta.get("is_written"):
            return True
    return False
