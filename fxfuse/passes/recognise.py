"""Runs the patterns over a graph, and drops what the user has disabled."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from torch.fx import Graph, Node

from fxfuse.patterns.adapters import with_adapters
from fxfuse.patterns.attention import Attention, find_attention
from fxfuse.patterns.cache import CacheWrite, find_cache_write, new_tokens
from fxfuse.patterns.convolution import Convolution, find_convolutions
from fxfuse.patterns.effects import Storages, is_foreign, name_of, written_by
from fxfuse.patterns.experts import Routed, find_experts, is_grouped_product
from fxfuse.patterns.indexer import Indexer, find_indexers
from fxfuse.patterns.loss import CrossEntropy
from fxfuse.patterns.mask import Mask, find_mask
from fxfuse.patterns.mlp import find_mlp_linears
from fxfuse.patterns.nodes import Miss, aten, is_op
from fxfuse.patterns.norm import Norm, find_norms
from fxfuse.patterns.projections import Linear, find_linears
from fxfuse.patterns.rotary import Heads, find_heads, find_loose_rotations
from fxfuse.patterns.router import Router, find_routers

Match = Attention | CacheWrite | Heads | Norm | Router | Linear | Indexer | Convolution | CrossEntropy


@dataclass(frozen=True)
class AttentionInputs:
    """The ops before an attention that its kernel may absorb. `key` and `value` cover only this call's new tokens."""

    query: Heads
    key: Heads
    value: Heads
    write: CacheWrite | None
    mask: Mask | None


@dataclass
class Recognised:
    rules: dict[Match, str] = field(default_factory=dict)
    misses: list[Miss] = field(default_factory=list)
    reserved: set[Node] = field(default_factory=set)  # nodes of disabled formulas, which no epilogue may take
    attention_inputs: dict[Match, AttentionInputs] = field(default_factory=dict)

    def add(self, match: Match | Miss, rule: str, disabled: Container[str]) -> bool:
        if isinstance(match, Miss):
            self.misses.append(match)
        elif rule != "cache" and any(map(written_by, match.nodes)):
            self.misses.append(Miss(match.root, rule, "a step writes into an existing tensor", "declined"))
        elif rule in disabled:
            self.misses.append(Miss(match.root, rule, f"the rule {rule!r} is disabled", "declined"))
            self.reserved |= match.nodes.difference(*(norm.nodes for norm in getattr(match, "norms", ())))
        else:
            self.rules[match] = rule
        return match in self.rules


def recognise(graph: Graph, position: Mapping[Node, int], disabled: Container[str], *, trains: bool) -> Recognised:
    attention, norms = list(find_attention(graph, position, trains=trains)), list(find_norms(graph, position))
    in_attention = {node for match in attention if isinstance(match, Attention) for node in match.nodes}
    products = list(find_linears(graph, taken=in_attention))
    linears = with_adapters([match for match in products if isinstance(match, Linear)], in_attention)
    in_adapted = {node: linear for linear in linears if linear.adapters for node in linear.nodes}
    norms = [_after(match, in_adapted.get(match.x)) if isinstance(match, Norm) else match for match in norms]
    in_norms = {node for match in norms if isinstance(match, Norm) for node in match.nodes}
    in_mlps = find_mlp_linears(linears, in_norms)
    projections: list[Linear | Miss] = [*linears, *(match for match in products if isinstance(match, Miss))]

    found = Recognised()
    for rule, matches in (("attention", attention), ("norm", norms), ("projection", projections)):
        for match in matches:
            found.add(match, "mlp" if isinstance(match, Linear) and match.root in in_mlps else rule, disabled)

    for indexer in find_indexers(graph, taken=in_attention):
        found.add(indexer, "indexer", disabled)
    for convolution in find_convolutions(graph, trains=trains):
        found.add(convolution, "convolution", disabled)

    experts = list(find_experts(graph, is_enabled="experts" not in disabled))
    routed = [match for match in experts if found.add(match, "experts", disabled) and isinstance(match, Routed)]
    for router in find_routers(routed, position, in_attention | in_norms | set(in_adapted)):
        found.add(router, "router", disabled)

    for node in (node for node in graph.nodes if is_foreign(node) and not is_grouped_product(node)):
        found.misses.append(Miss(node, "library", f"{name_of(node)} is another library's op", "declined"))

    storages = Storages(graph)
    norm_of = {node: match for match in found.rules if isinstance(match, Norm) for node in match.nodes}

    @functools.cache
    def heads(root: Node) -> Heads:
        match = find_heads(root, position, norm_of, found.reserved.union(in_adapted))
        if not (match.rotates or match.join):
            return match
        return match if found.add(match, "rotary" if match.rotates else "norm", disabled) else Heads(root)

    def of_new_tokens(source: Node) -> Node:
        return source if is_op(source, aten.cat) and heads(source).join else new_tokens(source)

    attentions = [match for match in found.rules if isinstance(match, Attention)]
    for match in attentions:
        write = find_cache_write(match, storages)
        if write is not None and not found.add(write, "cache", disabled):
            write = None
        assert not isinstance(write, Miss)
        roots = [match.q.source, *(write.sources if write else map(of_new_tokens, (match.k.source, match.v.source)))]
        q, k, v = (
            Heads(r) if f.transposed else heads(r) for f, r in zip((match.q, match.k, match.v), roots, strict=True)
        )
        found.attention_inputs[match] = AttentionInputs(q, k, v, write, mask := find_mask(match))
        if mask is not None:
            found.reserved.add(mask.node)

    # The keys of an attention that stays with torch may be returned too, but Inductor rotates them with its queries.
    if any(miss.rule == "attention" for miss in found.misses):
        return found
    results = {match.root for match in found.rules if isinstance(match, Linear | Norm)}
    taken = found.reserved.union(*(match.nodes for match in found.rules if not isinstance(match, Norm)))
    ends = [*graph.output_node().all_input_nodes, *(f.source for each in attentions for f in (each.q, each.k))]
    for loose in find_loose_rotations(ends, lambda root: find_heads(root, position, norm_of, taken), results):
        found.add(loose, "rotary", disabled)
    return found


def _after(norm: Norm, linear: Linear | None) -> Norm:
    """Returns the norm without the cast that ends the linear before it, which its pattern has looked through."""
    return norm if linear is None else replace(norm, x=linear.root, nodes=norm.nodes - linear.nodes)
