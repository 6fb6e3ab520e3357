"""Recognises modules that are a single linear layer, by the ops that they run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.nn import Module

from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, is_op, shape, value
from fxfuse.private import UNSAFE_VIEW
from fxfuse.sharding.plan import Form

_RESHAPES = (aten.view, aten.reshape, aten.flatten, aten.unflatten, UNSAFE_VIEW, aten.contiguous)


def product(x: Tensor, module: Module, form: Form) -> Tensor:
    weight = getattr(module, form.weight)
    return F.linear(x, weight.t() if form.transposed else weight, getattr(module, form.bias) if form.bias else None)


def form_of(module: Module, x: Node, output: Node, made: Sequence[Node]) -> Form | None:
    """Returns the module's `Form` if the nodes `made` by one call, from `x` to `output`, are a linear, else None."""
    names = {id(parameter): name for name, parameter in module.named_parameters(recurse=False)}
    left = set(made)

    def unshaped(node: Node) -> Node:
        while node in left and is_op(node, *_RESHAPES) and shape(node)[-1:] == shape(first_input(node))[-1:]:
            left.remove(node)
            node = first_input(node)
        return node

    node, bias = unshaped(output), None
    if node in left and is_op(node, aten.add, aten.add_) and len(node.all_input_nodes) == 2 and not node.kwargs:
        left.remove(node)
        node, bias = sorted(node.all_input_nodes, key=lambda side: side.op == "placeholder")
        node = unshaped(node)
    if node not in left or not is_op(node, aten.linear, aten.addmm, aten.matmul, aten.mm) or node.kwargs:
        return None
    left.remove(node)
    named, transposed = list(arguments(node).values()), not is_op(node, aten.linear)
    operands: Any = (*named[1:3], named[0]) if is_op(node, aten.addmm) else (*named, None)[:3]
    rows, weight, own_bias = operands
    while weight in left and _swaps_axes(weight):
        left.remove(weight)
        weight, transposed = first_input(weight), not transposed
    biases = [each for each in (bias, own_bias) if each is not None]
    if unshaped(rows) is not x or left or len(biases) > 1 or len(shape(weight)) != 2 or not shape(x):
        return None
    if any(id(value(each)) not in names or dtype(each) != dtype(x) for each in (weight, *biases)):
        return None
    width = shape(weight)[transposed]
    if shape(output) != (*shape(x)[:-1], width) or any(shape(each) != (width,) for each in biases):
        return None
    return Form(names[id(value(weight))], names[id(value(biases[0]))] if biases else None, transposed)


def _swaps_axes(node: Node) -> bool:
    if is_op(node, aten.permute):
        return [axis % 2 for axis in arguments(node)["dims"]] == [1, 0]
    if is_op(node, aten.transpose):
        return bool((arguments(node)["dim0"] - arguments(node)["dim1"]) % 2)
    return is_op(node, aten.t, aten.numpy_T, aten.mT)
