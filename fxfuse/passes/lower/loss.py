"""Lowers a head with its cross-entropy.

The op takes a label for each row of the head, and returns a loss for each. Any shift between the head and the loss is
therefore undone on the labels, and repeated on the losses. torch's own ops then ignore, weigh and reduce them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fxfuse.codegen.matmul.cross_entropy import UNUSED
from fxfuse.codegen.matmul.spec import Loss, MatmulSpec
from fxfuse.codegen.row.spec import Output
from fxfuse.ir.expr import operand, substitute
from fxfuse.passes.edit import Builder
from fxfuse.passes.group import Group
from fxfuse.passes.lower.reader import Argument, Lowered, Reader
from fxfuse.passes.lower.rows import lower_matmul
from fxfuse.patterns.loss import CrossEntropy
from fxfuse.patterns.nodes import RESHAPES, aten, dtype, first_input, is_cast, is_op, rank, shape, value
from fxfuse.patterns.pointwise import is_pointwise
from fxfuse.private import ASSERT_ASYNC

_NONE, _MEAN = 0, 1


def lower_loss(match: CrossEntropy, group: Group, position: Mapping[Node, int]) -> Lowered:
    (part,) = group.parts
    head = lower_matmul(Group([replace(part, nodes=part.nodes - match.nodes)], group.prologue), position)
    assert isinstance(head.spec, MatmulSpec)
    (branch,) = head.spec.branches
    outputs = dict(zip(head.results, branch.epilogue.outputs, strict=True))
    returned = [node for node in outputs if not part.nodes.issuperset(node.users)]
    logits = _logits(match, outputs[match.logits], head.spec.dtype)
    stored = [outputs[node] for node in returned]
    stored += [logits] * (logits not in stored)
    branch = replace(branch, epilogue=replace(branch.epilogue, outputs=tuple(stored)))
    spec = replace(head.spec, branches=(branch,), loss=Loss(stored.index(logits), len(returned), match.smoothing))
    others = map(Argument, filter(None, (match.labels, match.class_weights)))
    return Lowered(spec, [*head.arguments, *others], [*returned, match.root])


def _logits(match: CrossEntropy, output: Output, base: torch.dtype) -> Output:
    """Returns the head's output after the pointwise steps among the views. A last cast to fp32 changes no value."""
    for step in filter(is_pointwise, match.steps):
        formula = Reader({step}, base, [first_input(step)])(step)
        is_exact = is_cast(step) and dtype(step) == torch.float32
        output = Output(substitute(formula, {operand(0): output.value}), output.dtype if is_exact else dtype(step))
    return output


def call_with_labels(
    call: Callable[..., list[Node]], match: CrossEntropy, spec: MatmulSpec, tensors: list[Node], new: Builder
) -> list[Node]:
    """Adds the op through `call`, with the steps on its labels and its losses. `tensors` are `lower_loss`'s."""
    class_weights = tensors.pop() if match.class_weights else None
    labels = tensors.pop()
    is_counted = new.call(aten.ne.Scalar, labels, match.ignored)
    labels = new.call(aten.where.ScalarOther, is_counted, labels, 0)
    bounded = new.call(aten.clamp.default, labels, 0, shape(match.logits)[-1] - 1)
    is_valid = new.call(aten.all.default, new.call(aten.eq.Tensor, bounded, labels))
    new.call(ASSERT_ASYNC, is_valid, "a target of the cross-entropy is out of bounds")
    weights = is_counted
    if class_weights is not None:
        weights = new.call(aten.index.Tensor, new.call(aten.to.dtype, class_weights, torch.float32), [bounded])
        weights = new.call(aten.where.ScalarOther, is_counted, weights, 0.0)

    moves = _moves(match)
    *returned, losses = call(spec, [*tensors, _by_row(labels, moves, tensors[0], new)], new)

    losses = new.call(aten.reshape_as.default, _moved(losses, moves, new), labels)
    losses = losses if class_weights is None else new.call(aten.mul.Tensor, losses, weights)
    loss = new.call(aten.where.ScalarOther, is_counted, losses, 0.0)
    loss = loss if match.reduction == _NONE else new.call(aten.sum.default, loss)
    loss = new.call(aten.div.Tensor, loss, new.call(aten.sum.default, weights)) if match.reduction == _MEAN else loss
    return [*returned, loss if dtype(loss) == dtype(match.root) else new.call(aten.to.dtype, loss, dtype(match.root))]


def _moves(match: CrossEntropy) -> list[Node]:
    """Returns the views that decide which row meets which label. The last reshapes keep the order of the rows."""
    moves = [step for step in match.steps if is_op(step, aten.permute, aten.slice, *RESHAPES)]
    while moves and is_op(moves[-1], *RESHAPES):
        moves.pop()
    return moves


def _by_row(labels: Node, moves: list[Node], x: Node, new: Builder) -> Node:
    """Returns a label for each row of x."""
    rows, sizes = new.call(aten.reshape.default, new.call(aten.to.dtype, labels, torch.float32), [-1]), _column(x, new)
    if moves:
        device = value(labels).device
        unused = new.call(aten.full.default, sizes, UNUSED, dtype=torch.float32, device=device)
        unused = new.call(aten.reshape.default, unused, [-1])
        numbers = new.call(aten.arange.default, new.call(aten.sym_size.int, unused, 0), device=device)
        read = _moved(new.call(aten.reshape.default, numbers, sizes), moves, new)
        rows = new.call(aten.index_copy.default, unused, 0, new.call(aten.reshape.default, read, [-1]), rows)
    return new.call(aten.reshape.default, rows, sizes)


def _moved(column: Node, moves: list[Node], new: Builder) -> Node:
    """Repeats the views of the logits on a tensor with one number for each of their rows."""
    for move in moves:
        if is_op(move, *RESHAPES):
            column = new.call(aten.reshape.default, column, _column(move, new))
        else:
            column = new.call(move.target, column, *move.args[1:], **move.kwargs)
    return column


def _column(node: Node, new: Builder) -> list[Any]:
    return [*(new.size_of(node, axis) for axis in range(rank(node) - 1)), 1]
