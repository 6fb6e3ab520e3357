"""Finds the ops applied to each head between its projection and the attention: a rotary embedding, a norm, or both.

There is no list of rotary embedding variants. Any chain of pointwise ops and column rearrangements goes into the kernel
unchanged, so half-split and interleaved, whole and partial are all one case. The chain may pass
through one `cat` of streams, such as a text's tokens and an image's, if each stream has per-head ops of its own.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass

from torch.fx import Node

from fxfuse.ir.limits import MAX_HEAD_SIZE
from fxfuse.patterns.columns import SELECTIONS, is_shuffle, is_split, moved_from
from fxfuse.patterns.nodes import (
    RESHAPES,
    arguments,
    aten,
    dtype,
    first_input,
    is_getitem,
    is_op,
    is_tensor,
    rank,
    shape,
    value,
    why_unsupported,
)
from fxfuse.patterns.norm import Norm
from fxfuse.patterns.pointwise import between, is_pointwise, is_readable, operands_of
from fxfuse.private import hint

_MAX_NODES = 48


@dataclass(frozen=True)
class Heads:
    """The per-head ops that compute a q, k or v. Only `root` is used outside `nodes`, which may be empty."""

    root: Node
    nodes: frozenset[Node] = frozenset()
    norms: tuple[Norm, ...] = ()
    source: Node | None = None  # an input with all of the root's leading axes
    join: Node | None = None  # a `cat` along a leading axis. Each of its inputs then has such a source instead.

    @property
    def rotates(self) -> bool:
        return any(map(is_shuffle, self.nodes - {self.join}))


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
        joins = [node for node in nodes if tails.get(node) == {1} and _joins_streams(node)]
        if partial:
            barred.update(*(norm.nodes for norm in partial))
        elif joins and not (len(joins) == 1 and _is_worth_joining(joins[0], root, nodes, tails, norms, position)):
            barred.add(min(joins))
        else:
            break
    join, source = next(iter(joins), None), _source(root, tails.keys() - nodes, tails)
    found = Heads(root, frozenset(nodes), tuple(touched), None if join else source, join)
    return found if join or (source and (found.rotates or found.norms)) else Heads(root)


def find_loose_rotations(ends: Iterable[Node], find: Callable[[Node], Heads], results: Container[Node]) -> list[Heads]:
    """Returns the rotary embeddings of `results` of which `ends` are views, such as a vision tower's windows.

    With no attention to vouch for it, a chain counts only if it has a shuffle and two products with tables.
    """

    def is_rotation(heads: Heads) -> bool:
        products = [node for node in heads.nodes if is_op(node, aten.mul) and len(operands_of(node)) == 2]
        return heads.rotates and len(products) > 1 and bool(heads.source and _before_views(heads.source) in results)

    return list(filter(is_rotation, map(find, dict.fromkeys(map(_before_views, ends)))))


def _before_views(node: Node) -> Node:
    while (
        is_op(node, aten.permute, *SELECTIONS)
        or (is_getitem(node) and is_split(first_input(node)))
        or (is_op(node, *RESHAPES) and not is_shuffle(first_input(node)))
    ):
        node = first_input(node)
    return node


def _source(result: Node, inputs: Container[Node], tails: Mapping[Node, set[int]]) -> Node | None:
    leading = Counter(shape(result)[:-1])
    return next((n for n in tails if n in inputs and Counter(shape(n)[: -min(tails[n])]) == leading), None)


def _joins_streams(node: Node) -> bool:
    if not is_op(node, aten.cat) or arguments(node)["dim"] % rank(node) == rank(node) - 1 or rank(node) != 4:
        return False
    return all((rank(part), dtype(part)) == (rank(node), dtype(node)) for part in node.all_input_nodes)


def _is_worth_joining(
    join: Node,
    root: Node,
    nodes: set[Node],
    tails: Mapping[Node, set[int]],
    norms: Container[Node],
    position: Mapping[Node, int],
) -> bool:
    """Returns whether each stream has a norm or a rotation, and each row of `root` reads its own row of `join`."""
    top = root
    while keeps_head_axis(top, 1):
        top = first_input(top)
    if shape(top)[:-1] != shape(join)[:-1] or any(is_op(node, aten.permute) for node in between(join, top, position)):
        return False
    for stream in join.all_input_nodes:
        own = [stream]
        for node in own:  # the list grows by the stream's steps and their inputs
            own += [source for source in node.all_input_nodes if node in nodes and source not in own]
        has_steps = any(node in norms or is_shuffle(node) for node in nodes.intersection(own))
        if not has_steps or _source(stream, set(own) - nodes, tails) is None:
            return False
    return True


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
        elif tail == 1 and _joins_streams(node):
            sources = node.all_input_nodes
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
