"""The experts' kernel in Triton. `kernel.py` defines the tuples that it takes.

A program reads its experts' numbers before any weight, so it touches only the weights of chosen experts. M is the
number of pairs.
"""

import triton
import triton.language as tl

from fxfuse.codegen.dequantise.shared_skeleton import BITS
from fxfuse.codegen.experts.shared_skeleton import expert_of
from fxfuse.codegen.heads.skeleton import within
from fxfuse.codegen.matmul.one_row_skeleton import in_fp32
from fxfuse.codegen.matmul.quantised_skeleton import multiply_quantised
from fxfuse.codegen.matmul.shared_skeleton import in_depth, input_block, prologue_sums, tile_at
from fxfuse.codegen.matmul.tile_skeleton import multiply
from fxfuse.codegen.sync_skeleton import is_last, peek, start_next_kernel, wait_for_earlier_kernels

REPEATS = tl.constexpr(False)
SUMS = tl.constexpr(False)
INTERLEAVED = tl.constexpr(False)


@triton.jit
def finish(products, operands, outputs, rows, columns, in_batch, in_row, N: tl.constexpr):
    """Generated. Evaluates the epilogue's formulas and stores the outputs."""


@triton.jit
def store(products, results, rows, tile_n, in_batch, BLOCK_N: tl.constexpr):
    if INTERLEAVED:
        even, odd = tl.split(tl.reshape(products[0], (products[0].shape[0], BLOCK_N // 2, 2)))
        columns = tile_n.to(tl.int64) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        in_row = within(columns, results.width, BLOCK_N // 2)
        finish((even, odd), results.operands, results.outputs, rows, columns, in_batch, in_row, results.width)
    else:
        columns = tile_n.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        in_row = within(columns, results.width, BLOCK_N)
        finish(products, results.operands, results.outputs, rows, columns, in_batch, in_row, results.width)


@triton.jit
def table_rows(table, rows, columns, inside):
    return tl.load(table.pointer + rows * table.row + columns * table.column, inside, 0.0).to(tl.float32)


@triton.jit
def weighted(product, gates, pairs, inside):
    if len(gates) == 1:
        product *= tl.load(gates[0].pointer + pairs * gates[0].stride, inside, 0.0).to(tl.float32)
    return product


@triton.jit
def affine(product, stack, expert, columns, inside):
    """Applies the experts' scales and biases. What is not `inside` becomes zero, whatever the input held."""
    if len(stack.scale) == 1:
        product *= table_rows(stack.scale[0], expert, columns, inside)
    if len(stack.bias) == 1:
        product += table_rows(stack.bias[0], expert, columns, inside)
    return tl.where(inside, product, 0.0)


@triton.jit
def weight_of(w, expert):
    if BITS:
        scales = [
            (each.pointer + expert * each.head, tl.cast(each.row, tl.int64), tl.cast(each.column, tl.int64))
            for each in w.blocks
        ]
        return w.pointer + expert * w.expert, tl.cast(w.row, tl.int64), scales
    else:
        return w.pointer + expert * w.expert, tl.cast(w.row, tl.int64), tl.cast(w.column, tl.int64)


@triton.jit
def gathered(x, norm, routes, stacks, results, N: tl.constexpr, BLOCK_N: tl.constexpr, LOOP: tl.constexpr):
    """Computes one row of the result without tensor cores. A block of weights is [pairs, columns, depth]."""
    across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    row, tile_n = tl.program_id(0).to(tl.int64) // across, tl.program_id(0) % across
    slots = tl.arange(0, routes.slots)[:, None]
    pairs = row * routes.choices + slots if SUMS else row + slots
    in_token = slots < routes.choices
    expert = expert_of(routes.ids, pairs, in_token, routes.experts)
    rows = pairs // routes.choices if REPEATS else pairs
    columns = tile_n.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside = (expert < routes.experts) & within(columns, N, BLOCK_N)
    sums = None
    if norm is not None and x.depth > LOOP.block:
        sums = prologue_sums(norm, rows, in_token, x.depth, LOOP.sum_block)

    totals = [tl.zeros((routes.slots, BLOCK_N), tl.float32) for _ in stacks]
    for k in range(0, x.depth, LOOP.block):
        in_step = in_depth(k, x.depth, LOOP.block)
        depths = k + tl.max_contiguous(tl.arange(0, LOOP.block), min(LOOP.block, 8))[None, None, :].to(tl.int64)
        mask = inside[:, :, None] & in_step[None, None, :]
        blocks = [
            tl.load(w.pointer + (expert * w.expert + columns * w.row)[:, :, None] + depths * w.column, mask, 0.0)
            for w in stacks
        ]
        block = input_block(x, norm, sums, rows, in_token, k, in_step, LOOP).to(tl.float32)[:, None, :]
        totals = add_step(totals, block, blocks)

    products = ()
    for j in tl.static_range(len(stacks)):
        product = weighted(affine(totals[j], stacks[j], expert, columns, inside), routes.gates, pairs, in_token)
        products += (tl.sum(product, 0, keep_dims=True),)
    store(products, results, row + tl.zeros((1, 1), tl.int64), tile_n, tl.full((1, 1), 1, tl.int1), BLOCK_N)


@triton.jit
def add_step(totals, x, blocks):
    added = ()
    for j in tl.static_range(len(blocks)):
        added += (totals[j] + tl.sum(in_fp32(blocks[j]) * x, 2),)
    return added


@triton.jit
def pairs_like(pair, routes, M, BLOCK_M: tl.constexpr):
    """Returns a pair's expert, and the next BLOCK_M pairs that have it. They are -1 unless this pair starts a tile."""
    places = tl.arange(0, routes.scanned)[None, :]
    expert = expert_of(routes.ids, pair, pair < M, routes.experts)
    same = (expert_of(routes.ids, places, places < M, routes.experts) == expert) & (places < M)
    before = tl.sum((same & (places < pair)).to(tl.int32))
    is_next = same & (tl.cumsum(same.to(tl.int32), 1) == before + 1 + tl.arange(0, BLOCK_M)[:, None])
    pairs = tl.max(tl.where(is_next, places, -1), 1, keep_dims=True)
    return expert, pairs, before % BLOCK_M == 0


@triton.jit
def pairs_in_order(tile_m, order, experts: tl.constexpr, BLOCK_M: tl.constexpr):
    """The same for the sorted pairs, in which each expert's run is cut into tiles. The last tiles are empty."""
    runs = tl.arange(0, order.runs)
    ends = tl.load(order.ends + runs, runs <= experts, 0)
    starts = tl.load(order.ends + runs - 1, (runs > 0) & (runs <= experts), 0)
    counts = tl.cdiv(ends - starts, BLOCK_M)
    first = tl.cumsum(counts, 0) - counts
    is_own = (first <= tile_m) & (tile_m < first + counts)
    start, end = tl.sum(tl.where(is_own, starts + (tile_m - first) * BLOCK_M, 0)), tl.sum(tl.where(is_own, ends, 0))
    places = start + tl.arange(0, BLOCK_M)[:, None]
    return tl.sum(tl.where(is_own, runs, 0)).to(tl.int64), tl.load(order.pairs + places, places < end, -1), start < end


@triton.jit
def add_up(routes, partials, results, tile_n, columns, in_row, M, N: tl.constexpr, BLOCK_M: tl.constexpr):
    """Stores each token's sum over its pairs. Their order is fixed, so the result does not depend on who is last."""
    for first in range(0, M // routes.choices, BLOCK_M):
        rows = first + tl.arange(0, BLOCK_M)[:, None].to(tl.int64)
        in_batch = rows * routes.choices < M
        total = tl.zeros((BLOCK_M, columns.shape[1]), tl.float32)
        for slot in tl.range(0, routes.choices, num_stages=1, loop_unroll_factor=4):
            address = partials.sums + (rows * routes.choices + slot) * N + columns
            total += tl.load(address, in_batch & in_row, 0.0, cache_modifier=".cg")
        store((total,), results, rows, tile_n, in_batch, columns.shape[1])


@triton.jit(do_not_specialize=["M"])
def experts(
    x,
    norm,
    routes,
    stacks,
    results,
    order,
    partials,
    M,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOOP: tl.constexpr,
    GPU: tl.constexpr,
):
    start_next_kernel(GPU)
    wait_for_earlier_kernels(GPU)
    across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    if BLOCK_M == 1:
        gathered(x, norm, routes, stacks, results, N, BLOCK_N, LOOP)
    else:
        if order is None:
            tile_n = tl.program_id(0) % across
            expert, pairs, has_work = pairs_like(tl.program_id(0) // across, routes, M, BLOCK_M)
        else:
            tile_m, tile_n = tile_at(tl.program_id(0), tl.num_programs(0) // across * BLOCK_M, across, BLOCK_M)
            expert, pairs, has_work = pairs_in_order(tile_m, order, routes.experts, BLOCK_M)
        if SUMS:
            seen = peek(partials.counters + tile_n)
        columns = tile_n.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        in_row = within(columns, N, BLOCK_N)
        in_batch, pairs = pairs >= 0, tl.maximum(pairs, 0).to(tl.int64)
        if has_work:
            rows = pairs // routes.choices if REPEATS else pairs
            sums = None if norm is None else prologue_sums(norm, rows, in_batch, x.depth, LOOP.sum_block)
            weights = [weight_of(w, expert) for w in stacks]
            zeros = [tl.zeros((BLOCK_M, BLOCK_N), tl.float32) for _ in stacks]
            exists = expert < routes.experts
            place = rows, columns, in_batch, in_row
            end = tl.where(exists, x.depth, 0)
            if BITS:
                totals = multiply_quantised(x, weights, zeros, norm, sums, 0, end, place, LOOP, GPU)
            else:
                totals = multiply(x, weights, zeros, norm, sums, 0, end, place, LOOP)
            products = ()
            for j in tl.static_range(len(stacks)):
                products += (affine(totals[j], stacks[j], expert, columns, exists & in_row),)
            if SUMS:
                term = weighted(products[0], routes.gates, pairs, in_batch)
                tl.store(partials.sums + pairs * N + columns, term, in_batch & in_row)
            else:
                store(products, results, pairs, tile_n, in_batch, BLOCK_N)
        if SUMS:  # noqa: SIM102
            if is_last(partials.counters + tile_n, seen, M):
                add_up(routes, partials, results, tile_n, columns, in_row, M, N, BLOCK_M)
