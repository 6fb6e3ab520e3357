"""What all forms of the matmul kernel share: its generated functions, and the mapping from programs to tiles.

A `place` is a tile's rows, its columns, and which of each lie inside the result.
"""

import triton
import triton.language as tl

from fxfuse.codegen.dequantise.shared_skeleton import BITS, with_int64_strides
from fxfuse.codegen.heads.skeleton import within

DTYPE = tl.constexpr(tl.bfloat16)  # the factors are rounded to this dtype
IN_FP8 = tl.constexpr(False)  # FP8 factors are used as they are
ANY_DEPTH = tl.constexpr(False)
EPILOGUE_MULTIPLIES = tl.constexpr(False)
PROLOGUE_SUMS = tl.constexpr(0)  # how many sums along the row the prologue takes
PROLOGUE_DTYPE = tl.constexpr(tl.bfloat16)


@triton.jit
def prologue(PASS: tl.constexpr, operands, sums, rows, columns, in_batch, in_row, N: tl.constexpr):
    """Generated. Returns the terms of sum number PASS, given the `sums` before it.

    The pass after those gives the result. So does one more, which needs no `sums` but `columns` of the whole row.
    """


@triton.jit
def epilogue_inputs(BRANCH: tl.constexpr, biases, operands, rows, columns, in_batch, in_row):
    """Generated. Loads a branch's biases and operands."""


@triton.jit
def epilogue(BRANCH: tl.constexpr, products, inputs, outputs, rows, columns, in_batch, in_row, N: tl.constexpr):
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
def in_depth(k, depth, BLOCK: tl.constexpr):
    """Returns which elements of the step that starts at `k` lie inside the depth."""
    inside = tl.arange(0, BLOCK) + k < depth
    if not ANY_DEPTH:
        inside |= depth % BLOCK == 0
    return inside


@triton.jit
def as_factor(block):
    return block if IN_FP8 else block.to(DTYPE)


@triton.jit
def input_block(x, norm, sums, rows, in_batch, k, inside, LOOP: tl.constexpr):
    """Returns the step of the input that starts at `k`, after any prologue. Without `sums` it is the whole row."""
    depths = k + tl.arange(0, inside.shape[0])[None, :].to(tl.int64)
    return input_at(x, norm, sums, rows, in_batch, depths, inside, LOOP)


@triton.jit
def input_at(x, norm, sums, rows, in_batch, depths, inside, LOOP: tl.constexpr):
    if norm is None:
        block = tl.load(x.pointer + rows * x.row + depths * x.column, in_batch & inside[None, :], 0.0)
    else:
        if LOOP.narrow:  # a single row of the norm's weight would be loaded in 16-bit pieces, and not ahead of time
            depths = tl.broadcast_to(depths, (rows.shape[0], inside.shape[0]))
        normed = prologue(PROLOGUE_SUMS + (sums is None), norm, sums, rows, depths, in_batch, inside[None, :], x.depth)
        block = tl.where(inside[None, :], normed, 0.0).to(PROLOGUE_DTYPE)
    return as_factor(block)


@triton.jit
def dot(x, w, acc, LOOP: tl.constexpr):
    if IN_FP8:
        # Hopper's tensor cores accumulate FP8 products below fp32 precision, so flush to fp32 every 128 terms.
        return tl.dot(x, w, acc, max_num_imprecise_acc=min(x.shape[1], 128))
    else:
        return tl.dot(x, w.to(DTYPE), acc, input_precision=LOOP.precision)


@triton.jit
def weights_of(branch):
    """Returns a branch's weights with int64 strides, so that the weights of all branches have the same type."""
    if BITS:
        return [[with_int64_strides(w) for w in ws] for ws in branch.weights]
    else:
        return [
            [(w.pointer, tl.cast(w.row, tl.int64), tl.cast(w.column, tl.int64)) for w in ws] for ws in branch.weights
        ]


@triton.jit
def column_tiles(groups, BLOCK_N: tl.constexpr):
    count = 0
    for g in tl.static_range(len(groups)):
        for b in tl.static_range(len(groups[g].branches)):
            count += (groups[g].branches[b].width + BLOCK_N - 1) // BLOCK_N
    return count


@triton.jit
def tile_at(program, M, across, BLOCK_M: tl.constexpr):
    """Returns a program's row tile and column tile. Programs sweep bands of 8 row tiles, to find the weights in L2."""
    band, place = program // (8 * across), program % (8 * across)
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - band * 8, 8)
    return band * 8 + place % height, place // height


@triton.jit
def choose(branches, candidates, tile_n, BLOCK_N: tl.constexpr):
    """Finds the branch that holds a column tile. Returns its candidate, its number, and the tile's columns in it."""
    found, chosen, width = candidates[0], branches[0].number, branches[0].width
    first, end, remainders = 0, 0, width % BLOCK_N
    for b in tl.static_range(1, len(branches)):
        end += (branches[b - 1].width + BLOCK_N - 1) // BLOCK_N
        remainders += branches[b].width % BLOCK_N
        if tile_n >= end:
            found, chosen, width, first = candidates[b], branches[b].number, branches[b].width, end
    start = (tile_n - first) * BLOCK_N
    columns = start.to(tl.int64) + tl.arange(0, BLOCK_N)[None, :]
    return found, chosen, start, columns, (columns < width) | (remainders == 0)


@triton.jit
def load_inputs(branches, chosen, rows, columns, in_batch, in_row):
    """Loads the epilogue's inputs ahead of time. Those of the branches that are not chosen are masked."""
    return [
        epilogue_inputs(each.number, *each.tensors[:2], rows, columns, in_batch, in_row & (chosen == each.number))
        for each in branches
    ]


@triton.jit
def finish(branches, chosen, products, loaded, place):
    """Runs the epilogue of branch number `chosen`. A chain of `if` with no `else` would keep the products alive."""
    half: tl.constexpr = len(branches) // 2
    if half == 0:
        inputs = epilogue_inputs(branches[0].number, *branches[0].tensors[:2], *place) if loaded is None else loaded[0]
        epilogue(branches[0].number, products, inputs, branches[0].tensors[2], *place, branches[0].width)
    elif chosen < branches[half].number:
        finish(branches[:half], chosen, products, None if loaded is None else loaded[:half], place)
    else:
        finish(branches[half:], chosen, products, None if loaded is None else loaded[half:], place)
