"""Drops the logits that a graph returns beside their loss, or says what dropping them would save."""

from __future__ import annotations

from collections.abc import Sequence

from rich import filesize
from torch.fx import Graph, Node, map_arg

from fxfuse.passes.group import Group, Part
from fxfuse.patterns.loss import CrossEntropy
from fxfuse.patterns.nodes import first_input, is_cast, shape, value
from fxfuse.private import hint


def drop_logits(graph: Graph, groups: Sequence[Group]) -> None:
    """Makes the graph return None for the results of each head with a loss, unless it reads one of them itself."""
    heads = [part for each in groups for part in each.parts if part.loss]
    dropped = {node for part in heads if _are_only_returned(part) for node in _results(part)}
    output = graph.output_node()
    output.args = map_arg(output.args, lambda node: None if node in dropped else node)


def describe_loss(loss: CrossEntropy, head: Part) -> str:
    name = f"cross-entropy of {shape(loss.logits)[-1]:,} classes, with its head"
    if not (results := _results(head)):
        return f"{name}; no logits are kept"
    if not _are_only_returned(head):
        return f"{name}; the logits are kept, since another op reads them"
    size = sum(hint(value(node).numel()) * value(node).element_size() for node in results)
    return f"{name}; keep_logits=False would save the {filesize.decimal(size)} of the returned logits"


def _results(head: Part) -> list[Node]:
    assert head.loss is not None
    return [node for node in head.nodes - head.loss.nodes if not head.nodes.issuperset(node.users)]


def _are_only_returned(head: Part) -> bool:
    """Returns whether each result is the logits, a step towards them or a cast of either, which no other op reads."""
    assert head.loss is not None
    logits = {head.loss.logits}
    for node in sorted(head.nodes, reverse=True):
        logits.update(node.all_input_nodes if node in logits else ())
    return all(
        (node in logits or (is_cast(node) and first_input(node) in logits))
        and all(user in head.nodes or user.op == "output" for user in node.users)
        for node in _results(head)
    )
