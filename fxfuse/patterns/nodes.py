"""Queries on single FX nodes. Only `agree` may add a guard on a dynamic size."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node

from fxfuse.ir.limits import FLOATS
from fxfuse.private import OpOverload, formula, hint, schema, storage_of

aten = torch.ops.aten
RESHAPES = (aten.view, aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze)
_VIEWS = (*RESHAPES, aten.permute, aten.slice)


@dataclass(frozen=True)
class Miss:
    """A record of why the formula at `node` is not fused, and is left to PyTorch."""

    node: Node
    rule: str
    reason: str
    kind: Literal["missed", "declined"] = "missed"


def value(node: Node) -> Any:
    """Returns the node's traced value: a fake tensor, a symbolic number, or a list of those."""
    return node.meta.get("val")


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value(node), Tensor)


def dtype(node: Node) -> torch.dtype:
    return value(node).dtype


def rank(node: Node) -> int:
    return len(shape(node))


def shape(node: Node) -> tuple[Any, ...]:
    """Returns static sizes as ints and dynamic ones as sympy expressions, so that comparing shapes adds no guard."""
    return tuple(map(formula, value(node).shape)) if is_tensor(node) else ()


def sizes(node: Node) -> tuple[Any, ...]:
    """Returns the shape with dynamic sizes as `SymInt`s, to be compared by `agree`."""
    return tuple(value(node).shape)


def agree(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Returns whether the sizes are equal in the trace. Adds a guard if that cannot be proven symbolically."""
    if [*map(hint, left)] != [*map(hint, right)]:
        return False
    return all(a == b for a, b in zip(left, right, strict=True))


def layout(tensor: Tensor) -> tuple[Any, ...]:
    """Returns the strides of the axes whose size is not 1."""
    return tuple(formula(s) for n, s in zip(tensor.shape, tensor.stride(), strict=True) if formula(n) != 1)


def memory_order(tensor: Tensor) -> list[int]:
    """Returns the axes from outermost to innermost in memory. Axes of size 1 keep their positions."""
    axes = [axis for axis, size in enumerate(tensor.shape) if formula(size) != 1]
    ordered = iter(sorted(axes, key=lambda axis: -hint(tensor.stride(axis))))
    return [next(ordered) if axis in axes else axis for axis in range(tensor.dim())]


def is_op(node: Any, *ops: Any) -> TypeGuard[Node]:
    """Returns whether the node calls any overload of one of `ops`."""
    return isinstance(node, Node) and isinstance(node.target, OpOverload) and node.target.overloadpacket in ops


def arguments(node: Node) -> dict[str, Any]:
    """Returns an ATen call's arguments by name, defaults included."""
    named = {}
    for place, argument in enumerate(schema(node.target).arguments):
        given = place < len(node.args)
        named[argument.name] = node.args[place] if given else node.kwargs.get(argument.name, argument.default_value)
    return named


def first_input(node: Node) -> Node:
    return node.all_input_nodes[0]


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def may_return_alias(node: Node) -> bool:
    return any(result.alias_info for result in schema(node.target).returns)


def is_parameter(node: Node) -> bool:
    """Returns whether the node is a parameter, or a view or a cast of one."""
    while is_cast(node) or is_op(node, *_VIEWS):
        node = first_input(node)
    return bool(node.meta.get("is_parameter"))


def is_returned(node: Node) -> bool:
    """Returns whether the graph returns the tensor or a view of it."""
    if not is_tensor(node):  # such as a tuple, whose items are nodes of their own
        return False
    views = (user for user in node.users if is_tensor(user) and storage_of(value(user)) == storage_of(value(node)))
    return any(user.op == "output" for user in node.users) or any(map(is_returned, views))


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_cast(node: Any) -> TypeGuard[Node]:
    """Returns whether the node is a `to` that changes nothing but the dtype."""
    if not is_op(node, aten.to):
        return False
    before, after = value(first_input(node)), value(node)
    return before.device == after.device and arguments(node).get("memory_format") is None


def swaps_last_axes(node: Node) -> bool:
    if not is_op(node, aten.permute):
        return False
    count = rank(node)
    return list(arguments(node)["dims"]) == [*range(count - 2), count - 1, count - 2]


def why_unsupported(*nodes: Node) -> str | None:
    """Returns why the kernels cannot take these tensors, or None if they can."""
    for node in nodes:
        if dtype(node) not in FLOATS:
            return f"kernels take float32, float16 and bfloat16, not {dtype(node)}"
        if any(hint(size) is None for size in value(node).shape):
            return "a size depends on the data"
    return None
