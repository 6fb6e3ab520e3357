"""The tensors that the tuner runs candidates on, in place of the user's, and the results that it expects."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fxfuse.codegen.launch import Call, bind
from fxfuse.codegen.tiles import DECODE_PAIRS
from fxfuse.ir.reference import reference
from fxfuse.ir.specs import FLOATS, AttentionGradSpec, AttentionSpec, KernelSpec, MatmulSpec, Span, Spec

_MAX_SCORES = 1 << 26  # that the reference holds at once, if a sequence has no more


def scratch(spec: Spec, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Random activations and caches, because a warm-up's zeros would hide a wrong index. The rest is only read."""
    generator = torch.Generator(tensors[0].device).manual_seed(0)

    def random(t: Tensor) -> Tensor:
        drawn = torch.empty_like(t, dtype=t.dtype if t.dtype in FLOATS else torch.float32)
        return drawn.normal_(generator=generator).to(t.dtype) if t.is_floating_point() else t

    if isinstance(spec, AttentionGradSpec):  # whose last tensors follow from the others
        given, d_out = [*map(random, tensors[:3]), *tensors[3:-4]], random(tensors[-2])
        out, statistics = expected(spec.forward, given)
        return [*given, out, statistics, d_out, (out.float() * d_out).sum(-1, keepdim=True)]
    if isinstance(spec, AttentionSpec):
        return [*map(random, tensors[:3]), *tensors[3:]]
    # A gradient that has overflowed would make right schedules disagree.
    count = spec.inputs if isinstance(spec, MatmulSpec) else 1
    return [*map(random, tensors[:count]), *(t if _is_finite(t) else random(t) for t in tensors[count:])]


def _is_finite(tensor: Tensor) -> bool:
    return bool((tensor if tensor.dtype in FLOATS else tensor.bfloat16()).isfinite().all())


def expected(spec: Spec, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The outputs in fp32 arithmetic, then what `written` must give."""
    q = tensors[0]
    if (
        isinstance(spec, AttentionSpec | AttentionGradSpec)
        and q.dim() == 4
        and q.shape[:3].numel() * tensors[1].shape[-2] > _MAX_SCORES
    ):
        sequences = ([t[i : i + 1] if t.dim() == 4 and len(t) > 1 else t for t in tensors] for i in range(len(q)))
        outputs = list(map(torch.cat, zip(*(reference(spec, each, exact=True) for each in sequences), strict=True)))
    else:
        outputs = reference(spec, tensors, exact=True)
    return [*outputs, *written(spec, tensors)]


def written(spec: KernelSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies of the cache slots that the call stores into."""
    positions = _positions(spec, tensors)
    return [] if positions is None else [cache.index_select(-2, positions) for cache in tensors[1:3]]


def spoil(call: Call) -> None:
    """Fills all that the call stores with NaN. It may lie where the last candidate left its right answer."""
    for output in call.outputs:
        output.fill_(math.nan if output.is_floating_point() else 1)
    if (positions := _positions(call.spec, call.tensors)) is not None:
        for cache in call.tensors[1:3]:
            cache.index_fill_(-2, positions, math.nan)


def typical(call: Call) -> Call:
    """The call to time. A decode step's choice serves a whole generation, so its cache counts as 3/4 full."""
    if not isinstance(call.spec, AttentionSpec) or call.spec.statistics or call.sizes.rows > DECODE_PAIRS:
        return call
    parts = call.spec.split(call.tensors)
    if parts.spans is None:
        return call
    span = parts.spans.new_tensor([0, -(-3 * parts.k.shape[-2] // 4), Span.SOLID])
    return bind(call.spec, replace(parts, spans=span.expand_as(parts.spans).contiguous()).joined(), call.source)


def _positions(spec: KernelSpec, tensors: Sequence[Tensor]) -> Tensor | None:
    return spec.split(tensors).positions if isinstance(spec, AttentionSpec) else None
