"""The matmul kernel in Triton. `kernel.py` defines the tuples that it takes.

The column tiles of all branches lie side by side in the grid. Branches that read the same inputs form a group and share
one loop, because with a loop each, Triton may reserve their shared memory twice over.
"""

import triton
import triton.language as tl

from fxfuse.codegen.heads.skeleton import within

DTYPE = tl.constexpr(tl.bfloat16)  # the factors are rounded to this dtype
IN_FP8 = tl.constexpr(False)  # FP8 factors are used as they are
ANY_DEPTH = tl.constexpr(False)
PROLOGUE_SUMS = tl.constexpr(0)  # how many sums along the row the prologue takes
PROLOGUE_DTYPE = tl.constexpr(tl.bfloat16)


@triton.jit
def prologue(PASS: tl.constexpr, operands, sums, rows, columns, in_batch, in_row, N: tl.constexpr):
    """Generated. Returns the terms of sum number PASS, given the `sums` before it. The last pass gives the result."""


@triton.jit
def epilogue(
    BRANCH: tl.constexpr, products, biases, operands, outputs, rows, columns, in_batch, in_row, N: tl.constexpr
):
    """Generated. Adds a branch's biases to its products, evaluates its formulas and stores the outputs."""


@triton.jit
def prologue_sums(operands, rows, in_batch, K: tl.constexpr, BLOCK_SUM: tl.constexpr):
    """Returns the prologue's row sums. Each has its own loop, so no block feeds both a sum and a pipelined dot."""
    sums = ()
    for i in tl.static_range(PROLOGUE_SUMS):
        terms = tl.zeros((rows.shape[0], BLOCK_SUM), tl.float32)
        for start in tl.range(0, K, BLOCK_SUM, num_stages=1, loop_unroll_factor=2):
            columns = start + tl.arange(0, BLOCK_SUM)[None, :].to(tl.int64)
            in_row = within(columns, K, BLOCK_SUM)
            terms += tl.where(in_row, prologue(i, operands, sums, rows, columns, in_batch, in_row, K), 0.0)
        sums += (tl.sum(terms, 1, keep_dims=True),)
    return sums


@triton.jit
def accumulate(x, stream, mask, LOOP: tl.constexpr):
    """Accumulates one step along K for one weight."""
    pointers, advance, acc = stream
    w = tl.load(pointers, mask, 0.0)
    if not IN_FP8:
        w = w.to(DTYPE)
    if x.shape[0] == 1:
        # A single row cannot use tensor cores, so stream the weights through registers and sum at the end.
        acc += tl.trans(x).to(tl.float32) * w.to(tl.float32)
    elif IN_FP8:
        # Hopper's tensor cores accumulate FP8 products below fp32 precision, so flush to fp32 every 128 terms.
        acc = tl.dot(x, w, acc, max_num_imprecise_acc=min(x.shape[1], 128))
    else:
        acc = tl.dot(x, w, acc, input_precision=LOOP.precision)
    return pointers + advance, advance, acc


@triton.jit
def multiply(x, weights, acc, norm, sums, rows, columns, in_batch, in_row, LOOP: tl.constexpr):
    """Returns `acc + x @ weight.T` for each of the weights."""
    steps = tl.arange(0, LOOP.block).to(tl.int64)
    x_pointers = x.pointer + rows * x.row + steps[None, :] * x.column
    streams = [(w[0] + columns * w[1] + steps[:, None] * w[2], w[2] * LOOP.block, acc) for w in weights]
    for k in tl.range(0, x.depth, LOOP.block, num_stages=LOOP.stages):
        in_depth = tl.arange(0, LOOP.block) < x.depth - k
        if not ANY_DEPTH:
            in_depth |= x.depth % LOOP.block == 0
        if norm is None:
            block = tl.load(x_pointers, in_batch & in_depth[None, :], 0.0)
            x_pointers += tl.cast(x.column, tl.int64) * LOOP.block
        else:
            normed = prologue(PROLOGUE_SUMS, norm, sums, rows, k + steps[None, :], in_batch, in_depth[None, :], x.depth)
            block = tl.where(in_depth[None, :], normed, 0.0).to(PROLOGUE_DTYPE)
        if not IN_FP8:
            block = block.to(DTYPE)
        streams = [accumulate(block, stream, in_depth[:, None] & in_row, LOOP) for stream in streams]
    return [each[2] for each in streams]


@triton.jit
def weights_of(branch):
    """Returns a branch's weights with int64 strides, so that the weights of all branches have the same type."""
    return [[(w.pointer, tl.cast(w.row, tl.int64), tl.cast(w.column, tl.int64)) for w in ws] for ws in branch.weights]


@triton.jit
def finish(branches, chosen, products, rows, columns, in_batch, in_row):
    """Runs the epilogue of branch number `chosen`. A chain of `if` with no `else` would keep the products alive."""
    if len(branches) == 1:
        epilogue(branches[0].number, products, *branches[0].tensors, rows, columns, in_batch, in_row, branches[0].width)
    elif chosen < branches[len(branches) // 2].number:
        finish(branches[: len(branches) // 2], chosen, products, rows, columns, in_batch, in_row)
    else:
        finish(branches[len(branches) // 2 :], chosen, products, rows, columns, in_batch, in_row)


@triton.jit
def run_group(group, tile_n, norm, sums, rows, in_batch, BLOCK_N: tl.constexpr, LOOP: tl.constexpr):
    """Computes column tile number `tile_n` of the group."""
    weights, chosen, width = weights_of(group.branches[0]), group.branches[0].number, group.branches[0].width
    first, end, remainders = 0, 0, width % BLOCK_N
    for b in tl.static_range(1, len(group.branches)):
        end += (group.branches[b - 1].width + BLOCK_N - 1) // BLOCK_N
        remainders += group.branches[b].width % BLOCK_N
        if tile_n >= end:
            weights, chosen, width = weights_of(group.branches[b]), group.branches[b].number, group.branches[b].width
            first = end
    columns = (tile_n - first).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    in_row = (columns < width) | (remainders == 0)

    acc = tl.zeros((LOOP.block if rows.shape[0] == 1 else rows.shape[0], BLOCK_N), tl.float32)
    products = ()
    for i in tl.static_range(len(group.inputs)):
        results = multiply(group.inputs[i], weights[i], acc, norm, sums, rows, columns, in_batch, in_row, LOOP)
        if group.summed and i + 1 < len(group.inputs):
            acc = results[0]
        else:
            for j in tl.static_range(len(results)):
                products += (tl.sum(results[j], 0, keep_dims=True) if rows.shape[0] == 1 else results[j],)
    finish(group.branches, chosen, products, rows, columns, in_batch, in_row)


@triton.jit
def column_tiles(groups, BLOCK_N: tl.constexpr):
    count = 0
    for g in tl.static_range(len(groups)):
        for b in tl.static_range(len(groups[g].branches)):
            count += (groups[g].branches[b].width + BLOCK_N - 1) // BLOCK_N
    return count


@triton.jit(do_not_specialize=["M"])
def matmul(groups, norm, M, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_SUM: tl.constexpr, LOOP: tl.constexpr):
    # Programs sweep bands of 8 row tiles, so that neighbours find their weights in L2.
    per_band = 8 * column_tiles(groups, BLOCK_N)
    band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - band * 8, 8)
    tile_m, tile_n = band * 8 + place % height, place // height
    rows = tile_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    in_batch = rows < M
    sums = None if norm is None else prologue_sums(norm, rows, in_batch, groups[0].inputs[0].depth, BLOCK_SUM)
    for g in tl.static_range(len(groups)):
        count = column_tiles(groups[g : g + 1], BLOCK_N)
        if len(groups) == 1 or (tile_n >= 0) & (tile_n < count):
            run_group(groups[g], tile_n, norm, sums, rows, in_batch, BLOCK_N, LOOP)
        tile_n -= count
