"""Keeps gradients out of a `no_grad` region, even if a later pass moves ops across its boundaries."""

from __future__ import annotations

from torch.fx import Graph, Node

from fxfuse.passes.edit import Builder
from fxfuse.patterns.effects import is_pure, written_by
from fxfuse.patterns.nodes import aten, dtype, first_input, is_op, is_tensor, may_return_alias
from fxfuse.private import OpOverload, without_gradients


def detach_into_no_grad(graph: Graph, *, enabled: bool) -> None:
    """Detaches the inputs of `no_grad` regions, since no pattern matches across a `detach`.

    `enabled` is the grad mode in which the graph starts.
    """
    inside = dict.fromkeys(without_gradients(graph, enabled))
    detached: dict[Node, Node] = {}
    written = set()
    for node in inside:
        if written_by(node):  # an in-place op returns its input, which may still require grad
            node.meta["stays_in_place"] = True
            written.add(node)
        elif is_pure(node) and is_tensor(node):
            for source in filter(is_tensor, node.all_input_nodes):
                if (source not in inside or source in written) and dtype(source).is_floating_point:
                    if source not in detached:
                        detached[source] = Builder(node).call(aten.detach.default, source)
                        detached[source].meta["enters_no_grad"] = True
                    node.replace_input_with(source, detached[source])


def reattach_views(graph: Graph, *, enabled: bool) -> None:
    """Undoes the detach before a view that is still under `no_grad`. Such a view has its base's `requires_grad`."""
    for node in without_gradients(graph, enabled):
        if isinstance(node.target, OpOverload) and may_return_alias(node) and not is_op(node, aten.detach):
            for source in (source for source in node.all_input_nodes if source.meta.get("enters_no_grad")):
                node.replace_input_with(source, first_input(source))
