"""Sharding rules: for each op, which parts of its inputs a rank needs to compute its part of the result."""

from __future__ import annotations

import math
import operator
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from fxfuse.patterns.formulas import COMPARISONS, LOGIC, POINTWISE
from fxfuse.patterns.nodes import arguments, aten, first_input, is_op
from fxfuse.private import SOFTMAX, TO_COPY, UNSAFE_VIEW

# Maps each split axis to a boolean [ranks, size] table of the indices that each rank holds along it.
Placement = dict[int, np.ndarray]

RESHAPES = (
    *(aten.view, aten.reshape, UNSAFE_VIEW, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze),
    *(aten.view_as, aten.reshape_as),
)
COPIES = (aten.to, TO_COPY, aten.type_as, aten.contiguous, aten.clone, aten.detach, aten.detach_, aten.alias)
EXPANSIONS = (aten.expand, aten.expand_as, aten.broadcast_to)
REPEATS = (aten.repeat, aten.repeat_interleave)
PERMUTES = (aten.t, aten.transpose, aten.permute, aten.mT, aten.numpy_T, aten.movedim, aten.moveaxis, aten.swapaxes)
FILLS = (
    *(aten.zeros, aten.ones, aten.full, aten.empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty),
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like),
)
_READS_FIRST_ALONE = (aten.view_as, aten.reshape_as, aten.expand_as, aten.type_as, aten.to)
_ELEMENTWISE = (
    *(*POINTWISE, *COMPARISONS, *LOGIC, *COPIES, *EXPANSIONS),
    *(aten.dropout, aten.dropout_, aten.copy_, aten.masked_fill_, aten.zero_, aten.fill_),
)


class Unsplittable(Exception):
    def __init__(self, reason: str, reader: Node | None = None) -> None:
        super().__init__(reason)
        self.reader = reader


@dataclass(frozen=True)
class Need:
    """The part of `source` that each rank needs. If `window` is an axis and a range, only that range is read."""

    source: Node
    held: Placement
    window: tuple[int, range] | None = None


Rule = Callable[[Node, Placement], Iterable[Need]]
_RULES: dict[Any, Rule] = {}


def shape(node: Node) -> tuple[int, ...]:
    return node.meta["shape"]


def is_move(node: Node) -> bool:
    return is_op(node, *RESHAPES, *COPIES, *EXPANSIONS, *REPEATS, *PERMUTES, aten.slice, aten.select)


def is_elementwise(node: Node) -> bool:
    return is_op(node, *_ELEMENTWISE) or torch.Tag.pointwise in getattr(node.target, "tags", ())


def read_by(node: Node) -> list[Node]:
    """Returns the inputs whose values `node` reads, leaving out those that only give it a shape or a dtype."""
    return [] if is_op(node, *FILLS) else node.all_input_nodes[: 1 if is_op(node, *_READS_FIRST_ALONE) else None]


def needs(node: Node, held: Placement) -> list[Need]:
    """Returns what each rank needs of each input to compute its `held` part of `node`, or raises `Unsplittable`."""
    rule = _RULES.get(
        getattr(node.target, "overloadpacket", node.target), _elementwise if is_elementwise(node) else None
    )
    if rule is None and held and read_by(node):
        raise Unsplittable(f"no rule says how to split {_name(node)}")
    if rule is None and held and not is_op(node, *FILLS):
        raise Unsplittable(f"{_name(node)} makes a value for each head or channel on the spot")
    found = list(rule(node, held)) if rule and (held or rule is _slice) else []
    return found + [Need(source, {}) for source in read_by(node) if all(need.source is not source for need in found)]


def only_split_axes(held: Placement) -> Placement:
    return {axis: table for axis, table in held.items() if not table.all()}


def _rule(*ops: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _name(node: Node) -> str:
    return str(getattr(node.target, "overloadpacket", "a write through another view"))


def _keep_whole(node: Node, held: Placement, axes: Iterable[int]) -> None:
    if any(axis % len(shape(node)) in held for axis in axes):
        raise Unsplittable(f"{_name(node)} works across the heads or channels that the ranks would share out")


def _mapped(source: Node, node: Node, held: Placement, axes: Sequence[int | None]) -> Need:
    """Carries the result's splits over to `source`, whose axis i becomes `axes[i]`. Broadcast axes stay unsplit."""
    sizes = shape(source)
    pairs = [(own, axis) for own, axis in enumerate(axes) if axis in held and sizes[own] == shape(node)[axis]]
    return Need(source, {own: held[axis] for own, axis in pairs})


def _aligned(source: Node, node: Node, held: Placement) -> Need:
    count = len(shape(node))
    return _mapped(source, node, held, range(count - len(shape(source)), count))


@_rule(operator.getitem)
def _elementwise(node: Node, held: Placement) -> Iterable[Need]:
    return [_aligned(source, node, held) for source in read_by(node)]


@_rule(*RESHAPES)
def _reshape(node: Node, held: Placement) -> Iterable[Need]:
    before, after, found = shape(first_input(node)), shape(node), Placement()
    if not 0 < math.prod(before) == math.prod(after):
        raise Unsplittable(f"{_name(node)} changes the size of an element, or has none")
    ends = sorted({math.prod(before[: i + 1]) for i in range(len(before))} & set(np.cumprod(after).tolist()))
    for low, high in zip([1, *ends], ends, strict=False):
        theirs, ours = ([i for i, n in enumerate(np.cumprod(s)) if low < n <= high] for s in (before, after))
        if held.keys().isdisjoint(ours):
            continue
        ranks = len(next(iter(held.values())))
        table: Any = np.ones((ranks, *(after[axis] for axis in ours)), bool)
        for place, axis in enumerate(ours):
            if axis in held:
                table &= np.expand_dims(held[axis], [other + 1 for other in range(len(ours)) if other != place])
        table = table.reshape(ranks, *(before[axis] for axis in theirs))
        own = [table.any(tuple(o + 1 for o in range(len(theirs)) if o != place)) for place in range(len(theirs))]
        if math.prod(int(each[0].sum()) for each in own) != table[0].sum():
            raise Unsplittable(f"after {_name(node)}, a rank's share is not a set of whole heads or channels")
        found.update(zip(theirs, own, strict=True))
    return [Need(first_input(node), only_split_axes(found))]


@_rule(*PERMUTES)
def _permute(node: Node, held: Placement) -> Iterable[Need]:
    sizes = range(2, len(shape(node)) + 2)
    moved = node.target(torch.empty(*sizes, device="meta"), *node.args[1:], **node.kwargs).shape  # type: ignore[operator]
    return [_mapped(first_input(node), node, held, [moved.index(size) for size in sizes])]


@_rule(aten.slice)
def _slice(node: Node, held: Placement) -> Iterable[Need]:
    source, axis, *bounds = arguments(node).values()
    window, found = range(*bounds), dict(held)
    if axis in held:
        found[axis] = np.zeros((len(held[axis]), shape(source)[axis]), bool)
        found[axis][:, window] = held[axis]
    return [Need(source, found, (axis, window))]


@_rule(aten.select)
def _select(node: Node, held: Placement) -> Iterable[Need]:
    source, axis, _ = arguments(node).values()
    return [_mapped(source, node, held, _inserted(node, axis % len(shape(source))))]


def _inserted(node: Node, axis: int) -> list[int | None]:
    return [*range(axis), None, *range(axis, len(shape(node)))]


@_rule(aten.cat, aten.concat, aten.concatenate)
def _cat(node: Node, held: Placement) -> Iterable[Need]:
    axis, start = arguments(node)["dim"] % len(shape(node)), 0
    for source in (source for source in arguments(node)["tensors"] if shape(source) != (0,)):
        stop = start + shape(source)[axis]
        yield Need(
            source, only_split_axes({a: table[:, start:stop] if a == axis else table for a, table in held.items()})
        )
        start = stop


@_rule(aten.stack)
def _stack(node: Node, held: Placement) -> Iterable[Need]:
    axis = arguments(node)["dim"] % len(shape(node))
    _keep_whole(node, held, [axis])
    return [_mapped(s, node, held, [a for a in range(len(shape(node))) if a != axis]) for s in read_by(node)]


@_rule(aten.select_scatter)
def _select_scatter(node: Node, held: Placement) -> Iterable[Need]:
    base, part, axis, _ = arguments(node).values()
    _keep_whole(node, held, [axis])
    others = [each for each in range(len(shape(node))) if each != axis % len(shape(node))]
    return [_aligned(base, node, held), _mapped(part, node, held, others)]


@_rule(*REPEATS)
def _repeat(node: Node, held: Placement) -> Iterable[Need]:
    source, found = first_input(node), {}
    if len(read_by(node)) > 1 or (is_op(node, aten.repeat_interleave) and arguments(node).get("dim") is None):
        raise Unsplittable(f"{_name(node)} repeats unevenly")
    for axis, table in held.items():
        if (own := axis - len(shape(node)) + len(shape(source))) >= 0:
            found[own] = repeated(table, shape(source)[own], np.tile if is_op(node, aten.repeat) else np.repeat)
    return [Need(source, only_split_axes(found))]


def repeated(table: np.ndarray, size: int, repeat: Callable[..., np.ndarray]) -> np.ndarray:
    """Returns which of `size` entries each rank needs, so that repeating them gives the rank its row of `table`."""
    origins, found = repeat(np.arange(size), table.shape[1] // size), np.zeros((len(table), size), bool)
    for row, own in zip(table, found, strict=True):
        own[origins[row]] = True
        if not np.array_equal(repeat(own.nonzero()[0], row.sum() // own.sum()), origins[row]):
            raise Unsplittable("the groups of heads do not fall evenly on the ranks")
    return found


@_rule(aten.glu)
def _glu(node: Node, held: Placement) -> Iterable[Need]:
    axis = arguments(node)["dim"] % len(shape(node))
    return [Need(first_input(node), {a: np.tile(table, 2) if a == axis else table for a, table in held.items()})]


@_rule(aten.softmax, SOFTMAX, aten.log_softmax, aten.cumsum, aten.flip, aten.roll, aten.tril, aten.triu)
@_rule(aten.layer_norm, aten.rms_norm, aten.pad, aten.constant_pad_nd, aten.index_select, aten.gather)
@_rule(aten.index_copy, aten.index_copy_, aten.slice_scatter)
def _along(node: Node, held: Placement) -> Iterable[Need]:
    """The rule for ops that work along some axes, which must be unsplit, and are independent along the others."""
    named, count = arguments(node), len(shape(node))
    axes = named.get("dim", named.get("dims"))
    if axes is None:
        last = len(named["pad"]) // 2 if "pad" in named else len(named.get("normalized_shape", (0, 0)))
        axes = range(-last, 0)
    _keep_whole(node, held, [axes] if isinstance(axes, int) else axes or range(count))
    return [_aligned(source, node, held) for source in read_by(node) if len(shape(source)) == count]


@_rule(aten.sum, aten.mean, aten.amax, aten.amin, aten.var, aten.std, aten.var_mean, aten.logsumexp)
@_rule(aten.linalg_vector_norm, aten.norm, aten.max, aten.min, aten.any, aten.all)
def _reduce(node: Node, held: Placement) -> Iterable[Need]:
    source, axes = first_input(node), arguments(node).get("dim")
    if axes is None or len(shape(source)) == len(shape(node)):  # `max` of two tensors, or with keepdim
        return _elementwise(node, held)
    reduced, kept = {a % len(shape(source)) for a in ([axes] if isinstance(axes, int) else axes)}, iter(range(99))
    return [_mapped(source, node, held, [None if a in reduced else next(kept) for a in range(len(shape(source)))])]


@_rule(aten.view_as_complex, aten.view_as_real)
def _pairs(node: Node, held: Placement) -> Iterable[Need]:
    _keep_whole(node, held, [-1] * is_op(node, aten.view_as_real))
    return [Need(first_input(node), held)]


@_rule(aten.embedding)
def _embedding(node: Node, held: Placement) -> Iterable[Need]:
    table, indices, last = *read_by(node), len(shape(node)) - 1
    return [_mapped(table, node, held, [None, last]), _mapped(indices, node, held, range(last))]


@_rule(aten.index, aten.index_put_, aten.index_put)
def _index(node: Node, held: Placement) -> Iterable[Need]:
    named, count = arguments(node), len(shape(node))
    source, places = named["self"], [axis for axis, index in enumerate(named["indices"]) if index is not None]
    first, end = places[0], places[-1] + 1
    if len(places) != end - first or any(named["indices"][a].meta["val"].dtype == torch.bool for a in places):
        raise Unsplittable(f"{_name(node)} takes a mask, or indices that lie apart")
    after = len(shape(source)) - end
    _keep_whole(node, held, range(first, count - after))
    yield _mapped(source, node, held, [*range(first), *[None] * len(places), *range(count - after, count)])
    if "values" in named:
        picked = max(len(shape(named["indices"][axis])) for axis in places)
        axes = [*range(first), *[None] * picked, *range(count - after, count)]
        yield _mapped(named["values"], node, held, axes[len(axes) - len(shape(named["values"])) :])


@_rule(aten.matmul, aten.bmm, aten.mm, aten.baddbmm, aten.addmm, aten.linear)
def _product(node: Node, held: Placement) -> Iterable[Need]:
    given, count = [each for each in arguments(node).values() if isinstance(each, Node)], len(shape(node))
    left, right, *added = (*given[1:], given[0]) if is_op(node, aten.baddbmm, aten.addmm) else given
    if min(len(shape(left)), len(shape(right))) < 2:
        raise Unsplittable(f"a factor of {_name(node)} is a vector")
    yield _mapped(left, node, held, [*range(count - len(shape(left)), count - 1), None])
    columns = [count - 1, None] if is_op(node, aten.linear) else [None, count - 1]
    yield _mapped(right, node, held, [*range(count - len(shape(right)), count - 2), *columns])
    yield from (_aligned(each, node, held) for each in added)


@_rule(aten.einsum)
def _einsum(node: Node, held: Placement) -> Iterable[Need]:
    equation, factors = arguments(node)["equation"].replace(" ", ""), arguments(node)["tensors"]
    terms, arrow, result = equation.partition("->")
    if not arrow:
        raise Unsplittable("einsum does not spell its result out")

    def letters(term: str, of: Node) -> str:
        return term.replace("...", string.digits[: len(shape(of)) - len(term) + 3][::-1])

    result = letters(result, node)
    for term, factor in zip(terms.split(","), factors, strict=True):
        yield _mapped(factor, node, held, [result.index(c) if c in result else None for c in letters(term, factor)])


@_rule(aten.scaled_dot_product_attention)
def _sdpa(node: Node, held: Placement) -> Iterable[Need]:
    named, count = arguments(node), len(shape(node))
    _keep_whole(node, held, [-1, -2] if named["is_causal"] else [-1])
    yield from (_aligned(named[name], node, held) for name in ("query", "attn_mask") if named[name] is not None)
    for source in (named["key"], named["value"]):
        need = _mapped(source, node, held, [*range(count - len(shape(source)), count - 2), None, None])
        if count - 3 in held and len(shape(source)) >= 3:
            need.held[len(shape(source)) - 3] = repeated(held[count - 3], shape(source)[-3], np.repeat)
        yield Need(source, only_split_axes(need.held))
