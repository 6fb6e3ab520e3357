"""Batches the counters of a static KV cache, which would otherwise cost each layer a launch or two.

A layer writes at `arange(n) + counter` and then calls `counter.add_(n)`. Here all layers get their positions from one
op before the first layer, and all counters advance in one op after the last. The counters may differ.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch.fx import Graph, Node

from fxfuse.passes.edit import Builder, remove_dead
from fxfuse.patterns.effects import Storages, is_barrier, written_by
from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, is_op, is_tensor, rank, shape, value
from fxfuse.private import FOREACH_ADD, FOREACH_ADD_, formula, switches_mode


def batch_counters(graph: Graph) -> None:
    """Merges the layers' counter updates into `foreach` ops. Call it after fusion, and only on inference graphs."""
    # Untested: this only saves time.
    if sum(map(_is_update, graph.find_nodes(op="call_function", target=aten.add_.Tensor))) < 2:
        return
    storages = Storages(graph)
    for nodes, end in list(_between_barriers(graph)):
        batches: dict[Hashable, list[Node]] = defaultdict(list)
        for update in _movable_updates(nodes, storages):
            step = arguments(update)["other"]
            batches[formula(value(step)) if isinstance(step, Node) else step, value(update).device].append(update)
        for updates in (updates for updates in batches.values() if len(updates) > 1):
            counters = [first_input(update) for update in updates]
            _hoist_positions(set(counters), nodes, storages)
            Builder(end, origin=updates[-1]).call(FOREACH_ADD_, counters, updates[0].args[1], traced=())
            for update in updates:
                graph.erase_node(update)
    remove_dead(graph)


def _between_barriers(graph: Graph) -> Iterator[tuple[list[Node], Node]]:
    """Yields each run of nodes with the barrier or output that ends it. Mode switches do not affect integer adds."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if is_barrier(node) and not switches_mode(node):
            yield nodes, node
            nodes = []
        else:
            nodes.append(node)


def _is_update(node: Node) -> bool:
    """Returns whether the node is `counter.add_(n)`, on a scalar input of the graph and with an integer n."""
    if node.target is not aten.add_.Tensor or node.users:
        return False
    counter, step, alpha = arguments(node).values()
    is_integer = isinstance(value(step) if isinstance(step, Node) else step, int | torch.SymInt)
    return (
        counter.op == "placeholder"
        and not rank(counter)
        and dtype(counter) == torch.int64
        and is_integer
        and alpha == 1
    )


def _movable_updates(nodes: Sequence[Node], storages: Storages) -> list[Node]:
    """Returns the counter updates that can be delayed: each is the only write and the last use of its memory."""
    writes: dict[Hashable, list[Node]] = defaultdict(list)
    last_use: dict[Hashable, Node] = {}
    for node in nodes:
        last_use.update((storages.of(source), node) for source in node.all_input_nodes)
        for target in written_by(node):
            writes[storages.of(target)].append(node)
    return [last_use[each] for each, found in writes.items() if found == [last_use[each]] and _is_update(found[0])]


def _hoist_positions(counters: set[Node], nodes: Sequence[Node], storages: Storages) -> None:
    """Computes the positions that generated kernels read in one op. Inductor inlines them into its own kernels."""
    batches: dict[Hashable, list[tuple[Node, Node, list[Node]]]] = defaultdict(list)
    inside = set(nodes)
    for node in nodes:
        counter = next((source for source in node.all_input_nodes if source in counters), None)
        if counter is not None and _is_positions(node, counter, storages):
            kernels = [
                user for user in node.users if user in inside and getattr(user.target, "namespace", "") == "fxfuse"
            ]
            if kernels:
                batches[shape(node)].append((node, counter, kernels))
    for size, batch in batches.items():
        first, read = batch[0][0], [counter for _, counter, _ in batch]
        if size == (1,):  # the kernel can read the counter itself, since its update now comes later
            hoisted = [Builder(node).call(aten.unsqueeze.default, counter, 0) for node, counter, _ in batch]
        else:
            new = Builder(first)
            offsets = next(source for source in first.all_input_nodes if source not in counters)
            sums = new.call(FOREACH_ADD, [offsets] * len(read), read)
            hoisted = [new.call(operator.getitem, sums, index) for index in range(len(read))]
        for (node, _, kernels), positions in zip(batch, hoisted, strict=True):
            for kernel in kernels:
                kernel.replace_input_with(node, positions)


def _is_positions(node: Node, counter: Node, storages: Storages) -> bool:
    """Returns whether the node is `arange(n) + counter`, in either order."""
    if not is_op(node, aten.add) or arguments(node)["alpha"] != 1 or storages.is_written(node):
        return False
    offsets = next((side for side in node.args if is_tensor(side) and side is not counter), None)
    if not isinstance(offsets, Node) or offsets.target is not aten.arange.default or storages.is_written(offsets):
        return False
    return dtype(offsets) == torch.int64 and value(offsets).device == value(counter).device
