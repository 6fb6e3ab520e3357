"""Arranges table lookups so that Inductor needs few launches for them on a GPU."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from torch.fx import Graph, Node

from fxfuse.passes.edit import Builder
from fxfuse.passes.recognise import AttentionInputs
from fxfuse.patterns.effects import is_barrier, is_pure
from fxfuse.patterns.nodes import RESHAPES, aten, dtype, first_input, is_getitem, is_op, is_tensor, shape, value
from fxfuse.private import FOREACH_MUL, storage_of

_VIEWS = (*RESHAPES, aten.permute, aten.expand, aten.split, aten.split_with_sizes, aten.chunk)


def embedding_sums(graph: Graph) -> set[Node]:
    """Returns the sums of embeddings, which Inductor does in one launch. Fused into a norm, they would need more."""
    sums: set[Node] = set()
    for node in graph.nodes:
        if is_op(node, aten.add) and value(node).is_cuda:
            sources = map(_before_views, node.all_input_nodes)
            if all(source in sums or is_op(source, aten.embedding) for source in sources):
                sums.add(node)
    return sums


def per_layer_tables(attentions: Iterable[AttentionInputs]) -> set[Node]:
    """Returns the rotary tables that are computed for a single attention, as in each of GPT-J's layers."""
    readers: Counter[Node] = Counter()
    for inputs in attentions:
        steps = inputs.query.nodes | inputs.key.nodes
        rotated = {_before_views(heads.source or heads.root) for heads in (inputs.query, inputs.key)}
        readers.update({_before_views(source) for step in steps for source in step.all_input_nodes} - steps - rotated)
    return {node for node, count in readers.items() if count == 1 and _is_computed(node)}


def batch_tables(graph: Graph, tables: set[Node]) -> None:
    """Computes all `tables` that depend on no generated kernel in one launch, before the first is needed.

    The tables pass through a `foreach` multiplication by 1, into whose kernel Inductor inlines the ops that compute
    them.
    """
    batches: dict[Hashable, list[Node]] = defaultdict(list)
    movable: set[Node] = set()
    barrier = None
    for node in graph.nodes if tables else ():
        barrier = node if is_barrier(node) else barrier
        is_free = (node.op == "placeholder" or is_pure(node)) and not node.meta.get("is_written")
        if is_free and movable.issuperset(node.all_input_nodes):
            movable.add(node)
            if node in tables:
                batches[barrier, shape(node), dtype(node), value(node).device].append(node)
    for batch in (batch for batch in batches.values() if len(batch) > 1):
        _batch(batch, graph)


def _batch(tables: list[Node], graph: Graph) -> None:
    position = {node: index for index, node in enumerate(graph.nodes)}
    first = min(tables, key=position.__getitem__)
    steps, waiting = set(), list(tables)
    while waiting:
        if (node := waiting.pop()) not in steps and position[node] >= position[first]:
            steps.add(node)
            waiting += node.all_input_nodes
    place = next(node for node in position if position[node] > position[first] and node not in steps)
    for node in sorted(steps, key=position.__getitem__):
        place.prepend(node)
    new = Builder(place, origin=first)
    products = new.call(FOREACH_MUL, tables, 1)
    for index, table in enumerate(tables):
        same = new.call(operator.getitem, products, index)
        table.replace_all_uses_with(same, delete_user_cb=lambda user: user is not products and user not in steps)


def _is_computed(node: Node) -> bool:
    """Returns whether the node computes a new floating-point GPU tensor, rather than a view."""
    if node.op != "call_function" or not (is_tensor(node) and value(node).is_cuda and dtype(node).is_floating_point):
        return False
    read = {storage_of(value(source)) for source in filter(is_tensor, node.all_input_nodes)}
    return not is_getitem(node) and storage_of(value(node)) not in read


def _before_views(node: Node) -> Node:
    while is_op(node, *_VIEWS) or (is_getitem(node) and is_op(first_input(node), *_VIEWS)):
        node = first_input(node)
    return node
