"""The ops that reduce a mask to a `Span` for each query, and the op that finds a batch's padding from those.

They are made of PyTorch's own ops, a search aside, so that Inductor fuses them with whatever builds their inputs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fxfuse.codegen.attention.spec import Span
from fxfuse.runtime.fingerprint import fingerprint

_LEAST_NORMAL = 1 << 23  # the bits of the smallest normal fp32 number


def spans(
    mask: Tensor | None,
    firsts: Sequence[Tensor],
    ends: Sequence[Tensor],
    rows: Sequence[Tensor],
    keys: int,
    is_finite: bool,
    device: torch.device,
    sorted_ids: Sequence[Tensor] = (),
    ids: Sequence[Tensor] = (),
) -> Tensor:
    """Returns each query's first visible key, the end of its visible keys, and its kind of `Span`.

    A query sees a key if the index is at least all `firsts` and under all `ends`, and all `rows` and `mask` allow it.
    `mask` is boolean, or is added to the scores. All those other tensors have one element for each query.

    The query must also have the key's id. `sorted_ids` holds pairs of the queries' and the keys' ids, where the keys'
    never fall. `ids` may hold one pair from `renumbered`. With either, `mask` is boolean and the same for all queries.
    """
    zero = torch.zeros(1, dtype=torch.int64, device=device)
    for of_queries, of_keys in zip(sorted_ids[::2], sorted_ids[1::2], strict=True):
        firsts, ends = [*firsts, _search(of_keys, of_queries)], [*ends, _search(of_keys, of_queries, right=True)]
    first = functools.reduce(torch.maximum, firsts, zero).clamp(max=keys)
    end = functools.reduce(torch.minimum, [*ends, *(row * (zero + keys) for row in rows)], zero + keys).clamp(min=0)
    solid = sure = zero == 0
    if ids or (sorted_ids and mask is not None):
        of_queries, of_keys = [each.view(torch.int32).long() for each in ids] or (zero, zero)
        first, end, count = _visible(first, end, mask, of_queries, of_keys, keys)
        solid = count == end - first
    elif mask is not None and keys:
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


def renumbered(of_queries: Tensor, of_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Returns fp32 ids, which are equal for a query and a key wherever the given integers are.

    A kernel's formulas compute in fp32, which would round large integers. So an id's rank among the keys' becomes the
    bits of a number.
    """
    ordered = of_keys.long().sort().values
    low, high = _search(ordered, of_queries), _search(ordered, of_queries, right=True)
    ranks = torch.where(low < high, low, of_keys.shape[-1]), _search(ordered, torch.atleast_2d(of_keys).mT).mT
    first, second = ((each + _LEAST_NORMAL).int().contiguous().view(torch.float32) for each in ranks)
    return first, second


def _visible(
    first: Tensor, end: Tensor, mask: Tensor | None, of_queries: Tensor, of_keys: Tensor, keys: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Narrows each query's range to the keys that have its id and that `mask` allows, and also returns their count."""
    # In the order of their ids and then of their indices, those keys are adjacent.
    entries, base = of_keys * keys + torch.arange(keys, device=first.device), of_queries * keys
    ordered = (entries if mask is None else torch.where(mask, entries, -1)).sort().values
    low, high = torch.broadcast_tensors(_search(ordered, base + first), _search(ordered, base + end))
    table = torch.atleast_2d(ordered).mT.expand(*low.shape[:-2], keys, 1)
    first, last = (table.gather(-2, place.clamp(0, keys - 1)) - base for place in (low, high - 1))
    return torch.where(low < high, first, 0), torch.where(low < high, last + 1, 0), (high - low).clamp(min=0)


def _search(ordered: Tensor, wanted: Tensor, *, right: bool = False) -> Tensor:
    """`searchsorted` of [..., queries, 1] integers in [..., 1, keys] ones, whose leading axes broadcast."""
    ordered, wanted = torch.atleast_2d(ordered).squeeze(-2), torch.atleast_2d(wanted).squeeze(-1)
    leading = torch.broadcast_shapes(ordered.shape[:-1], wanted.shape[:-1])
    return _SEARCH(*(each.long().expand(*leading, -1) for each in (ordered, wanted)), right).unsqueeze(-1)


def _search_sorted(ordered: Tensor, wanted: Tensor, right: bool) -> Tensor:
    """Runs as an opaque op, because Inductor's own `searchsorted` fails to compile on a broadcast tensor."""
    return torch.searchsorted(ordered.contiguous(), wanted.contiguous(), right=right)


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


# Saved graphs call ops with these schemas, which can therefore only gain arguments with defaults.
SPANS_SCHEMA = (
    "(Tensor? mask, Tensor[] firsts, Tensor[] ends, Tensor[] rows, SymInt keys, bool is_finite, Device device,"
    " Tensor[] sorted_ids, Tensor[] ids) -> Tensor"
)
RENUMBERED_SCHEMA = "(Tensor of_queries, Tensor of_keys) -> (Tensor, Tensor)"
_NAME = f"spans_{fingerprint()}"
_library = torch.library.Library("fxfuse", "FRAGMENT")
_library.define(_NAME + SPANS_SCHEMA)
_library.impl(_NAME, spans, "CompositeImplicitAutograd")
SPANS = getattr(torch.ops.fxfuse, _NAME).default
_IDS_NAME = f"renumbered_{fingerprint()}"
_library.define(_IDS_NAME + RENUMBERED_SCHEMA)
_library.impl(_IDS_NAME, renumbered, "CompositeImplicitAutograd")
RENUMBERED = getattr(torch.ops.fxfuse, _IDS_NAME).default
_library.define("search_sorted(Tensor ordered, Tensor wanted, bool right) -> Tensor")
_library.impl("search_sorted", _search_sorted, "CompositeExplicitAutograd")
_SEARCH = torch.ops.fxfuse.search_sorted.default
torch.library.register_fake(_SEARCH, lambda ordered, wanted, right: wanted.new_empty(wanted.shape), lib=_library)
_ORDER_NAME = f"row_order_{fingerprint()}"
_library.define(f"{_ORDER_NAME}(Tensor[] masks, int[] selected, SymInt batch, SymInt length) -> (Tensor, Tensor)")
_library.impl(_ORDER_NAME, row_order, "CompositeImplicitAutograd")
ROW_ORDER = getattr(torch.ops.fxfuse, _ORDER_NAME).default
