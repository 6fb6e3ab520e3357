"""The backward pass of an attention in Triton. It recomputes the probabilities from each query's statistics.

Some programs own a block of keys and others a block of queries. Each gradient therefore has one writer: there are no
atomic adds, and results are bitwise reproducible.
"""

import triton
import triton.language as tl

from fxfuse.codegen.attention.skeleton import CAUSAL, DTYPE, KEY_DTYPE, load_span, pairs, reach, score
from fxfuse.codegen.heads.skeleton import Rows, at, load_rows, store_rows
from fxfuse.codegen.sync_skeleton import start_next_kernel, wait_for_earlier_kernels


@triton.jit
def derivatives(v0, weight, d_count, delta, operands, rows, span, keys, in_keys):
    """Generated. Returns each key's final weight, and the gradients of `q @ k.T` and of the wanted operands."""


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
    log_total = tl.load(at(t.statistics, rows), rows.inside, 0)
    inverse = 1.0 / tl.load(at(t.statistics, rows) + t.statistics.column, rows.inside, 1)
    return tl.where(log_total == float("-inf"), 0.0, log_total), inverse, tl.load(at(t.delta, rows), rows.inside, 0)


@triton.jit
def tile_gradients(product, d_count, statistics, operands, rows, span, keys, in_keys):
    """Returns `derivatives` for one tile, which may be laid out as [queries, keys] or as [keys, queries]."""
    log_total, inverse, delta = statistics
    seen = rows.inside & in_keys & (keys <= rows.tokens) if CAUSAL else rows.inside & in_keys
    # This pass sums in another order, so a rounded score may exceed the saved statistic. Clamp the exponent to 0.
    exponent = tl.minimum(score(product, operands, rows, span, keys, in_keys) - log_total, 0.0, tl.PropagateNan.ALL)
    results = derivatives(product, tl.exp(exponent) * inverse, d_count, delta, operands, rows, span, keys, in_keys)
    return [tl.where(seen, result, 0.0) for result in results]


@triton.jit
def for_keys(t, spans, d_k, d_v, batch, key_head, keys, first, QUERIES, KEYS, GROUP: tl.constexpr, SHAPE: tl.constexpr):
    """Stores the gradients of a block of keys and values, summed over the queries of all heads in their group."""
    key_rows = Rows(batch, key_head, keys, keys < KEYS)
    k, v = load_keys(t, key_rows, SHAPE)
    begin, end = first * GROUP if CAUSAL else 0, QUERIES * GROUP
    if spans is not None:
        begin, end = QUERIES * GROUP, 0
        for start in range(0, QUERIES * GROUP, 512):
            index = start + tl.arange(0, 512)
            scanned = pairs(index, batch, key_head, QUERIES, GROUP)
            low, high = reach(*load_span(spans, scanned), KEYS)
            meets = scanned.inside & (low < first + keys.shape[0]) & (high > first)
            begin = tl.minimum(begin, tl.min(tl.where(meets, index, QUERIES * GROUP)))
            end = tl.maximum(end, tl.max(tl.where(meets, index + 1, 0)))
    k_sum, v_sum = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    for tile in range(begin // SHAPE.keys, (end + SHAPE.keys - 1) // SHAPE.keys):
        step = tile * SHAPE.keys + tl.arange(0, SHAPE.keys)
        q, d_out = load_queries(t, pairs(step[:, None], batch, key_head, QUERIES, GROUP), SHAPE)
        product = tl.dot(k, tl.trans(q), input_precision=SHAPE.precision)
        d_count = tl.dot(v, tl.trans(d_out), input_precision=SHAPE.precision)
        rows = pairs(step[None, :], batch, key_head, QUERIES, GROUP)
        statistics, span = load_statistics(t, rows), None if spans is None else load_span(spans, rows)
        results = tile_gradients(product, d_count, statistics, t.operands, rows, span, keys, key_rows.inside)
        v_sum = tl.dot(results[0].to(DTYPE), d_out, v_sum, input_precision=SHAPE.precision)
        k_sum = tl.dot(results[1].to(KEY_DTYPE), q, k_sum, input_precision=SHAPE.precision)
    store_rows(d_k, key_rows, k_sum, SHAPE.head_size)
    store_rows(d_v, key_rows, v_sum, SHAPE.value_size)


@triton.jit
def for_queries(t, spans, d_q, d_operands, key_head, rows, causal_end, KEYS, SHAPE: tl.constexpr):
    """Stores the gradients of a block of queries, and the operands' gradients for each of their scores."""
    q, d_out = load_queries(t, rows, SHAPE)
    statistics, span = load_statistics(t, rows), None if spans is None else load_span(spans, rows)
    begin, end = 0, KEYS
    if len(d_operands) == 0:  # an operand's gradient must be stored for masked keys too, so none can be skipped
        if spans is not None:
            low, high = reach(*span, KEYS)
            begin, end = tl.min(low), tl.max(high)
        elif CAUSAL:
            end = tl.minimum(causal_end, KEYS)
    q_sum = tl.zeros(q.shape, tl.float32)
    for tile in range(begin // SHAPE.keys, (end + SHAPE.keys - 1) // SHAPE.keys):
        step = tile * SHAPE.keys + tl.arange(0, SHAPE.keys).to(tl.int64)
        k, v = load_keys(t, Rows(rows.batch, key_head, step[:, None], step[:, None] < KEYS), SHAPE)
        product = tl.dot(q, tl.trans(k), input_precision=SHAPE.precision)
        d_count = tl.dot(d_out, tl.trans(v), input_precision=SHAPE.precision)
        keys, in_keys = step[None, :], step[None, :] < KEYS
        results = tile_gradients(product, d_count, statistics, t.operands, rows, span, keys, in_keys)
        q_sum = tl.dot(results[1].to(KEY_DTYPE), k, q_sum, input_precision=SHAPE.precision)
        for i in tl.static_range(len(d_operands)):
            tl.store(at(d_operands[i], rows) + keys * d_operands[i].column, results[2 + i], rows.inside & in_keys)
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
        keys = place * BLOCK_M + tl.arange(0, BLOCK_M)[:, None].to(tl.int64)
        for_keys(t, spans, d_k, d_v, batch, key_head, keys, place * BLOCK_M, QUERIES, KEYS, GROUP, SHAPE)
    else:
        first = (tiles - 1 - place) * BLOCK_M
        rows = pairs(first + tl.arange(0, BLOCK_M)[:, None], batch, key_head, QUERIES, GROUP)
        for_queries(t, spans, d_q, d_operands, key_head, rows, (first + BLOCK_M - 1) // GROUP + 1, KEYS, SHAPE)
