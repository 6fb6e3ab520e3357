"""The backward pass of an attention in Triton. It recomputes the probabilities from each query's statistics.

Some programs own a block of keys and others a block of queries. Each gradient therefore has one writer: there are no
atomic adds, and results are bitwise reproducible. As in the forward pass, a program runs its solid tiles without masks
and then its edge tiles.
"""

import triton
import triton.language as tl

from fxfuse.codegen.attention.ranges_skeleton import count_of, gradient_span, nth_of, query_tiles
from fxfuse.codegen.attention.skeleton import (
    CAUSAL,
    DTYPE,
    KEY_DTYPE,
    LOG2_E,
    SCALE,
    pairs,
    score,
    solid_score,
    visible_keys,
    whole_tiles,
)
from fxfuse.codegen.heads.skeleton import Rows, at, load_rows, store_rows
from fxfuse.codegen.sync_skeleton import start_next_kernel, wait_for_earlier_kernels

# Whether the first statistic alone normalises a solid tile: it is the log-sum-exp, and no bias can have swamped it.
SOLID_IS_NORMALISED = tl.constexpr(False)
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def derivatives(v0, weight, d_count, delta, operands, rows, span, keys, in_keys):
    """Generated. Returns each key's final weight, and the gradients of `q @ k.T` and of the wanted operands."""


@triton.jit
def solid_derivatives(v0, weight, d_count, delta, operands, rows, span, keys, in_keys):
    """Generated. Returns each key's final weight in a solid tile, and the gradient of `q @ k.T` divided by SCALE."""


@triton.jit
def load_queries(t, rows, SHAPE: tl.constexpr):
    q = load_rows(t.q, rows, SHAPE.head_size, SHAPE.head_block).to(KEY_DTYPE)
    return q, load_rows(t.d_out, rows, SHAPE.value_size, SHAPE.value_block).to(DTYPE)


@triton.jit
def load_keys(t, key_rows, SHAPE: tl.constexpr):
    k = load_rows(t.k, key_rows, SHAPE.head_size, SHAPE.head_block).to(KEY_DTYPE)
    return k, load_rows(t.v, key_rows, SHAPE.value_size, SHAPE.value_block).to(DTYPE)


@triton.jit
def load_statistics(t, rows):
    log_total = tl.maximum(tl.load(at(t.statistics, rows), rows.inside, 0), LOWEST, tl.PropagateNan.ALL)
    inverse = 1.0 / tl.load(at(t.statistics, rows) + t.statistics.column, rows.inside, 1)
    return log_total, inverse, tl.load(at(t.delta, rows), rows.inside, 0)


@triton.jit
def probability(scores, log_total):
    # This pass sums in another order, so a rounded score may exceed the saved statistic. Clamp the exponent to 0.
    return tl.exp2(tl.minimum(scores - log_total, 0.0, tl.PropagateNan.ALL) * LOG2_E)


@triton.jit
def tile_gradients(product, d_count, statistics, operands, rows, span, keys, in_keys, EDGE: tl.constexpr):
    """Returns the derivatives of one tile, which may be laid out as [queries, keys] or as [keys, queries]."""
    log_total, inverse, delta = statistics
    if EDGE:
        seen = rows.inside & in_keys & (keys <= rows.tokens) if CAUSAL else rows.inside & in_keys
        weight = probability(score(product, operands, rows, span, keys, in_keys), log_total) * inverse
        results = derivatives(product, weight, d_count, delta, operands, rows, span, keys, in_keys)
        return [tl.where(seen, result, 0.0) for result in results]
    else:
        # The scale joins the subtraction in one fused multiply-add.
        weight = probability(solid_score(product, operands, rows, span, keys, in_keys) * SCALE, log_total)
        if not SOLID_IS_NORMALISED:
            weight *= inverse
        return solid_derivatives(product, weight, d_count, delta, operands, rows, span, keys, in_keys)


@triton.jit
def queries_of(key_rows, head, tokens, QUERIES, EDGE: tl.constexpr):
    return Rows(key_rows.batch, head, tokens, tokens < QUERIES if EDGE else tl.full(tokens.shape, 1, tl.int1))


@triton.jit
def add_queries(sums, t, spans, factors, key_rows, head, tile, QUERIES, EDGE: tl.constexpr, SHAPE: tl.constexpr):
    """Adds one head's tile of queries to the gradients of a block of keys and values."""
    step = tl.arange(0, SHAPE.keys).to(tl.int64) + tile * SHAPE.keys
    q, d_out = load_queries(t, queries_of(key_rows, head, step[:, None], QUERIES, EDGE), SHAPE)
    product = tl.dot(factors[0], tl.trans(q), input_precision=SHAPE.precision)
    d_count = tl.dot(factors[1], tl.trans(d_out), input_precision=SHAPE.precision)
    rows = queries_of(key_rows, head, step[None, :], QUERIES, EDGE)
    statistics, span = load_statistics(t, rows), None if spans is None else gradient_span(spans, rows)
    keys, in_keys = key_rows.tokens, key_rows.inside
    results = tile_gradients(product, d_count, statistics, t.operands, rows, span, keys, in_keys, EDGE)
    v_sum = tl.dot(results[0].to(DTYPE), d_out, sums[1], input_precision=SHAPE.precision)
    return tl.dot(results[1].to(KEY_DTYPE), q, sums[0], input_precision=SHAPE.precision), v_sum


@triton.jit
def for_keys(t, spans, d_k, d_v, key_rows, solid, edges, QUERIES, GROUP: tl.constexpr, SHAPE: tl.constexpr):
    """Stores the gradients of a block of keys and values, summed over the queries of all heads in their group."""
    factors, heads = load_keys(t, key_rows, SHAPE), key_rows.heads * GROUP
    sums = tl.zeros(factors[0].shape, tl.float32), tl.zeros(factors[1].shape, tl.float32)
    for turn in range((solid[1] - solid[0]) * GROUP):  # from another start, Triton 3.8 does not pipeline the queries
        tile = solid[0] + turn // GROUP
        sums = add_queries(sums, t, spans, factors, key_rows, heads + turn % GROUP, tile, QUERIES, False, SHAPE)
    sums = sums[0] * SCALE, sums[1]
    for turn in range(count_of(edges) * GROUP):
        tile = nth_of(edges, turn // GROUP)
        sums = add_queries(sums, t, spans, factors, key_rows, heads + turn % GROUP, tile, QUERIES, True, SHAPE)
    store_rows(d_k, key_rows, sums[0], SHAPE.head_size)
    store_rows(d_v, key_rows, sums[1], SHAPE.value_size)


@triton.jit
def add_keys(q_sum, t, d_operands, own, rows, span, key_head, tile, KEYS, EDGE: tl.constexpr, SHAPE: tl.constexpr):
    """Adds one tile of keys to the gradient of a block of queries. `own` holds what the program keeps of those."""
    q, d_out, statistics = own
    step = tl.arange(0, SHAPE.keys).to(tl.int64) + tile * SHAPE.keys
    inside = step < KEYS if EDGE else tl.full(step.shape, 1, tl.int1)
    k, v = load_keys(t, Rows(rows.batch, key_head, step[:, None], inside[:, None]), SHAPE)
    product = tl.dot(q, tl.trans(k), input_precision=SHAPE.precision)
    d_count = tl.dot(d_out, tl.trans(v), input_precision=SHAPE.precision)
    keys, in_keys = step[None, :], inside[None, :]
    results = tile_gradients(product, d_count, statistics, t.operands, rows, span, keys, in_keys, EDGE)
    for i in tl.static_range(len(d_operands)):
        tl.store(at(d_operands[i], rows) + keys * d_operands[i].column, results[2 + i], rows.inside & in_keys)
    return tl.dot(results[1].to(KEY_DTYPE), k, q_sum, input_precision=SHAPE.precision)


@triton.jit
def for_queries(
    t, spans, d_q, d_operands, key_head, rows, first, QUERIES, KEYS, GROUP: tl.constexpr, SHAPE: tl.constexpr
):
    """Stores the gradients of a block of queries, and the operands' gradients for each of their scores."""
    q, d_out = load_queries(t, rows, SHAPE)
    own, span = (q, d_out, load_statistics(t, rows)), None if spans is None else gradient_span(spans, rows)
    q_sum = tl.zeros(q.shape, tl.float32)
    if len(d_operands) > 0:  # an operand's gradient must be stored for masked keys too, so none can be skipped
        for tile in range((KEYS + SHAPE.keys - 1) // SHAPE.keys):
            q_sum = add_keys(q_sum, t, d_operands, own, rows, span, key_head, tile, KEYS, True, SHAPE)
    else:
        low, high, solid_low, solid_high = visible_keys(span, rows, first, QUERIES, KEYS, GROUP)
        begin, end = low // SHAPE.keys, (high + SHAPE.keys - 1) // SHAPE.keys
        solid_begin, solid_end = whole_tiles(solid_low, solid_high, begin, end, SHAPE.keys)
        for tile in range(solid_begin, solid_end):
            q_sum = add_keys(q_sum, t, (), own, rows, span, key_head, tile, KEYS, False, SHAPE)
        q_sum *= SCALE
        edges = (begin, solid_begin), (solid_end, end)
        for turn in range(count_of(edges)):
            q_sum = add_keys(q_sum, t, (), own, rows, span, key_head, nth_of(edges, turn), KEYS, True, SHAPE)
    store_rows(d_q, rows, q_sum, SHAPE.head_size)


@triton.jit(do_not_specialize=["QUERIES"])
def attention_grad(
    t,
    spans,
    d_q,
    d_k,
    d_v,
    d_operands,
    QUERIES,
    KEYS,
    KEY_HEADS,
    GROUP: tl.constexpr,
    SPAN_HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    SHAPE: tl.constexpr,
    GPU: tl.constexpr,
):
    start_next_kernel(GPU)
    wait_for_earlier_kernels(GPU)
    key_tiles = (KEYS + BLOCK_M - 1) // BLOCK_M
    tiles = key_tiles + tl.cdiv(QUERIES * GROUP, BLOCK_M)
    pair, place = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    batch, key_head = pair // KEY_HEADS, pair % KEY_HEADS
    if place < key_tiles:
        first = place * BLOCK_M
        keys = first + tl.arange(0, BLOCK_M)[:, None].to(tl.int64)
        last = tl.minimum(first + BLOCK_M, KEYS) - 1
        solid, edges = query_tiles(spans, batch, key_head, first, last, QUERIES, SPAN_HEADS, SHAPE.keys)
        for_keys(t, spans, d_k, d_v, Rows(batch, key_head, keys, keys < KEYS), solid, edges, QUERIES, GROUP, SHAPE)
    else:
        first = (tiles - 1 - place) * BLOCK_M
        rows = pairs(first + tl.arange(0, BLOCK_M)[:, None], batch, key_head, QUERIES, GROUP)
        for_queries(t, spans, d_q, d_operands, key_head, rows, first, QUERIES, KEYS, GROUP, SHAPE)
