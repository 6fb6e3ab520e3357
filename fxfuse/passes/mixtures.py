"""Rearranges what comes before routed experts, so that a mixture takes few launches."""

from __future__ import annotations

from collections.abc import Container

from torch.fx import Graph, Node

from fxfuse.ir.routed import ROUTED
from fxfuse.passes.edit import Builder, erase_with_inputs
from fxfuse.patterns.effects import written_nodes
from fxfuse.patterns.experts import as_routed
from fxfuse.patterns.nodes import RESHAPES, aten, dtype, first_input, is_cast, is_op, rank, shape, value
from fxfuse.patterns.norm import Norm, find_norms
from fxfuse.patterns.pointwise import between, is_pointwise


def unflatten_inputs(graph: Graph) -> None:
    """Lets experts, and the linears beside them, read the tokens before they are flattened.

    The router's linear and a shared expert's can then share a launch, whichever view each of them read. A call only
    repeats tokens that are never written, so neither are their views.
    """
    calls = [call for call in map(as_routed, graph.find_nodes(op="call_function", target=ROUTED)) if call.repeats]
    frozen = written_nodes(graph) if calls else set()
    for tokens in dict.fromkeys(first_input(call.x) for call in calls if _flattens(call.x)):
        for view in [user for user in tokens.users if _flattens(user)]:
            _bypass(view, tokens, frozen)
            if not view.users:
                erase_with_inputs(view)


def _flattens(node: Node) -> bool:
    if not is_op(node, *RESHAPES):
        return False
    source = first_input(node)
    return rank(node) == 2 < rank(source) and (shape(node)[-1], dtype(node)) == (shape(source)[-1], dtype(source))


def _bypass(flat: Node, tokens: Node, frozen: Container[Node]) -> None:
    for user in [user for user in flat.users if user.args[0] is flat and user not in frozen]:
        new = Builder(user)
        if user.target is ROUTED:
            user.update_arg(0, tokens)
        elif is_cast(user) and all(is_op(each, aten.linear) for each in user.users):
            _bypass(user, new.again(user, {flat: tokens}), frozen)
        elif is_op(user, aten.linear) and rank(user) == 2 and user.args.count(flat) == 1:
            traced = new.empty_like(user, (*value(tokens).shape[:-1], value(user).shape[-1]))
            user.replace_all_uses_with(new.flatten(new.again(user, {flat: tokens}, traced), 0, rank(tokens) - 1))
        if not user.users:
            user.graph.erase_node(user)


def repeat_norms(graph: Graph) -> None:
    """In a decode step, gives the experts and each group of linears beside them their own copy of the norm.

    Each copy becomes a prologue, which for so few rows costs less than a launch.
    """
    calls = map(as_routed, graph.find_nodes(op="call_function", target=ROUTED))
    results = dict.fromkeys(call.x for call in calls if call.repeats and shape(call.x)[-2] == 1)
    # Untested: this only saves time.
    if not results:
        return
    position, frozen = {node: index for index, node in enumerate(graph.nodes)}, written_nodes(graph)
    norms = [norm for norm in find_norms(graph, position) if isinstance(norm, Norm)]
    for result in results:
        before = [norm for norm in norms if position[norm.root] <= position[result]]
        if not before:
            continue
        norm = max(before, key=lambda each: position[each.root])
        steps = sorted(norm.nodes | between(norm.root, result, position), key=position.__getitem__)
        is_chain = steps[-1] is result and all(node in norm.nodes or is_pointwise(node) for node in steps)
        is_private = all(user in steps for node in steps[:-1] for user in node.users)
        is_unwritten = frozen.isdisjoint(source for node in steps for source in node.all_input_nodes)
        if is_chain and is_private and is_unwritten and all(map(_takes_prologue, result.users)):
            experts = [user for user in result.users if user.target is ROUTED]
            for readers in (experts, *([user] for user in result.users if is_cast(user))):
                _copy_for(readers, steps)


def _takes_prologue(node: Node) -> bool:
    if is_cast(node):
        return all(is_op(user, aten.linear) for user in node.users)
    return node.target is ROUTED or is_op(node, aten.linear)


def _copy_for(readers: list[Node], steps: list[Node]) -> None:
    if len(readers) < len(steps[-1].users):
        copies: dict[Node, Node] = {}
        for node in steps:
            copies[node] = Builder(node).again(node, copies)
        for reader in readers:
            reader.replace_input_with(steps[-1], copies[steps[-1]])
