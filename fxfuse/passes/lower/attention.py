"""Lowers an attention, with its mask, the per-head ops on its query, its KV cache write, and its epilogue."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch.fx import Node

from fxfuse.codegen.attention.spec import AttentionSpec, AttentionTensors
from fxfuse.ir.expr import (
    COLUMN,
    IN_SPAN,
    PEAK,
    RESULT,
    TOTAL,
    WEIGHT,
    Expr,
    apply,
    operand,
    rounded,
    substitute,
    where,
)
from fxfuse.passes import dropout
from fxfuse.passes.edit import Builder
from fxfuse.passes.group import Part
from fxfuse.passes.lower.heads import head_formula
from fxfuse.passes.lower.reader import Argument, Lowered, Reader, as_operand
from fxfuse.passes.lower.rows import formulas
from fxfuse.passes.summarise import Summary
from fxfuse.patterns.attention import Attention
from fxfuse.patterns.factors import is_batch_head_reshape
from fxfuse.patterns.mask import last_step
from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, is_op, memory_order, rank, shape, value
from fxfuse.patterns.pointwise import operands_of
from fxfuse.patterns.probabilities import Probabilities, zeroed_where


def lower_attention(match: Attention, part: Part, summary: Summary | None) -> Lowered:
    operands: list[Node] = [match.product or match.root]
    needs_no_spans = summary is not None and summary.spans is None
    score = _score(match, part, operands, summary, unmasked=needs_no_spans)
    solid_score = _score(match, part, operands, summary, unmasked=True) if summary and not needs_no_spans else None
    folded = set(match.folded)
    draws: list[Node] = []
    if match.after:
        weight, finish = _after_softmax(match, match.after, operands, folded, draws)
    else:
        weight, finish = _sdpa_dropout(match, operands, draws), RESULT
    del operands[0]

    q, k, v = (
        Argument(f.source, f.transposed, match.folded_heads if f.unfolded else None)
        for f in (match.q, match.k, match.v)
    )
    read = [Argument(node, heads=match.folded_heads if node in folded else None, is_operand=True) for node in operands]
    spans = None if summary is None or summary.spans is None else Argument(summary.spans)
    tensors = AttentionTensors(q, k, v, read, spans=spans)
    query = new = None
    if part.query is not None:
        query, (q, *tables) = head_formula(part.query)
        tensors = replace(tensors, q=q, tables=tables)
    writes: tuple[Node, ...] = ()
    if part.write is not None:
        write, *steps = part.write
        (key, new_key), (value_formula, new_value) = map(head_formula, steps)
        k, v = map(Argument, write.caches)
        tensors = replace(tensors, k=k, v=v, positions=Argument(write.positions), new_key=new_key, new_value=new_value)
        new, writes = (key, value_formula), (write.root, write.other)

    epilogue, result = None, match.root
    if part.epilogue:
        reader = Reader(set(part.epilogue), dtype(match.root), [match.root])
        epilogue, (result,) = formulas(reader, sorted(part.epilogue), shape(match.root))
        tensors = replace(tensors, gates=[Argument(node, is_operand=True) for node in reader.operands[1:]])

    spec = AttentionSpec(
        score,
        tuple(as_operand(node, slice(-3, -1)) for node in operands),
        key_dtype=match.key_dtype,
        dtype=dtype(match.root),
        causal=match.causal or (summary is not None and summary.mask.is_causal),
        zero_if_all_masked=match.product is None,
        heads_inner=_wants_heads_inner(result),
        query=query,
        new=new,
        solid_score=solid_score,
        weight=weight,
        finish=finish,
        epilogue=epilogue,
        window=summary.window if summary else None,
    )
    folds_result = match.folded_heads is not None and rank(match.root) == 3
    saves_result = match.product is not None and not epilogue  # SDPA saves its result too, but a plain matmul does not
    return Lowered(spec, tensors.flat(), [result], folds_result, saves_result, writes, tuple(draws))


def _sdpa_dropout(match: Attention, operands: list[Node], draws: list[Node]) -> Expr:
    if not (rate := arguments(match.root)["dropout_p"]):
        return WEIGHT
    draws.append(match.root)
    new, axes = Builder(match.root), range(rank(match.root))
    queries = [new.size_of(match.root, axis) for axis in axes[:-1]]
    if dropout.hashes_masks(value(match.root).device):
        kept = _keep_mask(dropout.seeds(new, queries), 1 - rate, operands)
    else:
        operands.append(
            dropout.mask(new, [*queries, new.size_of(arguments(match.root)["key"], -2)], list(axes), 1 - rate)
        )
        kept = operand(len(operands) - 1, torch.bool)
    return WEIGHT * kept * (1 / (1 - rate))


def _keep_mask(seeds: Node, chance: float, operands: list[Node]) -> Expr:
    operands.append(seeds)
    return apply("uniform", operand(len(operands) - 1), COLUMN) < chance


def _score(match: Attention, part: Part, operands: list[Node], summary: Summary | None, *, unmasked: bool) -> Expr:
    """Returns the score as an expression of `q @ k.T`, and appends the tensors that it reads to `operands`."""
    product = operand(0) * (match.scale * match.q.scale * match.k.scale)
    peeled = match.q.nodes | match.k.nodes | match.v.nodes
    reader = _ScoreReader(part.nodes - peeled, dtype(operands[0]), operands)
    if summary is not None and summary.mask.is_two_valued and not unmasked:
        mask, seen = summary.mask, IN_SPAN if summary.seen is None else IN_SPAN & reader(summary.seen)
        if summary.ids:
            seen &= apply("eq", *map(reader, summary.ids))
        as_boolean = seen if mask.clear else ~seen
        reader.known[mask.node] = as_boolean if dtype(mask.node) == torch.bool else where(seen, 0.0, mask.hidden)

    if match.product is None or match.scores is None:
        if match.mask is None or unmasked:
            return product
        added = reader(match.mask)
        return where(added, product, -math.inf) if added.boolean else product + added

    if is_op(match.product, aten.baddbmm):
        named = arguments(match.product)
        alpha, beta = (reader(n) if isinstance(n, Node) else n for n in (named["alpha"], named["beta"]))
        product *= alpha
        if beta != 0:  # at 0 the addend is not read, and may hold NaN
            product = rounded(product + reader(named["self"]) * beta, reader.base)
    reader.known[match.product] = product
    if unmasked:
        step = last_step(match.scores)
        reader.known[step] = reader(next(source for source in step.all_input_nodes if source in match.inner))
    score = reader(match.scores)
    for softmax in (node for node in match.inner if is_op(node, aten.softmax, aten.log_softmax)):
        score = rounded(score, arguments(softmax)["dtype"] or torch.float32)
    return score


def _after_softmax(
    match: Attention, after: Probabilities, operands: list[Node], folded: set[Node], draws: list[Node]
) -> tuple[Expr, Expr]:
    """Returns the `weight` and `finish` of an `AttentionSpec`, and appends the tensors they read to `operands`."""
    reader, softmax = _ScoreReader(set(match.steps), dtype(match.root), operands), after.softmax
    reader.known[after.start] = WEIGHT
    if dropout.hashes_masks(value(match.root).device):
        read = {source for node in after.nodes for source in node.all_input_nodes}
        for mask in sorted(filter(dropout.is_private_mask, read)):
            if shape(mask)[-1] != 1:
                seeds = dropout.seeds(new := Builder(mask), [new.size_of(mask, axis) for axis in range(rank(mask) - 1)])
                reader.known[mask] = _keep_mask(seeds, arguments(mask)["p"], operands)
                folded.update([seeds] * (mask in folded))
                draws.append(mask)
    weight = reader(first_input(after.pv))
    # The kernel rounds the weights to the values' dtype itself.
    weight = substitute(weight, {rounded(WEIGHT, dtype(match.root)): WEIGHT})
    log_total, finish = PEAK + apply("log", TOTAL), RESULT
    if softmax.unshifted is not None:
        limits = torch.finfo(dtype(softmax.unshifted))
        highest, lowest = math.log(limits.max), math.log(limits.tiny * limits.eps / 2)
        finish = where((highest < PEAK) | (lowest > PEAK), math.nan, where(log_total > highest, finish * 0.0, finish))
    if softmax.log_total is not None:  # added to a dtype-minimum score, the log of the total is lost to rounding
        finish = finish * TOTAL * apply("exp", PEAK - rounded(log_total, dtype(softmax.log_total)))
    if after.sink is not None:
        sink = reader(after.sink)
        share = apply("sigmoid", log_total - sink) + apply("maximum", sink, 0.0) * 0.0  # NaN for an infinite sink
        finish = where(apply("eq", log_total, -math.inf), 0.0, finish) * share
    if after.clears_nan:
        finish = where(apply("abs", log_total) < math.inf, finish, 0.0)
    if after.log_total is not None:
        reader.known.update({after.log_total: log_total, after.pv: finish})
        finish = reader(after.root)
    if after.zeroing is not None and (choice := zeroed_where(after.zeroing)):
        condition, when = choice
        everywhere = Builder(after.zeroing).call(aten.all.dim if when else aten.any.dim, condition, -1, True)
        folded.update([everywhere] * (condition in folded))
        finish = where(reader(everywhere) if when else ~reader(everywhere), 0.0, finish)
    return weight, finish


class _ScoreReader(Reader):
    def __call__(self, node: Node) -> Expr:
        """Translates a node, keeping the rounding after a mask is added. In fp16 that makes a masked row uniform."""
        if node in self.known:
            return self.known[node]
        if node in self.nodes and (is_batch_head_reshape(node) or is_op(node, aten.contiguous)):
            return self(first_input(node))
        expr = super().__call__(node)
        adds_mask = node in self.nodes and is_op(node, aten.add, aten.sub) and len(operands_of(node)) == 2
        self.known[node] = rounded(expr, dtype(node)) if adds_mask else expr
        return self.known[node]


def _wants_heads_inner(root: Node) -> bool:
    """Returns whether the result is laid out as [batch, length, heads, head size], or its users permute it to that."""
    if rank(root) != 4:
        return False
    merged = all(is_op(user, aten.permute) and arguments(user)["dims"] == [0, 2, 1, 3] for user in root.users)
    return merged or memory_order(value(root)) == [0, 2, 1, 3]
