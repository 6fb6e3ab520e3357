"""Finds an attention's mask, and splits it into bounds on the key index, documents and other boolean terms."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fxfuse.patterns.attention import Attention
from fxfuse.patterns.bounds import Bound, as_bound, triangle_of
from fxfuse.patterns.documents import Documents, as_documents, varies
from fxfuse.patterns.factors import is_batch_head_reshape
from fxfuse.patterns.indices import proven_constant
from fxfuse.patterns.nodes import (
    agree,
    arguments,
    aten,
    dtype,
    first_input,
    is_cast,
    is_op,
    is_tensor,
    shape,
    sizes,
)
from fxfuse.patterns.pointwise import constant

_AND = (aten.__and__, aten.logical_and, aten.bitwise_and)
_OR = (aten.__or__, aten.logical_or, aten.bitwise_or)
_NOT = (aten.logical_not, aten.bitwise_not)


@dataclass(frozen=True)
class Term:
    """One condition of a mask: a key is visible only where the boolean tensor `node` equals `seen`."""

    node: Node
    seen: bool = True
    lacks_heads: bool = False  # its first of three axes is the batch, and the mask inserts the heads after that


@dataclass(frozen=True)
class Mask:
    """An attention mask. The tensor `node` leaves a score unchanged wherever it holds the value `clear`.

    If the mask `is_two_valued`, it holds `clear` where all `bounds`, `documents` and `terms` are true, and `hidden`
    elsewhere. Otherwise it is added to the scores, and may hold any values.
    """

    node: Node
    clear: float
    hidden: float
    is_finite: bool  # it masks with a finite number, so a fully masked row still attends to its keys
    is_two_valued: bool = True
    bounds: tuple[Bound, ...] = ()
    terms: tuple[Term, ...] = ()
    documents: tuple[Documents, ...] = ()  # at most one is not sorted, and with any, no term varies by query and key

    @property
    def is_causal(self) -> bool:
        return self.window == (None, 0) and not self.terms

    @property
    def window(self) -> tuple[int | None, int | None] | None:
        """How many keys before and after its own index a query sees, if that and the `terms` are the whole mask."""
        if not self.is_two_valued or self.documents or any(bound.reach is None for bound in self.bounds):
            return None
        before, after = ([b.reach or 0 for b in self.bounds if b.slope == slope] for slope in (-1, 1))
        return min(before, default=None), min(after, default=None)

    @property
    def hides_nothing(self) -> bool:
        return self.window == (None, None) and not self.terms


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
    built, lacks_heads = node, False
    while _keeps_values(built) or _adds_heads(built):
        built, lacks_heads = first_input(built), lacks_heads or not _keeps_values(built)
    if (choice := _choice(built)) is not None:
        condition, then, otherwise = choice[0], constant(choice[1]), constant(choice[2])
        fill = otherwise if then == 0 else then if otherwise == 0 else None
        if fill is not None and _is_masking_value(fill, dtype(node)):
            return _factored(Mask(node, 0.0, fill, math.isfinite(fill)), Term(condition, then == 0, lacks_heads))
    elif bound := triangle_of(built):
        fill = constant(first_input(built))
        if fill is not None and _is_masking_value(fill, dtype(node)):
            return Mask(node, 0.0, fill, math.isfinite(fill), bounds=(bound.negated(),))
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


def _adds_heads(node: Node) -> bool:
    """Returns whether the op turns a [batch, queries, keys] tensor into [batch, 1, queries, keys]."""
    if not is_op(node, aten.unsqueeze, aten.view, aten.reshape):
        return False
    before = shape(first_input(node))
    return all(varies(node)) and shape(node) == (*before[:1], 1, *before[1:])


def _factored(mask: Mask, whole: Term) -> Mask:
    """Returns `mask` with the conjunction `whole` split into bounds on the key index, documents and other terms."""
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
        has_keys = shape(node)[-1:] == shape(mask.node)[-1:]
        if opens and all_boolean and is_op(node, *(_AND if seen else _OR)) and all(map(is_tensor, node.args)):
            waiting.extend(replace(term, node=source) for source in sources)
        elif opens and all_boolean and is_op(node, *_NOT):
            waiting.append(replace(term, node=sources[0], seen=not seen))
        elif opens and _keeps_values(node):
            waiting.append(replace(term, node=sources[0]))
        elif opens and _adds_heads(node):
            waiting.append(Term(sources[0], seen, lacks_heads=True))
        elif has_keys and (bound := as_bound(node)):
            bounds.append(replace(bound if seen else bound.negated(), lacks_heads=term.lacks_heads))
        elif opens and seen and has_keys and (bound := triangle_of(node)):
            bounds.append(bound)
            waiting.append(replace(term, node=sources[0]))
        else:
            terms.append(term)
    return _with_documents(replace(mask, bounds=tuple(bounds), terms=tuple(terms)))


def _with_documents(mask: Mask) -> Mask:
    """Takes the comparisons of documents out of the terms, if that leaves no term as large as the scores."""
    found = {term: as_documents(term.node, term.seen, lacks_heads=term.lacks_heads) for term in mask.terms}
    documents = [each for each in found.values() if each]
    bounds, terms = list(mask.bounds), []
    for term in (term for term in mask.terms if not found[term]):
        beside = (each.as_bound(term.node) for each in documents if each.lacks_heads == term.lacks_heads)
        if bound := next(filter(None, beside), None):
            bounds.append(bound if term.seen else bound.negated())
        else:
            terms.append(term)
    if any(all(varies(term.node)) for term in terms) or sum(not each.is_sorted for each in documents) > 1:
        return mask
    return replace(mask, bounds=tuple(bounds), terms=tuple(terms), documents=tuple(documents))
