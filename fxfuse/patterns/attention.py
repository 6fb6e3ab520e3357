"""Attention: `softmax(score(q @ k.T)) @ v`, as one SDPA call or written out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Graph, Node

from fxfuse.ir.specs import MAX_HEAD_SIZE
from fxfuse.patterns.nodes import (
    Miss,
    arguments,
    aten,
    dtype,
    first_input,
    is_cast,
    is_op,
    only_user,
    rank,
    shape,
    swaps_last_axes,
    value,
    why_unsupported,
)
from fxfuse.patterns.pointwise import between, constant, is_pointwise, operands_of

_MAX_SCORE_NODES = 48


@dataclass(frozen=True)
class Factor:
    """q, k or v, traced back through `nodes` that the kernel makes needless."""

    source: Node
    transposed: bool = False  # the source is [..., head size, length]
    scale: float = 1.0
    nodes: frozenset[Node] = frozenset()

    @property
    def shape(self) -> tuple[object, ...]:
        *batch, rows, columns = shape(self.source)
        return (*batch, columns, rows) if self.transposed else (*batch, rows, columns)


@dataclass(frozen=True)
class Attention:
    root: Node
    q: Factor
    k: Factor
    v: Factor
    key_dtype: torch.dtype
    # Written out: the first matmul, the pointwise nodes after it, and the softmax with its casts.
    product: Node | None = None
    softmax: Node | None = None
    inner: frozenset[Node] = field(default_factory=frozenset)
    # SDPA's own arguments.
    scale: float = 1.0
    mask: Node | None = None
    causal: bool = False

    @property
    def nodes(self) -> frozenset[Node]:
        return self.inner | self.q.nodes | self.k.nodes | self.v.nodes | {self.root}


def find_attention(graph: Graph, position: Mapping[Node, int]) -> Iterator[Attention | Miss]:
    for node in graph.nodes:
        if is_op(node, aten.scaled_dot_product_attention):
            yield _sdpa(node)
        elif is_op(node, aten.softmax) and (product := _product_before(node, position)) is not None:
            yield _written_out(product, node, position)


def _sdpa(node: Node) -> Attention | Miss:
    named = arguments(node)
    if named["dropout_p"]:
        return Miss(node, "attention", "dropout is active on the probabilities", "declined")
    q, k, v = (Factor(named[name]) for name in ("query", "key", "value"))
    scale = named["scale"]
    if scale is None:
        scale = 1 / math.sqrt(int(value(q.source).shape[-1]) or 1)  # on a dynamic head size, this becomes a guard
    found = Attention(node, q, k, v, dtype(node), scale=scale, mask=named["attn_mask"], causal=named["is_causal"])
    return _traced_back(found)


def _written_out(product: Node, softmax: Node, position: Mapping[Node, int]) -> Attention | Miss:
    def miss(node: Node, reason: str) -> Miss:
        return Miss(node, "attention", reason)

    axis = arguments(softmax)["dim"] % rank(softmax)
    if axis != rank(softmax) - 1:
        return miss(softmax, f"the softmax runs over axis {axis}, not over the keys")
    if reason := why_unsupported(product, softmax):
        return Miss(softmax, "attention", reason, "declined")
    scores = between(product, softmax, position) | {product}
    for node in sorted(scores - {product, softmax}, key=position.__getitem__):
        if not is_pointwise(node) or shape(node) != shape(product):
            return miss(node, f"{node.target} between the product and the softmax is not elementwise")
    if any(user not in scores for node in scores - {softmax} for user in node.users):
        return Miss(softmax, "attention", "the scores are also used elsewhere, so they must be stored", "declined")

    probabilities = [softmax]
    while (user := only_user(probabilities[-1])) is not None and (
        is_cast(user) or is_op(user, aten.clone, aten.contiguous)
    ):
        probabilities.append(user)
    if user is None:
        reason = "the probabilities are also returned or used elsewhere, so they must be stored"
        return Miss(softmax, "attention", reason, "declined")
    if is_op(user, aten.dropout):
        return Miss(user, "attention", "dropout is active on the probabilities", "declined")
    if not is_op(user, aten.matmul) or user.args[0] is not probabilities[-1] or user.args[1] is probabilities[-1]:
        return miss(softmax, f"the probabilities go to {user.target}, not to the left of a product with the values")
    if any(dtype(node) not in (torch.float32, dtype(user)) for node in probabilities):
        return miss(softmax, "the probabilities are rounded to another dtype than the values have")

    q, k = arguments(product).values()
    factors = Factor(q), Factor(k, transposed=True), Factor(arguments(user)["other"])
    inner = frozenset(scores.union(probabilities))
    return _traced_back(Attention(user, *factors, dtype(product), product, softmax, inner))


def _product_before(softmax: Node, position: Mapping[Node, int]) -> Node | None:
    """The latest matmul that reaches the softmax through elementwise ops and views. Earlier ones are biases."""
    seen, frontier = set(), {first_input(softmax)}
    while frontier and len(seen) < _MAX_SCORE_NODES:
        node = max(frontier, key=position.__getitem__)
        seen.add(node)
        frontier.remove(node)
        if is_op(node, aten.matmul):
            return node if all(rank(side) >= 2 for side in node.all_input_nodes) else None
        if is_op(node, aten.view, aten.reshape, aten.permute, aten.cat, aten.slice, aten.to, aten.amax, aten.tril):
            frontier.add(first_input(node))
        elif torch.Tag.pointwise in getattr(node.target, "tags", ()) or is_pointwise(node):
            frontier.update(operands_of(node))
    return None


def _traced_back(found: Attention) -> Attention | Miss:
    def declined(reason: str) -> Miss:
        return Miss(found.root, "attention", reason, "declined")

    factors = found.q, found.k, found.v
    if reason := why_unsupported(found.root, *(factor.source for factor in factors)):
        return declined(reason)
    if not all(2 <= rank(factor.source) <= 4 for factor in factors):
        return declined("kernels take 2 to 4 axes: batch, heads, length and head size")
    own = found.inner | {found.root}
    q = _peel(found.q, own, scales=True, heads=False)
    k, v = (_peel(factor, own, scales=factor is found.k, heads=True) for factor in (found.k, found.v))
    if _heads(k) != _heads(v):
        k, v = (_peel(factor, own, scales=factor is found.k, heads=False) for factor in (found.k, found.v))
    if _heads(k) != _heads(v):
        return declined("keys and values have different numbers of heads")
    if q.shape[:-1] != shape(found.root)[:-1]:
        return declined("the queries are broadcast over the batch or the heads")
    sizes = value(q.source).shape[-2 if q.transposed else -1], value(found.root).shape[-1]
    if max(map(int, sizes)) > MAX_HEAD_SIZE:
        return declined(f"the head size is over {MAX_HEAD_SIZE}")
    # A product of two half-precision numbers is exact in fp32, so widened factors can stay as they were.
    same = dtype(q.source) == dtype(k.source) and found.key_dtype == torch.float32
    return replace(found, q=q, k=k, v=v, key_dtype=dtype(q.source) if same and found.product else found.key_dtype)


def _heads(factor: Factor) -> object:
    return (1, *factor.shape)[-3]


def _peel(factor: Factor, own: frozenset[Node], *, scales: bool, heads: bool) -> Factor:
    """Steps back over transposes, widening casts, constant factors and the repetition of grouped heads."""
    while (
        all(user in own or user in factor.nodes for user in factor.source.users) and factor.source.op == "call_function"
    ):
        node, steps = factor.source, [factor.source]
        if swaps_last_axes(node):
            factor = replace(factor, transposed=not factor.transposed)
        elif scales and (scale := _constant_factor(node)) is not None:
            factor = replace(factor, scale=factor.scale * scale)
        elif heads and (repeated := _repeated_heads(node)):
            steps = repeated
        elif not (is_op(node, aten.contiguous, aten.clone) or _is_widening(node)):
            break
        factor = replace(factor, source=first_input(steps[-1]), nodes=factor.nodes.union(steps))
    return factor


def _is_widening(node: Node) -> bool:
    return is_cast(node) and dtype(node) == torch.float32 and why_unsupported(first_input(node)) is None


def _constant_factor(node: Node) -> float | None:
    if not (is_op(node, aten.mul, aten.div) and is_pointwise(node)) or operands_of(node) != [node.args[0]]:
        return None
    x, factor = operands_of(node)[0], constant(node.args[1])
    if not factor or not math.isfinite(factor) or (shape(x), dtype(x)) != (shape(node), dtype(node)):
        return None
    return factor if is_op(node, aten.mul) else 1 / factor


def _repeated_heads(node: Node) -> list[Node]:
    """The nodes, last first, that give each head of a [batch, heads, ...] tensor several times in a row."""
    if rank(node) != 4 or not operands_of(node) or rank(first_input(node)) < 4:
        return []
    source, steps = first_input(node), [node]
    if is_op(node, aten.repeat_interleave):
        named = arguments(node)
        repeats = isinstance(named.get("repeats"), int) and named["dim"] in (1, -3)
    elif is_op(node, aten.reshape, aten.view, aten.flatten) and is_op(source, aten.expand) and rank(source) == 5:
        unsqueezed = first_input(source)
        repeats = is_op(unsqueezed, aten.unsqueeze) and arguments(unsqueezed)["dim"] in (2, -3)
        repeats = repeats and all(map(only_user, (source, unsqueezed)))
        repeats = repeats and shape(source)[:2] + shape(source)[3:] == shape(first_input(unsqueezed))
        steps += [source, unsqueezed]
    else:
        repeats = is_op(node, aten.expand)
    if not repeats:
        return []
    before, after = shape(first_input(steps[-1])), shape(node)
    return steps if len(before) == 4 and (before[0], *before[2:]) == (after[0], *after[2:]) else []
