"""Rules that canonicalise the ways to write a linear layer."""

from __future__ import annotations

from collections.abc import Container, Mapping

import torch
from torch.fx import Node

from fxfuse.passes.edit import Builder
from fxfuse.passes.spellings.quantised import rows_of
from fxfuse.passes.spellings.registry import respells
from fxfuse.patterns.nodes import (
    arguments,
    aten,
    dtype,
    first_input,
    is_getitem,
    is_op,
    is_parameter,
    only_user,
    rank,
    shape,
    value,
    why_unsupported,
)
from fxfuse.patterns.pointwise import is_pointwise, is_row_reduction


@respells(aten.addmm)
def linear_with_bias(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    addend, x, weight, beta, alpha = arguments(node).values()
    if (alpha, beta) == (1, 1) and shape(addend) == shape(node)[-1:]:
        return new.call(aten.linear.default, x, new.swap_last_axes(weight), addend, traced=value(node))
    if not is_parameter(weight) or dtype(addend) != dtype(node) or alpha != 1 or beta == 0:
        return None
    product = new.call(aten.matmul.default, x, weight, traced=new.empty_like(node))
    return new.with_strides_of(new.call(aten.add.Tensor, product, addend, alpha=beta), node)


@respells(aten.matmul)
def weight_for_each_sequence(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Rewrites `bmm(x, weight.expand(batch, -1, -1))` as `x @ weight`."""
    x, weight = arguments(node).values()
    while is_op(weight, aten.expand, aten.unsqueeze) and shape(first_input(weight))[-2:] == shape(weight)[-2:]:
        weight = first_input(weight)
    if weight is node.args[1] or rank(weight) != 2 or shape(x)[:-1] != shape(node)[:-1] or not is_parameter(weight):
        return None
    return new.call(aten.matmul.default, x, weight, traced=value(node))


@respells(aten.matmul)
def weight_on_the_left(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    weight, x = arguments(node).values()
    if rank(weight) != 2 or rank(x) < 2 or not is_parameter(weight) or is_parameter(x):
        return None
    return _along_columns(node, new, x, weight, None)


@respells(aten.conv1d)
def pointwise_convolution(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    x, weight, bias, stride, padding, _, groups = arguments(node).values()
    if shape(weight)[-1] != 1 or groups != 1 or list(stride) != [1] or padding not in ([0], "valid", "same"):
        return None
    return _along_columns(node, new, x, new.call(aten.squeeze.dim, weight, -1), bias)


def _along_columns(node: Node, new: Builder, x: Node, weight: Node, bias: Node | None) -> Node:
    *batch, width, length = value(node).shape
    traced = new.empty_like(node, [*batch, length, width])
    linear = new.call(aten.linear.default, new.swap_last_axes(x), weight, bias, traced=traced)
    return new.with_strides_of(new.swap_last_axes(linear), node)


@respells(aten.view, aten.reshape, aten.unflatten)
def unflattened_linear(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Drops the reshapes that flatten the rows before a linear and restore them after it, as `linear` does itself."""
    linear = first_input(node)
    if not is_op(linear, aten.linear, aten.matmul) or only_user(linear) is None or linear in frozen:
        return None
    folded, weight = linear.args[:2]
    assert isinstance(folded, Node) and isinstance(weight, Node)
    if not is_op(folded, aten.view, aten.reshape, aten.flatten) or folded in frozen or rank(weight) != 2:
        return None
    x = first_input(folded)
    if shape(node) != (*shape(x)[:-1], *shape(linear)[-1:]) or shape(x)[-1:] != shape(folded)[-1:]:
        return None
    if aten.view.dtype in (folded.target, node.target) or any(rank(bias) > 1 for bias in linear.all_input_nodes[2:]):
        return None
    return Builder(linear).call(linear.target, x, *linear.args[1:], traced=value(node), **linear.kwargs)


@respells(aten.mul)
def norm_after_linear(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Rewrites `linear(x) * rsqrt(mean(x²))` as the linear of x's norm, which can become its prologue."""
    for linear, scale in (node.args, node.args[::-1]):
        if not is_op(linear, aten.linear) or not is_op(scale, aten.rsqrt) or only_user(linear) is None:
            continue
        x, _, bias = arguments(linear).values()
        steps = [scale]
        while (
            steps[-1] is not x
            and steps[-1].all_input_nodes
            and (is_pointwise(steps[-1]) or is_row_reduction(steps[-1]))
        ):
            steps.append(first_input(steps[-1]))
        is_norm = steps[-1] is x and shape(scale) == (*shape(x)[:-1], 1) and bias is None
        if (
            is_norm
            and dtype(x) == dtype(linear) == dtype(node)
            and linear.meta.get("under_autocast") == node.meta.get("under_autocast")
            and not any(s in frozen for s in linear.all_input_nodes)
        ):
            normed = Builder(node, origin=scale).call(aten.mul.Tensor, x, scale)
            return new.with_strides_of(Builder(node, origin=linear).again(linear, {x: normed}), node)
    return None


@respells(aten.glu)
def gated_linear_unit(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    x, axis = arguments(node).values()
    half = shape(node)[-1]
    if axis % rank(x) != rank(x) - 1 or not isinstance(half, int) or x in frozen:
        return None
    first, gate = (new.call(aten.slice.Tensor, x, -1, start, start + half) for start in (0, half))
    result = new.with_strides_of(new.call(aten.mul.Tensor, first, new.call(aten.sigmoid.default, gate)), node)
    node.replace_input_with(x, gate)  # so that the halves are the only readers of x
    _as_two_linears(x, {first: (0, half, 1), gate: (half, 2 * half, 1)}, frozen, [first, gate])
    return result


@respells(aten.chunk, aten.split, aten.split_with_sizes, aten.tensor_split)
def packed_gate(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Splits a packed gate and up projection, whose halves feed only pointwise ops, into two linears on views."""
    linear, halves = first_input(node), value(node)
    width = shape(linear)[-1]
    # Untested: the bounds must be plain numbers. Each dynamic split that the tests know fails a later check too.
    if not isinstance(width, int):
        return None
    if not width:
        return None
    # If every part is half as wide as the linear, this is a split of the last axis in two.
    if all(2 * half.shape[-1] == width for half in halves) and all(map(is_getitem, node.users)):
        starts = {half: 0 if half.args[1] in (0, -2) else width // 2 for half in node.users}
        _as_two_linears(linear, {half: (s, s + width // 2, 1) for half, s in starts.items()}, frozen, [node])
    return None


@respells(aten.slice)
def sliced_gate(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Does what `packed_gate` does, for the slices `h[..., :n]` and `h[..., n:]` or the even and odd columns."""
    linear, halves = first_input(node), {}
    for half in linear.users:
        if not is_op(half, aten.slice) or len(linear.users) != 2 or 2 * shape(half)[-1] != shape(linear)[-1]:
            return None
        _, axis, *bounds = arguments(half).values()
        if axis % rank(linear) != rank(linear) - 1:
            return None
        # Untested: a bound may be computed after the linear. Such slices in the tests fail a later check too.
        if any(isinstance(bound, Node) for bound in bounds):
            return None
        halves[half] = tuple(bounds)
    _as_two_linears(linear, halves, frozen, list(halves))
    return None


@respells(aten.select)
def selected_gate(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Does what `packed_gate` does, for `h.view(..., 2, n)[..., 0, :]` and `[..., 1, :]`."""
    pair, half = first_input(node), shape(node)[-1:]
    if not is_op(pair, aten.view, aten.reshape, aten.unflatten) or not half or not isinstance(width := half[0], int):
        return None
    linear, halves = first_input(pair), {}
    if shape(pair) != (*shape(linear)[:-1], 2, width):
        return None
    for user in pair.users:
        if not is_op(user, aten.select) or user.args[1] not in (-2, rank(pair) - 2):
            return None
        start = 0 if user.args[2] in (0, -2) else width
        halves[user] = start, start + width, 1
    if len(halves) == 2 and not any(isinstance(user.args[2], Node) for user in halves):
        _as_two_linears(linear, halves, frozen, [pair])
    return None


@respells(aten.batch_norm)
def stored_statistics(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Writes out a batch norm in eval mode after a linear, as pointwise ops that can join its epilogue."""
    x, weight, bias, mean, variance, trains, _, eps, _ = arguments(node).values()
    linear = first_input(x) if is_op(x, aten.view, aten.reshape, aten.flatten) else x
    if trains or rank(x) != 2 or not is_op(linear, aten.linear) or shape(linear)[-1] != shape(x)[-1]:
        return None
    if why_unsupported(node) or dtype(linear) != dtype(node) or any(s in frozen for s in node.all_input_nodes):
        return None
    # As in torch, the formula runs in fp32 and rounds once.
    wide = {s: new.call(aten.to.dtype, s, torch.float32) for s in (linear, weight, bias, mean, variance) if s}
    scale = new.call(aten.rsqrt.default, new.call(aten.add.Tensor, wide[variance], eps))
    result = new.call(aten.mul.Tensor, new.call(aten.sub.Tensor, wide[linear], wide[mean]), scale)
    for op, factor in ((aten.mul.Tensor, weight), (aten.add.Tensor, bias)):
        result = new.call(op, result, wide[factor]) if factor else result
    result = new.call(aten.to.dtype, result, dtype(node))
    return new.with_strides_of(result if linear is x else new.again(x, {linear: result}), node)


def _as_two_linears(
    linear: Node, halves: Mapping[Node, tuple[int, ...]], frozen: Container[Node], readers: list[Node]
) -> None:
    if not is_op(linear, aten.linear) or linear in frozen or set(linear.users) != set(readers):
        return
    x, weight, bias = arguments(linear).values()
    if rank(weight) != 2 or (bias is not None and shape(bias) != shape(linear)[-1:]):
        return
    if not all(is_pointwise(user) or is_op(user, aten.glu) for half in halves for user in half.users):
        return
    new = Builder(linear)
    weights = [rows_of(weight, bounds, new) for bounds in halves.values()]
    if not all(weights):
        return
    for (half, bounds), own in zip(halves.items(), weights, strict=True):
        parts = own, bias and new.call(aten.slice.Tensor, bias, 0, *bounds)
        half.replace_all_uses_with(new.call(aten.linear.default, x, *parts, traced=new.empty_like(half)))
