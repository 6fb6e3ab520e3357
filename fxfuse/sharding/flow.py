"""Finds which part of each tensor each rank holds.

The input of a block's last linear is split evenly among the ranks. That split is propagated backwards, op by op, until
it reaches weights. A tensor that cannot be split stays replicated, and so does each block that it feeds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.fx import Node

from fxfuse.patterns.effects import written_by
from fxfuse.patterns.nodes import arguments, aten, first_input, is_getitem, is_op, value
from fxfuse.sharding.plan import Cut, Runs
from fxfuse.sharding.rules import (
    Need,
    Placement,
    Unsplittable,
    is_elementwise,
    is_move,
    needs,
    only_split_axes,
    read_by,
    shape,
)
from fxfuse.sharding.trace import Trace
from fxfuse.sharding.tracing import Call


@dataclass(frozen=True)
class Obstacle:
    reason: str
    source: str


class Flow:
    """Propagates splits backwards through a trace. `held` maps each node in a sharded block to its split axes.

    A rank computes only a shard or a partial sum of such a node's gradient. A per-head norm's weight has no split axis.
    """

    def __init__(self, trace: Trace, ranks: int, endings: Collection[str], caches: Collection[Node]) -> None:
        self.trace, self.ranks, self._endings, self._caches = trace, ranks, endings, caches
        self.whole: dict[Node, Obstacle] = {}
        self.refused: dict[str, Obstacle] = {}  # by the path of the last linear
        self._differentiable: set[Node] = set()
        self._projected: set[Node] = set()
        for node in trace.graph.nodes:
            sources, is_given = read_by(node), node.meta.get("is_parameter") or node.meta.get("input") is not None
            is_discrete = isinstance(t := value(node), Tensor) and not (t.is_floating_point() or t.is_complex())
            if (is_given or not self._differentiable.isdisjoint(sources)) and not is_discrete:
                self._differentiable.add(node)
            if "call" in node.meta or not self._projected.isdisjoint(sources):
                self._projected.add(node)
        self._differentiable -= {node for node in caches if node.op == "placeholder"}

    def settle(self) -> None:
        while True:
            known = len(self.whole) + len(self.refused)
            self._sweep()
            self._check_cuts()
            if known == len(self.whole) + len(self.refused):
                return

    def _sweep(self) -> None:
        self.held: dict[Node, Placement] = {}
        self.rows: list[Node] = []
        self.live: set[Node] = set()
        self.cuts: dict[tuple[Call, Node], tuple[Cut, ...]] = {}
        self.edges: dict[Node, list[tuple[Node, Need]]] = defaultdict(list)  # each node's readers in sharded blocks
        self._outside: dict[Node, list[Node]] = defaultdict(list)  # each node's other readers
        for node in reversed(self.trace.graph.nodes):
            if node.op == "output":
                for source in (source for source in node.all_input_nodes if source not in self._caches):
                    self._outside[source].append(node)
            elif self.edges[node] or self._outside[node] or not self._is_idle(node):
                self.live.add(node)
                self._visit(node)

    def _is_idle(self, node: Node) -> bool:
        """Returns whether `node` may be ignored if unread. Python may keep other results, which could mix heads."""
        is_state = node in self._caches or bool(written_by(node)) or is_op(node, aten.cat, aten.slice_scatter)
        return is_move(node) or is_elementwise(node) or is_getitem(node) or is_state or node.op == "placeholder"

    def _visit(self, node: Node) -> None:
        edges, found = self.edges[node], None
        held = _merged([need for _, need in edges], shape(node))
        if edges and (any(need.held for _, need in edges) or node in self._differentiable):
            try:
                found = self._inside(node, held)
                self.held[node] = held
            except Unsplittable as error:
                source = (error.reader or node).meta["source"] or node.meta["source"]
                self._keep_whole(node, self.whole.get(node) or Obstacle(str(error), source))
        call = node.meta.get("call")
        if found is None and call and call.path in self._endings and call.path not in self.refused:
            found = self._as_row(node, call)
        for need in found or ():
            self.edges[need.source].append((node, need))
        inside = {need.source for need in found or ()}
        for source in (source for source in read_by(node) if source not in inside):
            self._outside[source].append(node)

    def _inside(self, node: Node, held: Placement) -> list[Need]:
        if node in self.whole:
            raise Unsplittable(self.whole[node].reason)
        is_even = all(_suffices(held, need) for _, need in self.edges[node])
        for user in self._outside[node] + [user for user, need in self.edges[node] if not (is_even or need.held)]:
            raise Unsplittable(f"{_described(node)} is also {_use(user)}, which needs all of it", user)
        if not is_even:
            raise Unsplittable(f"the readers of {_described(node)} need different parts of it")
        if any(len(set(table.sum(1).tolist())) > 1 for table in held.values()):
            raise Unsplittable(f"the ranks' shares of {_described(node)} would differ in size")
        if node.op == "placeholder":
            self._check_stored(node, held)
            return []
        found = needs(node, held)
        if "call" in node.meta and held.keys() <= {len(shape(node)) - 1}:  # the linear all-reduces its input's gradient
            return [need for need in found if need.source is not first_input(node)]
        return found

    def _check_stored(self, node: Node, held: Placement) -> None:
        if node.meta["name"] is None and node not in self._caches:
            raise Unsplittable("it reads a tensor that is neither the model's own nor an argument of a module")
        if len(held) > 1 or not all(table.any(0).all() for table in held.values()):
            raise Unsplittable(f"{_described(node)} would be split along two axes, or has parts that nothing reads")
        if node.meta["is_parameter"] and is_shared(held) and self.site_of(node) is None:
            raise Unsplittable(f"{_described(node)} is read outside the module that holds it")

    def site_of(self, parameter: Node) -> str | None:
        """Returns the path of the innermost module that holds `parameter` and runs all reads of it, or None.

        A leaf such as a norm is the last choice: the gradient's all-reduce would separate ops that share a kernel.
        """
        name, model = parameter.meta["name"], self.trace.model
        paths = set.intersection(*({call.path for call in user.meta["calls"]} for user, _ in self.edges[parameter]))
        holders = [path for path in paths if not path or name.startswith(f"{path}.")]
        return max(
            holders, key=lambda path: (bool(list(model.get_submodule(path).children())), len(path)), default=None
        )

    def _as_row(self, node: Node, call: Call) -> list[Need] | None:
        x, weight, _ = arguments(node).values()
        if (width := shape(x)[-1]) % self.ranks:
            reason = f"its {width} channels do not divide among {self.ranks} ranks"
            self.refused[call.path] = Obstacle(reason, node.meta["source"])
            return None
        table = np.repeat(np.eye(self.ranks, dtype=bool), width // self.ranks, axis=1)
        self.rows.append(node)
        return [Need(x, {len(shape(x)) - 1: table}), Need(weight, {1: table})]

    def _keep_whole(self, node: Node, obstacle: Obstacle) -> None:
        """Keeps `node` replicated. Each sharded reader slices it on entry to its module, or else is replicated too."""
        waiting = [node]
        while waiting:
            node = waiting.pop()
            self.whole.setdefault(node, obstacle)
            for user, need in self.edges[node]:
                if (not need.held and node not in self._differentiable) or self._cut(node, user, need):
                    continue
                if user not in self.held:
                    self.refused.setdefault(user.meta["call"].path, obstacle)
                elif user not in self.whole:
                    self.whole[user] = obstacle
                    waiting.append(user)

    def _cut(self, node: Node, user: Node, need: Need) -> bool:
        call = next((call for call in reversed(user.meta["calls"]) if node in call.inputs.values()), None)
        if call is None or node in call.outputs or len(need.held) > 1 or (need.held and node in self._projected):
            return False
        theirs = [other for reader, other in self.edges[node] if call in reader.meta["calls"]]
        if any(call in reader.meta["calls"] for reader in self._outside[node]):
            return False
        if any(not _suffices(need.held, other) or (other.window or [None])[0] in need.held for other in theirs):
            return False
        part: tuple[int, int, Runs] | tuple[()] = ()
        for axis, table in need.held.items():
            size = table.shape[1]
            period = next(p for p in range(1, size + 1) if not size % p and (table[:, p:] == table[:, :-p]).all())
            runs = [runs_of(row[:period]) for row in table]
            if any(len(each) != 1 for each in runs):
                return False
            part = axis - len(shape(node)), period, tuple(each[0] for each in runs)
        self.cuts[call, node] = tuple(Cut(place, *part) for place, given in call.inputs.items() if given is node)
        return True

    def _check_cuts(self) -> None:
        """Gives up on the modules that would need to slice an argument in some of their calls but not in all."""
        by_path = defaultdict(list)
        for call in self.trace.calls:
            by_path[call.path].append(call)
        for (call, node), cuts in self.cuts.items():
            for other, cut in ((other, cut) for other in by_path[call.path] for cut in cuts):
                given = other.inputs.get(cut.place)
                if given is not None and cut not in self.cuts.get((other, given), ()):
                    users = [user for user, _ in self.edges[node] if call in user.meta["calls"]]
                    self.give_up(users, f"the calls of {call.path or 'the model'} need different parts of an argument")

    def give_up(self, nodes: Iterable[Node], reason: str, source: str = "") -> None:
        for node in nodes:
            obstacle = Obstacle(reason, source or node.meta["source"])
            if node in self.held:
                self.whole.setdefault(node, obstacle)
            else:
                self.refused.setdefault(node.meta["call"].path, obstacle)


def local_shape(sizes: Sequence[int], held: Placement) -> tuple[int, ...]:
    return tuple(int(held[axis][0].sum()) if axis in held else size for axis, size in enumerate(sizes))


def is_shared(held: Placement) -> bool:
    return all((table.sum(0) > 1).any() for table in held.values())


def runs_of(row: np.ndarray) -> Runs:
    edges = np.flatnonzero(np.diff(row, prepend=False, append=False)).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def _merged(found: Sequence[Need], sizes: Sequence[int]) -> Placement:
    held = {axis: table.copy() for need in found for axis, table in need.held.items()}
    for need in found:
        for axis, table in held.items():
            if axis in need.held:
                table |= need.held[axis]
            else:
                table[:, need.window[1] if need.window and need.window[0] == axis else slice(None)] = True
    return only_split_axes(held)


def _suffices(held: Placement, need: Need) -> bool:
    """Returns whether each rank holds exactly what `need` asks, or holds it in the same slice as all other ranks."""
    axis, window = need.window or (None, range(0))
    for each in held.keys() | need.held.keys():
        if each not in held or (each != axis and not np.array_equal(held[each], need.held.get(each, ()))):
            return False
    if axis is None or axis not in held:
        return True
    start = int(held[axis][0, : window.start].sum())
    for rank, row in enumerate(held[axis]):
        wanted = need.held[axis][rank].nonzero()[0] if axis in need.held else np.array(window)
        if not np.array_equal(row.nonzero()[0][start :: window.step][: len(wanted)], wanted):
            return False
    return True


def _described(node: Node) -> str:
    if node.op == "placeholder":
        return node.meta["name"] or "an input"
    return f"the result of {node.meta['call'].path}" if "call" in node.meta else "a tensor inside it"


def _use(user: Node) -> str:
    if user.op == "output":
        return "returned or kept"
    return f"read by {user.meta['call'].path if 'call' in user.meta else getattr(user.target, '__name__', '')}"
