"""Finds a softmax, either as the op or as any way of writing `exp(x) / sum(exp(x))`."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxfuse.patterns.nodes import arguments, aten, first_input, is_cast, is_op, rank
from fxfuse.patterns.pointwise import reduced_axes


@dataclass(frozen=True)
class Softmax:
    """A softmax of `x`. `root` holds the probabilities, or only the exponentials if there is a `late_div`.

    The ways to write a softmax overflow and round differently, so a kernel needs to know which one it replaces.
    """

    root: Node
    x: Node
    axes: list[int]
    nodes: frozenset[Node]
    unshifted: Node | None = None  # the `exp`, if the maximum is not subtracted first, so that it can overflow
    log_total: Node | None = None  # the `logsumexp`, if it is rounded and then subtracted from the scores
    late_div: Node | None = None  # the division, if it follows the product with the values


def as_softmax(node: Node) -> Softmax | None:
    if is_op(node, aten.softmax):
        return _builtin(node, node)
    if is_op(node, aten.exp):
        return _builtin(node, first_input(node)) if is_op(first_input(node), aten.log_softmax) else _via_logsumexp(node)
    if (quotient := _quotient(node)) is None:
        return None
    numerator, total, steps = quotient
    is_late = is_op(numerator, aten.matmul)
    weights = first_input(numerator) if is_late else numerator
    while is_late and is_cast(weights):
        weights = first_input(weights)
    if not (is_op(weights, aten.exp) and _reduces(total, weights, aten.sum)):
        return None
    axes = reduced_axes(total)
    x, shift = _unshifted(first_input(weights), axes)
    nodes = frozenset([weights, total, *steps, *shift])
    return Softmax(
        weights if is_late else node, x, axes, nodes, None if shift else weights, late_div=node if is_late else None
    )


def _builtin(root: Node, op: Node) -> Softmax:
    x, axes = first_input(op), [arguments(op)["dim"] % max(rank(op), 1)]
    x, shift = _unshifted(x, axes) if arguments(op)["dtype"] in (None, torch.float32) else (x, [])
    return Softmax(root, x, axes, frozenset([root, op, *shift]))


def _via_logsumexp(root: Node) -> Softmax | None:
    scores, log_total = _difference(first_input(root))
    if not _reduces(log_total, scores, aten.logsumexp):
        return None
    axes = reduced_axes(log_total)
    x, shift = _unshifted(scores, axes)
    nodes = frozenset([root, first_input(root), log_total, *shift])
    return Softmax(root, x, axes, nodes, log_total=None if shift else log_total)


def _quotient(node: Node) -> tuple[Any, Any, list[Node]] | None:
    """If `node` is `a / b` or `a * reciprocal(b)`, returns a, b and the nodes that do the division."""
    if node.target is aten.div.Tensor:
        return node.args[0], node.args[1], [node]
    if node.target is aten.mul.Tensor:
        for numerator, inverse in (node.args, node.args[::-1]):
            if isinstance(inverse, Node) and is_op(inverse, aten.reciprocal):
                return numerator, first_input(inverse), [node, inverse]
    return None


def _difference(node: Node) -> tuple[Any, Any]:
    is_plain = node.target is aten.sub.Tensor and arguments(node)["alpha"] == 1
    return (node.args[0], node.args[1]) if is_plain else (None, None)


def _unshifted(x: Node, axes: list[int]) -> tuple[Node, list[Node]]:
    """If `x` is `scores - max(scores)`, returns the scores and the nodes of that shift. Otherwise returns `x, []`."""
    scores, peak = _difference(x)
    steps = [peak]
    if is_op(steps[-1], aten.detach):
        steps.append(first_input(steps[-1]))
    if getattr(steps[-1], "target", None) is operator.getitem and steps[-1].args[1] == 0:
        steps.append(first_input(steps[-1]))
    if _reduces(steps[-1], scores, aten.amax, aten.max) and reduced_axes(steps[-1]) == axes:
        return scores, [x, *steps]
    return x, []


def _reduces(node: Node, source: Node, *ops: object) -> bool:
    return is_op(node, *ops) and node.args[0] is source and bool(arguments(node).get("keepdim"))
