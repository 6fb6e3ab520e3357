"""Finds a mixture that runs every expert on every token, and scales the input to zero for those it has not chosen.

If the experts map zero to zero, only the chosen ones need to run.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from fxfuse.ir.expr import Expr, evaluate, number
from fxfuse.patterns.experts import before_reshapes, is_stack
from fxfuse.patterns.nodes import (
    arguments,
    aten,
    dtype,
    first_input,
    is_getitem,
    is_op,
    rank,
    shape,
    swaps_last_axes,
    why_unsupported,
)
from fxfuse.patterns.pointwise import constant, is_pointwise, operands_of, reduced_axes, translate
from fxfuse.private import untraced


@dataclass(frozen=True)
class DenseExperts:
    """`root` is the sum over the experts of `down`. The lists hold pointwise nodes in the graph's order."""

    root: Node
    x: Node
    scatter: Node  # of the top scores into a constant
    gating: list[Node]  # from there to the scale of each token for each expert
    up: Node
    halves: list[Node]  # the two chunks of `up`
    activation: list[Node]
    down: Node


def as_dense_experts(root: Node, frozen: Container[Node]) -> DenseExperts | None:
    """`root` is any sum."""
    terms = first_input(root)
    down = before_reshapes(terms)
    if reduced_axes(root) != [0] or rank(root) != 2 or not _is_stacked(down) or shape(down) != shape(terms):
        return None
    activation, halves = _steps_before(first_input(down))
    split = first_input(halves[0]) if len(halves) == 2 and all(map(is_getitem, halves)) else None
    if not is_op(split, aten.chunk) or {*map(first_input, halves)} != {split} or arguments(split)["dim"] % 3 != 2:
        return None
    if not _is_stacked(up := first_input(split)) or (scaled := _scaled_copies(first_input(up))) is None:
        return None
    gating, (scatter, *others) = _steps_before(scaled[1])
    if others or not _scatters_top(scatter) or len({dtype(each) for each in (root, up, down, scaled[0])}) > 1:
        return None
    fill = constant(first_input(scatter))
    if fill is None or not _gives_zero(gating or [scatter], [scatter], fill):
        return None
    if not _gives_zero(activation, halves, 0.0):
        return None
    steps = [scatter, *gating, before_reshapes(first_input(up)), up, *activation, down, root]
    if any(each in frozen for each in (scaled[0], root, *(each for step in steps for each in step.all_input_nodes))):
        return None
    return DenseExperts(root, scaled[0], scatter, gating, up, halves, activation, down)


def _is_stacked(node: Node) -> bool:
    if node.target is not aten.matmul.default or why_unsupported(node):
        return False
    rows, weights = arguments(node).values()
    return is_stack(weights) and rank(rows) == 3 and shape(rows)[0] == shape(weights)[0]


def _scaled_copies(rows: Node) -> tuple[Node, Node] | None:
    """Matches `x.repeat(experts, 1) * scales.T.reshape(-1, 1)` as [experts, tokens, width], and returns both."""
    product = before_reshapes(rows)
    if product.target is not aten.mul.Tensor or len(product.all_input_nodes) != 2:
        return None
    count, tokens, width = shape(rows)
    for copies, column in (product.all_input_nodes, product.all_input_nodes[::-1]):
        if not is_op(copies, aten.repeat) or not swaps_last_axes(transposed := before_reshapes(column)):
            continue
        x, scales = first_input(copies), first_input(transposed)
        wanted = [(tokens, width), (count * tokens, width), (tokens, count), (count * tokens, 1)]
        if [*map(shape, (x, copies, scales, column))] == wanted and dtype(x) == dtype(product):
            return x, scales
    return None


def _scatters_top(node: Node) -> bool:
    """Returns whether the node puts numbers at the indices of each row's top scores, which never repeat."""
    if node.target is not aten.scatter.src:
        return False
    _, axis, ids, values = arguments(node).values()
    top = first_input(ids) if is_getitem(ids) and ids.args[1] == 1 else None
    if not is_op(top, aten.topk) or not axis % 2 or not arguments(top)["dim"] % 2:
        return False
    return shape(first_input(top)) == shape(node) and shape(values) == shape(ids) and isinstance(shape(ids)[1], int)


def _steps_before(result: Node) -> tuple[list[Node], list[Node]]:
    """Returns the pointwise nodes that lead to `result`, and the tensors that they read."""
    steps, sources, waiting = set[Node](), set[Node](), [result]
    while waiting:
        node = waiting.pop()
        if not is_pointwise(node) or shape(node) != shape(result) or operands_of(node) != node.all_input_nodes:
            sources.add(node)
        elif node not in steps:
            steps.add(node)
            waiting += node.all_input_nodes
    return sorted(steps), sorted(sources)


def _gives_zero(steps: Sequence[Node], sources: Container[Node], given: float) -> bool:
    @functools.cache
    def read(node: Node) -> Expr:
        return number(given) if node in sources else translate(node, read, None)

    with untraced():
        return bool(evaluate([read(steps[-1])], {}, torch.device("cpu"))[0] == 0)
