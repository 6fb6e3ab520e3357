"""Turns nodes of a graph into boxes and edges. Identical layers give equal figures, which share one layout."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch.fx import Node

from fxfuse.inspection.launches import computing_nodes, launches_of, tensors_of
from fxfuse.ir.expr import dtype_name
from fxfuse.passes import PASSES
from fxfuse.passes.history import History, Rewrite
from fxfuse.patterns.nodes import aten, first_input, is_op, shape
from fxfuse.patterns.origin import module_of
from fxfuse.private import formula
from fxfuse.reports.remarks import Remark

_LINE_WIDTH = 42
_SHORT_NAMES = {"scaled_dot_product_attention": "SDPA"}


@dataclass(frozen=True)
class Box:
    """One drawn node. `look` is `op`, `missed`, `port` or `kernel`, and `group` indexes the figure's `groups`."""

    look: str
    title: str
    lines: tuple[str, ...] = ()
    group: int | None = None


@dataclass(frozen=True)
class Figure:
    boxes: tuple[Box, ...]
    edges: tuple[tuple[int, int], ...]
    groups: tuple[str, ...]  # the rule that formed each fusion group


class Stage:
    """A graph after one pass, with all that the history knows of each node."""

    def __init__(self, history: History, name: str) -> None:
        self.history = history
        self.nodes = {node.name: node for node in history.graphs[name].nodes}
        self.calls = {rewrite.call: rewrite for rewrite in history.rewrites}
        # Before the "group" pass, a node's name may belong to an op that canonicalisation later replaces.
        is_grouped = PASSES.index(name) >= PASSES.index("group") and name != PASSES[-1]
        self.members = {member: each for each in history.rewrites for member in each.members} if is_grouped else {}
        self.remarks: dict[str, list[Remark]] = defaultdict(list)
        for node, remark in history.remarks:
            self.remarks[node].append(remark)
        # Views, size arithmetic and mode switches would clutter the figure, so edges pass through them.
        unfused = {node for node, remark in history.remarks if remark.kind != "fused"}
        self._drawn = computing_nodes(history.graphs[name]) | unfused | self.calls.keys()
        self._sources: dict[Node, list[Node]] = {}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes.values():
            inputs = [each for each in node.all_input_nodes if tensors_of(each)]
            behind = ([each] if self._is_linked(each) else self._sources[each] for each in inputs)
            self._sources[node] = list(dict.fromkeys(itertools.chain.from_iterable(behind)))
            for source in self._sources[node] if node.name in self._drawn or node.op == "output" else ():
                self.readers[source].append(node)

    def _is_linked(self, node: Node) -> bool:
        """Returns whether edges are drawn from the node. Weights get none: they are listed with their readers."""
        return node.name in self._drawn or (node.op == "placeholder" and not node.meta.get("is_parameter"))

    def rewrite_of(self, node: Node) -> Rewrite | None:
        return self.calls.get(node.name) or self.members.get(node.name)

    def module(self, node: Node) -> str:
        rewrite = self.calls.get(node.name)
        return rewrite.remark.module if rewrite else module_of(node, self.history.paths)

    def figure(
        self, names: Iterable[str], layer: str = "", shared: Mapping[str, str] | None = None
    ) -> tuple[Figure, list[Node]]:
        """Returns the figure and each box's node. Paths are relative to `layer`, and `shared` has inputs' titles."""
        own = dict.fromkeys(self.nodes[name] for name in names if name in self._drawn)
        rewrites = {each.call: each for node in own if (each := self.rewrite_of(node))}
        groups = list(rewrites)
        boxes: list[Box] = []
        nodes: list[Node] = []
        places: dict[Node, int] = {}
        edges: list[tuple[int, int]] = []

        def add(node: Node, box: Box) -> int:
            boxes.append(box)
            nodes.append(node)
            return len(boxes) - 1

        for node in own:
            sources = self._sources[node]
            for source in sources:
                if source not in places:
                    name = self.history.inputs.get(source.name) or (shared or {}).get(source.name, "input")
                    places[source] = add(source, Box("port", _last_name(name) if layer else name, _shapes(source)))
            rewrite = self.rewrite_of(node)
            places[node] = add(node, self._box(node, layer, groups.index(rewrite.call) if rewrite else None))
            edges.extend((places[source], places[node]) for source in sources)
        for node in own:
            if readers := [user for user in self.readers[node] if user not in own]:
                title = "returned" if all(user.op == "output" for user in readers) else "output"
                edges.append((places[node], add(node, Box("port", title))))
        return Figure(tuple(boxes), tuple(edges), tuple(rewrites[call].remark.rule for call in groups)), nodes

    def _box(self, node: Node, layer: str, group: int | None) -> Box:
        def inside(path: str) -> str:
            return f"{path}.".removeprefix(f"{layer}.").removesuffix(".")

        if (rewrite := self.calls.get(node.name)) and group is not None:
            modules: dict[str, list[str]] = defaultdict(list)
            for remark in rewrite.use.remarks:  # the box already shows what shares the launch
                what = re.sub(r"^\d+ linears in one launch", "linear", remark.reason).partition(", inside ")[0]
                modules[what].append(inside(remark.module))
            lines = [line for what, paths in modules.items() for line in _caption(", ".join(paths), what)]
            count = len(launches_of(rewrite.use))
            title = f"{group + 1} · {rewrite.remark.rule}" + (f" ({count} launches)" if count > 1 else "")
            return Box("kernel", title, (*lines, *_shapes(node)), group)
        remarks, name = self.remarks.get(node.name, []), _SHORT_NAMES.get(op_name(node), op_name(node))
        if unfused := [each for each in remarks if each.kind != "fused"]:
            return Box("missed", name, (f"{unfused[0].kind}: {unfused[0].rule}",), group)
        if remarks:
            return Box("op", name, (*filter(None, [inside(self.module(node))]), *_shapes(node)), group)
        reshapes = all(shape(source) != shape(node) for source in node.all_input_nodes)
        return Box("op", name, _shapes(node) if reshapes else (), group)


def _last_name(path: str) -> str:
    """Returns the last name in a path, such as `keys` for `cache.layers.3.keys`, which is the same in every layer."""
    return next((part for part in reversed(path.split(".")) if not part.isdigit()), path)


def _caption(modules: str, what: str) -> list[str]:
    whole = f"{modules}: {what}" if modules else what
    parts = [whole] if len(whole) <= _LINE_WIDTH or not modules else [f"{modules}:", what]
    return [line for part in parts for line in textwrap.wrap(part, _LINE_WIDTH, break_long_words=False)]


def op_name(node: Node) -> str:
    name = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", str(node.target))
    return "mask summary" if getattr(node.target, "namespace", "") == "fxfuse" and name.startswith("spans") else name


def types_of(node: Node) -> list[str]:
    return [f"{dtype_name(each.dtype)} {list(map(formula, each.shape))}" for each in tensors_of(node)]


def _shapes(node: Node) -> tuple[str, ...]:
    """Returns the node's distinct output shapes. The dtypes are left out to keep the figure narrow."""
    return tuple(dict.fromkeys(each.partition(" ")[2] for each in types_of(node)))


def parameter_of(node: Node) -> Node | None:
    """Returns the parameter that the node is, or is a transpose of, or None."""
    while is_op(node, aten.permute, aten.t, aten.transpose):
        node = first_input(node)
    return node if node.meta.get("is_parameter") else None
