"""Turns each activation checkpoint back into one call. The passes see its ops inlined between two marker nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch.utils.checkpoint
from torch.fx import Graph, GraphModule, Node

from fxfuse.patterns.effects import Storages, is_foreign, written_by
from fxfuse.patterns.nodes import arguments
from fxfuse.private import tracing


def in_checkpoints(graph: Graph) -> Iterator[Node]:
    depth = 0
    for node in graph.nodes:
        depth += (node.target is tracing.enter_checkpoint) - (node.target is tracing.leave_checkpoint)
        if depth:
            yield node


def repeats_writes(graph: Graph) -> bool:
    """Returns whether a checkpoint writes to a buffer or an input, which its recomputation must then do again."""
    written = []
    for node in in_checkpoints(graph):
        # A batch norm in eval mode only reads.
        if written_by(node) and (is_foreign(node) or arguments(node).get("training", True)):
            written += written_by(node)
    return any(map(Storages(graph).is_from_outside, written))


def fold_checkpoints(gm: GraphModule) -> None:
    """Replaces each marked region with torch's higher-order checkpoint op, which AOTAutograd understands."""
    graph = gm.graph
    ends = graph.find_nodes(op="call_function", target=tracing.leave_checkpoint)
    for number, end in enumerate(ends):  # inner ones first
        steps, begin = [], end.prev
        while begin.target is not tracing.enter_checkpoint:
            steps.append(begin)
            begin = begin.prev
        inside = dict.fromkeys(step for step in reversed(steps) if step.op != "get_attr")
        body, inputs, results = _outlined(gm, inside)
        body.meta.update(begin.meta["checkpoint"])
        gm.add_submodule(name := f"checkpoint_{number}", body)
        with graph.inserting_before(end):
            call = graph.call_function(tracing.CHECKPOINT, (graph.get_attr(name), *inputs))
            call.meta["val"] = tuple(node.meta.get("val") for node in results)
            for index, node in enumerate(results):
                result = graph.call_function(operator.getitem, (call, index))
                result.meta.update(node.meta)
                node.replace_all_uses_with(result, delete_user_cb=lambda user: user not in inside)  # noqa: B023
        for node in (end, *reversed(inside), begin):
            graph.erase_node(node)
    if ends:
        for node in [node for node in graph.find_nodes(op="get_attr") if not node.users]:
            graph.erase_node(node)
        gm.recompile()


def run_eagerly(gm: GraphModule) -> Callable[..., Any]:
    """Returns `gm.forward`, with its checkpoint ops replaced by `torch.utils.checkpoint`.

    Outside AOTAutograd, torch's op recomputes nothing, or in later releases recomputes with new random numbers.
    """
    for module in gm.modules():
        if isinstance(module, GraphModule):
            calls = module.graph.find_nodes(op="call_function", target=tracing.CHECKPOINT)
            for call in calls:
                call.target, call.kwargs = _checkpoint, {}
            if calls:
                module.recompile()
    return gm.forward


def _checkpoint(body: GraphModule, *args: Any) -> Any:
    """Passes only the tensors that need gradients as arguments, since `checkpoint` refuses a write to any argument."""
    places = [place for place, each in enumerate(args) if getattr(each, "requires_grad", False)]
    others = [None if place in places else each for place, each in enumerate(args)]

    def run(*tensors: Any) -> Any:
        given = dict(zip(places, tensors, strict=True))
        return body(*(given.get(place, each) for place, each in enumerate(others)))

    return torch.utils.checkpoint.checkpoint(run, *(args[place] for place in places), use_reentrant=False)


def _outlined(gm: GraphModule, inside: dict[Node, None]) -> tuple[GraphModule, list[Node], list[Node]]:
    graph = Graph()
    read = dict.fromkeys(source for node in inside for source in node.all_input_nodes if source not in inside)
    inputs = [node for node in read if node.op != "get_attr"]
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in (*(node for node in read if node.op == "get_attr"), *inside):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    results = [node for node in inside if any(user not in inside for user in node.users)]
    graph.output(tuple(copies[node] for node in results))
    return tracing.with_attributes_of(gm, graph), inputs, results
