"""Counts the kernel launches of each layer before and after the rewrite, without timing anything."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from fxfuse.codegen.kernel import Call
from fxfuse.codegen.tiles import Tile
from fxfuse.inspection.layers import Section, sections
from fxfuse.passes.history import History, OpCall
from fxfuse.patterns.effects import written_by
from fxfuse.patterns.nodes import aten, first_input, is_getitem, is_op, may_return_alias, value
from fxfuse.private import OpOverload, faking, hint, storage_of, tree_leaves
from fxfuse.private.opaque_calls import subclass_call
from fxfuse.runtime.offline import OfflineGpu

DEFAULT_TARGET = "sm_90"
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)


@dataclass(frozen=True)
class Launches:
    """Launch counts: eager's ops `before` the rewrite, and the `generated` kernels and ops `left` to torch after it."""

    before: int
    generated: int
    left: int

    def __add__(self, other: Launches) -> Launches:
        return Launches(self.before + other.before, self.generated + other.generated, self.left + other.left)


def launches_of(use: OpCall, target: str = DEFAULT_TARGET) -> list[tuple[Call, Tile]]:
    """Returns the launches of an op's default schedule on the GPU `target`. An empty input launches nothing."""
    return OfflineGpu(target).launches(use.op.spec, use.tensors) if all(t.numel() for t in use.tensors) else []


def computing_nodes(graph: Graph) -> set[str]:
    """Returns the names of the nodes that compute or copy data, unlike views, allocations and size arithmetic."""
    values: dict[Node, Any] = {}
    names = set()
    for node in graph.nodes:
        values[node] = value(node)
        if is_getitem(node):
            values[node] = values[first_input(node)][node.args[1]]
        if (call := subclass_call(node)) and (call.writes or not call.returns_view) and call.steps:
            names.add(node.name)  # as one launch, like any other op
        if not isinstance(node.target, OpOverload) or is_op(node, *_ALLOCATIONS):
            continue
        read = {storage_of(tensor) for source in node.all_input_nodes for tensor in _tensors(values[source])}
        may_be_view = not written_by(node) and may_return_alias(node)
        if may_be_view and _is_fresh(values[node], read):
            # Run the view again, since a fused op may have replaced its input with one that has other strides.
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            with faking(values[node]):
                values[node] = node.target(*args, **kwargs)
        if written_by(node) or _is_fresh(values[node], read):
            names.add(node.name)
    return names


def _is_fresh(result: Any, read: Container[Hashable]) -> bool:
    return any(storage_of(each) not in read and 0 not in map(hint, each.shape) for each in _tensors(result))


def tensors_of(node: Node) -> list[Tensor]:
    return _tensors(value(node))


def _tensors(result: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def by_section(history: History, layers: Container[str]) -> dict[Section, Launches]:
    counts: dict[Section, Counter[str]] = defaultdict(Counter)
    uses = {rewrite.call: rewrite.use for rewrite in history.rewrites}
    for stage, field in (("capture", "before"), ("clean-up", "left")):
        section_of, works = sections(history, stage, layers), computing_nodes(history.graphs[stage])
        for node in history.graphs[stage].nodes:
            if node.name in uses:
                counts[section_of[node.name]]["generated"] += len(launches_of(uses[node.name]))
            elif node.name in works:
                counts[section_of[node.name]][field] += 1
    return {section: Launches(each["before"], each["generated"], each["left"]) for section, each in counts.items()}


def by_layer(histories: Iterable[History], layers: Container[str]) -> list[tuple[list[str], Launches]]:
    """Returns (layer paths, counts of one layer) for identical layers. The rest comes last, with no paths."""
    alike: dict[tuple[str, Launches], list[str]] = defaultdict(list)
    rest = nothing = Launches(0, 0, 0)
    for history in histories:
        for section, counts in by_section(history, layers).items():
            if section.is_layer:
                alike[section.stack, counts].append(section.path)
            else:
                rest += counts
    return [*((paths, counts) for (_, counts), paths in alike.items()), *([([], rest)] if rest != nothing else [])]
