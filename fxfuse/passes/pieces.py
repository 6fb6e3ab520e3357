"""Cuts a fused graph into pieces, so that Inductor compiles a repeated layer once and never sees a run of our ops.

The cuts come after fusion, so a fusion across the border of two layers stays. Any allowed cut gives the same results.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from fxfuse import private
from fxfuse.passes.history import OpCall
from fxfuse.patterns.effects import Storages, is_pure, written_by
from fxfuse.patterns.nodes import aten, first_input, is_getitem, is_op, is_tensor, may_return_alias, shape, value
from fxfuse.private import OpOverload, dynamo, formula, hint, subclasses, tracing, user_kernels
from fxfuse.private.opaque_calls import subclass_call

MIN_REPEATS = 3  # below this, compiling the pieces one by one costs more than it saves
# Estimates: a data-centre GPU's operations a second, and the host's time for one op's forward and backward pass.
_FLOPS, _HOST_SECONDS = 5e14, 150e-6
_MAX_PERIOD = 256  # our ops in one repeated block
_SIZE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel)
_LARGE_TABLE = 1 << 25  # elements
_MAX_CONSTANT = 64  # the elements up to which two constants are compared by value


@dataclass(frozen=True)
class Piece:
    """Consecutive calls of a graph. An eager piece has only our kernels and views, or is one of `eager_spans`."""

    nodes: Sequence[Node]
    is_eager: bool

    def inputs(self) -> list[Node]:
        """Returns the tensors and sizes that it reads from outside. It keeps its own copy of a constant."""
        own = set(self.nodes)
        read = (source for node in self.nodes for source in node.all_input_nodes)
        return [source for source in dict.fromkeys(read) if source not in own and source.op != "get_attr"]

    def outputs(self) -> list[Node]:
        own = set(self.nodes)
        return [node for node in self.nodes if any(user not in own and not is_size(user) for user in node.users)]


def is_size(node: Node) -> bool:
    """Returns whether the node is an integer that follows from the graph's inputs, and so belongs to no piece."""
    return isinstance(value(node), torch.SymInt) or (type(value(node)) is int and is_op(node, *_SIZE_QUERIES))


def blocks_per_piece(uses: Sequence[OpCall]) -> int:
    """Returns how many repeats a piece of a training graph on a GPU should hold, at the sizes of the traced call.

    Each piece costs the host a quarter of a layer's time in autograd's wrappers, unless that hides behind the device.
    """
    linears = (linear for use in uses for linear in use.op.spec.linears(use.tensors))
    flops = sorted(6 * linear.x.numel() * len(linear.weight) for linear in linears)[:-1]  # the vocabulary's comes once
    return 1 if sum(flops) / _FLOPS > 2 * len(uses) * _HOST_SECONDS else 4


def cut_into_pieces(
    gm: GraphModule, given: Sequence[Any], kernels: Container[Any], blocks: int = 1, losses: Container[Any] = ()
) -> list[Piece]:
    """Returns the pieces in order, or none if the graph is best compiled whole.

    `kernels` are the ops to call eagerly, and `blocks` is the number of repeats in one piece. `losses` are the ops of
    a head with its loss.
    """
    graph = gm.graph
    calls = [
        node
        for node in graph.nodes
        if node.op.startswith("call_") and not is_size(node) and node.target is not dynamo.bypass_autograd_cache
    ]
    storages = Storages(graph)
    inputs = zip(graph.find_nodes(op="placeholder"), given, strict=True)
    writes_result = any(getattr(each, "grad_fn", None) and storages.is_written(node) for node, each in inputs)
    if writes_result or not _can_cut(graph):  # a piece's inputs are traced as leaves
        return []
    live = _live_values(graph, calls, storages)
    borders = {0, *_starts_of_repeats(calls, live, blocks), len(calls)}
    is_eager = [_is_eager(node, kernels) for node in calls]
    for start, end in eager_spans(calls, live, losses):
        borders |= {start, end}
        is_eager[start:end] = [True] * (end - start)
    pieces = []
    for start, end in itertools.pairwise(sorted(borders)):
        others = [index for index in range(start, end) if not is_eager[index]]
        first = max((i for i in range(start, others[0] + 1) if i in live), default=start) if others else end
        last = next((i for i in range(others[-1] + 1, end) if i in live), end) if others else end
        spans = ((start, first, True), (first, last, False), (last, end, True))
        pieces += [Piece(calls[low:high], eager) for low, high, eager in spans if low < high]
    return pieces if len(pieces) > 1 or pieces[0].is_eager else []


def eager_spans(calls: Sequence[Node], live: Container[int], losses: Container[Any]) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each run of calls whose backward pass takes less memory if it is not compiled.

    One is a loss's op with the small steps after it, since AOTAutograd would pass zeros as large as the logits for
    their unused gradient. Beside a loss, so is a large half-precision embedding, whose gradient Inductor sums in fp32.
    """
    for start, call in enumerate(calls):
        if losses and _is_large_lookup(call) and start in live and start + 1 in live:
            yield start, start + 1
        if call.target in losses and start in live:
            rows, end = hint(value(call)[-1].numel()), start + 1 + len(call.users)
            ends = [end] * (end in live or end == len(calls))
            while end < len(calls) and is_pure(calls[end]) and _reads_at_most(calls[end], rows):
                end += 1
                ends += [end] * (end in live or end == len(calls))
            yield from ((start, last) for last in ends[-1:])


def _is_large_lookup(node: Node) -> bool:
    table = value(first_input(node)) if is_op(node, aten.embedding) else None
    return table is not None and table.element_size() < 4 and hint(table.numel()) >= _LARGE_TABLE


def _reads_at_most(node: Node, count: int) -> bool:
    return all(hint(value(each).numel()) <= count for each in (node, *node.all_input_nodes) if is_tensor(each))


def _can_cut(graph: Graph) -> bool:
    """Returns whether all sizes follow from the inputs, and each piece sees all that a write to an input changes."""
    leaves = private.tree_leaves([value(node) for node in graph.nodes])
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    # A piece is not given the symbols of inner tensors, and AOTAutograd must see a write to one with all its reads.
    wrappers = [value(node) for node in graph.find_nodes(op="placeholder") if subclasses.is_wrapper(value(node))]
    inner = [formula(size) for tensor in subclasses.plain_tensors(wrappers) for size in tensor.shape]
    calls = filter(None, map(subclass_call, graph.nodes))
    if any(map(subclasses.is_dtensor, tensors)) or any(call.writes for call in calls) or set(map(type, inner)) - {int}:
        return False
    if any(map(user_kernels.is_launch, graph.nodes)):  # a piece's key does not tell one kernel from another
        return False
    numbers = [*(size for tensor in tensors for size in tensor.shape), *filter(_is_symbolic, leaves)]
    if None in map(hint, numbers):
        return False
    written = {private.storage_of(value(target)) for node in graph.nodes for target in written_by(node)}
    inputs = subclasses.plain_tensors(list(map(value, graph.find_nodes(op="placeholder"))))
    given = Counter(map(private.storage_of, inputs))
    return all(given[storage] <= 1 for storage in written)


def _is_symbolic(traced: Any) -> bool:
    return isinstance(traced, torch.SymInt | torch.SymFloat | torch.SymBool)


def _live_values(graph: Graph, calls: Sequence[Node], storages: Storages) -> dict[int, int]:
    """Maps each position before which a piece may start to the number of values that would cross that cut."""
    position = {node: index for index, node in enumerate(calls)} | {graph.output_node(): len(calls)}
    in_vmap = set(tracing.inside_vmap(graph))
    has_gpu = any(is_tensor(node) and not value(node).is_cpu for node in calls)
    live, ends, barred_until = {}, list[int](), -1
    for index, node in enumerate(calls):
        ends = [end for end in ends if end >= index]
        if index > barred_until and node not in in_vmap:
            live[index] = len(ends)
        ends.append(end := max((position.get(user, index) for user in node.users), default=index))
        # Inductor folds a constant on the CPU into a GPU kernel only if it sees both.
        is_plain = type(value(node)) is private.FakeTensor
        if not is_plain or storages.is_written(node) or node in in_vmap or (has_gpu and value(node).is_cpu):
            barred_until = max(barred_until, end)
    return live


def _starts_of_repeats(calls: Sequence[Node], live: dict[int, int], blocks: int) -> list[int]:
    """Returns the borders of each block that repeats. They lie behind our ops, whose results are in memory anyway."""
    ends = [index + 1 for index, node in enumerate(calls) if _is_ours(node)]
    for number, end in enumerate(ends):
        while end < len(calls) and is_getitem(calls[end]):
            ends[number] = end = end + 1
    numbers: dict[Hashable, int] = {}
    units = [
        numbers.setdefault(tuple((node.target, shape(node)) for node in calls[start:end]), len(numbers))
        for start, end in itertools.pairwise([0, *ends])
    ]
    borders = set()
    for start, period, stop in _tandem_repeats(units):
        choices = ([ends[i] for i in range(first, stop, period)] for first in range(start - 1, start + period - 1))
        allowed = [[border for border in choice if border in live] for choice in choices]
        best = max(
            allowed, key=lambda choice: (len(choice) > MIN_REPEATS, -max(map(live.__getitem__, choice), default=0))
        )
        borders |= set(best[::blocks] if len(best) > max(MIN_REPEATS, 2 * blocks) else ())
    return sorted(borders - {0, len(calls)})


def _tandem_repeats(units: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Yields the start, period and end of each longest run that repeats a block. The first unit is in no run."""
    start = 1
    while start < len(units):
        best = (start, 0)
        for period in range(1, min(_MAX_PERIOD, (len(units) - start) // MIN_REPEATS) + 1):
            stop = start + period
            while stop < len(units) and units[stop] == units[stop - period]:
                stop += 1
            if stop - start >= MIN_REPEATS * period and stop > best[0]:
                best = (stop, period)
        if best[1]:
            yield start, best[1], best[0]
        start = max(best[0], start + 1)


def _is_ours(node: Node) -> bool:
    if node.target is tracing.CHECKPOINT:
        return True
    return isinstance(node.target, OpOverload) and node.target.namespace == "fxfuse"


def _is_eager(node: Node, kernels: Container[Any]) -> bool:
    """Returns whether Inductor could add nothing to this call. With no `kernels`, that is true of none."""
    if not kernels:
        return False
    if is_getitem(node):
        return _is_eager(first_input(node), kernels)
    if node.target in kernels or node.target is private.FOREACH_ADD_ or private.switches_grad_mode(node):
        return True
    is_view = isinstance(node.target, OpOverload) and may_return_alias(node)
    return is_view and is_pure(node) and not is_op(node, aten.to)


def structure(gm: GraphModule, nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> Hashable:
    """Returns a key that is equal for two pieces only if they make the same calls on their inputs."""
    numbers = {node: number for number, node in enumerate((*inputs, *nodes))}

    def described(each: Any) -> Any:
        if isinstance(each, Node):
            return _constant(getattr(gm, str(each.target))) if each.op == "get_attr" else numbers[each]
        is_plain = each is None or isinstance(each, int | float | str | torch.dtype | torch.device)
        return repr(each) if is_plain else (id(each),)

    calls = tuple((node.target, repr(map_aggregate((node.args, node.kwargs), described))) for node in nodes)
    return calls, tuple(map(numbers.__getitem__, outputs))


def _constant(held: Any) -> Hashable:
    if isinstance(held, GraphModule):
        inputs = held.graph.find_nodes(op="placeholder")
        nodes = [node for node in held.graph.nodes if node.op not in ("placeholder", "get_attr")]
        targets = [id(node.target) if callable(node.target) else node.target for node in nodes]
        return repr((structure(held, nodes, inputs, ()), targets, len(inputs), list(map(id, held.meta.values()))))
    if type(held) is Tensor and held.numel() <= _MAX_CONSTANT and not held.is_meta:
        with private.untraced():
            return repr((held.tolist(), layout_of(held)))
    return (id(held),)


def layout_of(traced: Any) -> tuple[Any, ...]:
    """Returns all that a compiler may assume of a tensor or a size, as formulas."""
    if not isinstance(traced, Tensor):
        return (formula(traced),)
    numbers = (tuple(map(formula, each)) for each in (traced.shape, traced.stride(), [traced.storage_offset()]))
    return (*numbers, traced.dtype, traced.device, traced.is_conj(), traced.is_neg(), traced.requires_grad)


def outline(gm: GraphModule, piece: Piece, inputs: Sequence[Node], outputs: Sequence[Node]) -> GraphModule:
    """Returns the piece as a graph of its own."""
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
    for node in piece.nodes:
        for source in node.all_input_nodes:
            if source not in copies:
                copies[source] = graph.node_copy(source)
        copies[node] = graph.node_copy(node, copies.__getitem__)
    if gm.graph.find_nodes(op="call_function", target=dynamo.bypass_autograd_cache):
        graph.call_function(dynamo.bypass_autograd_cache)
    graph.output(tuple(map(copies.__getitem__, outputs)))
    return tracing.with_attributes_of(gm, graph)
