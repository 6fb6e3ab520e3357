"""Joins recognised formulas and the pointwise nodes around them into fusion groups, each of which becomes one launch.

A group runs as a single op, so it is legal only if no path of dependencies leaves it and comes back. That one rule
covers data dependencies, in-place writes and mode switches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import networkx as nx
from torch.fx import Graph, Node

from fxfuse.passes.recognise import Match, Recognised
from fxfuse.patterns.attention import Attention
from fxfuse.patterns.cache import CacheWrite
from fxfuse.patterns.convolution import Convolution
from fxfuse.patterns.effects import dependencies
from fxfuse.patterns.experts import Routed
from fxfuse.patterns.gate import find_gate
from fxfuse.patterns.indexer import Indexer
from fxfuse.patterns.loss import CrossEntropy
from fxfuse.patterns.nodes import Miss, aten, dtype, is_op, is_tensor, shape
from fxfuse.patterns.norm import Norm
from fxfuse.patterns.pointwise import is_pointwise, operands_of
from fxfuse.patterns.projections import Linear
from fxfuse.patterns.rotary import Heads
from fxfuse.patterns.router import Router

MAX_PRODUCTS = 2  # accumulators that one tile holds
MAX_BRANCHES = 8  # more would hoist every layer's projections of a shared input into one launch
MAX_NODES = 48  # keeps an epilogue's operands within the registers
# Each kind may absorb those after it.
_PRECEDENCE = (Attention, CacheWrite, Heads, Norm, Router, Routed, Linear, Indexer, Convolution)
WITH_EPILOGUE = (Norm, Linear, Convolution)  # the matches whose epilogue may store several results


@dataclass(eq=False)
class Part:
    """A norm, a rotary embedding, an attention, or linears of one shape, with the pointwise nodes fused into it."""

    matches: list[Match]
    nodes: set[Node]
    # What an attention has absorbed: the per-head ops on its query, and a cache write with those on its key and value.
    query: Heads | None = None
    write: tuple[CacheWrite, Heads, Heads] | None = None
    epilogue: frozenset[Node] = frozenset()  # and the pointwise ops on its result, such as a gate
    loss: CrossEntropy | None = None  # the loss of a head

    @property
    def root(self) -> Node:
        return self.matches[0].root


@dataclass(eq=False)
class Group:
    """The nodes of one fused op. Only sibling linears form several `parts`, or have a norm as their `prologue`."""

    parts: list[Part]
    prologue: Part | None = None
    nodes: set[Node] = field(init=False)

    def __post_init__(self) -> None:
        self.nodes = {node for part in self.all_parts for node in part.nodes}

    @property
    def all_parts(self) -> list[Part]:
        return [self.prologue, *self.parts] if self.prologue else self.parts

    @property
    def matches(self) -> list[Match]:
        return [match for part in self.all_parts for match in part.matches]


def group(graph: Graph, position: Mapping[Node, int], found: Recognised) -> list[Group]:
    """Returns the fusion groups, and reorders the graph so that each group's nodes are consecutive."""
    edges = dependencies(graph)
    alone: set[Match] = set()
    while True:
        groups = _Grouper(edges, position, found, alone).run()
        unit: dict[Node, Group | Node] = {node: node for node in graph.nodes}
        unit.update((node, each) for each in groups for node in each.nodes)
        contracted = nx.DiGraph((unit[a], unit[b]) for a, b in edges.edges if unit[a] is not unit[b])
        contracted.add_nodes_from(unit.values())
        cycles = [units for units in nx.strongly_connected_components(contracted) if len(units) > 1]
        if not cycles:
            break
        # Groups can each be legal and still depend on each other. We break such a cycle by shrinking the latest group
        # to its bare formulas, and by leaving it unfused if it is in a cycle again.
        for units in cycles:
            latest = max((u for u in units if isinstance(u, Group)), key=lambda u: position[u.parts[0].root])
            if alone.issuperset(latest.matches):
                _decline(found, latest.matches[0])
            alone.update(latest.matches)

    def members(each: Group | Node) -> list[Node]:
        return sorted(each.nodes, key=position.__getitem__) if isinstance(each, Group) else [each]

    output = graph.output_node()
    for each in nx.lexicographical_topological_sort(contracted, key=lambda each: position[members(each)[0]]):
        for node in members(each):
            if node is not output:
                output.prepend(node)
    return sorted(groups, key=lambda each: position[each.parts[0].root])


def _decline(
    found: Recognised, match: Match, reason: str = "a write, a mode switch or another use comes between its steps"
) -> None:
    found.misses.append(Miss(match.root, found.rules.pop(match), reason, "declined"))
    found.reserved |= match.nodes


class _Grouper:
    def __init__(self, edges: nx.DiGraph, position: Mapping[Node, int], found: Recognised, alone: set[Match]) -> None:
        self.edges, self.position, self.found, self.alone = edges, position, found, alone
        self.owner: dict[Node, Part] = {}

    def run(self) -> list[Group]:
        losses = [match for match in self.found.rules if isinstance(match, CrossEntropy)]
        hosts: list[Match] = [match for match in self.found.rules if not isinstance(match, CrossEntropy)]
        for match in sorted(hosts, key=lambda match: _PRECEDENCE.index(type(match))):
            if match.root in self.owner:  # absorbed by another match, or a second statistic of one norm
                continue
            nodes = set(match.nodes).difference(self.owner.keys() & match.nodes)
            if (
                isinstance(match, CacheWrite)
                # Untested: `group` declines an illegal match too, but groups the whole graph again for each one.
                or not self.is_legal(nodes)
            ):
                _decline(self.found, match)
                continue
            self.join(part := Part([match, *getattr(match, "norms", ())], set()), nodes)
            if isinstance(match, Attention) and match not in self.alone:
                self.add_heads(part, match)
        for part in dict.fromkeys(self.owner.values()):
            if isinstance(match := part.matches[0], Attention) and match not in self.alone:
                self.add_gate(part, match)
        for node in self.position:
            if self.is_free(node):
                self.add_to_epilogue(node)
        parts = sorted(set(self.owner.values()), key=lambda part: self.position[part.root])
        for part in parts:
            if not isinstance(part.matches[0], Heads | Router | Indexer | Convolution):
                self.add_producers(part)
        for loss in losses:
            self.add_loss(loss)
        groups = [self.with_prologue(each) for each in self.join_siblings(parts)]
        prologues = {each.prologue for each in groups}
        return [each for each in groups if each.parts[0] not in prologues]

    def add_heads(self, part: Part, attention: Attention) -> None:
        inputs = self.found.attention_inputs[attention]

        def is_private(heads: Heads) -> bool:
            return len(heads.root.users) == 1 and not heads.join and self.owner.keys().isdisjoint(heads.nodes)

        def takes(write: list[CacheWrite], *steps: Heads) -> bool:
            matches: list[Match] = [*write, *steps, *(norm for heads in steps for norm in heads.norms)]
            nodes = {node for match in matches for node in match.nodes}
            if not self.owner.keys().isdisjoint(nodes) or not self.is_legal(part.nodes | nodes):
                return False
            part.matches += [match for match in matches if match in self.found.rules]
            self.join(part, nodes)
            return True

        if inputs.write in self.found.rules and inputs.write is not None:
            key, value = (heads if is_private(heads) else Heads(heads.root) for heads in (inputs.key, inputs.value))
            if takes([inputs.write], key, value):
                part.write = inputs.write, key, value
        is_own = inputs.query.root not in (attention.k.source, attention.v.source) and not attention.q.unfolded
        if inputs.query.nodes and is_own and is_private(inputs.query) and takes([], inputs.query):
            part.query = inputs.query

    def add_gate(self, part: Part, attention: Attention) -> None:
        nodes = find_gate(attention, self.is_free)
        if self.is_legal(part.nodes | nodes):
            self.join(part, nodes)
            part.epilogue = nodes

    def add_loss(self, loss: CrossEntropy) -> None:
        head = self.owner.get(loss.logits)
        if head is None or type(head.matches[0]) is not Linear:
            _decline(self.found, loss, "its logits are not a fused linear's result, or are read through a shared view")
        elif head.loss or "precision" in head.root.meta or head.matches[0].quantised:
            _decline(self.found, loss, "its head has another loss, or runs in lower precision")
        elif not self.alone.isdisjoint(head.matches) or not self.is_legal(head.nodes | loss.nodes):
            _decline(self.found, loss)
        else:
            self.join(head, loss.nodes)
            head.matches.append(loss)
            head.loss = loss

    def with_prologue(self, group: Group) -> Group:
        """Returns `group` with the preceding norm as its prologue, if only the group's linears read that norm."""
        linears = [match for match in group.matches if isinstance(match, Linear)]
        if len({linear.x for linear in linears}) != 1 or (norm := self.owner.get(x := linears[0].x)) is None:
            return group
        if not isinstance(norm.matches[0], Norm) or not self.alone.isdisjoint([*norm.matches, *linears]):
            return group
        is_private = all(norm.nodes.issuperset(node.users) for node in norm.nodes - {x})
        readers = {node for linear in linears for node in linear.nodes}
        is_input = readers.issuperset(x.users) and all(x not in linear.others for linear in linears)
        fits = is_private and is_input and shape(x) == shape(norm.root) and self.is_legal(group.nodes | norm.nodes)
        return Group(group.parts, norm) if fits else group

    def is_legal(self, nodes: set[Node]) -> bool:
        earliest = min(map(self.position.__getitem__, nodes))
        stack = [before for node in nodes for before in self.edges.pred[node] if before not in nodes]
        seen = set(stack)
        while stack:
            node = stack.pop()
            if node in nodes:
                return False
            if self.position[node] > earliest:
                fresh = self.edges.pred[node].keys() - seen
                seen |= fresh
                stack.extend(fresh)
        return True

    def is_free(self, node: Node) -> bool:
        return node not in self.owner and node not in self.found.reserved and is_pointwise(node)

    def may_grow(self, part: Part) -> bool:
        taken_in = sum(len(m.nodes) for m in (part.query, *(part.write or ())) if m)
        taken_in += sum(len(m.steps) for m in part.matches if isinstance(m, Linear))
        return len(part.nodes) - taken_in < MAX_NODES and self.alone.isdisjoint(part.matches)

    def join(self, part: Part, nodes: Iterable[Node]) -> None:
        for node in nodes:
            part.nodes.add(node)
            self.owner[node] = part

    def add_to_epilogue(self, node: Node) -> None:
        """Fuses `node` into the latest kernel that produces an input of it. Two linears that meet here are merged."""
        producers = {self.owner[source] for source in node.all_input_nodes if source in self.owner}
        parts = [part for part in producers if shape(part.root) == shape(node) and self.may_grow(part)]
        parts = [part for part in parts if isinstance(part.matches[0], WITH_EPILOGUE)]
        if not _broadcasts_without_copy(node, shape(node)):
            return
        parts.sort(key=lambda part: self.position[part.root])
        if len(parts) > 1 and _may_share_tiles(*parts[-2:]):
            first, second = parts[-2:]
            if self.is_legal(first.nodes | second.nodes | {node}):
                first.matches += second.matches
                self.join(first, second.nodes | {node})
                return
        for part in reversed(parts):
            if self.is_legal(part.nodes | {node}):
                self.join(part, [node])
                return

    def add_producers(self, part: Part) -> None:
        """Fuses in the pointwise nodes that only this part reads, and the residual add before a norm."""
        match, full = part.matches[0], shape(part.root)
        if isinstance(match, Attention):
            readers, factors = set(match.inner), {factor.source for factor in (match.q, match.k, match.v)}
            factors |= match.nodes | match.folded
        else:
            readers = part.nodes.difference(*(m.nodes for m in part.matches if isinstance(m, Linear)))
            factors = {node for m in part.matches if isinstance(m, Linear) for node in m.sources}
        waiting = {source for node in readers for source in node.all_input_nodes}
        while waiting and self.may_grow(part):
            node = max(waiting, key=self.position.__getitem__)
            waiting.remove(node)
            if node in factors or not self.is_free(node):
                continue
            if isinstance(match, Attention):  # an op with more inputs would be recomputed for every head
                cheap = len(operands_of(node)) == 1
            else:
                keeps_shape = shape(node) != full or any(shape(source) == full for source in operands_of(node))
                cheap = keeps_shape and _broadcasts_without_copy(node, full)
            is_residual = isinstance(match, Norm) and node is match.x and is_op(node, aten.add)
            if cheap and (is_residual or readers.issuperset(node.users)) and self.is_legal(part.nodes | {node}):
                self.join(part, [node])
                readers.add(node)
                waiting.update(node.all_input_nodes)

    def join_siblings(self, parts: list[Part]) -> list[Group]:
        groups: list[list[Part]] = []
        reading: dict[object, list[list[Part]]] = defaultdict(list)
        for part in parts:
            match = part.matches[0]
            joins = type(match) is Linear and not part.loss and self.alone.isdisjoint(part.matches)
            others = reading[match.x, _dtype_and_precision(match)] if isinstance(match, Linear) and joins else []
            for siblings in others[-MAX_BRANCHES:]:
                if len(siblings) < MAX_BRANCHES and self.are_independent([*siblings, part]):
                    siblings.append(part)
                    break
            else:
                groups.append([part])
                others.append(groups[-1])
        return [Group(siblings) for siblings in groups]

    def are_independent(self, parts: list[Part]) -> bool:
        """Returns whether the parts can run in parallel in one launch, which requires that none reads another."""
        nodes = {node for part in parts for node in part.nodes}
        crosses = any(
            s in nodes and s not in part.nodes for part in parts for n in part.nodes for s in n.all_input_nodes
        )
        return not crosses and self.is_legal(nodes)


def _dtype_and_precision(linear: Linear) -> tuple[object, ...]:
    stored = (codes := linear.quantised) and (codes.quantisation, *map(dtype, (codes.codes, *codes.scales)))
    return linear.product_dtype, linear.root.meta.get("precision"), stored


def _routing(match: Match) -> object:
    """Returns a key that products must share to share their tiles. A weighted sum shares with none."""
    if not isinstance(match, Routed):
        return None
    form = match.repeats, match.dtype, match.bias is None, shape(match.weight), dtype(match.weight)
    return (match.x, match.ids, *form) if match.gates is None else match


def _may_share_tiles(first: Part, second: Part) -> bool:
    matches = first.matches + second.matches
    linears = [match for match in matches if isinstance(match, Linear)]
    if len(matches) > MAX_PRODUCTS or linears != matches:
        return False
    if len(set(map(_routing, linears))) > 1 or len(set(map(_dtype_and_precision, linears))) > 1:
        return False
    nodes = first.nodes | second.nodes
    return all(nodes.isdisjoint(linear.sources) for linear in linears)


def _broadcasts_without_copy(node: Node, full: tuple[object, ...]) -> bool:
    """Returns whether each operand varies along adjacent leading axes only. Any other would need a full-size copy."""
    for source in filter(is_tensor, operands_of(node)):
        rows = ((1,) * len(full) + shape(source))[-len(full) : -1]
        varying = [axis for axis, size in enumerate(rows) if size != 1]
        if varying and rows[varying[0] : varying[-1] + 1] != full[varying[0] : varying[-1] + 1]:
            return False
    return True
