"""Triton code that finds the tiles of queries which see a block of keys. A range is its first element and its end."""

import triton
import triton.language as tl

from fxfuse.codegen.attention.skeleton import CAUSAL, SOLID, UNSURE, ZERO_IF_ALL_MASKED, load_span, pairs, whole_tiles

SCANNED = tl.constexpr(1024)  # the spans that one step of the search reads


@triton.jit
def gradient_span(spans, rows):
    """Loads each row's span. A written-out softmax over no keys is NaN, which reaches the gradients of all of them."""
    first, end, kind = load_span(spans, rows)
    if not ZERO_IF_ALL_MASKED:
        kind = tl.where(rows.inside & (first >= end), UNSURE, kind)
    return first, end, kind


@triton.jit
def count_of(ranges):
    count = 0
    for i in tl.static_range(len(ranges)):
        count += tl.maximum(ranges[i][1] - ranges[i][0], 0)
    return count


@triton.jit
def nth_of(ranges, n):
    """Returns element `n` of the ranges, taken one after another."""
    found = ranges[0][0] + n
    for i in tl.static_range(1, len(ranges)):
        n -= tl.maximum(ranges[i - 1][1] - ranges[i - 1][0], 0)
        found = tl.where(n >= 0, ranges[i][0] + n, found)
    return found


@triton.jit
def widened(ranges, queries, holds):
    """Returns each of the `ranges`, widened to take in its query if that `holds`."""
    low, high = ranges
    return tl.where(holds, tl.minimum(low, queries), low), tl.where(holds, queries + 1, high)


@triton.jit
def covering_tiles(ranges, SIZE: tl.constexpr):
    """Returns the one range of tiles that covers all `ranges` of queries, or (0, 0) if they are empty."""
    end = (tl.max(ranges[1]) + SIZE - 1) // SIZE
    return tl.minimum(tl.min(ranges[0]) // SIZE, end), end


@triton.jit
def query_tiles(spans, batch, key_head, first, last, QUERIES, HEADS: tl.constexpr, SIZE: tl.constexpr):
    """Returns the range of the solid tiles of queries for the keys `first` to `last`, and the ranges of edge tiles.

    HEADS is how many heads of the group have their own spans.
    """
    if spans is None:
        begin, end = first // SIZE if CAUSAL else 0, (QUERIES + SIZE - 1) // SIZE
        solid = whole_tiles(last if CAUSAL else 0, QUERIES, begin, end, SIZE)
        return solid, ((begin, solid[0]), (solid[1], end))
    else:
        count = tl.zeros((SCANNED,), tl.int32)
        # Queries that must visit every key, such as padded ones, may lie far from those whose span meets these keys.
        meeting, unsure, whole = (count + QUERIES, count), (count + QUERIES, count), (count + QUERIES, count)
        for start in range(0, QUERIES * HEADS, SCANNED):
            rows = pairs(start + tl.arange(0, SCANNED), batch, key_head, QUERIES, HEADS)
            low, high, kind = gradient_span(spans, rows)
            queries, sees_all = rows.tokens.to(tl.int32), (kind == SOLID) & (low <= first) & (high > last)
            meeting = widened(meeting, queries, (low < high) & (low <= last) & (high > first))
            unsure, whole = widened(unsure, queries, kind == UNSURE), widened(whole, queries, sees_all)
            count += sees_all.to(tl.int32)
        begin, end = covering_tiles(meeting, SIZE)
        far_begin, far_end = covering_tiles(unsure, SIZE)
        solid_low, solid_high = tl.min(whole[0]), tl.max(whole[1])
        has_no_gap = tl.sum(count) == (solid_high - solid_low) * HEADS
        solid = whole_tiles(solid_low, tl.where(has_no_gap, solid_high, 0), begin, end, SIZE)
        before, after = (far_begin, tl.minimum(far_end, begin)), (tl.maximum(far_begin, end), far_end)
        return solid, (before, (begin, solid[0]), (solid[1], end), after)
