"""Runs an attention's reference for the tuner in pieces, so that its scores take a bounded amount of memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fxfuse.codegen.attention.reference import write_cache
from fxfuse.codegen.attention.spec import AttentionGradSpec, AttentionSpec, AttentionTensors, Span
from fxfuse.codegen.kernel import reference
from fxfuse.ir.expr import IN_SPAN, where

MAX_SCORES = 1 << 26  # in one piece


def attention(spec: AttentionSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    if _queries_in_a_piece(tensors) >= tensors[0].shape[-2]:
        return _by_sequences(lambda part: reference(spec, part, exact=True), tensors)
    spec, tensors = write_cache(reference, spec, tensors)
    spec, named = _without_causal(spec, spec.split(tensors))

    def run(part: Sequence[Tensor]) -> list[Tensor]:
        pieces = [reference(spec, piece, exact=True) for piece in _by_queries(part)]
        return [torch.cat(each, -2) for each in zip(*pieces, strict=True)]

    return _by_sequences(run, named.flat())


def attention_grad(spec: AttentionGradSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    if _queries_in_a_piece(tensors) >= tensors[0].shape[-2]:
        return _by_sequences(lambda part: reference(spec, part, exact=True), tensors)
    named = spec.split(tensors)
    forward, factors = _without_causal(spec.forward, named.forward)

    def run(part: Sequence[Tensor]) -> list[Tensor]:
        q, k, v, *others = part
        d_k, d_v, by_query = torch.zeros_like(k, dtype=torch.float32), torch.zeros_like(v, dtype=torch.float32), []
        for piece in _by_queries([q, k.float(), v.float(), *others]):  # so that their gradients are summed in fp32
            d_q, of_k, of_v, *d_operands = reference(replace(spec, forward=forward), piece, exact=True)
            d_k, d_v = d_k + of_k, d_v + of_v
            by_query.append((d_q, *d_operands))
        d_q, *d_operands = (torch.cat(each, -2) for each in zip(*by_query, strict=True))
        return [d_q, d_k.to(k.dtype), d_v.to(v.dtype), *d_operands]

    return _by_sequences(run, replace(named, forward=factors).flat())


def _without_causal(
    spec: AttentionSpec, named: AttentionTensors[Tensor]
) -> tuple[AttentionSpec, AttentionTensors[Tensor]]:
    """Turns a causal mask into spans, which stay right when the queries are sliced."""
    if not spec.causal:
        return spec, named
    ends = torch.arange(1, named.q.shape[-2] + 1, dtype=torch.int32, device=named.q.device)
    spans = torch.stack([torch.zeros_like(ends), ends, torch.full_like(ends, Span.SOLID)], -1)
    masked = replace(spec, causal=False, score=where(IN_SPAN, spec.score, -math.inf), solid_score=spec.score)
    return masked, replace(named, spans=spans)


def _queries_in_a_piece(tensors: Sequence[Tensor]) -> int:
    q, k = tensors[:2]
    return max(MAX_SCORES // max(q.shape[-3:-2].numel() * k.shape[-2], 1), 1)


def _by_queries(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Slices each tensor that varies by query, which all but the keys and values may."""
    count, step = tensors[0].shape[-2], _queries_in_a_piece(tensors)
    varies = [place not in (1, 2) and t.shape[-2:-1] == (count,) for place, t in enumerate(tensors)]
    return [
        [t[..., start : start + step, :] if sliced else t for t, sliced in zip(tensors, varies, strict=True)]
        for start in range(0, count, step)
    ]


def _by_sequences(run: Callable[[Sequence[Tensor]], list[Tensor]], tensors: Sequence[Tensor]) -> list[Tensor]:
    q, k = tensors[:2]
    if q.dim() < 4 or q.shape[:3].numel() * k.shape[-2] <= MAX_SCORES:
        return run(tensors)
    sequences = ([t[i : i + 1] if t.dim() == 4 and len(t) > 1 else t for t in tensors] for i in range(len(q)))
    return list(map(torch.cat, zip(*map(run, sequences), strict=True)))
