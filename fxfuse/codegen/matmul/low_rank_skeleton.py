"""The low-rank kernel in Triton. The tiles of all its products follow each other in the grid.

Each product has its own loop, so that their sizes, layouts and dtypes may differ.
"""

import triton
import triton.language as tl

from fxfuse.codegen.matmul.shared_skeleton import in_depth, input_block, prologue_sums
from fxfuse.codegen.matmul.tile_skeleton import share_of, slots, total_of
from fxfuse.codegen.primitives import factor_dot
from fxfuse.codegen.sync_skeleton import is_last, peek, start_next_kernel, wait_for_earlier_kernels


@triton.jit
def store_product(product, acc, place):
    rows, columns, in_batch, in_row = place
    acc *= product.constant
    if len(product.scale) > 0:
        acc *= tl.load(product.scale[0]).to(tl.float32)
    result = product.result
    tl.store(result.pointer + rows * result.row + columns * result.column, acc, in_batch & in_row)


@triton.jit
def low_rank_tile(product, norm, partials, splits, place, LOOP: tl.constexpr):
    rows, columns, in_batch, in_row = place
    w, mask = product.weight, product.mask
    if partials is not None:
        counter = partials.counters + tl.program_id(0) // splits
        seen = peek(counter)
    sums = None
    if norm is not None and (rows.shape[0] > 1 or product.x.depth > LOOP.block):
        sums = prologue_sums(norm, rows, in_batch, product.x.depth, LOOP.sum_block)
    acc = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    begin, end = share_of(product.x.depth, partials, splits, LOOP.block)
    for k in range(begin, end, LOOP.block):
        inside, depths = in_depth(k, product.x.depth, LOOP.block), k + tl.arange(0, LOOP.block).to(tl.int64)
        weights = tl.load(w.pointer + columns * w.row + depths[:, None] * w.column, inside[:, None] & in_row, 0.0)
        block = input_block(product.x, norm, sums, rows, in_batch, k, inside, LOOP)
        if len(product.mask) > 0:
            addresses = mask.pointer + rows * mask.row + depths[None, :] * mask.column
            block = tl.where(tl.load(addresses, in_batch & inside[None, :], 0) != 0, block, tl.zeros_like(block))
        acc = factor_dot(block, weights, acc, product.split)
    if partials is None:
        store_product(product, acc, place)
    else:
        tl.store(slots(partials, tl.program_id(0), 0, acc), acc, in_batch)
        if is_last(counter, seen, splits):
            store_product(product, total_of(partials, splits, 0, acc, in_batch), place)


@triton.jit(do_not_specialize=["M", "splits"])
def low_rank(
    products,
    norm,
    partials,
    M,
    splits,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOOP: tl.constexpr,
    GPU: tl.constexpr,
):
    start_next_kernel(GPU)
    wait_for_earlier_kernels(GPU)
    tile = tl.program_id(0) if partials is None else tl.program_id(0) // splits
    for p in tl.static_range(len(products)):
        height = products[p].width if LOOP.x_transposed else M
        across = (products[p].rank + BLOCK_N - 1) // BLOCK_N
        count = (height + BLOCK_M - 1) // BLOCK_M * across
        if (tile >= 0) & (tile < count):
            rows = (tile // across).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
            columns = (tile % across).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
            place = rows, columns, rows < height, columns < products[p].rank
            low_rank_tile(products[p], norm, partials, splits, place, LOOP)
        tile -= count
