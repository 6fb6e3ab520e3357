"""Finds a sparse attention's indexer: `weights @ f(q @ k)`, a sum over the heads that gives each key one score."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from fxfuse.ir.limits import FLOATS, MAX_INDEXER_SIZE
from fxfuse.patterns.nodes import (
    Miss,
    agree,
    arguments,
    aten,
    dtype,
    first_input,
    is_cast,
    is_op,
    rank,
    shape,
    sizes,
    why_unsupported,
)
from fxfuse.patterns.pointwise import is_pointwise, operands_of


@dataclass(frozen=True)
class Indexer:
    """q is [batch, queries, heads, size], and k is [batch, 1, size, keys] or lacks that second axis."""

    root: Node
    weights: Node
    scores: Node  # f(product)
    product: Node
    q: Node
    k: Node
    dtype: torch.dtype  # holds both q and k as the product reads them
    nodes: frozenset[Node]


def find_indexers(graph: Graph, taken: Container[Node]) -> Iterator[Indexer | Miss]:
    for root in graph.find_nodes(op="call_function", target=aten.matmul.default):
        weights, scores = arguments(root).values()
        steps = [scores]
        while is_pointwise(steps[-1]) and len(operands_of(steps[-1])) == 1:
            steps += operands_of(steps[-1])
        if not is_op(product := steps[-1], aten.matmul) or root in taken or product in taken:
            continue
        q, k = arguments(product).values()
        if rank(q) != 4 or rank(k) != 4 or shape(k)[1] != 1 or shape(scores) != shape(product):
            continue
        batch, queries, heads, _ = sizes(q)
        if rank(weights) == 4 and agree((*sizes(weights), sizes(k)[0]), (batch, queries, 1, heads, batch)):
            yield _checked(root, steps)


def _checked(root: Node, steps: list[Node]) -> Indexer | Miss:
    (weights, scores), (q, k) = arguments(root).values(), arguments(product := steps[-1]).values()
    if reason := why_unsupported(root, weights, q, k):
        return Miss(root, "indexer", reason, "declined")
    if not all(isinstance(size, int) and size <= MAX_INDEXER_SIZE for size in shape(q)[2:]):
        reason = f"the number of heads and their size must be fixed, and at most {MAX_INDEXER_SIZE}"
        return Miss(root, "indexer", reason, "declined")
    if any(len(step.users) > 1 for step in steps):
        return Miss(root, "indexer", "the scores of each head are also read elsewhere", "declined")
    # The product of two half-precision numbers is exact in fp32, so tensor cores can take them before their casts.
    casts = [q, k, *(k.all_input_nodes[:1] if is_op(k, aten.unsqueeze) and k.args[1] in (1, -3) else ())]
    if dtype(product) == torch.float32 and all(len(node.users) == 1 for node in casts):
        halves = [first_input(node) for node in (q, casts[-1]) if is_cast(node) and dtype(node) == torch.float32]
        if len(halves) == 2 and dtype(halves[0]) == dtype(halves[1]) in FLOATS:
            q, k = halves
            return Indexer(root, weights, scores, product, q, k, dtype(q), frozenset([root, *steps, *casts]))
    return Indexer(root, weights, scores, product, q, k, dtype(product), frozenset([root, *steps]))
