"""The matmul kernel in which a program computes one tile, or one share of its depth."""

import triton
import triton.language as tl

from fxfuse.codegen.dequantise.shared_skeleton import BITS
from fxfuse.codegen.matmul.quantised_skeleton import multiply_quantised
from fxfuse.codegen.matmul.shared_skeleton import as_factor, dot, finish, in_depth, input_block, prologue_sums
from fxfuse.codegen.sync_skeleton import is_last, peek, wait_for_earlier_kernels


@triton.jit
def share_of(depth, partials, splits, BLOCK: tl.constexpr):
    """Returns the start and the end of this program's part of the depth. The part may be empty."""
    if partials is None:
        return 0, depth
    else:
        share = tl.cdiv((depth + BLOCK - 1) // BLOCK, splits) * BLOCK
        begin = tl.program_id(0) % splits * share
        return begin, tl.minimum(begin + share, depth)


@triton.jit
def weight_pointers(w, columns, k, BLOCK: tl.constexpr):
    return w[0] + columns * w[1] + (tl.arange(0, BLOCK)[:, None].to(tl.int64) + k) * w[2]


@triton.jit
def accumulate(x, stream, mask, LOOP: tl.constexpr):
    """Accumulates one step along K for one weight."""
    pointers, advance, acc = stream
    return pointers + advance, advance, dot(x, tl.load(pointers, mask, 0.0), acc, LOOP)


@triton.jit
def multiply(x, weights, accs, norm, sums, begin, end, place, LOOP: tl.constexpr):
    """Returns `acc + x[:, begin:end] @ weight[:, begin:end].T` for each of the weights and its `acc`."""
    rows, columns, in_batch, in_row = place
    x_pointers = x.pointer + rows * x.row + (tl.arange(0, LOOP.block)[None, :].to(tl.int64) + begin) * x.column
    streams = ()
    for j in tl.static_range(len(weights)):
        streams += ((weight_pointers(weights[j], columns, begin, LOOP.block), weights[j][2] * LOOP.block, accs[j]),)
    for k in range(begin, end, LOOP.block):
        inside = in_depth(k, x.depth, LOOP.block)
        if norm is None:
            block = as_factor(tl.load(x_pointers, in_batch & inside[None, :], 0.0))
            x_pointers += tl.cast(x.column, tl.int64) * LOOP.block
        else:
            block = input_block(x, norm, sums, rows, in_batch, k, inside, LOOP)
        streams = [accumulate(block, stream, inside[:, None] & in_row, LOOP) for stream in streams]
    return [each[2] for each in streams]


@triton.jit
def slots(partials, program, j, like):
    """Returns the addresses of a program's part of product number `j`."""
    height: tl.constexpr = like.shape[0]
    width: tl.constexpr = like.shape[1]
    within_tile = tl.arange(0, height)[:, None] * width + tl.arange(0, width)[None, :]
    return partials.sums + (program.to(tl.int64) * partials.products + j) * (height * width) + within_tile


@triton.jit
def total_of(partials, splits, j, like, in_batch):
    """Adds up the parts of product number `j`. Their order is fixed, so the result does not depend on who is last."""
    first, total = tl.program_id(0) // splits * splits, tl.zeros_like(like)
    for start in tl.range(0, splits, 4, num_stages=1):
        for i in tl.static_range(4):
            exists = in_batch & (start + i < splits)
            total += tl.load(slots(partials, first + start + i, j, like), exists, 0.0, cache_modifier=".cg")
    return total


@triton.jit
def add_early(x, early, accs, LOOP: tl.constexpr, GPU: tl.constexpr):
    added = ()
    for j in tl.static_range(len(early)):
        w = early[j]
        # Without this copy, Triton stores an 8-bit block to shared memory right behind its load, and so waits for it.
        if GPU > 0 and w.dtype.primitive_bitwidth == 8:
            w = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [w], w.dtype, False, 4)
        added += (dot(x, w, accs[j], LOOP),)
    return added


@triton.jit
def one_tile(group, weights, chosen, norm, order, partials, splits, place, LOOP: tl.constexpr, GPU: tl.constexpr):
    rows, columns, in_batch, in_row = place
    # A few rows are bound by reading the weights, so their first step is on its way before the wait.
    if LOOP.early:
        first, first_end = share_of(group.inputs[0].depth, partials, splits, LOOP.block)
        in_first = in_depth(first, group.inputs[0].depth, LOOP.block) & (first < first_end)
        mask = in_first[:, None] & in_row
        early = [tl.load(weight_pointers(w, columns, first, LOOP.block), mask, 0.0) for w in weights[0]]
    wait_for_earlier_kernels(GPU)
    if partials is not None:
        counter = partials.counters + tl.program_id(0) // splits
        seen = peek(counter)
    if order is not None:
        is_wanted = tl.load(order + tl.min(rows)) >= 0  # the wanted rows come first
        for b in tl.static_range(len(group.branches)):
            if not group.branches[b].skips_rows:
                is_wanted |= chosen == group.branches[b].number
        rows = tl.load(order + rows, in_batch, 0)
        rows = tl.where(rows < 0, ~rows, rows).to(tl.int64)
        place = rows, columns, in_batch, in_row
    sums = None if norm is None else prologue_sums(norm, rows, in_batch, group.inputs[0].depth, LOOP.sum_block)

    acc = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    products = ()
    for i in tl.static_range(len(group.inputs)):
        begin, end = share_of(group.inputs[i].depth, partials, splits, LOOP.block)
        if order is not None:
            end = tl.where(is_wanted, end, 0)
        results = [acc for _ in weights[i]]
        if LOOP.early and i == 0:
            block = input_block(group.inputs[0], norm, sums, rows, in_batch, first, in_first, LOOP)
            begin += LOOP.block
            if norm is not None:  # the early step has arrived during the sums, and the norm needs its registers
                results = add_early(block, early, results, LOOP, GPU)
        if BITS:
            results = multiply_quantised(group.inputs[i], weights[i], results, norm, sums, begin, end, place, LOOP, GPU)
        else:
            results = multiply(group.inputs[i], weights[i], results, norm, sums, begin, end, place, LOOP)
        if LOOP.early and i == 0 and norm is None:
            results = add_early(block, early, results, LOOP, GPU)
        if group.summed and i + 1 < len(group.inputs):
            acc = results[0]
        else:
            for j in tl.static_range(len(results)):
                products += (results[j],)

    if partials is None:
        finish(group.branches, chosen, products, None, place)
    else:
        for j in tl.static_range(len(products)):
            tl.store(slots(partials, tl.program_id(0), j, acc), products[j], in_batch)
        if is_last(counter, seen, splits):
            totals = ()
            for j in tl.static_range(len(products)):
                totals += (total_of(partials, splits, j, acc, in_batch),)
            finish(group.branches, chosen, totals, None, place)
