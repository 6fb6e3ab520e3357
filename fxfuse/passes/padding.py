"""Lets the products skip a batch's padded rows, where nothing that the caller wants depends on those.

A token is padding if it lies outside the span of every query that could attend to it. A skipped row holds finite but
wrong values, so every op that reads it must either work token by token or be such an attention.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import networkx as nx
from torch.fx import Graph, Node

from fxfuse.codegen.attention.spec import AttentionSpec
from fxfuse.codegen.kernel import Spec
from fxfuse.codegen.matmul.spec import MatmulSpec
from fxfuse.passes.edit import Builder, has_same_arguments
from fxfuse.passes.tokens import HEADS, ROWS, Tokens, follow_tokens
from fxfuse.patterns.effects import Storages, is_barrier, is_pure
from fxfuse.patterns.nodes import arguments, aten, first_input, is_op, rank, shape
from fxfuse.runtime.ops import Op, op_for
from fxfuse.runtime.spans import ROW_ORDER, SPANS


def skip_padding(graph: Graph, ops: Mapping[Node, Op], *, outputs_wanted: bool) -> dict[Node, Op]:
    """Changes the matmuls among `ops` that can skip rows, and returns their new ops. Call it on inference graphs."""
    specs = {node: op.spec for node, op in ops.items()}
    # Untested: this only saves time.
    if not any(isinstance(spec, AttentionSpec) and spec.solid_score and not spec.new for spec in specs.values()):
        return {}
    tokens, changed = follow_tokens(graph, specs), {}
    joined = nx.Graph((node, source) for node, sources in tokens.sources.items() for source in sources)
    for members in nx.connected_components(joined):
        stream = _Stream(sorted(members), tokens, specs, outputs_wanted)
        products = {node: found for node in stream.nodes if (found := stream.skipping_branches(node))}
        if not (stream.is_padded and products):
            continue
        first = next(iter(products))
        masks = _hoisted(sorted(stream.spans), first)
        if masks is None:
            continue
        new, rows = Builder(first), first_input(first)
        # A causal bound or an id can hide a real token from every query, so only the rest says what is not wanted.
        for mask in masks[:] if stream.attentions else ():
            tensor, *bounds = cast("list[Any]", mask.args[:4])
            of_keys = [list(filter(_is_of_keys, each)) for each in bounds]
            if of_keys != list(map(list, bounds)) or any(mask.args[7:]):
                masks.append(new.call(SPANS, tensor, *of_keys, *mask.args[4:7], [], []))
        both = new.call(ROW_ORDER, masks, sorted(stream.selected), new.size_of(rows, 0), new.size_of(rows, 1))
        order, is_padding = (new.call(operator.getitem, both, index) for index in range(2))
        for node, branches in products.items():
            spec = replace(cast("MatmulSpec", specs[node]), skips_rows=tuple(branches))
            changed[node] = op = op_for(spec, ops[node].policy)
            node.target, node.args = op.overload, ([*cast("list[Node]", node.args[0]), order],)
        results = {result for branches in products.values() for results in branches.values() for result in results}
        _zero_outputs(graph, stream.reached_from(results), tokens, is_padding)
    return changed


def _is_of_keys(part: Any) -> bool:
    """Returns whether a part of a mask, which may be absent, is the same for all queries."""
    return (1, 1, *shape(part))[-2] == 1


def _hoisted(masks: Sequence[Node], place: Node) -> list[Node] | None:
    """Returns the distinct spans, moved before `place`, or None if they cannot be computed there.

    A model may build the same mask again in each layer.
    """
    storages = Storages(place.graph)
    written = {node for node in place.graph.nodes if storages.is_written(node)}
    distinct: list[Node] = []
    for mask in masks:
        distinct += [] if any(has_same_arguments(mask, other, written) for other in distinct) else [mask]
    late, waiting = set(), list(distinct)
    while waiting:
        if (node := waiting.pop()) not in late and node >= place:
            if not (is_pure(node) or node in distinct) or written.intersection(node.all_input_nodes):
                return None
            late.add(node)
            waiting += node.all_input_nodes
    if late and any(is_barrier(node) and place < node < max(late) for node in place.graph.nodes):
        return None
    for node in sorted(late):
        place.prepend(node)
    return distinct


class _Stream:
    """The tensors, in the graph's order, that hold the same tokens. `partial` are those whose padding nothing needs."""

    def __init__(self, nodes: Sequence[Node], tokens: Tokens, specs: Mapping[Node, Spec], outputs_wanted: bool) -> None:
        self.nodes, self._tokens, self._specs = nodes, tokens, specs
        self.spans: dict[Node, None] = {}
        self.selected: set[int] = set()  # tokens that are read by their index, such as a class token
        self.partial: dict[Node, None] = {}
        # Only in an attention to its own tokens does a mask of the keys say which of the outputs are padding.
        self.attentions = [] if outputs_wanted else list(filter(self._hides_own_padding, nodes))
        factors = {factor for node in self.attentions for factor in cast("list[Node]", node.args[0])[:3]}
        self._unwanted = self.reached_from(set(self.attentions)) | factors
        for node in reversed(nodes):
            if all(self._ignores_padding(user, node) for user in node.users):
                self.partial[node] = None
        # A single sequence is seldom padded, and would pay for the order of its rows all the same.
        self.is_padded = bool(self.spans) and (tokens.size(nodes[0])[0] != 1 or not outputs_wanted)

    def skipping_branches(self, node: Node) -> dict[int, list[Node]]:
        """Returns the results of each branch of a matmul that may skip rows, such as those for keys and values."""
        if not isinstance(spec := self._specs.get(node), MatmulSpec):
            return {}
        numbers = spec.branch_of_outputs
        results: dict[int, list[Node]] = {number: [] for number in numbers}
        for user in node.users:
            results[numbers[cast("int", user.args[1])]].append(user)
        return {number: own for number, own in results.items() if all(each in self.partial for each in own)}

    def reached_from(self, results: set[Node]) -> set[Node]:
        reached = set(results)
        for node in self.nodes:
            if not reached.isdisjoint(self._tokens.sources[node]):
                reached.add(node)
        return reached

    def _ignores_padding(self, user: Node, node: Node) -> bool:
        axes = self._tokens.axes[node]
        if user.op == "output":
            return node in self._unwanted
        if spans := self._spans_for(node, user):
            self.spans[spans] = None
            return node is not first_input(user)
        if is_op(user, aten.select) and arguments(user)["dim"] % rank(node) == axes.token:
            index = arguments(user)["index"]
            self.selected.update([index] if isinstance(index, int) else [])
            return isinstance(index, int)
        return is_op(user, aten.sym_size) or (user in self.partial and node in self._tokens.sources[user])

    def _hides_own_padding(self, node: Node) -> bool:
        """Returns whether the node is a self-attention whose mask is the same for every query, bounds aside."""
        if not isinstance(self._specs.get(node), AttentionSpec):
            return False
        q, k, v = cast("list[Node]", node.args[0])[:3]
        spans = self._spans_for(k, node) if self._origin(q) in (self._origin(k), self._origin(v)) else None
        return spans is not None and _is_of_keys(spans.args[0])

    def _origin(self, node: Node) -> Node:
        """Returns the tensor that a projection computes `node` from."""
        while not isinstance(self._specs.get(node), MatmulSpec):
            if not self._tokens.sources.get(node):
                return node
            node = self._tokens.sources[node][0]
        return first_input(node)

    def _spans_for(self, node: Node, user: Node) -> Node | None:
        """Returns the spans of a padding mask, if `user` is an attention that reads `node` as its keys or values."""
        spec = self._specs.get(user)
        if not isinstance(spec, AttentionSpec) or spec.writes_cache or self._tokens.axes.get(node) != HEADS:
            return None
        named = spec.split(cast("list[Node]", user.args[0]))
        others = (*named.operands, *named.tables, *named.gates)
        if named.spans is None or node not in (named.k, named.v) or node in others:
            return None
        is_batched = rank(node) == 4 and (1, 1, 1, *shape(named.spans))[-4] == shape(node)[0]
        return named.spans if is_batched else None


def _zero_outputs(graph: Graph, skipped: set[Node], tokens: Tokens, is_padding: Node) -> None:
    output = graph.output_node()
    for node in [node for node in output.all_input_nodes if node in skipped]:
        new, axes = Builder(output, origin=node), tokens.axes[node]
        others = iter(range(len(ROWS), rank(node)))
        order = [axes.index(axis) if axis in axes else next(others) for axis in range(rank(node))]
        mask = is_padding
        while rank(mask) < rank(node):
            mask = new.call(aten.unsqueeze.default, mask, -1)
        zeroed = new.call(aten.masked_fill.Scalar, node, new.permute(mask, order), 0)
        output.replace_input_with(node, new.with_strides_of(zeroed, node))
