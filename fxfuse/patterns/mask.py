"""Finds an attention's mask, and splits it into bounds on the key index (causal, window) and other boolean terms."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fxfuse.patterns.attention import Attention
from fxfuse.patterns.factors import is_batch_head_reshape
from fxfuse.patterns.indices import as_arange_lookup, proven_constant
from fxfuse.patterns.nodes import (
    agree,
    arguments,
    aten,
    dtype,
    first_input,
    is_cast,
    is_op,
    is_tensor,
    rank,
    shape,
    sizes,
    value,
)
from fxfuse.patterns.pointwise import constant
from fxfuse.private import formula

_AND = (aten.__and__, aten.logical_and, aten.bitwise_and)
_OR = (aten.__or__, aten.logical_or, aten.bitwise_or)
_NOT = (aten.logical_not, aten.bitwise_not)
# Each comparison as `sign * (left - right) + margin <= 0`, on integers.
_AT_MOST = {aten.le: (1, 0), aten.lt: (1, 1), aten.ge: (-1, 0), aten.gt: (-1, 1)}
_KEYS, _QUERIES = -1, -2


@dataclass(frozen=True)
class Bound:
    """A bound on the key index: a key is visible if `sign * (left - right) + margin <= 0`.

    That expression grows by `slope` with each key. A bound that comes from a `tril` or `triu` has that node as its
    `triangle` and no `left`: it compares the key's index with the query's index plus `right`.
    """

    left: Any
    right: Any
    sign: int
    margin: int
    slope: int
    triangle: Node | None = None
    is_causal: bool = False  # the bound is `key index <= query index`


@dataclass(frozen=True)
class Term:
    """One condition of a mask: a key is visible only where the boolean tensor `node` equals `seen`."""

    node: Node
    seen: bool = True


@dataclass(frozen=True)
class Mask:
    """An attention mask. The tensor `node` leaves a score unchanged wherever it holds the value `clear`.

    If the mask `is_two_valued`, it holds `clear` where all `bounds` and `terms` are true, and `hidden` elsewhere.
    Otherwise it is added to the scores, and may hold any values.
    """

    node: Node
    clear: float
    hidden: float
    is_finite: bool  # it masks with a finite number, so a fully masked row still attends to its keys
    is_two_valued: bool = True
    bounds: tuple[Bound, ...] = ()
    terms: tuple[Term, ...] = ()

    @property
    def is_causal(self) -> bool:
        return bool(self.bounds) and all(bound.is_causal for bound in self.bounds) and not self.terms

    @property
    def hides_nothing(self) -> bool:
        return self.is_two_valued and not self.bounds and not self.terms


def find_mask(attention: Attention) -> Mask | None:
    """Returns the last mask that is applied to the scores, or None unless it lets a kernel skip keys."""
    # Untested: only the CUDA kernels of SDPA take a mask beside `is_causal`.
    if attention.causal:
        return None
    if attention.scores is None:
        node, inputs = attention.mask, set()
        found = node and (_boolean_mask(node, True, -math.inf) if dtype(node) == torch.bool else _additive_mask(node))
    else:
        step = last_step(attention.scores)
        found = _mask_applied_by(step, attention.inner)
        others = attention.inner - {step, attention.product}
        inputs = {s for node in others for s in node.all_input_nodes if s not in attention.inner and shape(s)}
        if attention.product is not None and is_op(attention.product, aten.baddbmm):
            inputs.add(first_input(attention.product))
    if not found or found.node in inputs or found.node in attention.folded or found.node.meta.get("is_written"):
        return None
    # If the mask is finite, an earlier mask or bias could leave the masked keys with the highest scores.
    if found.is_finite and (inputs or _masks_earlier(attention)):
        return None
    if not agree(sizes(found.node)[-1:], attention.k.shape[-2:-1]) or shape(found.node)[-1] == 1:
        return None
    return found


def _masks_earlier(attention: Attention) -> bool:
    """Returns whether an op before the last one selects among the scores, as `where` and `masked_fill` do."""
    steps = attention.inner - {last_step(attention.scores)} if attention.scores else ()
    return any(is_op(step, aten.where, aten.masked_fill, aten.threshold) for step in steps)


def last_step(scores: Node) -> Node:
    """Returns the last op on the scores that is not a cast or a reshape. `find_mask` looks for the mask there."""
    while is_cast(scores) or is_batch_head_reshape(scores):
        scores = first_input(scores)
    return scores


def _mask_applied_by(step: Node, inner: frozenset[Node]) -> Mask | None:
    named = arguments(step)
    if is_op(step, aten.add) and named["alpha"] == 1:
        outer = [side for side in step.all_input_nodes if is_tensor(side) and side not in inner]
        return _additive_mask(outer[0]) if outer and dtype(outer[0]).is_floating_point else None
    if (choice := _choice(step)) is not None and choice[0] not in inner:
        condition, *sides = choice
        for seen, fill in zip((False, True), map(constant, sides), strict=True):
            if fill is not None and _is_masking_value(fill, dtype(step)):
                return _boolean_mask(condition, seen, fill)
    return None


def _boolean_mask(node: Node, seen: bool, fill: float) -> Mask:
    return _factored(Mask(node, float(seen), float(not seen), math.isfinite(fill)), Term(node, seen))


def _additive_mask(node: Node) -> Mask:
    built = node
    while _keeps_values(built):
        built = first_input(built)
    if (choice := _choice(built)) is not None:
        condition, then, otherwise = choice[0], constant(choice[1]), constant(choice[2])
        fill = otherwise if then == 0 else then if otherwise == 0 else None
        if fill is not None and _is_masking_value(fill, dtype(node)):
            return _factored(Mask(node, 0.0, fill, math.isfinite(fill)), Term(condition, then == 0))
    elif (triangle := _triangle(built)) and _is_masking_value(triangle[0], dtype(node)):
        return Mask(node, 0.0, triangle[0], math.isfinite(triangle[0]), bounds=(_negated(triangle[1]),))
    return Mask(node, 0.0, -math.inf, is_finite=True, is_two_valued=False)


def _choice(node: Node) -> tuple[Node, Any, Any] | None:
    """Returns a `where` or a `masked_fill` as (condition, value if true, value if false), or None for other ops."""
    if node.meta.get("is_written") or not is_op(node, aten.where, aten.masked_fill):
        return None
    named = arguments(node)
    names = ("condition", "self", "other") if is_op(node, aten.where) else ("mask", "value", "self")
    condition, then, otherwise = map(named.__getitem__, names)
    return None if condition.meta.get("is_written") else (condition, then, otherwise)


def _is_masking_value(fill: float, fill_dtype: torch.dtype) -> bool:
    return fill == -math.inf or fill == torch.finfo(fill_dtype).min


def _keeps_values(node: Node) -> bool:
    """Returns whether the op's result equals its input after broadcasting."""
    if node.meta.get("is_written") or not is_op(node, aten.expand, aten.unsqueeze, aten.clone, aten.contiguous):
        return False
    return not is_op(node, aten.unsqueeze) or shape(node) == (1, *shape(first_input(node)))


def _factored(mask: Mask, whole: Term) -> Mask:
    """Returns `mask` with the conjunction `whole` split into bounds on the key index and other terms."""
    bounds: list[Bound] = []
    terms: list[Term] = []
    waiting, done = [whole], set()
    while waiting:
        term = waiting.pop()
        node, seen = term.node, term.seen
        # Untested: this only saves time, since a repeated term hides the same keys.
        if term in done:
            continue
        if float(seen) in (constant(node), proven_constant(node)):
            continue
        done.add(term)
        sources = node.all_input_nodes
        opens = not any(source.meta.get("is_written") for source in sources)
        all_boolean = all(is_tensor(source) and dtype(source) == torch.bool for source in sources)
        if opens and all_boolean and is_op(node, *(_AND if seen else _OR)) and all(map(is_tensor, node.args)):
            waiting.extend(Term(source, seen) for source in sources)
        elif opens and all_boolean and is_op(node, *_NOT):
            waiting.append(Term(sources[0], not seen))
        elif opens and _keeps_values(node):
            waiting.append(Term(sources[0], seen))
        elif bound := _bound(node) if shape(node)[-1:] == shape(mask.node)[-1:] else None:
            bounds.append(bound if seen else _negated(bound))
        else:
            terms.append(term)
    return replace(mask, bounds=tuple(bounds), terms=tuple(terms))


def _negated(bound: Bound) -> Bound:
    flipped = replace(bound, sign=-bound.sign, margin=1 - bound.margin, slope=-bound.slope)
    return replace(flipped, is_causal=_is_causal(flipped))


def _bound(node: Node) -> Bound | None:
    if triangle := _triangle(node):
        return triangle[1] if triangle[0] == 1 else None
    if not is_op(node, *_AT_MOST):
        return None
    left, right = node.args[:2]
    sign, margin = _AT_MOST[node.target.overloadpacket]  # type: ignore[union-attr]
    sides = _affine(left), _affine(right)
    if sides[0] is None or sides[1] is None or abs(slope := sign * (sides[0].keys - sides[1].keys)) != 1:
        return None
    bound = Bound(left, right, sign, margin, slope)
    return replace(bound, is_causal=_is_causal(bound))


def _triangle(node: Node) -> tuple[float, Bound] | None:
    """For `tril` or `triu` of a constant tensor, returns the constant and the bound of the triangle that is kept."""
    if not is_op(node, aten.tril, aten.triu) or node.meta.get("is_written") or shape(node)[-2] == 1:
        return None
    fill, sign = constant(first_input(node)), 1 if is_op(node, aten.tril) else -1
    bound = Bound(None, arguments(node)["diagonal"], sign, 0, sign, node)
    # Untested: this only narrows the type, since the callers compare the fill with a number.
    return None if fill is None else (fill, replace(bound, is_causal=_is_causal(bound)))


def _is_causal(bound: Bound) -> bool:
    if bound.left is None:
        left, right = _Affine(keys=1, offset=0), _affine(bound.right)
        right = right and replace(right, queries=1)
    else:
        left, right = _affine(bound.left), _affine(bound.right)  # type: ignore[assignment]
    assert left is not None and right is not None
    if left.offset is None or right.offset is None:
        return False
    queries, offset = (
        bound.sign * difference for difference in (left.queries - right.queries, left.offset - right.offset)
    )
    return (bound.slope, queries, offset + bound.margin) == (1, -1, 0)


@dataclass(frozen=True)
class _Affine:
    """`keys * key index + queries * query index + offset`. An offset of None is unknown, but equal for all keys."""

    keys: int = 0
    queries: int = 0
    offset: Any = None


def _affine(node: Any, axis_of: tuple[int, ...] = (_QUERIES, _KEYS)) -> _Affine | None:
    """Returns `node` as an affine function of the key and query indices, or None if it is not known to be one.

    `axis_of` says which of the mask's axes the node's last axes become; 0 stands for any other axis.
    """
    if not is_tensor(node):
        number = value(node) if isinstance(node, Node) else node
        return _Affine(offset=formula(number)) if isinstance(number, int | torch.SymInt) else None
    if dtype(node) != torch.int64 or node.meta.get("is_written"):
        return None
    axes = ((0,) * rank(node) + axis_of)[len(axis_of) :] if rank(node) else ()
    found = _affine_step(node, axes)
    varies = any(axis == _KEYS and size != 1 for axis, size in zip(axes, shape(node), strict=True))
    return found or (None if varies else _Affine())


def _affine_step(node: Node, axes: tuple[int, ...]) -> _Affine | None:
    named = arguments(node) if is_op(node, aten.arange, aten.unsqueeze, aten.add, aten.sub) else {}
    if is_op(node, aten.arange) and named.get("step", 1) == 1 and axes[0] and shape(node) != (1,):
        start = _affine(named.get("start", 0))
        return None if start is None else _Affine(int(axes[0] == _KEYS), int(axes[0] == _QUERIES), start.offset)
    if (lookup := as_arange_lookup(node)) and (index := _affine(lookup[0], axes)):
        return replace(index, offset=None if index.offset is None else index.offset + lookup[1])
    if is_op(node, aten.unsqueeze):
        place = named["dim"] % rank(node)
        return _affine(named["self"], axes[:place] + axes[place + 1 :])
    if is_op(node, aten.add, aten.sub) and named["alpha"] == 1:
        left, right = _affine(named["self"], axes), _affine(named["other"], axes)
        if left is None or right is None:
            return None
        sign = 1 if is_op(node, aten.add) else -1
        offset = None if left.offset is None or right.offset is None else left.offset + sign * right.offset
        return _Affine(left.keys + sign * right.keys, left.queries + sign * right.queries, offset)
    return None
