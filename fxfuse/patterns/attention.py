"""Finds attention, `softmax(score(q @ k.T)) @ v`, either as one SDPA call or written out as separate ops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph, Node

from fxfuse.ir.limits import MAX_FP32_GRADIENT_HEAD_SIZE, MAX_HEAD_SIZE
from fxfuse.patterns.effects import written_by
from fxfuse.patterns.factors import Factor, is_batch_head_reshape, peel
from fxfuse.patterns.nodes import (
    RESHAPES,
    Miss,
    agree,
    arguments,
    aten,
    dtype,
    first_input,
    is_op,
    is_parameter,
    is_tensor,
    only_user,
    rank,
    sizes,
    why_unsupported,
)
from fxfuse.patterns.pointwise import between, is_pointwise, operands_of
from fxfuse.patterns.probabilities import DROPOUT, Probabilities, follow_probabilities, split_sink
from fxfuse.patterns.softmax import Softmax, as_softmax

_MAX_SCORE_NODES = 48
_MOVES = (*RESHAPES, aten.permute, aten.cat, aten.slice, aten.to, aten.tril, aten.contiguous)


@dataclass(frozen=True, eq=False)  # compared by identity, because symbolic sizes are not hashable
class Attention:
    root: Node
    q: Factor
    k: Factor
    v: Factor
    key_dtype: torch.dtype
    # SDPA's own arguments.
    scale: float = 1.0
    mask: Node | None = None
    causal: bool = False
    # For written-out attention: `q @ k.T`, the softmax's input, and all nodes from that product to the probabilities.
    product: Node | None = None
    scores: Node | None = None
    inner: frozenset[Node] = frozenset()
    after: Probabilities | None = None
    # If some ops fold batch and heads into one axis: the number of heads, and the inputs that are folded too.
    folded_heads: int | None = None
    folded: frozenset[Node] = frozenset()

    @property
    def steps(self) -> frozenset[Node]:
        """The nodes from `q @ k.T` to the result."""
        return self.inner.union([self.root], self.after.nodes if self.after else ())

    @property
    def nodes(self) -> frozenset[Node]:
        return self.steps | self.q.nodes | self.k.nodes | self.v.nodes


def find_attention(graph: Graph, position: Mapping[Node, int], *, trains: bool = False) -> Iterator[Attention | Miss]:
    for node in graph.nodes:
        if is_op(node, aten.scaled_dot_product_attention):
            yield _within_limits(_sdpa(node), trains)
        elif (softmax := as_softmax(node)) and (product := product_before(split_sink(softmax)[0], position)):
            yield _within_limits(_written_out(product, softmax, position), trains)
        elif _is_attention_without_softmax(node, position):
            yield Miss(node, "attention", "the weights of the values are not a softmax of the scores")


def _is_attention_without_softmax(node: Node, position: Mapping[Node, int]) -> bool:
    """Returns whether the `exp` or sigmoid of one matmul feeds another: an attention that lacks a true softmax."""
    weights, pv = first_input(node) if is_op(node, aten.div) else node, only_user(node)
    if not is_op(weights, aten.exp, aten.sigmoid) or as_softmax(weights) or not is_op(pv, aten.matmul):
        return False
    product = product_before(weights, position)
    return product is not None and not any(map(is_parameter, (*product.all_input_nodes, *pv.all_input_nodes)))


def _sdpa(node: Node) -> Attention | Miss:
    named = arguments(node)
    if not (isinstance(named["dropout_p"], int | float) and 0 <= named["dropout_p"] < 1):
        return _declined(node, DROPOUT)
    q, k, v = (Factor(named[name]) for name in ("query", "key", "value"))
    scale = named["scale"]
    if scale is None:
        scale = 1 / math.sqrt(int(sizes(q.source)[-1]) or 1)  # on a dynamic head size, this becomes a guard
    return _traced_back(Attention(node, q, k, v, dtype(node), scale, named["attn_mask"], named["is_causal"]))


def _written_out(product: Node, softmax: Softmax, position: Mapping[Node, int]) -> Attention | Miss:
    def miss(node: Node, reason: str) -> Miss:
        return Miss(node, "attention", reason)

    if softmax.axes != [rank(softmax.root) - 1]:
        return miss(softmax.root, f"the softmax runs over axis {', '.join(map(str, softmax.axes))}, not over the keys")
    if reason := why_unsupported(product, softmax.root):
        return _declined(softmax.root, reason)
    scores, _ = split_sink(softmax)
    steps = between(product, scores, position)
    for node in sorted(steps, key=position.__getitem__):
        source = next(source for source in node.all_input_nodes if source is product or source in steps)
        if not (
            is_batch_head_reshape(node)
            or is_op(node, aten.contiguous)
            or (is_pointwise(node) and agree(sizes(node), sizes(source)))
        ):
            return miss(node, f"{node.target} between the product and the softmax is not elementwise")
    after = follow_probabilities(softmax, position)
    if isinstance(after, Miss):
        return after
    inner = frozenset({product, *steps, *softmax.nodes} - {after.root})
    own = inner | after.nodes | {after.root}
    if any(user not in own for node in own - {after.root} for user in node.users):
        return _declined(softmax.root, "the scores are also used elsewhere, so they must be stored")
    values = arguments(after.pv)["other"]
    if any(values in node.all_input_nodes for node in after.nodes - {after.pv}) or values in own:
        return miss(softmax.root, "the values are also a factor of the probabilities")

    q, k = map(
        arguments(product).__getitem__, ("batch1", "batch2") if is_op(product, aten.baddbmm) else ("self", "other")
    )
    factors = Factor(q), Factor(k, transposed=True), Factor(values)
    found = Attention(after.root, *factors, dtype(product), product=product, scores=scores, inner=inner, after=after)
    return _unfolded(found) if any(map(is_batch_head_reshape, own)) else _traced_back(found)


def product_before(scores: Node, position: Mapping[Node, int]) -> Node | None:
    """Returns the latest matmul that reaches `scores` through pointwise ops and views. Earlier ones are biases."""
    frontier = {scores}
    for _ in range(_MAX_SCORE_NODES):
        if not frontier:
            break
        node = max(frontier, key=position.__getitem__)
        frontier.remove(node)
        if is_op(node, aten.matmul, aten.baddbmm):
            return node if is_op(node, aten.baddbmm) or all(rank(side) >= 2 for side in node.all_input_nodes) else None
        if is_batch_head_reshape(node) or is_op(node, *_MOVES):
            frontier.add(first_input(node))
        elif torch.Tag.pointwise in getattr(node.target, "tags", ()) or is_pointwise(node) or written_by(node):
            frontier.update(operands_of(node))
    return None


def _unfolded(found: Attention) -> Attention | Miss:
    """Handles ops that fold batch and heads into one axis. The kernel unfolds it, so all must split it alike."""
    steps = list(found.steps)
    three, four = ([node for node in steps if is_tensor(node) and rank(node) == count] for count in (3, 4))
    read_folded, read_unfolded = (
        {s for node in nodes for s in node.all_input_nodes} - found.steps for nodes in (three, four)
    )
    batch = sizes(four[0])[:2]
    both = [math.prod(batch)]
    consistent = all(agree(sizes(node)[:2], batch) for node in four) and all(
        agree(sizes(node)[:1], both) for node in three
    )
    if not consistent or any(rank(node) == 3 for node in read_folded & read_unfolded):
        return _declined(found.root, "its steps split the batch and the heads in different ways")
    folded = frozenset(node for node in read_folded if rank(node) == 3 and agree(sizes(node)[:1], both))
    q, k, v = (replace(f, unfolded=batch) if f.source in folded else f for f in (found.q, found.k, found.v))
    return _traced_back(replace(found, q=q, k=k, v=v, folded=folded, folded_heads=int(batch[1])))


def _traced_back(found: Attention) -> Attention | Miss:
    factors = found.q, found.k, found.v
    if reason := why_unsupported(found.root, *(factor.source for factor in factors)):
        return _declined(found.root, reason)
    if not all(2 <= rank(factor.source) <= 4 for factor in factors):
        return _declined(found.root, "kernels take 2 to 4 axes: batch, heads, length and head size")
    unfolds = found.folded_heads is not None
    if not agree(sizes(found.q.source)[:-1], sizes(found.product if unfolds and found.product else found.root)[:-1]):
        return _declined(found.root, "the queries are broadcast over the batch or the heads")
    own = found.steps
    q = peel(found.q, own, scales=True, heads=False)
    for heads in (True, False):
        k, v = peel(found.k, own, scales=True, heads=heads), peel(found.v, own, scales=False, heads=heads)
        if agree(k.heads, v.heads):
            break
    else:
        return _declined(found.root, "keys and values have different numbers of heads")
    # A product of two half-precision numbers is exact in fp32, so the kernel can skip an upcast of q and k.
    widened = found.product and found.key_dtype == torch.float32 and dtype(q.source) == dtype(k.source)
    return replace(found, q=q, k=k, v=v, key_dtype=dtype(q.source) if widened else found.key_dtype)


def _within_limits(found: Attention | Miss, trains: bool) -> Attention | Miss:
    if isinstance(found, Miss):
        return found
    size = max(int(found.q.shape[-1]), int(sizes(found.root)[-1]))
    if size > MAX_HEAD_SIZE:
        return _declined(found.root, f"the head size is over {MAX_HEAD_SIZE}")
    if trains and size > MAX_FP32_GRADIENT_HEAD_SIZE and torch.float32 in (found.key_dtype, dtype(found.root)):
        return _declined(found.root, f"in fp32, the backward kernel takes head sizes to {MAX_FP32_GRADIENT_HEAD_SIZE}")
    return found


def _declined(node: Node, reason: str) -> Miss:
    return Miss(node, "attention", reason, "declined")
