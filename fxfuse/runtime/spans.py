"""The op that reduces a mask to a `Span` for each query, and the op that finds a batch's padding from those.

They are made of PyTorch's own ops, so that Inductor fuses them with whatever builds their inputs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fxfuse.codegen.attention.spec import Span
from fxfuse.runtime.fingerprint import fingerprint


def spans(
    mask: Tensor | None,
    firsts: Sequence[Tensor],
    ends: Sequence[Tensor],
    rows: Sequence[Tensor],
    keys: int,
    is_finite: bool,
    device: torch.device,
) -> Tensor:
    """Returns each query's first visible key, the end of its visible keys, and its kind of `Span`.

    A query sees a key if the index is at least all `firsts` and under all `ends`, and all `rows` and `mask` allow it.
    `mask` is boolean, or is added to the scores. All the other tensors have one element for each query.
    """
    zero = torch.zeros(1, dtype=torch.int64, device=device)
    first = functools.reduce(torch.maximum, firsts, zero).clamp(max=keys)
    end = functools.reduce(torch.minimum, [*ends, *(row * (zero + keys) for row in rows)], zero + keys).clamp(min=0)
    solid = sure = zero == 0
    if mask is not None and keys:
        lowest = 0.0 if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        live, clear = (mask, mask) if mask.dtype == torch.bool else (~(mask <= lowest), mask == 0)
        index = torch.arange(keys, device=device)  # on int32 here, Inductor 2.11 writes a loop that does not compile
        first_live = torch.where(live, index, keys).amin(-1, keepdim=True)
        last_live = torch.where(live, index, -1).amax(-1, keepdim=True)
        solid = clear.sum(-1, keepdim=True) == last_live + 1 - first_live
        first, end = torch.maximum(first, first_live), torch.minimum(end, last_live + 1)
        if mask.dtype == torch.bool:  # between the bounds, every key might be masked
            sure = solid | (first == first_live) | (end == last_live + 1)
        else:  # a key just above the minimum would not outweigh those at it
            sure = (mask > lowest / 2).any(-1, keepdim=True)
    kind = torch.where(solid, Span.SOLID.value, Span.MIXED.value)
    if is_finite:
        kind = torch.where(sure & (first < end), kind, Span.UNSURE.value)
    return torch.cat([part.int() for part in torch.broadcast_tensors(first, end, kind)], -1)


def row_order(masks: Sequence[Tensor], selected: Sequence[int], batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Returns the order of the rows for a matmul that `skips_rows`, and which [batch, length] tokens are padding.

    A sequence's wanted tokens are one run, which covers all of its spans in `masks` and the `selected` indices.
    """
    firsts, ends = [], []
    for each in masks:
        first, end, kind = each[(None,) * (4 - each.dim())].long().unbind(-1)
        firsts.append(torch.where(kind == Span.UNSURE, 0, torch.where(first < end, first, length)).amin((1, 2)))
        ends.append(torch.where(kind == Span.UNSURE, length, torch.where(first < end, end, 0)).amax((1, 2)))
    first, end = functools.reduce(torch.minimum, firsts), functools.reduce(torch.maximum, ends)
    for index in selected:
        token = index if index >= 0 else length + index
        first, end = first.clamp(max=token), end.clamp(min=token + 1)
    first, count = first[:, None], (end - first).clamp(min=0)[:, None]
    tokens = torch.arange(length, device=first.device)
    rows = torch.arange(batch, device=first.device)[:, None] * length + tokens
    is_padding = (tokens < first) | (tokens >= first + count)
    wanted_before = count.cumsum(0) - count + torch.minimum((tokens - first).clamp(min=0), count)
    places = torch.where(is_padding, count.sum() + rows - wanted_before, wanted_before).flatten()
    entries = torch.where(is_padding, ~rows, rows).flatten().int()
    return torch.empty_like(entries).scatter(0, places, entries), is_padding


_NAME = f"spans_{fingerprint()}"
_library = torch.library.Library("fxfuse", "FRAGMENT")
_library.define(
    f"{_NAME}(Tensor? mask, Tensor[] firsts, Tensor[] ends, Tensor[] rows, SymInt keys, bool is_finite, Device device)"
    " -> Tensor"
)
_library.impl(_NAME, spans, "CompositeImplicitAutograd")
SPANS = getattr(torch.ops.fxfuse, _NAME).default
_ORDER_NAME = f"row_order_{fingerprint()}"
_library.define(f"{_ORDER_NAME}(Tensor[] masks, int[] selected, SymInt batch, SymInt length) -> (Tensor, Tensor)")
_library.impl(_ORDER_NAME, row_order, "CompositeImplicitAutograd")
ROW_ORDER = getattr(torch.ops.fxfuse, _ORDER_NAME).default
