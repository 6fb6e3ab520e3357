"""Explains why ops that no pattern matched are left to PyTorch: elementwise ops and rotary embeddings."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence

import networkx as nx
import torch
from torch.fx import Graph, Node

from fxfuse.passes.group import WITH_EPILOGUE, Group
from fxfuse.passes.recognise import Match, Recognised
from fxfuse.patterns.attention import Attention
from fxfuse.patterns.columns import is_shuffle
from fxfuse.patterns.nodes import Miss, aten, dtype, first_input, is_getitem, is_op, is_parameter, is_tensor, value
from fxfuse.patterns.norm import Norm
from fxfuse.patterns.origin import module_of
from fxfuse.patterns.pointwise import constant, is_pointwise
from fxfuse.patterns.projections import Linear
from fxfuse.private import OpOverload, schema

_UNTAGGED = (aten.glu, aten.prelu, aten.hardswish, aten.log_sigmoid)  # activations that lack torch's pointwise tag


def left_to_torch(graph: Graph, groups: Sequence[Group], found: Recognised, paths: Mapping[int, str]) -> list[Miss]:
    """Returns a miss for each connected run of unfused pointwise ops inside a layer."""
    owners = {node: part.matches[0] for each in groups for part in each.all_parts for node in part.nodes}
    missed = {miss.node: miss.rule for miss in found.misses if miss.node not in owners}
    free = [node for node in graph.nodes if node not in owners and node not in missed and node not in found.reserved]
    misses = []
    activations = _activations(graph, {*owners, *missed})
    inputs = {_before_moves(match.x) for match in found.rules if isinstance(match, Linear | Norm)}
    # Skip the ops that only compute a mask, a rotary table or a weight.
    steps = [node for node in free if (node in activations or node in inputs) and (_is_step(node) or is_shuffle(node))]
    for run in _runs(steps):
        arithmetic = list(filter(_is_step, run))
        if not arithmetic or not any(name.isdigit() for name in module_of(arithmetic[0], paths).split(".")):
            continue
        readers = [reader for node in run for reader in _readers(node) if reader not in run]
        if _rotates(run, activations):
            misses.append(Miss(arithmetic[-1], "rotary", _why_not_rotary(readers, owners), "declined"))
        elif not any(missed.get(reader) in ("attention", "norm") for reader in readers):  # else that miss covers it
            misses.append(Miss(arithmetic[0], "elementwise", _why_not_joined(run, owners, activations), "declined"))
    return misses


def _is_step(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or not is_tensor(node) or _is_move(node) or constant(node) is not None:
        return False
    is_elementwise = torch.Tag.pointwise in node.target.tags or is_pointwise(node) or is_op(node, *_UNTAGGED)
    return is_elementwise and (dtype(node).is_floating_point or dtype(node).is_complex)


def _is_move(node: Node) -> bool:
    """Returns whether the node is a view, a copy or a cast."""
    if is_getitem(node):
        return _is_move(first_input(node))
    if not isinstance(node.target, OpOverload) or schema(node.target).is_mutable:
        return False
    return is_op(node, aten.clone) or any(result.alias_info for result in schema(node.target).returns)


def _before_moves(node: Node) -> Node:
    while _is_move(node):
        node = first_input(node)
    return node


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if _is_move(user) else [user]


def _activations(graph: Graph, results: set[Node]) -> set[Node]:
    """Returns `results` and all tensors that are computed from them."""
    found = set(results)
    for node in graph.nodes:
        is_size = isinstance(value(node), torch.SymInt) or constant(node) is not None
        if not is_size and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _runs(steps: Sequence[Node]) -> list[list[Node]]:
    links = nx.Graph()
    links.add_nodes_from(steps)
    links.add_edges_from((node, reader) for node in steps for reader in _readers(node) if reader in links)
    position = {node: index for index, node in enumerate(steps)}
    return [sorted(run, key=position.__getitem__) for run in nx.connected_components(links)]


def _rotates(run: Sequence[Node], activations: Container[Node]) -> bool:
    """Returns whether `run` looks rotary: a product with a complex table, or two tables and a column shuffle."""
    products = [node for node in run if is_op(node, aten.mul) and len(node.all_input_nodes) == 2]
    by_table = [n for n in products if any(s not in activations and not is_parameter(s) for s in n.all_input_nodes)]
    return any(dtype(node).is_complex for node in by_table) or (len(by_table) > 1 and any(map(is_shuffle, run)))


def _why_not_rotary(readers: Sequence[Node], owners: Mapping[Node, Match]) -> str:
    if any(isinstance(owners.get(reader), Attention) for reader in readers):
        return "one of its steps is also read elsewhere, or is not one that a kernel can take on a head"
    return "its result does not go straight to a fused attention, and only such a one takes in a rotary embedding"


def _why_not_joined(run: Sequence[Node], owners: Mapping[Node, Match], activations: Container[Node]) -> str:
    steps = list(filter(_is_step, run))
    what = ", ".join(dict.fromkeys(map(_name, steps)))
    sources = [source for source in steps[0].all_input_nodes if source in activations]
    source = next((each for each in sources if _before_moves(each) in owners), next(iter(sources), None))
    if not is_pointwise(steps[0]):
        reason = f"no kernel computes this {_name(steps[0])}"
    elif source is None:
        reason = "no kernel comes before it"
    elif (producer := _before_moves(source)) not in owners:
        reason = f"its input comes from {_name(producer)}, which is no kernel's"
    elif not isinstance(owners[producer], WITH_EPILOGUE):
        reason = "the kernel of its input has no epilogue, or is an attention whose epilogue cannot take it"
    elif source is not producer:
        reason = f"{_name(source)} comes between it and the kernel of its input"
    else:
        reason = (
            "it does not fit that kernel's epilogue: an operand has other rows or comes later, or there are too many"
        )
    return f"torch runs {what}: {reason}"


def _name(node: Node) -> str:
    target = first_input(node).target if is_getitem(node) else node.target
    return getattr(getattr(target, "overloadpacket", target), "__name__", str(target))
