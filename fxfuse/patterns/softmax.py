"""Softmax: the op, or `exp(x - max(x)) / sum(exp(x - max(x)))`."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from fxfuse.patterns.nodes import arguments, aten, first_input, is_op, rank
from fxfuse.patterns.pointwise import reduced_axes


@dataclass(frozen=True)
class Softmax:
    root: Node
    x: Node
    axes: list[int]
    nodes: frozenset[Node]
    shifted: bool = True  # without the shift by the maximum, exp overflows where a kernel's would not


def as_softmax(node: Node) -> Softmax | None:
    if is_op(node, aten.softmax):
        x, axes = first_input(node), [arguments(node)["dim"] % max(rank(node), 1)]
        x, shift = _unshifted(x, axes) if arguments(node)["dtype"] in (None, torch.float32) else (x, [])
        return Softmax(node, x, axes, frozenset([node, *shift]))
    if node.target is not aten.div.Tensor:
        return None
    weights, total = arguments(node).values()
    if not (is_op(weights, aten.exp) and _reduces(total, weights, aten.sum)):
        return None
    axes = reduced_axes(total)
    x, shift = _unshifted(first_input(weights), axes)
    return Softmax(node, x, axes, frozenset([node, weights, total, *shift]), shifted=bool(shift))


def _unshifted(x: Node, axes: list[int]) -> tuple[Node, list[Node]]:
    """If `x` is `scores - max(scores)`: the scores, and the nodes after them."""
    if x.target is not aten.sub.Tensor or arguments(x)["alpha"] != 1:
        return x, []
    scores, peak, _ = arguments(x).values()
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
