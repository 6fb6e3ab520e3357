"""Local respellings. Each gives a node that computes the same by the same arithmetic, or None."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container
from typing import Any

import torch
from torch.fx import Node

from fxfuse.passes.edit import Builder
from fxfuse.patterns.formulas import REDUCTIONS
from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, is_op, only_user, rank, shape, value
from fxfuse.patterns.pointwise import is_pointwise, operands_of, reduced_axes
from fxfuse.torch_private import faking

Respelling = Callable[[Node, Builder, Container[Node]], Node | None]
RESPELLINGS: dict[Any, Respelling] = {}

_SYNONYMS = {
    aten.mm: aten.matmul,
    aten.bmm: aten.matmul,
    aten.linalg_matmul: aten.matmul,
    aten.multiply: aten.mul,
    aten.divide: aten.div,
    aten.true_divide: aten.div,
    aten.subtract: aten.sub,
    aten.negative: aten.neg,
    aten.absolute: aten.abs,
    aten.clip: aten.clamp,
    aten.special_expit: aten.sigmoid,
    aten.special_erf: aten.erf,
}


def respells(*ops: Any) -> Callable[[Respelling], Respelling]:
    def register(rule: Respelling) -> Respelling:
        RESPELLINGS.update(dict.fromkeys(ops, rule))
        return rule

    return register


@respells(*_SYNONYMS)
def synonym(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    packet, overload = node.target.overloadpacket, node.target.name().partition(".")[2]  # type: ignore[union-attr]
    target = getattr(_SYNONYMS[packet], overload or "default", None)
    return target and new.call(target, *node.args, traced=value(node), **node.kwargs)


@respells(aten.t, aten.transpose, aten.swapaxes, aten.swapdims, aten.mT, aten.numpy_T, aten.movedim, aten.permute)
def permutation(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Any run of transposes is one `permute` with non-negative axes."""
    source = first_input(node)
    # The op itself says where the axes go, when each has a size of its own.
    probe = torch.empty([axis + 2 for axis in range(rank(source))], device="meta")
    order = [size - 2 for size in node.target(probe, *node.args[1:], **node.kwargs).shape]  # type: ignore[operator]
    if is_op(source, aten.permute) and source not in frozen:
        source, order = first_input(source), [arguments(source)["dims"][axis] for axis in order]
    elif is_op(node, aten.permute) and order == arguments(node)["dims"]:
        return None
    return new.call(aten.permute.default, source, order) if node in frozen else new.permute(source, order)


@respells(aten.max, aten.min)
def extremum(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    targets: dict[Any, Any] = {aten.max.other: aten.maximum.default, aten.min.other: aten.minimum.default}
    target = targets.get(node.target)
    return target and new.call(target, *node.args, traced=value(node))


@respells(aten.cat)
def copy(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """A cache's first update joins its input to nothing. Inductor drops that `cat`, and its strides with it."""
    parts = [part for part in arguments(node)["tensors"] if shape(part) != (0,)]
    if len(parts) != 1 or dtype(parts[0]) != dtype(node):
        return None
    return new.copy_like(parts[0], node)


@respells(aten.expand, aten.expand_as)
def broadcast(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """A pointwise op that has another operand of the full shape broadcasts by itself."""

    def broadcasts(user: Node) -> bool:
        others = [
            other for other in operands_of(user) if other is not node and not is_op(other, aten.expand, aten.expand_as)
        ]
        return is_pointwise(user) and any(shape(other) == shape(node) for other in others)

    source = first_input(node)
    return source if rank(source) and node not in frozen and all(map(broadcasts, node.users)) else None


@respells(aten.type_as)
def cast(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    source = first_input(node)
    return new.call(aten.to.dtype, source, dtype(node)) if value(source).device == value(node).device else None


@respells(aten.new_zeros, aten.new_ones, aten.new_full)
def filled(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """`x.new_zeros(...)` does not read x."""
    named = arguments(node)
    fill = named.get("fill_value", int(is_op(node, aten.new_ones)))
    return new.call(aten.full.default, named["size"], fill, dtype=dtype(node), device=value(node).device)


@respells(aten.lift_fresh_copy)
def literal(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """`torch.tensor(0.5)` is a number that a kernel can hold in its source."""
    held = getattr(node.graph.owning_module, str(first_input(node).target), None)
    if type(held) is not torch.Tensor or held.dim() or not held.is_floating_point():
        return None
    return new.call(aten.full.default, [], held.item(), dtype=held.dtype, device=held.device)


@respells(aten.unsqueeze)
def kept_axis(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """`x.mean(-1).unsqueeze(-1)` is `x.mean(-1, keepdim=True)`."""
    source = first_input(node)
    if not is_op(source, *REDUCTIONS) or only_user(source) is None or source in frozen or first_input(source) in frozen:
        return None
    named = arguments(source)
    if named.get("keepdim", True) or reduced_axes(source) != [arguments(node)["dim"] % rank(node)]:
        return None
    x = named.pop("self")
    return Builder(source).call(source.target, x, traced=value(node), **named | {"keepdim": True})


@respells(aten.addmm)
def linear_with_bias(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    named = arguments(node)
    if (named["alpha"], named["beta"]) != (1, 1) or shape(named["self"]) != shape(node)[-1:]:
        return None
    weight = new.swap_last_axes(named["mat2"])
    return new.call(aten.linear.default, named["mat1"], weight, named["self"], traced=value(node))


@respells(aten.view, aten.reshape, aten.unflatten)
def unflattened_linear(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Folding the rows before a linear and unfolding them after it is what `linear` does itself."""
    linear = first_input(node)
    if not is_op(linear, aten.linear, aten.matmul) or only_user(linear) is None or linear in frozen:
        return None
    folded, weight = linear.args[:2]
    assert isinstance(folded, Node) and isinstance(weight, Node)
    if not is_op(folded, aten.view, aten.reshape, aten.flatten) or folded in frozen or rank(weight) != 2:
        return None
    x = first_input(folded)
    if (
        shape(node) != (*shape(x)[:-1], *shape(linear)[-1:])
        or shape(x)[-1:] != shape(folded)[-1:]
        or dtype(x) != dtype(folded)
    ):
        return None
    if dtype(node) != dtype(linear) or any(rank(bias) > 1 for bias in linear.all_input_nodes[2:]):
        return None
    return Builder(linear).call(linear.target, x, *linear.args[1:], traced=value(node), **linear.kwargs)


@respells(aten.chunk, aten.split, aten.split_with_sizes)
def packed_gate(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """A linear whose halves meet again elementwise is two linears, on views of its weight."""
    linear = first_input(node)
    if not is_op(linear, aten.linear) or only_user(linear) is None or linear in frozen:
        return None
    named, halves = arguments(linear), value(node)
    width = shape(linear)[-1]
    if len(halves) != 2 or not isinstance(width, int) or arguments(node)["dim"] % rank(linear) != rank(linear) - 1:
        return None
    if any(2 * half.shape[-1] != width for half in halves) or rank(named["weight"]) != 2:
        return None
    if named["bias"] is not None and shape(named["bias"]) != (width,):
        return None
    if not all(half.target is operator.getitem and all(map(is_pointwise, half.users)) for half in node.users):
        return None
    at_linear = Builder(linear)
    for half in list(node.users):
        start = half.args[1] % 2 * width // 2  # type: ignore[operator]
        parts = [
            t and at_linear.call(aten.slice.Tensor, t, 0, start, start + width // 2)
            for t in (named["weight"], named["bias"])
        ]
        with faking(value(half)):
            traced = value(half).new_empty(value(half).shape)
        half.replace_all_uses_with(at_linear.call(aten.linear.default, named["input"], *parts, traced=traced))
    return None


@respells(aten.einsum)
def einsum_as_matmul(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Two factors, one summed axis, and one axis that only the right factor has."""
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
    if all(axis in right for axis in result[:-1]) and result[-1:] in left and len(left) == 2 and len(right) > 2:
        x, y, left, right = y, x, right, left  # the weight came first
    summed = [axis for axis in left if axis not in result]
    columns = [axis for axis in right if axis not in left]
    if len(summed) != 1 or len(columns) != 1 or summed[0] not in right or columns[0] not in result:
        return None
    if shape(x)[left.index(summed[0])] != shape(y)[right.index(summed[0])]:
        return None
    own = [axis for axis in result if axis in left and axis not in right]
    shared = [axis for axis in result if axis in left and axis in right]
    if not own:
        return None
    axes = [*(axis for axis in result if axis in left and axis != own[-1]), own[-1]]
    x = new.permute(x, [left.index(axis) for axis in (*axes, *summed)])
    y = new.permute(y, [right.index(axis) for axis in (*shared, *summed, *columns)])
    for place, axis in enumerate(axes[axes.index(shared[0]) : -1] if shared else []):
        if axis not in shared:  # as the heads are, when all of them read one key
            y = new.call(aten.unsqueeze.default, y, place)
    axes += columns
    with faking(value(node)):
        traced = value(node).new_empty([value(node).shape[result.index(axis)] for axis in axes])
    product = new.call(aten.matmul.default, x, y, traced=traced)
    return new.with_strides_of(new.permute(product, [axes.index(axis) for axis in result]), node)


def _without_ellipsis(term: str, tensor: Node) -> str:
    """Digits stand for the axes that `...` covers, aligned from the right as broadcasting aligns them."""
    count = rank(tensor) - len(term.replace("...", ""))
    return term.replace("...", "".join(chr(ord("0") + place) for place in reversed(range(count))))
