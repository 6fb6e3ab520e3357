"""Uses the fusion patterns to find the last linear of each attention and MLP in a trace, and its KV caches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from fxfuse import private
from fxfuse.passes.canonicalise import canonicalise
from fxfuse.patterns.attention import Attention, find_attention
from fxfuse.patterns.mlp import find_mlp_linears
from fxfuse.patterns.nodes import (
    Miss,
    arguments,
    aten,
    dtype,
    first_input,
    is_op,
    is_parameter,
    is_tensor,
    rank,
    shape,
    value,
)
from fxfuse.patterns.norm import Norm, find_norms
from fxfuse.patterns.pointwise import is_pointwise
from fxfuse.patterns.projections import Linear, find_linears
from fxfuse.sharding.rules import is_move
from fxfuse.sharding.trace import Trace

_JOINS = (aten.cat, aten.index_copy_, aten.index_copy, aten.index_put_, aten.slice_scatter, aten.select_scatter)


@dataclass(frozen=True)
class Ending:
    """Describes the block that a linear ends: its `kind` and, for an attention, its numbers of query and KV heads."""

    kind: str
    heads: int = 0
    kv_heads: int = 0
    kv_bytes: int = 0  # of one head's key and value


@dataclass
class Found:
    endings: dict[str, Ending] = field(default_factory=dict)  # by the name of the weight
    stacks: list[str] = field(default_factory=list)  # weights that hold several matrices, as of experts
    caches: set[Node] = field(default_factory=set)  # the inputs and outputs that may hold only a rank's own heads


def find_blocks(trace: Trace) -> Found:
    graph, originals = _canonical(trace)
    position = {node: index for index, node in enumerate(graph.nodes)}
    attentions = [match for match in find_attention(graph, position) if isinstance(match, Attention)]
    in_norms = {node for match in find_norms(graph, position) if isinstance(match, Norm) for node in match.nodes}
    taken = {node for match in attentions for node in match.nodes}
    products = list(find_linears(graph, taken))
    linears = {match.root: match for match in products if isinstance(match, Linear)}
    in_mlps = find_mlp_linears(list(linears.values()), in_norms)

    def passes(node: Node) -> bool:
        return is_tensor(node) and node not in in_norms and (is_move(node) or is_pointwise(node))

    found = Found(caches=set(trace.graph.output_node().meta["cached"]))
    factors = [source for miss in products if isinstance(miss, Miss) for source in miss.node.all_input_nodes]
    found.stacks = [name for each in factors if is_parameter(each) and rank(each) > 2 and (name := _weight_name(each))]

    def add(linear: Linear, ending: Ending) -> None:
        # An adapter reads the same input as the last linear, so it ends the block too.
        for sibling in _reached(_uncast(linear.x), lambda node: node.users, _is_copy):
            if sibling in linears and (name := _weight_name(linears[sibling].weight)):
                found.endings.setdefault(name, ending)

    for attention in attentions:
        for node in _reached(attention.root, lambda node: node.users, passes):
            if node in linears:
                add(linears[node], _attention_ending(attention, shape(linears[node].x)[-1]))
    for down in (linear for root, linear in linears.items() if root in in_mlps):
        ups = [linears[node] for node in _reached(down.root, _data, passes) if node in in_mlps]
        # A classifier on a pooler has the form of an MLP, and too little work to pay for an all-reduce.
        if any(shape(down.x)[-1] > shape(up.x)[-1] or shape(down.root)[-1] == shape(up.x)[-1] for up in ups):
            add(down, Ending("mlp"))

    outputs = zip(_outputs(trace.graph), _outputs(graph), strict=True)
    lineages = {ours: _lineage(theirs) for ours, theirs in outputs if ours not in found.caches}
    for attention in attentions:
        keys, values = _lineage(attention.k.source), _lineage(attention.v.source)
        kept = [[ours for ours, lineage in lineages.items() if lineage & side] for side in (keys, values)]
        found.caches.update(*kept if all(kept) else ())
        extended = {source for node in keys | values if is_op(node, *_JOINS) for source in _lineage(node)}
        found.caches.update(originals[node] for node in extended if node.op == "placeholder")
    return found


def _canonical(trace: Trace) -> tuple[Graph, dict[Node, Node]]:
    """Returns a canonicalised copy of the trace with dropout off, and a map from its nodes to the originals."""
    graph, copies = Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(trace.graph, copies))
    mode = private.new_fake_mode()
    for node in copies.values():
        if not trace.is_fake:
            node.meta["val"] = map_aggregate(value(node), lambda x: mode.from_tensor(x) if isinstance(x, Tensor) else x)
        if is_op(node, aten.dropout, aten.dropout_, aten.scaled_dot_product_attention):
            named = arguments(node)
            node.args, node.kwargs = (), named | {"p" if "p" in named else "dropout_p": 0.0}
    with torch.autocast("cpu", enabled=False):
        canonicalise(graph)
    return graph, {copy: original for original, copy in copies.items()}


def _attention_ending(attention: Attention, width: int) -> Ending:
    kv_bytes = sum(int(f.shape[-1]) * dtype(f.source).itemsize for f in (attention.k, attention.v))
    if len(attention.q.shape) == 4:
        return Ending("attention", int(attention.q.heads[0]), int(attention.k.heads[0]), kv_bytes)
    heads = max(width // shape(attention.root)[-1], 1)  # the first axis may be the batch, or that times the heads
    return Ending("attention", heads, heads, kv_bytes)


def _reached(start: Node, onward: Callable[[Node], Iterable[Node]], passes: Callable[[Node], bool]) -> Iterator[Node]:
    seen, waiting = {start}, [start]
    while waiting:
        for node in onward(waiting.pop()):
            if node not in seen:
                seen.add(node)
                waiting += [node] * passes(node)
                yield node


def _data(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if shape(source)[:-1] == shape(node)[:-1] or is_move(node)]


def _is_copy(node: Node) -> bool:
    return is_op(node, aten.to, aten.clone, aten.contiguous)


def _uncast(node: Node) -> Node:
    return _uncast(first_input(node)) if _is_copy(node) else node


def _weight_name(node: Node) -> str | None:
    return _weight_name(first_input(node)) if is_move(node) and node.all_input_nodes else node.meta.get("name")


def _lineage(node: Node) -> set[Node]:
    """Returns `node` and the nodes from which views, copies and concatenations move whole heads into it."""

    def onward(each: Node) -> list[Node]:
        sources = each.all_input_nodes if is_move(each) or is_op(each, *_JOINS, aten.copy_) else []
        return [s for s in sources if rank(s) >= 3 and (shape(s)[-1] in shape(each)[-2:] or rank(each) < 3)]

    return {node, *_reached(node, onward, lambda _: True)}


def _outputs(graph: Graph) -> list[Node]:
    return private.tree_leaves(graph.output_node().args)
