"""Finds a cross-entropy, and follows its logits back through the views that shift and flatten them."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from fxfuse.ir.limits import MAX_CLASSES
from fxfuse.patterns.nodes import (
    RESHAPES,
    Miss,
    arguments,
    aten,
    dtype,
    first_input,
    is_cast,
    is_op,
    rank,
    shape,
    value,
    why_unsupported,
)
from fxfuse.patterns.pointwise import is_pointwise, operands_of


@dataclass(frozen=True)
class CrossEntropy:
    """`steps` lead from `logits`, whose last axis has the classes, to the loss's input, whose second axis has them."""

    root: Node
    logits: Node
    steps: tuple[Node, ...]
    labels: Node
    class_weights: Node | None
    reduction: int  # torch's number: none, mean or sum
    ignored: Any
    smoothing: float
    log_softmax: Node | None  # if the loss is written as `nll_loss` of this

    @property
    def nodes(self) -> frozenset[Node]:
        return frozenset([self.root, *self.steps, *filter(None, [self.log_softmax])])


def find_losses(graph: Graph, heads: Container[Node]) -> Iterator[CrossEntropy | Miss]:
    """`heads` are the results of linears. One with an adapter may end in a cast, which is then no step of the loss."""
    for node in graph.nodes:
        if is_op(node, aten.cross_entropy_loss):
            yield _checked(node, first_input(node), None, heads)
        elif is_op(node, aten.nll_loss, aten.nll_loss_nd) and is_op(source := first_input(node), aten.log_softmax):
            yield _checked(node, first_input(source), source, heads)


def _checked(root: Node, x: Node, log_softmax: Node | None, heads: Container[Node]) -> CrossEntropy | Miss:
    def declined(reason: str) -> Miss:
        return Miss(root, "loss", reason, "declined")

    _, labels, class_weights, reduction, ignored, *_ = arguments(root).values()
    smoothing = max(arguments(root).get("label_smoothing", 0.0), 0.0)  # as in torch
    if reason := why_unsupported(root, x):
        return declined(reason)
    if dtype(labels) != torch.int64 or rank(x) < 2:
        return declined("its targets are not one class for each row of a batch")
    if not isinstance(shape(x)[1], int) or shape(x)[1] > MAX_CLASSES:
        return declined(f"the number of classes must be fixed, and at most {MAX_CLASSES:,}")
    if smoothing and class_weights:
        return declined("its label smoothing comes with class weights")
    if log_softmax is not None:
        is_narrowed = dtype(log_softmax) not in (dtype(x), torch.float32)
        if arguments(log_softmax)["dim"] % rank(x) != 1 or len(log_softmax.users) > 1 or is_narrowed:
            return declined("its log_softmax runs over another axis, rounds its input or is also read elsewhere")
    steps, axis, found = list[Node](), 1, None
    while True:
        if axis == rank(x) - 1:
            found = x, tuple(steps)
        if x in heads or len(x.users) > 1 or (before := _axis_before(x, axis)) is None:
            break
        steps.insert(0, x)
        x, axis = first_input(x), before
    if found is None:
        return declined("the classes are not the last axis of a linear's result")
    return CrossEntropy(root, *found, labels, class_weights, reduction, ignored, float(smoothing), log_softmax)


def _axis_before(node: Node, axis: int) -> int | None:
    """Returns where the classes lie in the input of a step that keeps each row whole, and repeats none."""
    if not node.all_input_nodes or dtype(node) != getattr(value(x := first_input(node)), "dtype", None):
        return axis if is_cast(node) and not why_unsupported(first_input(node)) else None
    if is_op(node, aten.permute):
        return int(arguments(node)["dims"][axis])
    if is_op(node, *RESHAPES):
        return rank(x) - 1 if axis == rank(node) - 1 and shape(x)[-1:] == shape(node)[-1:] else None
    if is_op(node, aten.slice):
        return axis if arguments(node)["dim"] % rank(node) != axis else None
    is_unary = is_pointwise(node) and operands_of(node) == [x] and shape(x) == shape(node)
    return axis if is_unary or is_op(node, aten.clone, aten.contiguous) else None
