"""Translates pointwise ops and row reductions from FX nodes into `Expr`s."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import torch
from torch.fx import Node

from fxfuse.ir.expr import Expr, number, operand, rounded
from fxfuse.ir.limits import FLOATS
from fxfuse.patterns.formulas import COMPARISONS, LOGIC, NORMS, POINTWISE, REDUCTIONS
from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, is_cast, is_op, is_tensor, rank, shape, value

_READABLE = (*FLOATS, torch.bool, torch.int64, torch.int32, torch.uint8)
_FILLS = {aten.zeros: 0, aten.zeros_like: 0, aten.ones: 1, aten.ones_like: 1}
_FULLS = (aten.full, aten.full_like, aten.scalar_tensor)
# Unlike arithmetic, these round a Python number to the tensor's dtype before they use it.
_SELECTIONS = (aten.where, aten.masked_fill)


def constant(node: Any) -> float | None:
    """Returns the value of a Python number or of a constant-filled tensor, and None for anything else."""
    if not isinstance(node, Node):
        return float(node) if isinstance(node, bool | int | float) else None
    if not is_op(node, *_FILLS, *_FULLS) or node.meta.get("is_written"):
        return None
    named = arguments(node)
    fill = _FILLS.get(node.target.overloadpacket, named.get("fill_value", named.get("s")))  # type: ignore[union-attr]
    return _round_to(fill, dtype(node)) if isinstance(fill, bool | int | float) else None


def operands_of(node: Node) -> list[Node]:
    """Returns the node's inputs that are not constants, which a kernel would have to load."""
    return [source for source in node.all_input_nodes if constant(source) is None]


def is_pointwise(node: Any) -> TypeGuard[Node]:
    if constant(node) is not None:
        return is_op(node, aten.zeros_like, aten.ones_like, aten.full_like) and dtype(node) in FLOATS
    return (is_cast(node) or is_op(node, *POINTWISE, *COMPARISONS, *LOGIC)) and _is_expressible(node)


def is_readable(node: Node) -> bool:
    return dtype(node) in _READABLE


def is_row_reduction(node: Node) -> bool:
    """Returns whether the node is a supported reduction over only the last axis, with `keepdim=True`."""
    if not is_op(node, *REDUCTIONS):
        return False
    return (
        reduced_axes(node) == [rank(first_input(node)) - 1]
        and bool(arguments(node).get("keepdim"))
        and _is_expressible(node)
    )


def reduced_axes(node: Node) -> list[int]:
    count, axes = rank(first_input(node)), arguments(node).get("dim")
    axes = [axes] if isinstance(axes, int) else axes
    return sorted(axis % max(count, 1) for axis in axes) if axes else list(range(count))


def translate(node: Node, read: Callable[[Node], Expr], base: torch.dtype | None) -> Expr:
    """Returns the node as an `Expr`, given `read` for its inputs. Skips rounding to the kernel's input dtype `base`."""
    expr = _formula(node, read)
    assert expr is not None, f"{node.format_node()} is not expressible"
    return expr if dtype(node) == base and not is_cast(node) else rounded(expr, dtype(node))


def between(source: Node, root: Node, position: Mapping[Node, int]) -> set[Node]:
    """Returns the nodes on any path from `source` (excluded) to `root` (included)."""
    ancestors, stack = {root}, [root]
    while stack:
        for parent in stack.pop().all_input_nodes:
            if parent not in ancestors and position[parent] > position[source]:
                ancestors.add(parent)
                stack.append(parent)
    reached = {source}
    for node in sorted(ancestors, key=position.__getitem__):
        if not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return reached - {source}


def _is_expressible(node: Node) -> bool:
    if not is_tensor(node) or "out" in node.kwargs:
        return False
    tensors = [source for source in operands_of(node) if is_tensor(source)]
    if any(not is_readable(source) or value(source).device != value(node).device for source in tensors):
        return False
    if is_op(node, *LOGIC):
        return dtype(node) == torch.bool and all(dtype(source) == torch.bool for source in tensors)
    if is_op(node, *COMPARISONS):  # fp32 cannot represent every integer, so torch compares integers
        return _compared_as(node) in FLOATS and _formula(node, _dummy_operand) is not None
    return dtype(node) in FLOATS and _formula(node, _dummy_operand) is not None


def _formula(node: Node, read: Callable[[Node], Expr]) -> Expr | None:
    if (fill := constant(node)) is not None:
        return number(fill)
    packet = node.target.overloadpacket  # type: ignore[union-attr]

    def convert(argument: Any) -> Any:
        fill = constant(argument)
        if fill is None:
            return read(argument) if isinstance(argument, Node) else argument
        if packet in _SELECTIONS:
            return number(_round_to(fill, dtype(node)))
        return number(fill) if isinstance(argument, Node) else argument

    if is_cast(node):
        return number(convert(node.args[0]))
    named = {name: convert(argument) for name, argument in arguments(node).items()}
    if any(isinstance(argument, complex) for argument in named.values()):
        return None
    if packet in COMPARISONS:  # round first, because a skipped rounding could flip the result
        return COMPARISONS[packet](*(rounded(side, _compared_as(node)) for side in named.values()))
    if packet in REDUCTIONS or packet in NORMS:
        if named.get("dtype") is not None:
            named["self"] = rounded(named["self"], named["dtype"])
        return (REDUCTIONS | NORMS)[packet](**named)
    return (POINTWISE | LOGIC)[packet](*named.values())


def _dummy_operand(node: Node) -> Expr:
    return operand(0, dtype(node) if is_tensor(node) else torch.float32)


def _compared_as(node: Node) -> torch.dtype:
    sides = [side for side in node.all_input_nodes if is_tensor(side)]
    dtypes = [dtype(side) for side in [side for side in sides if shape(side)] or sides]
    return torch.promote_types(dtypes[0], dtypes[-1])


def _round_to(fill: float, to_dtype: torch.dtype) -> float:
    return float(torch.tensor(fill, dtype=torch.float64, device="cpu").to(to_dtype))
