"""Follows an attention from its softmax to its result, through a sink, a second mask or a deferred division."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.fx import Node

from fxfuse.patterns.factors import is_batch_head_reshape
from fxfuse.patterns.nodes import (
    Miss,
    agree,
    arguments,
    aten,
    dtype,
    first_input,
    is_cast,
    is_op,
    is_tensor,
    only_user,
    rank,
    shape,
    sizes,
)
from fxfuse.patterns.pointwise import between, constant, is_pointwise, reduced_axes
from fxfuse.patterns.softmax import Softmax

DROPOUT = "the rate of dropout on the probabilities is not a fixed number under 1"
_MAX_STEPS = 8  # the most ops allowed between a logsumexp and the result


@dataclass(frozen=True)
class Probabilities:
    """The `nodes` from an attention's softmax to its result `root`. `pv` is the matmul with the values."""

    softmax: Softmax
    scores: Node
    pv: Node
    root: Node
    nodes: frozenset[Node]
    start: Node  # the probabilities, before dropout or any other factor
    sink: Node | None = None  # an attention sink: an extra score that has no value vector
    log_total: Node | None = None  # the scores' logsumexp, on which the steps after `pv` depend
    clears_nan: bool = False
    zeroing: Node | None = None  # the op that overwrites probabilities with zeros, even where they are NaN


def split_sink(softmax: Softmax) -> tuple[Node, Node | None]:
    """Splits a softmax's input into the keys' scores and the sink column concatenated to them, or None."""
    joined = softmax.x
    if is_op(joined, aten.cat) and arguments(joined)["dim"] % rank(joined) == rank(joined) - 1:
        parts = arguments(joined)["tensors"]
        if len(parts) == 2 and all(dtype(part) == dtype(joined) and rank(part) == rank(joined) for part in parts):
            for scores, sink in (parts, parts[::-1]):
                if shape(sink)[-1] == 1 and not _is_product(sink):
                    return scores, sink
    return joined, None


def follow_probabilities(softmax: Softmax, position: Mapping[Node, int]) -> Probabilities | Miss:
    def miss(reason: str) -> Miss:
        return Miss(softmax.root, "attention", reason)

    scores, sink = split_sink(softmax)
    steps, start, clears_nan = [softmax.root], softmax.root, False
    if sink is not None:
        start = only_user(start) or start
        while is_cast(start) and only_user(start):
            steps.append(start)
            start = next(iter(start.users))
        if softmax.unshifted or softmax.log_total or not _slices_off_sink(start, softmax.x, scores):
            return miss("a column joins the scores, but is not just cut off the probabilities")
        steps.append(start)
    while (user := _next(steps[-1], softmax)) is not None and (_keeps_values(user) or _reweights(user, steps[-1])):
        steps.append(user)
    if user is not None and sink is None and _clears_nan(user) and all(map(_keeps_values, steps[1:])):
        steps.append(start := user)
        clears_nan = not softmax.late_div and not softmax.unshifted
        while (user := only_user(steps[-1])) is not None and _keeps_values(user):
            steps.append(user)
        user = user if clears_nan else start
    if user is None or user.op == "output":
        reason = "the probabilities are also returned or used elsewhere, so they must be stored"
        return Miss(softmax.root, "attention", reason, "declined")
    if is_op(user, aten.dropout):
        return Miss(user, "attention", DROPOUT, "declined")
    if not is_op(user, aten.matmul) or user.args[1] is steps[-1]:
        return miss(f"the probabilities go to {user.target}, not to the left of a product with the values")
    rounded = [*steps, *(node for node in softmax.nodes if is_op(node, aten.exp, aten.sum, aten.log_softmax))]
    if any(dtype(node) not in (torch.float32, dtype(user)) for node in rounded):
        return miss("the probabilities are rounded to another dtype than the values have")

    zeroing, *others = [*filter(zeroed_where, steps[1:]), None]
    if any(others):
        return miss("zeros are put into the probabilities more than once")

    nodes, root, log_total = {*steps, user, *([softmax.x] if sink else [])}, user, None
    if softmax.late_div is not None:
        root = softmax.late_div
        if only_user(user) is not root or dtype(root) != dtype(user):
            return miss("the product with the values is used or widened before its division")
        if softmax.unshifted:
            return miss("the softmax does not subtract the maximum, so its product overflows where a kernel's does not")
    elif sink is None and not clears_nan and (rescaled := _logsumexp_sink(user, scores, softmax, position)):
        root, log_total = rescaled
        nodes |= {log_total, *between(log_total, root, position)}
    return Probabilities(softmax, scores, user, root, frozenset(nodes), start, sink, log_total, clears_nan, zeroing)


def _is_product(node: Node) -> bool:
    """Returns whether the node comes from a matmul. That tells the scores of a single key from a sink column."""
    while is_pointwise(node) and node.all_input_nodes:
        node = first_input(node)
    return is_op(node, aten.matmul)


def _slices_off_sink(node: Node, joined: Node, scores: Node) -> bool:
    if not is_op(node, aten.slice) or not agree(sizes(node), sizes(scores)):
        return False
    named = arguments(node)
    return named["step"] == 1 and (named["start"] or 0) == arguments(joined)["tensors"].index(scores)


def _next(node: Node, softmax: Softmax) -> Node | None:
    users = [user for user in node.users if user not in softmax.nodes]
    return users[0] if len(users) == 1 else None


def _keeps_values(node: Node) -> bool:
    return is_cast(node) or is_batch_head_reshape(node) or is_op(node, aten.clone, aten.contiguous)


def _reweights(node: Node, probabilities: Node) -> bool:
    """Returns whether `node` multiplies each probability by a factor or replaces it with zero."""
    if not is_pointwise(node) or not agree(sizes(node), sizes(probabilities)):
        return False
    if is_op(node, aten.mul, aten.div):
        return node.args[0] is not node.args[1] and (is_op(node, aten.mul) or node.args[0] is probabilities)
    return zeroed_where(node) is not None


def zeroed_where(node: Node) -> tuple[Node, bool] | None:
    """If `node` writes zeros where a condition has a certain truth value, returns the condition and that value."""
    named = arguments(node) if is_op(node, aten.masked_fill, aten.where) else {}
    for name, when in (("value", True), ("self", True), ("other", False)):
        if name in named and constant(named[name]) == 0 and ("mask" in named) == (name == "value"):
            return named.get("mask") or named["condition"], when
    return None


def _clears_nan(node: Node) -> bool:
    return is_op(node, aten.nan_to_num) and not arguments(node)["nan"]


def _logsumexp_sink(pv: Node, scores: Node, softmax: Softmax, position: Mapping[Node, int]) -> tuple[Node, Node] | None:
    """Matches a sink written as `result * f(logsumexp(scores))`, and returns that product and the logsumexp."""
    root = only_user(pv)
    others = [user for user in scores.users if user not in softmax.nodes]
    if not is_op(root, aten.mul) or dtype(root) != dtype(pv):
        return None
    if len(others) != 1 or not is_op(log_total := others[0], aten.logsumexp) or reduced_axes(log_total) != softmax.axes:
        return None
    steps = between(log_total, root, position) - {root}
    sides = [side for node in (*steps, root) for side in node.all_input_nodes if is_tensor(side) and side is not pv]
    by_row = all(shape(side)[-1:] in ((), (1,)) for side in sides) and agree(sizes(root), sizes(pv))
    fits = arguments(log_total)["keepdim"] and len(steps) <= _MAX_STEPS and all(map(is_pointwise, steps))
    return (root, log_total) if fits and by_row else None
