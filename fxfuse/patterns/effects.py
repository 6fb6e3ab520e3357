"""Works out which nodes must keep their order, since the graph keeps its in-place ops and mode switches."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator

import networkx as nx
import torch
from torch.fx import Graph, Node

from fxfuse.ir.quantisation import DEQUANTISE
from fxfuse.ir.routed import ROUTED
from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, is_op, is_tensor, may_return_alias, value
from fxfuse.private import OpOverload, schema, storage_of, tree_leaves, user_kernels
from fxfuse.private.opaque_calls import subclass_call
from fxfuse.private.subclasses import plain_tensors

# These update their running statistics in training, though their schemas do not say so.
_UNDECLARED_WRITERS = (aten.batch_norm, aten.native_batch_norm, aten.instance_norm, aten.cudnn_batch_norm)
_TORCHS_OWN = ("aten", "prim", "prims", "profiler", "_c10d_functional")
_ARITHMETIC_MODULES = ("_operator", "math")
_SIZE_ARITHMETIC = (torch.sym_float, torch.sym_int, torch.sym_max, torch.sym_min, torch.sym_not, torch.sym_sum)


def is_barrier(node: Node) -> bool:
    """Returns whether the node is a call with unknown effects, such as a switch of grad mode or autocast."""
    if node.op in ("placeholder", "get_attr") or isinstance(node.target, OpOverload):
        return False
    if call := subclass_call(node):
        return bool(call.writes) or any(map(is_barrier, call.steps))
    is_arithmetic = getattr(node.target, "__module__", None) in _ARITHMETIC_MODULES or node.target in _SIZE_ARITHMETIC
    return not is_arithmetic and not isinstance(value(node), torch.SymInt | torch.SymFloat | torch.SymBool)


def is_foreign(node: Node) -> bool:
    """Returns whether the node is another library's op, a user's kernel, or a call on a tensor subclass."""
    is_their_op = isinstance(node.target, OpOverload) and node.target.namespace not in (*_TORCHS_OWN, "fxfuse")
    return is_their_op or user_kernels.is_launch(node) or subclass_call(node) is not None


def name_of(node: Node) -> str:
    """Returns what a remark calls a foreign node."""
    return user_kernels.name_of(node) if user_kernels.is_launch(node) else str(subclass_call(node) or node.target)


def is_ordered(node: Node) -> bool:
    """Returns whether the op must keep its order because it is random, is an assertion, or is not an ATen op."""
    if subclass_call(node):
        return True
    if not isinstance(node.target, OpOverload) or node.target in (ROUTED, DEQUANTISE):
        return False
    if is_op(node, aten.scaled_dot_product_attention):
        return bool(arguments(node)["dropout_p"])
    random = torch.Tag.nondeterministic_seeded in node.target.tags
    return random or node.target.namespace != "aten" or not schema(node.target).returns


def written_by(node: Node) -> list[Node]:
    if call := subclass_call(node):
        return [arg for place, arg in enumerate(node.args) if place in call.writes and isinstance(arg, Node)]
    if user_kernels.is_launch(node):
        return user_kernels.written_by(node)
    if is_op(node, *_UNDECLARED_WRITERS):
        named = arguments(node)
        updates = named.get("training", named.get("use_input_stats"))
        return [n for name, n in named.items() if updates and name.startswith("running_") and n is not None]
    if not isinstance(node.target, OpOverload):
        return []
    # Untested: this only saves time.
    if not schema(node.target).is_mutable:
        return []
    named = arguments(node)
    written = [named[a.name] for a in schema(node.target).arguments if a.alias_info and a.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Node)]


def changes_shape(node: Node) -> bool:
    return torch.Tag.inplace_view in getattr(node.target, "tags", ()) and not is_op(node, aten.detach_)


def is_pure(node: Node) -> bool:
    return not (node.op == "placeholder" or is_barrier(node) or is_ordered(node) or written_by(node))


class Storages:
    """Alias analysis: partitions a graph's tensors into sets that may share memory."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._written = {self.of(target) for node in graph.nodes for target in written_by(node)}

    @functools.cached_property
    def _sets(self) -> nx.utils.UnionFind:
        """The alias sets, built lazily because a graph without writes never needs them."""
        sets = nx.utils.UnionFind()
        for node in self._graph.nodes:
            sets.union(node, *self._shared_with(node))
        return sets

    @functools.cached_property
    def _outside(self) -> set[Hashable]:
        return {self.of(node) for node in self._graph.nodes if node.op in ("placeholder", "get_attr")}

    def of(self, node: Node) -> Hashable:
        return self._sets[node]

    def is_written(self, node: Node) -> bool:
        # Untested: this only saves building the alias sets.
        if not self._written:
            return False
        return self.of(node) in self._written

    def is_from_outside(self, node: Node) -> bool:
        return self.of(node) in self._outside

    @staticmethod
    def _shared_with(node: Node) -> Iterator[Hashable]:
        if is_op(node, aten.sort, aten.topk) and not written_by(node):  # a write to one result leaves the other alone
            return
        yield from map(storage_of, plain_tensors(value(node)))
        if node.op in ("placeholder", "get_attr") and is_tensor(node):
            # Dynamo's guards do not check whether inputs alias in a later call. Parameters alias only each other.
            if not node.meta.get("is_kept_apart"):
                yield "parameters" if node.meta.get("is_parameter") else "inputs"
        elif (call := subclass_call(node)) and call.returns_view:
            yield from filter(is_tensor, node.all_input_nodes)
        elif isinstance(node.target, OpOverload) and may_return_alias(node):
            # Whether `reshape` or `contiguous` copies depends on strides, so they count as views.
            converts = is_op(node, aten.to) and dtype(node) != dtype(first_input(node))
            yield from written_by(node) or ([] if converts else node.all_input_nodes[:1])


def written_nodes(graph: Graph) -> set[Node]:
    """Returns the nodes whose memory is written in place. Rules avoid them, as a rule may move a read or add a copy."""
    storages = Storages(graph)
    return {node for node in graph.nodes if storages.is_written(node)}


def mark_written(graph: Graph) -> set[Node]:
    """Returns the same nodes, and notes on each node whether it is one of them."""
    written = written_nodes(graph)
    for node in graph.nodes:
        node.meta["is_written"] = node in written
    return written


def dependencies(graph: Graph) -> nx.DiGraph:
    """Returns a DAG with an edge for each pair of nodes that must keep their order. Any topological order is valid."""
    storages = Storages(graph)
    edges = nx.DiGraph()
    last_write: dict[Hashable, Node] = {}
    readers: dict[Hashable, list[Node]] = defaultdict(list)
    since_barrier: list[Node] = []
    barrier = last_ordered = None
    for node in graph.nodes:
        before = [*node.all_input_nodes, barrier]
        for storage in {storages.of(source) for source in node.all_input_nodes if storages.is_written(source)}:
            before.append(last_write.get(storage))
            readers[storage].append(node)
        for storage in map(storages.of, written_by(node)):
            before.extend(readers.pop(storage, ()))
            last_write[storage] = node
        if is_ordered(node):
            before.append(last_ordered)
            last_ordered = node
        if is_barrier(node):
            before.extend(since_barrier)
            barrier, since_barrier = node, []
        since_barrier.append(node)
        edges.add_node(node)
        edges.add_edges_from((other, node) for other in before if other is not None and other is not node)
    return edges
