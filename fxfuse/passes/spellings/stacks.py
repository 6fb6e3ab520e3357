"""Rewrites a sum over a few stacked MLPs, such as shared experts, as one MLP for each."""

from __future__ import annotations

import functools
from collections.abc import Container

from torch.fx import Node

from fxfuse.passes.edit import Builder
from fxfuse.passes.spellings.registry import respells
from fxfuse.patterns.nodes import RESHAPES, arguments, aten, dtype, first_input, is_op, is_parameter, rank, shape, value
from fxfuse.patterns.pointwise import is_pointwise, operands_of, reduced_axes

_MAX_STACKED = 4  # more are better served by one batched product


@respells(aten.sum)
def sum_of_stacked_linears(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    stack = first_input(node)
    if (rank(stack), rank(node), reduced_axes(node)) != (3, 2, [0]) or shape(stack)[0] not in range(
        1, _MAX_STACKED + 1
    ):
        return None

    def is_private(step: Node) -> bool:
        if step.meta.get("under_autocast") != node.meta.get("under_autocast"):  # it would move to the sum's mode
            return False
        return len(step.users) == 1 and not any(each in frozen for each in (step, *step.all_input_nodes))

    def is_linear(step: Node) -> bool:
        return (
            is_op(step, aten.matmul)
            and all(rank(s) == 3 for s in step.all_input_nodes)
            and is_parameter(arguments(step)["other"])
        )

    last = stack
    while is_private(last) and is_pointwise(last) and len(operands_of(last)) == 1:
        (last,) = operands_of(last)
    if not is_private(last) or not is_linear(last):
        return None

    @functools.cache
    def member(step: Node, index: int) -> Node:
        if rank(step) < 3:
            return step
        if index and shape(step)[0] == 1:
            return member(step, 0)
        if is_private(step) and (is_linear(step) or is_pointwise(step)):
            inputs = {source: member(source, index) for source in step.all_input_nodes}
            return Builder(node, origin=step).again(step, inputs, new.empty_like(step, value(step).shape[1:]))
        if is_op(step, aten.expand) and shape(source := first_input(step))[1:] == shape(step)[1:]:
            return member(source, index)
        if (
            is_op(step, *RESHAPES)
            and shape(step)[0] == 1
            and shape(source := first_input(step))[-1:] == shape(step)[-1:]
        ):
            return new.call(aten.reshape.default, source, [new.size_of(step, 1), new.size_of(step, 2)])
        return new.call(aten.select.int, step, 0, index)

    members = [member(stack, index) for index in range(shape(stack)[0])]
    if dtype(stack) != dtype(node):
        members = [new.call(aten.to.dtype, each, dtype(node)) for each in members]
    return functools.reduce(functools.partial(new.call, aten.add.Tensor), members)
