"""Rules that rewrite contractions of two tensors, such as `einsum` and `tensordot`, as a `matmul` of views."""

from __future__ import annotations

import string
from collections.abc import Container

from torch.fx import Node

from fxfuse.passes.edit import Builder
from fxfuse.passes.spellings.registry import respells
from fxfuse.patterns.nodes import (
    arguments,
    aten,
    dtype,
    first_input,
    is_cast,
    is_op,
    is_parameter,
    is_tensor,
    only_user,
    rank,
    shape,
    value,
    why_unsupported,
)
from fxfuse.patterns.pointwise import reduced_axes
from fxfuse.patterns.softmax import as_softmax

Term = tuple[Node, str]  # a tensor, and a letter for each of its axes


@respells(aten.einsum)
def einsum(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    named = arguments(node)
    terms, arrow, result = named["equation"].replace(" ", "").partition("->")
    if len(named["tensors"]) != 2:
        return None
    if not arrow:
        result = "..." * ("..." in terms) + "".join(sorted(a for a in terms if a.isalpha() and terms.count(a) == 1))
    (x, y), (left, right) = named["tensors"], terms.split(",")
    left, right, result = (_without_ellipsis(*pair) for pair in ((left, x), (right, y), (result, node)))
    if any(len(set(term)) != len(term) for term in (left, right, result)):
        return None
    return _contracted(node, new, (x, left), (y, right), result)


@respells(aten.tensordot, aten.inner)
def tensordot(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    x, y, *axes = arguments(node).values()
    if not rank(x) or not rank(y) or node.meta.get("under_autocast"):
        return None
    left, right = string.ascii_lowercase[: rank(x)], list(string.ascii_uppercase[: rank(y)])
    for ours, theirs in zip(*axes or ([-1], [-1]), strict=True):
        right[theirs] = left[ours]
    result = [axis for axis in (*left, *right) if (axis in left) != (axis in right)]
    return _contracted(node, new, (x, left), (y, "".join(right)), "".join(result))


@respells(aten.linalg_vecdot)
def vecdot(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    x, y, axis = arguments(node).values()
    if why_unsupported(node) or node.meta.get("under_autocast") or rank(x) != rank(y):
        return None
    return new.with_strides_of(new.call(aten.sum.dim_IntList, new.call(aten.mul.Tensor, x, y), [axis]), node)


@respells(aten.matmul)
def positions_times_frequencies(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Rewrites a rotary table's outer product as a `mul`, which Inductor can fuse with the sine and cosine."""
    x, y = arguments(node).values()
    if min(rank(x), rank(y)) < 2 or shape(x)[-1] != 1 or not dtype(x) == dtype(y) == dtype(node):
        return None
    if not any(is_cast(side) and not dtype(first_input(side)).is_floating_point for side in (x, y)):
        return None
    return new.with_strides_of(new.call(aten.mul.Tensor, x, y), node)


@respells(aten.sum)
def broadcast_product(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Rewrites `(q[:, None] * k[None]).sum(-1)` as a matmul. Unless both factors broadcast, Inductor does as well."""
    product = first_input(node)
    if product.target is not aten.mul.Tensor or only_user(product) is None or node.meta.get("under_autocast"):
        return None
    sides = [side for side in product.all_input_nodes if is_tensor(side) and dtype(side) == dtype(node)]
    if len(sides) != 2 or why_unsupported(node) or arguments(node).get("keepdim", True):
        return None
    if any(each in frozen for each in (product, *sides)):
        return None
    letters, full, terms = string.ascii_lowercase[: rank(product)], shape(product), []
    for side in sides:
        padded = new.padded(side, rank(product))
        repeated = [axis for axis, size in enumerate(shape(padded)) if size == 1 and full[axis] != 1]
        if not repeated:
            return None
        kept = "".join(letter for axis, letter in enumerate(letters) if axis not in repeated)
        terms.append((new.call(aten.squeeze.dims, padded, repeated), kept))
    result = "".join(letter for axis, letter in enumerate(letters) if axis not in reduced_axes(node))
    return _contracted(node, new, terms[0], terms[1], result)


def _contracted(node: Node, new: Builder, first: Term, second: Term, result: str) -> Node | None:
    """Rebuilds `node`, the product of two terms summed over the axes that `result` lacks, as a matmul if possible."""
    summed = [axis for axis in first[1] if axis not in result]
    if not summed or set(summed) != set(second[1]) - set(result):
        return None
    if any(shape(first[0])[first[1].index(axis)] != shape(second[0])[second[1].index(axis)] for axis in summed):
        return None
    if first == second and summed == [first[1][-1]] and result == first[1][:-1]:
        if node.meta.get("under_autocast"):
            return None
        squares = new.call(aten.sum.dim_IntList, new.call(aten.mul.Tensor, first[0], first[0]), [-1])
        return new.with_strides_of(squares, node) if dtype(squares) == dtype(node) else None
    # Where both orders are possible: a weight goes on the right, and probabilities on the left.
    orders = [(first, second), (second, first)]
    orders.sort(key=lambda terms: (not is_parameter(terms[1][0]), not _is_softmax(terms[0][0])))
    for left, right in orders:
        shared = [axis for axis in result if axis in left[1] and axis in right[1]]
        columns = [axis for axis in result if axis not in left[1]]
        is_weight = not shared and is_parameter(right[0])
        if columns and (is_weight or len(summed) == len(columns) == 1):
            return _as_matmul(node, new, left, right, result, columns)
    return None


def _as_matmul(node: Node, new: Builder, first: Term, second: Term, result: str, columns: list[str]) -> Node:
    (x, left), (y, right) = first, second
    summed = [axis for axis in left if axis not in result]
    # Probabilities keep the order of their axes, which the first product has chosen.
    rows = [axis for axis in (left if _is_softmax(x) else result) if axis in left and axis in result]
    shared, own = [axis for axis in rows if axis in right], [axis for axis in rows if axis not in right]
    axes = [*(axis for axis in rows if axis not in own[-1:]), *own[-1:]]
    x = new.permute(x, [left.index(axis) for axis in (*axes, *summed)])
    y = new.permute(y, [right.index(axis) for axis in (*shared, *summed, *columns)])
    x = new.flatten(x, len(axes), len(summed))
    y = new.flatten(new.flatten(y, len(shared), len(summed)), len(shared) + 1, len(columns))
    for place, axis in enumerate(axes[axes.index(shared[0]) : len(axes) - bool(own)] if shared else []):
        if axis not in shared:  # for example the heads, in multi-query attention
            y = new.call(aten.unsqueeze.default, y, place)
    sizes = [value(node).shape[result.index(axis)] for axis in axes]
    if not own:
        x = new.call(aten.unsqueeze.default, x, -2)
    traced = new.empty_like(node, [*sizes, *[1] * (not own), value(y).shape[-1]])
    product = new.call(aten.matmul.default, x, y, traced=traced)
    if not own:
        product = new.call(aten.squeeze.dim, product, -2)
    if len(columns) > 1:
        product = new.call(aten.unflatten.int, product, -1, [new.size_of(node, result.index(a)) for a in columns])
    return new.with_strides_of(new.permute(product, [[*axes, *columns].index(axis) for axis in result]), node)


def _is_softmax(node: Node) -> bool:
    while is_cast(node) or is_op(node, aten.squeeze, aten.unsqueeze, aten.masked_fill):
        node = first_input(node)
    return as_softmax(node) is not None


def _without_ellipsis(term: str, tensor: Node) -> str:
    """Replaces `...` with one digit for each axis that it covers, numbered from the right as in broadcasting."""
    count = rank(tensor) - len(term.replace("...", ""))
    return term.replace("...", "".join(chr(ord("0") + place) for place in reversed(range(count))))
