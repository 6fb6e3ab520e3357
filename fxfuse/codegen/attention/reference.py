"""Reference implementations of attention and its backward pass, in plain PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.codegen.attention.spec import AttentionGradSpec, AttentionSpec, AttentionTensors
from fxfuse.codegen.heads.kernel import evaluated
from fxfuse.codegen.heads.spec import HeadsSpec
from fxfuse.codegen.kernel import Run, reference
from fxfuse.ir.expr import (
    COLUMN,
    D_COUNT,
    DELTA,
    IN_SPAN,
    PEAK,
    RESULT,
    TOTAL,
    WEIGHT,
    Expr,
    evaluate,
    number,
    numbered,
    operand,
    operands_in,
)


def write_cache(run: Run, spec: AttentionSpec, tensors: Sequence[Tensor]) -> tuple[AttentionSpec, Sequence[Tensor]]:
    """Writes any new keys and values to the KV cache, and returns the spec and tensors of the remaining attention."""
    named = spec.split(tensors)
    if spec.new is None or named.positions is None:
        return spec, tensors
    for formula, sources, cache in zip(spec.new, (named.new_key, named.new_value), (named.k, named.v), strict=True):
        run(HeadsSpec(formula, scatters=True), [*sources, named.positions, cache])
    return replace(spec, new=None), replace(named, positions=None, new_key=[], new_value=[]).flat()


def attention(spec: AttentionSpec, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
    parts = spec.split(tensors)
    q = evaluated(spec.query, [parts.q, *parts.tables]) if spec.query else parts.q
    write_cache(reference, spec, tensors)
    q, k, v = q.to(spec.key_dtype), parts.k.to(spec.key_dtype), parts.v.to(spec.dtype)
    variables, statistics = _score_variables(spec, parts), []
    grouped = min(q.dim(), k.dim(), v.dim()) > 2 and bool(k.shape[-3] != q.shape[-3])
    if not exact and not spec.statistics and (form := as_sdpa(spec)):
        scale, mask = form[0], _sdpa_mask(form[1], variables, q)
        if grouped and mask is not None:
            out = _masked_groups(q, k, v, mask, scale)
        else:
            out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=spec.causal, scale=scale, enable_gqa=grouped)
    else:
        if grouped:
            k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
        scores = _scores(spec, variables | numbered([q.float() @ k.float().mT]))
        if spec.zero_if_all_masked:
            unseen = (scores == -math.inf).all(-1, keepdim=True)
            probabilities = scores.masked_fill(unseen, 0.0).softmax(-1).masked_fill(unseen, 0.0)
        else:
            probabilities = scores.softmax(-1)
        (weights,) = evaluate([spec.weight], variables | {WEIGHT.name: probabilities}, q.device)
        out = weights @ v.float() if exact or spec.result != spec.dtype else weights.to(spec.dtype) @ v
        if spec.finish != RESULT:
            (out,) = evaluate([spec.finish], variables | _statistics(scores) | {RESULT.name: out}, q.device)
        out = out.to(spec.result)
        if spec.statistics:
            peak, total = _statistics(scores).values()
            log_total = peak if spec.statistics == "peak" else peak + total.log()
            rest = torch.where(total == 0, float(spec.zero_if_all_masked), total * (peak - log_total).exp())
            statistics.append(torch.cat([log_total, rest], -1))
    return [spec.with_epilogue(reference, spec.by_rows(spec.by_rows(out).contiguous()), parts.gates), *statistics]


def attention_grad(spec: AttentionGradSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    named = spec.split(tensors)
    forward, parts = spec.forward, named.forward
    q, d_out, key_heads = parts.q.to(forward.key_dtype).float(), named.d_out.float(), parts.k.shape[1]
    group = q.shape[1] // max(key_heads, 1)
    k, v = (t.float().repeat_interleave(group, 1) for t in (parts.k.to(forward.key_dtype), parts.v.to(forward.dtype)))
    variables = _score_variables(forward, parts) | numbered([q @ k.mT])
    log_total, rest = named.statistics.split(1, -1)
    probabilities = (_scores(forward, variables) - log_total.masked_fill(log_total == -math.inf, 0.0)).exp() / rest
    variables |= {WEIGHT.name: probabilities, D_COUNT.name: d_out @ v.mT, DELTA.name: named.delta}
    counts, d_product, *d_operands = evaluate(spec.formulas, variables, q.device)
    d_k, d_v = (t.unflatten(1, (key_heads, group)).sum(2) for t in (d_product.mT @ q, counts.mT @ d_out))
    results = (d_product @ k, d_k, d_v, *d_operands)
    return [empty.copy_(result) for empty, result in zip(spec.allocate(tensors), results, strict=True)]


def _score_variables(spec: AttentionSpec, parts: AttentionTensors[Tensor]) -> dict[str, Tensor]:
    variables = numbered(parts.operands, first=1)
    if parts.spans is not None or spec.weight != WEIGHT:
        variables[COLUMN.name] = keys = torch.arange(parts.k.shape[-2], device=parts.k.device)
    if parts.spans is not None:
        variables[IN_SPAN.name] = (parts.spans[..., :1] <= keys) & (keys < parts.spans[..., 1:2])
    return variables


def _scores(spec: AttentionSpec, variables: dict[str, Tensor]) -> Tensor:
    (scores,) = evaluate([spec.score], variables, variables[operand(0).name].device)
    if not spec.causal:
        return scores
    return scores.masked_fill(~scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)


def _statistics(scores: Tensor) -> dict[str, Tensor]:
    peak = F.pad(scores, (0, 1), value=-math.inf).amax(-1, keepdim=True)  # there may be no keys
    total = (scores - peak.masked_fill(peak == -math.inf, 0.0)).exp().sum(-1, keepdim=True)
    return {PEAK.name: peak, TOTAL.name: total}


def as_sdpa(spec: AttentionSpec) -> tuple[float, Expr | None] | None:
    """Returns the scale and the mask with which one SDPA call computes `spec`, or None if none does."""
    scaled, mask = spec.score, None
    if scaled.op == "where" and scaled.args[2] == number(-math.inf):
        mask, scaled = scaled.args[:2]
    elif scaled.op == "add":
        scaled, mask = scaled.args
    if (spec.weight, spec.finish) != (WEIGHT, RESULT):
        return None
    if not spec.zero_if_all_masked or (mask is not None and (spec.causal or 0 in operands_in(mask))):
        return None
    scale = scaled.args[-1].value if scaled.args else 1.0
    return (scale, mask) if number(operand(0) * scale) == scaled else None


def _masked_groups(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Runs masked GQA without `enable_gqa`, with which SDPA may fall back to its math backend and store the scores."""
    key_heads = k.shape[-3]
    if q.shape[-2] == 1 and mask.shape[-3:-2] in ((), (1,)):  # a group's heads become queries, so K and V are read once
        queries = q.squeeze(-2).unflatten(-2, (key_heads, -1))
        return F.scaled_dot_product_attention(queries, k, v, mask, scale=scale).flatten(-3, -2).unsqueeze(-2)
    k, v = (t.repeat_interleave(q.shape[-3] // key_heads, -3) for t in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def _sdpa_mask(mask: Expr | None, variables: dict[str, Tensor], q: Tensor) -> Tensor | None:
    if mask is None:
        return None
    if mask.op == "variable":
        return variables[mask.name]
    (tensor,) = evaluate([mask], variables, q.device)
    return tensor if mask.boolean else tensor.to(q.dtype)
