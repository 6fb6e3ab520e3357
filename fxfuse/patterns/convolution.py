"""Finds short depthwise convolutions along the tokens, as before a scan, with the slices that make them causal."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Graph, Node

from fxfuse.ir.limits import MAX_TAPS
from fxfuse.patterns.nodes import (
    RESHAPES,
    Miss,
    arguments,
    aten,
    dtype,
    first_input,
    is_op,
    is_tensor,
    only_user,
    rank,
    shape,
    swaps_last_axes,
    why_unsupported,
)
from fxfuse.patterns.pointwise import is_pointwise, reduced_axes


@dataclass(frozen=True)
class Convolution:
    """`y[t] = sum(weight[tap] * x[t + offsets[tap]]) + bias` in each channel of x, which is [batch, channels, tokens].

    The weight is the sum of `terms`. With `groups`, each token has weights of its own.
    """

    root: Node
    nodes: frozenset[Node]
    x: Node
    terms: tuple[Node, ...]
    bias: Node | None
    offsets: tuple[int, ...]
    groups: int | None = None
    transposed: bool = False  # the root has its channels last

    @property
    def inputs(self) -> list[Node]:
        return [self.x, *self.terms, *([self.bias] if self.bias else [])]

    @property
    def extra(self) -> Any:
        """How many more tokens the root has than x."""
        return _difference(shape(self.root)[1 if self.transposed else 2], shape(self.x)[2])


def find_convolutions(graph: Graph, *, trains: bool) -> Iterator[Convolution | Miss]:
    for node in graph.nodes:
        found = _depthwise(node) if node.target is aten.conv1d.default else _windows(node)
        if found is None:
            continue
        if reason := why_unsupported(found.root, *found.inputs):
            yield Miss(node, "convolution", reason, "declined")
        elif any(dtype(each) != dtype(found.root) for each in found.inputs):
            yield Miss(node, "convolution", "its input, weight and result differ in dtype", "declined")
        elif len(found.offsets) > MAX_TAPS:
            yield Miss(node, "convolution", f"it has more than {MAX_TAPS} taps", "declined")
        elif trains:
            yield Miss(node, "convolution", "its kernel has no backward pass", "declined")
        else:
            yield found


def _depthwise(node: Node) -> Convolution | None:
    x, weight, bias, (stride,), (padding,), (dilation,), groups = arguments(node).values()
    *channels, taps = shape(weight)
    if not all(isinstance(each, int) for each in (padding, dilation, groups, taps)) or taps < 2 or stride != 1:
        return None
    if rank(x) != 3 or channels != [groups, 1]:
        return None
    offsets = tuple(tap * dilation - padding for tap in range(taps))
    found = whole = Convolution(node, frozenset([node]), x, (weight,), bias, offsets)
    while (user := only_user(found.root)) and (start := _start_of_slice(user)) is not None:
        offsets = tuple(offset + start for offset in found.offsets)
        found = replace(found, root=user, nodes=found.nodes | {user}, offsets=offsets)
    if user and swaps_last_axes(user):
        found = replace(found, root=user, nodes=found.nodes | {user}, transposed=True)
    # A slice has gaps in memory, which any other op could show.
    return found if all(map(is_pointwise, found.root.users)) else whole


def _start_of_slice(node: Node) -> int | None:
    """Returns the first token of a slice that drops a fixed number of tokens from one end."""
    if not is_op(node, aten.slice):
        return None
    x, axis, start, end, step = arguments(node).values()
    dropped = _difference(shape(x)[2], shape(node)[2])
    if axis not in (2, -1) or step != 1 or dropped is None:
        return None
    return 0 if start in (0, None) else dropped if end in (sys.maxsize, None) else None


def _windows(node: Node) -> Convolution | None:
    """Matches `(x.unfold(-1, taps, 1) * weights).sum(-1)` as [batch, tokens, groups, channels of a group]."""
    root = only_user(node)
    if not is_op(node, aten.sum) or not is_op(root, *RESHAPES) or (rank(node), rank(root)) != (4, 3):
        return None
    if (product := first_input(node)).target is not aten.mul.Tensor or reduced_axes(node) != [4]:
        return None
    for windows, weight in (product.args, product.args[::-1]):
        if not is_op(windows, *RESHAPES) or shape(windows) != shape(product):
            continue
        steps = [node, product, windows, moved := first_input(windows)]
        if not is_op(moved, aten.permute) or arguments(moved)["dims"] != [0, 2, 1, 3]:
            continue
        is_flipped = is_op(source := first_input(moved), aten.flip) and arguments(source)["dims"] in ([-1], [3])
        steps += [source, first_input(source)] if is_flipped else [source]
        if not is_op(steps[-1], aten.unfold) or shape(moved)[:3] != shape(root) or shape(node)[:2] != shape(root)[:2]:
            continue
        x, axis, taps, step = arguments(steps[-1]).values()
        if axis not in (2, -1) or step != 1 or not isinstance(shape(node)[2], int):
            continue
        before = 0
        if is_op(x, aten.pad) and _pads_tokens_with_zeros(x):
            steps.append(x)
            x, before = first_input(x), arguments(x)["pad"][0]
        terms: list[Any] = [weight]
        if is_op(weight, aten.add) and len(weight.all_input_nodes) == 2 and arguments(weight)["alpha"] == 1:
            steps.append(weight)
            terms = weight.all_input_nodes
        if taps > 1 and all(map(only_user, steps)) and all(map(is_tensor, terms)):
            offsets = tuple(range(-before, taps - before))[:: -1 if is_flipped else 1]
            return Convolution(root, frozenset([root, *steps]), x, tuple(terms), None, offsets, shape(node)[2], True)
    return None


def _pads_tokens_with_zeros(node: Node) -> bool:
    _, sides, mode, fill = arguments(node).values()
    is_fixed = len(sides) == 2 and all(isinstance(side, int) and side >= 0 for side in sides)
    return is_fixed and mode == "constant" and not fill


def _difference(size: Any, other: Any) -> int | None:
    """Returns the difference of two sizes, if it is the same in every call."""
    return None if getattr(size - other, "free_symbols", None) else int(size - other)
