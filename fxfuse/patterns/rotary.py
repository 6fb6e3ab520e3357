"""Finds the ops applied to each head between its projection and the attention: a rotary embedding, a norm, or both.

There is no list of rotary embedding variants. Any chain of pointwise ops and column rearrangements goes into the kernel
unchanged, so half-split and interleaved, whole and partial are all one case.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass

from torch.fx import Node

from fxfuse.ir.limits import MAX_HEAD_SIZE
from fxfuse.patterns.columns import is_shuffle, is_split, moved_from
from fxfuse.patterns.nodes import arguments, aten, first_input, is_op, is_tensor, rank, shape, value, why_unsupported
from fxfuse.patterns.norm import Norm
from fxfuse.patterns.pointwise import is_pointwise, is_readable, operands_of
from fxfuse.private import hint

_MAX_NODES = 48


@dataclass(frozen=True)
class Heads:
    """The per-head ops that compute a q, k or v. Only `root` is used outside `nodes`, which may be empty."""

    root: Node
    nodes: frozenset[Node] = frozenset()
    norms: tuple[Norm, ...] = ()
    source: Node | None = None  # an input with all of the root's leading axes

    @property
    def rotates(self) -> bool:
        return any(map(is_shuffle, self.nodes))


def find_heads(
    root: Node, position: Mapping[Node, int], norms: Mapping[Node, Norm], reserved: Container[Node]
) -> Heads:
    """Returns the per-head ops that end at `root`. `norms` maps nodes to their norms, which are never split."""
    if not 2 <= rank(root) <= 4 or why_unsupported(root) or hint(value(root).shape[-1]) > MAX_HEAD_SIZE:
        return Heads(root)
    barred: set[Node] = set()
    while True:
        nodes, tails = _steps(root, position, norms, (reserved, barred))
        touched = dict.fromkeys(norms[node] for node in sorted(nodes, key=position.__getitem__) if node in norms)
        partial = [n for n in touched if not n.nodes <= nodes or shape(n.root)[-1:] != shape(root)[-1:]]
        if not partial:
            break
        barred.update(*(norm.nodes for norm in partial))
    leading = Counter(shape(root)[:-1])
    whole = (node for node in tails if node not in nodes and Counter(shape(node)[: -min(tails[node])]) == leading)
    found = Heads(root, frozenset(nodes), tuple(touched), next(whole, None))
    return found if found.source and (found.rotates or found.norms) else Heads(root)


def keeps_head_axis(node: Node, tail: int) -> bool:
    """Returns whether the node is a permute that keeps the last axis, which holds the head, in place."""
    return tail == 1 and is_op(node, aten.permute) and arguments(node)["dims"][-1] == rank(node) - 1


def _steps(
    root: Node, position: Mapping[Node, int], norms: Container[Node], excluded: tuple[Container[Node], ...]
) -> tuple[set[Node], dict[Node, set[int]]]:
    """Collects the fusible ops before `root`, and their tails. Goes latest first, so a node's users are decided."""
    nodes: set[Node] = set()
    tails: dict[Node, set[int]] = {root: {1}}
    waiting = [(-position[root], root)]
    while waiting and len(nodes) < _MAX_NODES:
        _, node = heapq.heappop(waiting)
        tail, *others = tails[node]
        if others or any(node in each for each in excluded) or node.meta.get("is_written"):
            continue
        if node is not root and not _is_read_only_by(node, nodes):
            continue
        if moved := moved_from(node, tail):
            sources, tail = moved
        elif keeps_head_axis(node, tail) and rank(node) == rank(root):
            sources = [first_input(node)]
        elif is_pointwise(node) or (node in norms and tail == 1):
            sources = operands_of(node)
        else:
            continue
        tensors = [source for source in sources if is_tensor(source)]
        if not all(is_readable(source) and _is_narrow(source, tail) for source in tensors):
            continue
        nodes.add(node)
        for source in tensors:
            if source not in tails:
                heapq.heappush(waiting, (-position[source], source))
            tails.setdefault(source, set()).add(tail)
    splits = {source for node in nodes for source in node.all_input_nodes if is_split(source)}
    return nodes | {split for split in splits if nodes.issuperset(split.users)}, tails


def _is_narrow(node: Node, tail: int) -> bool:
    """Returns whether the last `tail` axes are no wider than the largest head's q, k and v side by side."""
    traced = [hint(size) or 0 for size in value(node).shape[-tail:]]
    return 0 < math.prod(traced) <= 3 * MAX_HEAD_SIZE


def _is_read_only_by(node: Node, nodes: set[Node]) -> bool:
    return all(user in nodes or (is_split(user) and nodes.issuperset(user.users)) for user in node.users)
