"""The attention kernel in Triton.

A program's rows are (query, head) pairs of one key head, so a group of heads reads K and V once. It loops over the keys
tile by tile, with an online softmax. In a solid tile every row sees every key. The others are edge tiles.
"""

import triton
import triton.language as tl

from fxfuse.codegen.attention.split_skeleton import merged, store_split
from fxfuse.codegen.heads.skeleton import Rows, at, cache_slots, load_rows, store_rows, within
from fxfuse.codegen.sync_skeleton import is_last, peek, prefetch, start_next_kernel, wait_for_earlier_kernels

KEY_DTYPE = tl.constexpr(tl.bfloat16)
DTYPE = tl.constexpr(tl.bfloat16)
# An fp32 product runs on scalar units, where a thread holds whole rows of both factors. A whole head would not fit in
# its registers, so that product takes the head in slices.
IN_SLICES = tl.constexpr(False)
CAUSAL = tl.constexpr(False)
ZERO_IF_ALL_MASKED = tl.constexpr(False)
HAS_WEIGHT = tl.constexpr(False)  # whether `weighted` changes anything
LOG_SUM_EXP = tl.constexpr(False)  # whether the statistics hold the log-sum-exp or the maximum score
SCALE = tl.constexpr(1.0)  # the factor that `solid_score` leaves out
LOG2_E = tl.constexpr(1.4426950408889634)
PREFETCHED_KEYS = tl.constexpr(128)
EDGE_STAGES = tl.constexpr(1)
SOLID = tl.constexpr(0)
UNSURE = tl.constexpr(2)


@triton.jit
def query_formula(tensors, rows, BLOCK: tl.constexpr):
    """Generated. Returns the queries, after their norm and rotary embedding."""


@triton.jit
def key_formula(tensors, rows, BLOCK: tl.constexpr):
    """Generated. Returns the keys to store in the cache."""


@triton.jit
def value_formula(tensors, rows, BLOCK: tl.constexpr):
    """Generated. Returns the values to store in the cache."""


@triton.jit
def solid_score(v0, operands, rows, span, keys, in_keys):
    """Generated. Returns the scores of a solid tile from the products `v0`, divided by SCALE."""


@triton.jit
def score(v0, operands, rows, span, keys, in_keys):
    """Generated. Returns the scores of any tile from the products `v0`."""


@triton.jit
def weighted(weight, operands, rows, span, keys, in_keys):
    """Generated. Returns each key's final weight in the matmul with the values, for example after dropout."""


@triton.jit
def finish(result, row_peak, row_total, operands, rows):
    """Generated. Returns the output to store, for example after scaling for an attention sink."""


@triton.jit
def epilogue(v0, gates, rows, SIZE: tl.constexpr):
    """Generated. Returns the finished result `v0` after the pointwise ops that follow the attention."""


@triton.jit
def pairs(index, batch, key_head, QUERIES, GROUP: tl.constexpr):
    """Returns the `Rows` of the (query, head) pairs that are numbered `index` within one key head."""
    return Rows(batch, key_head * GROUP + index % GROUP, (index // GROUP).to(tl.int64), index < QUERIES * GROUP)


@triton.jit
def load_span(spans, rows):
    """Loads each row's span: its first key, its end, and its kind."""
    first, end, kind = at(spans, rows), at(spans, rows) + spans.column, at(spans, rows) + 2 * spans.column
    return tl.load(first, rows.inside, 0), tl.load(end, rows.inside, 0), tl.load(kind, rows.inside, 0)


@triton.jit
def reach(first, end, kind, KEYS):
    """Returns the range of keys that each row must visit."""
    low = tl.where(kind == UNSURE, 0, tl.where(first < end, first, KEYS))
    return low, tl.where(kind == UNSURE, KEYS, tl.where(first < end, end, 0))


@triton.jit
def visible_keys(span, rows, first, QUERIES, KEYS, GROUP: tl.constexpr):
    """Returns the range of keys that some row sees, and a range that all rows see. They start at pair `first`."""
    low, high, solid_low, solid_high = 0, KEYS, 0, KEYS
    if span is not None:
        lows, highs = reach(*span, KEYS)
        low, high = tl.min(lows), tl.max(highs)
        solid_low = tl.max(tl.where(span[2] != SOLID, KEYS, span[0]))
        solid_high = tl.min(tl.where(rows.inside, span[1], KEYS))
    elif CAUSAL:
        high = tl.minimum(tl.minimum((first + rows.inside.shape[0] - 1) // GROUP + 1, QUERIES), KEYS)
        solid_high = tl.minimum(first // GROUP + 1, KEYS)
    return low, high, solid_low, solid_high


@triton.jit
def whole_tiles(low, high, begin, end, SIZE: tl.constexpr):
    """Returns those of the tiles `begin` to `end` that lie wholly between the elements `low` and `high`."""
    first = tl.minimum(tl.maximum((low + SIZE - 1) // SIZE, begin), end)
    return first, tl.maximum(tl.minimum(high // SIZE, end), first)


@triton.jit
def products(q, k, keys, in_keys, rows, SHAPE: tl.constexpr):
    """Returns `q @ k.T` for one tile of keys. `q` is a loaded block, or with IN_SLICES the tensor in memory."""
    if IN_SLICES:
        result = tl.zeros((rows.inside.shape[0], keys.shape[0]), tl.float32)
        for depth in range(0, SHAPE.head_size, SHAPE.slice):
            dims = depth + tl.arange(0, SHAPE.slice).to(tl.int64)
            in_head = within(dims, SHAPE.head_size, SHAPE.slice)
            q_slice = tl.load(at(q, rows) + dims[None, :] * q.column, rows.inside & in_head[None, :], 0)
            k_slice = tl.load(
                k[0] + keys[None, :] * k[1] + dims[:, None] * k[2], in_head[:, None] & in_keys[None, :], 0
            )
            result = tl.dot(q_slice.to(tl.float32), k_slice.to(tl.float32), result, input_precision=SHAPE.precision)
    else:
        dims = tl.arange(0, q.shape[1]).to(tl.int64)
        in_head = within(dims, SHAPE.head_size, q.shape[1])
        k_block = tl.load(k[0] + keys[None, :] * k[1] + dims[:, None] * k[2], in_head[:, None] & in_keys[None, :], 0)
        result = tl.dot(q, k_block.to(KEY_DTYPE))
    return result


@triton.jit
def attend(softmax, tile, low, high, factors, operands, rows, span, KEYS, EDGE: tl.constexpr, SHAPE: tl.constexpr):
    """Runs one step of the online softmax. Only an EDGE tile can hold keys that are masked or out of bounds."""
    peak, total, acc = softmax
    q, k, v = factors
    keys = tile * SHAPE.keys + tl.arange(0, SHAPE.keys).to(tl.int64)
    if EDGE:
        in_keys = keys < high if span is None else (keys >= low) & (keys < high)
        in_bounds = keys[None, :] < KEYS
    else:
        in_keys, in_bounds = tl.full(keys.shape, 1, tl.int1), tl.full((1, 1), 1, tl.int1)
    product = products(q, k, keys, in_keys, rows, SHAPE)
    if EDGE:
        seen = in_keys[None, :] & (keys[None, :] <= rows.tokens) if CAUSAL else in_keys[None, :]
        scores = tl.where(seen, score(product, operands, rows, span, keys[None, :], in_bounds), float("-inf"))
    else:
        scores = solid_score(product, operands, rows, span, keys[None, :], in_bounds)
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    # Subtracting first costs one more instruction than a fused multiply-add, but cannot overflow on huge scores.
    factor: tl.constexpr = LOG2_E if EDGE else LOG2_E * SCALE
    weight, decay = tl.exp2((scores - shift[:, None]) * factor), tl.exp2((peak - shift) * factor)
    dims = tl.arange(0, acc.shape[1]).to(tl.int64)
    in_value = within(dims, SHAPE.value_size, acc.shape[1])
    values = tl.load(v[0] + keys[:, None] * v[1] + dims[None, :] * v[2], in_value[None, :] & in_keys[:, None], 0)
    counts = weight
    if HAS_WEIGHT:
        counts = tl.where(in_keys[None, :], weighted(weight, operands, rows, span, keys[None, :], in_bounds), 0.0)
    acc = tl.dot(counts.to(DTYPE), values.to(DTYPE), acc * decay[:, None], input_precision=SHAPE.precision)
    return new_peak, total * decay + tl.sum(weight, 1), acc


@triton.jit
def write_cache(k, v, new, batch, key_head, QUERIES, KEYS, SHAPE: tl.constexpr):
    """Stores one tile of new keys and values. Every split stores the same data, so none waits for another."""
    tokens = tl.arange(0, new.block)[:, None].to(tl.int64)
    rows = Rows(batch, key_head, tokens, tokens < QUERIES)
    keys, values = key_formula(new.key, rows, SHAPE.head_block), value_formula(new.value, rows, SHAPE.value_block)
    slots = cache_slots(new.positions, rows, KEYS)
    store_rows(k, slots, keys, SHAPE.head_size)
    store_rows(v, slots, values, SHAPE.value_size)


@triton.jit
def one_head(tensor, batch, head):
    """Returns the pointer, the row stride and the column stride of one head of the tensor."""
    return tensor.pointer + (batch * tensor.batch + head * tensor.head), tensor.row, tensor.column


@triton.jit
def prefetch_head(head, first, last, SIZE: tl.constexpr, BLOCK: tl.constexpr, GPU: tl.constexpr):
    """Prefetches each 128 bytes of one head's keys or values, from key `first` on and up to key `last`."""
    line: tl.constexpr = min(1024 // head[0].dtype.element_ty.primitive_bitwidth, BLOCK)
    keys = tl.minimum(tl.arange(0, PREFETCHED_KEYS)[:, None] + first, last).to(tl.int64)
    dims = tl.minimum(tl.arange(0, BLOCK // line)[None, :] * line, SIZE - 1).to(tl.int64)
    prefetch(head[0] + keys * head[1] + dims * head[2], GPU)


@triton.jit
def place_of(rows, QUERIES, heads):
    return (rows.batch * heads + rows.heads) * QUERIES + rows.tokens


@triton.jit
def store_result(out, statistics, softmax, operands, gates, rows, place, SHAPE: tl.constexpr):
    peak, total, acc = softmax
    if statistics is not None:
        log_total = peak + tl.log(total) if LOG_SUM_EXP else peak
        rest = tl.where(total == 0.0, 1.0 if ZERO_IF_ALL_MASKED else 0.0, total * tl.exp(peak - log_total))
        tl.store(statistics + place * 2, log_total, rows.inside)
        tl.store(statistics + place * 2 + 1, rest, rows.inside)
    if ZERO_IF_ALL_MASKED:
        total = tl.where(total == 0.0, 1.0, total)
    result = finish(acc / total, peak, total, operands, rows)
    store_rows(out, rows, epilogue(result, gates, rows, SHAPE.value_size), SHAPE.value_size)


@triton.jit(do_not_specialize=["QUERIES", "splits", "least"])
def attention(
    q,
    k,
    v,
    operands,
    gates,
    spans,
    query,
    new,
    out,
    partials,
    statistics,
    QUERIES,
    KEYS,
    KEY_HEADS,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    splits,
    least,
    SHAPE: tl.constexpr,
    DECODES: tl.constexpr,
    GPU: tl.constexpr,
):
    start_next_kernel(GPU)
    # The last queries start first: under a causal mask they have the most work.
    count = 1 if partials is None else splits  # not compiled in, so that one kernel serves every length and batch
    program, split = tl.program_id(0) // count, tl.program_id(0) % count
    tiles = tl.cdiv(QUERIES * GROUP, BLOCK_M)
    first = (tiles - 1 - program % tiles) * BLOCK_M
    batch, key_head = (program // tiles).to(tl.int64) // KEY_HEADS, (program // tiles).to(tl.int64) % KEY_HEADS
    rows = pairs(first + tl.arange(0, BLOCK_M)[:, None], batch, key_head, QUERIES, GROUP)

    wait_for_earlier_kernels(GPU)
    span = None if spans is None else load_span(spans, rows)
    low, high, solid_low, solid_high = visible_keys(span, rows, first, QUERIES, KEYS, GROUP)
    begin, end = low // SHAPE.keys, (high + SHAPE.keys - 1) // SHAPE.keys
    if partials is not None:
        counter = partials.counters + program
        seen = peek(counter)
        share = tl.maximum(tl.cdiv(end - begin, splits), least)
        used = tl.maximum(tl.cdiv(end - begin, share), 1)
        if split >= used:
            return
        begin = split * share + begin
        end = tl.minimum(end, begin + share)
    solid_begin, solid_end = whole_tiles(solid_low, solid_high, begin, end, SHAPE.keys)

    k_head, v_head = one_head(k, batch, key_head), one_head(v, batch, key_head)
    if DECODES:  # the cache is on its way while the query and the new token are computed
        last = tl.maximum(tl.minimum(end * SHAPE.keys, high), 1) - 1
        prefetch_head(k_head, begin * SHAPE.keys, last, SHAPE.head_size, SHAPE.head_block, GPU)
        prefetch_head(v_head, begin * SHAPE.keys, last, SHAPE.value_size, SHAPE.value_block, GPU)
    if IN_SLICES:
        queries = q
        if query is not None:  # `q` is scratch memory, from which the slices are read back
            store_rows(q, rows, query_formula(query, rows, SHAPE.head_block), SHAPE.head_size)
    elif query is not None:
        queries = query_formula(query, rows, SHAPE.head_block).to(KEY_DTYPE)
    else:
        queries = load_rows(q, rows, SHAPE.head_size, SHAPE.head_block).to(KEY_DTYPE)
    if new is not None:
        write_cache(k, v, new, batch, key_head, QUERIES, KEYS, SHAPE)
    if new is not None or (query is not None and IN_SLICES):
        tl.debug_barrier()  # other threads of the block read what this one has stored

    factors = queries, k_head, v_head
    peak, total = tl.full((BLOCK_M,), float("-inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    softmax = peak, total, tl.zeros((BLOCK_M, SHAPE.value_block), tl.float32)
    for tile in range(solid_begin, solid_end):
        softmax = attend(softmax, tile, low, high, factors, operands, rows, span, KEYS, False, SHAPE)
    softmax = softmax[0] * SCALE, softmax[1], softmax[2]
    for turn in tl.range(begin, end - (solid_end - solid_begin), num_stages=EDGE_STAGES):
        tile = tl.where(turn < solid_begin, turn, turn + solid_end - solid_begin)
        softmax = attend(softmax, tile, low, high, factors, operands, rows, span, KEYS, True, SHAPE)
    softmax = softmax[0][:, None], softmax[1][:, None], softmax[2]

    if partials is None:
        place = place_of(rows, QUERIES, KEY_HEADS * GROUP)
        store_result(out, statistics, softmax, operands, gates, rows, place, SHAPE)
    elif used == 1:
        store_result(out, None, softmax, operands, gates, rows, None, SHAPE)
    else:
        store_split(partials, softmax, rows, place_of(rows, QUERIES, KEY_HEADS * GROUP) * splits + split, SHAPE)
        if is_last(counter, seen, used):
            real = pairs(first + tl.arange(0, partials.pairs)[:, None], batch, key_head, QUERIES, GROUP)
            whole = merged(partials, real, place_of(real, QUERIES, KEY_HEADS * GROUP) * splits, used, SHAPE)
            store_result(out, None, whole, operands, gates, real, None, SHAPE)
