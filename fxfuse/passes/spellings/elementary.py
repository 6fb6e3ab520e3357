"""Rules that canonicalise views, casts, constants and pointwise ops."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node

from fxfuse.passes.edit import Builder, has_strides_of
from fxfuse.passes.spellings.registry import respells
from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, is_op, rank, shape, value
from fxfuse.patterns.pointwise import is_pointwise, operands_of

SYNONYMS: dict[Any, Any] = {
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
    aten.special_expm1: aten.expm1,
    aten.special_log1p: aten.log1p,
    aten.special_logsumexp: aten.logsumexp,
    aten.concat: aten.cat,
    aten.concatenate: aten.cat,
}


@respells(*SYNONYMS)
def synonym(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    packet, overload = node.target.overloadpacket, node.target.name().partition(".")[2]  # type: ignore[union-attr]
    target = getattr(SYNONYMS[packet], overload or "default", None)
    return new.call(target, *node.args, traced=value(node), **node.kwargs) if target else None


@respells(aten.t, aten.transpose, aten.swapaxes, aten.swapdims, aten.mT, aten.numpy_T, aten.movedim, aten.permute)
def permutation(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Rewrites any chain of transposes as one `permute` with non-negative axes."""
    source = first_input(node)
    # Run the op on a tensor whose sizes all differ, to see where each axis goes.
    probe = torch.empty((), device="cpu").expand([axis + 2 for axis in range(rank(source))])
    order = [size - 2 for size in node.target(probe, *node.args[1:], **node.kwargs).shape]  # type: ignore[operator]
    if is_op(source, aten.permute) and source not in frozen:
        source, order = first_input(source), [arguments(source)["dims"][axis] for axis in order]
    elif is_op(node, aten.permute) and order == arguments(node)["dims"]:
        return None
    if order == sorted(order) and node not in frozen:
        return source
    return new.call(aten.permute.default, source, order, traced=value(node))


@respells(aten.special_softmax, aten.special_log_softmax)
def special_softmax(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    target = aten.softmax if is_op(node, aten.special_softmax) else aten.log_softmax
    return new.call(target.int, *arguments(node).values(), traced=value(node))


@respells(aten.max, aten.min)
def extremum(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    targets: dict[Any, Any] = {aten.max.other: aten.maximum.default, aten.min.other: aten.minimum.default}
    target = targets.get(node.target)
    return new.call(target, *node.args, traced=value(node)) if target else None


@respells(aten.cat)
def cat_of_one(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Rewrites a KV cache's first `cat`, which appends to nothing, as a copy. Inductor would lose its strides."""
    parts = [part for part in arguments(node)["tensors"] if shape(part) != (0,)]
    if len(parts) != 1 or dtype(parts[0]) != dtype(node):
        return None
    return new.copy_like(parts[0], node)


@respells(aten.expand, aten.expand_as)
def broadcast(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Drops an `expand` whose users are all pointwise ops with another full-size operand, and so broadcast anyway."""

    def broadcasts(user: Node) -> bool:
        others = [
            other for other in operands_of(user) if other is not node and not is_op(other, aten.expand, aten.expand_as)
        ]
        return is_pointwise(user) and any(shape(other) == shape(node) for other in others)

    source = first_input(node)
    return source if rank(source) and node not in frozen and all(map(broadcasts, node.users)) else None


@respells(aten.view_as, aten.reshape_as)
def shape_of_another(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Spells out the sizes, so that the result no longer depends on the other tensor."""
    target = aten.view if is_op(node, aten.view_as) else aten.reshape
    sizes = [new.size_of(arguments(node)["other"], axis) for axis in range(rank(node))]
    return new.call(target.default, first_input(node), sizes, traced=value(node))


@respells(aten.squeeze)
def squeeze_of_unsqueeze(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    source = first_input(node)
    while is_op(source, aten.unsqueeze) and rank(source) > rank(node) and source not in frozen:
        source = first_input(source)
    return source if shape(source) == shape(node) and source not in frozen else None


@respells(aten.view, aten.reshape, aten.unflatten)
def unflattened(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Drops a `flatten` and the reshape that undoes it."""
    if not is_op(flat := first_input(node), aten.flatten) or any(user.op == "output" for user in node.users):
        return None
    source = first_input(flat)
    is_same = (shape(source), dtype(source)) == (shape(node), dtype(node)) and has_strides_of(source, node)
    return source if is_same and source not in frozen else None


@respells(aten.view, aten.reshape)
def mask_for_each_window(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Folds the mask of windowed attention, instead of unfolding scores [batch * windows, heads, m, n] to add it."""
    total = unfolded = first_input(node)
    if (rank(node), rank(total)) != (4, 5):
        return None
    sums: list[Node] = []
    while unfolded.target is aten.add.Tensor and len(unfolded.all_input_nodes) == 2 and len(unfolded.users) == 1:
        sums.insert(0, unfolded)
        unfolded = first_input(unfolded)
    masks = [each.all_input_nodes[1] for each in sums]
    if not sums or not is_op(unfolded, aten.view, aten.reshape) or shape(unfolded) != shape(total):
        return None
    scores = first_input(unfolded)
    if shape(scores) != shape(node) or shape(total)[2:] != shape(node)[1:] or dtype(scores) != dtype(node):
        return None
    if not all(map(rank, masks)) or any(each in frozen for each in (node, scores, *masks)):
        return None
    sizes = [new.size_of(total, 0), new.size_of(total, 1), -1, -1, -1]
    for each, mask in zip(sums, masks, strict=True):
        folded = new.flatten(new.call(aten.expand.default, new.padded(mask, 5), sizes), 0, 2)
        scores = new.again(each, {first_input(each): scores, mask: folded})
    return new.with_strides_of(scores, node)


@respells(aten.type_as)
def cast(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    source = first_input(node)
    return new.call(aten.to.dtype, source, dtype(node)) if value(source).device == value(node).device else None


@respells(aten.new_zeros, aten.new_ones, aten.new_full)
def new_full(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Rewrites `x.new_zeros(...)` and its relatives as `full`, which does not depend on x."""
    named = arguments(node)
    fill = named.get("fill_value", int(is_op(node, aten.new_ones)))
    return new.call(aten.full.default, named["size"], fill, dtype=dtype(node), device=value(node).device)


@respells(aten.lift_fresh_copy)
def literal(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    """Rewrites a scalar such as `torch.tensor(0.5)` as `full`, so that a kernel can inline it as a literal."""
    tensor = getattr(node.graph.owning_module, str(first_input(node).target), None)
    if type(tensor) is not torch.Tensor or tensor.dim() or not tensor.is_floating_point():
        return None
    return new.call(aten.full.default, [], tensor.item(), dtype=tensor.dtype, device=tensor.device)


@respells(aten.prelu)
def prelu(node: Node, new: Builder, frozen: Container[Node]) -> Node | None:
    x, slope = arguments(node).values()
    if (shape(slope) not in ((), (1,)) and rank(x) != 2) or not rank(x) or node.meta.get("under_autocast"):
        return None
    chosen = new.call(aten.where.self, new.call(aten.gt.Scalar, x, 0), x, new.call(aten.mul.Tensor, x, slope))
    return new.with_strides_of(chosen, node)
