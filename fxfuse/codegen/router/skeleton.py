"""The router's kernel in Triton. Every row lies in the first columns of a block, and the other columns hold anything.

A row of one element fills all columns, so that it broadcasts.
Among equal scores the first is chosen, as torch does on CUDA. NaN counts as the largest.
"""

import triton
import triton.language as tl

from fxfuse.codegen.sync_skeleton import start_next_kernel, wait_for_earlier_kernels

TAKEN = tl.constexpr(-(2**31))  # below the key of any number


@triton.jit
def formulas(operands, widths, outputs, rows, columns, in_batch, zero):
    """Generated. Loads the operands, runs the steps and stores the results. `zero` has the shape of the block."""


@triton.jit
def as_key(x):
    """Returns int32 numbers in the order of x. A warp finds their maximum in one instruction."""
    bits = tl.where(x == 0.0, 0, x.to(tl.int32, bitcast=True))
    return tl.where(x == x, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), 0x7FFFFFFF)


@triton.jit
def first_largest(keys, places, AXIS: tl.constexpr):
    is_largest = keys == tl.max(keys, AXIS, keep_dims=True)
    return tl.min(tl.where(is_largest, places, 2**30), AXIS, keep_dims=True)


@triton.jit
def top(x, WIDTH: tl.constexpr, COUNT: tl.constexpr):
    columns = tl.arange(0, x.shape[1])[None, :]
    keys, found = tl.where(columns < WIDTH, as_key(x), TAKEN), tl.zeros(x.shape, tl.int32)
    for place in range(COUNT):
        best = first_largest(keys, columns, 1)
        keys, found = tl.where(columns == best, TAKEN, keys), tl.where((columns == place) | (COUNT == 1), best, found)
    return found.to(tl.float32)


@triton.jit
def take(x, index, WIDTH: tl.constexpr):
    return tl.gather(x, tl.minimum(tl.maximum(index.to(tl.int32), 0), WIDTH - 1), 1)


@triton.jit
def total(x, WIDTH: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, x.shape[1])[None, :] < WIDTH, x, 0.0), 1, keep_dims=True)


@triton.jit
def softmax(x, WIDTH: tl.constexpr):
    peak = tl.max(tl.where(tl.arange(0, x.shape[1])[None, :] < WIDTH, x, float("-inf")), 1, keep_dims=True)
    weights = tl.exp(x - peak)
    return weights / total(weights, WIDTH)


@triton.jit
def log_total(x, WIDTH: tl.constexpr):
    peak = tl.max(tl.where(tl.arange(0, x.shape[1])[None, :] < WIDTH, x, float("-inf")), 1, keep_dims=True)
    peak = tl.where(tl.abs(peak) == float("inf"), 0.0, peak)
    return tl.log(total(tl.exp(x - peak), WIDTH)) + peak


@triton.jit
def sliced(x, WIDTH: tl.constexpr, START: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr):
    columns = tl.broadcast(tl.arange(0, x.shape[1])[None, :], x)[0]
    return take(x, tl.minimum(columns, COUNT - 1) * STEP + START, WIDTH)


@triton.jit
def detached(x, WIDTH: tl.constexpr):
    return x


@triton.jit
def group_scores(x, WIDTH: tl.constexpr, SIZE: tl.constexpr, COUNT: tl.constexpr, GROUPS: tl.constexpr):
    columns, groups = tl.arange(0, x.shape[1])[None, None, :], tl.arange(0, GROUPS)[None, :, None]
    keys = tl.where(columns // SIZE == groups, as_key(x)[:, None, :], TAKEN)
    scores = tl.zeros((x.shape[0], GROUPS), tl.float32)
    for _ in range(COUNT):
        is_best = columns == first_largest(keys, columns, 2)
        keys, scores = tl.where(is_best, TAKEN, keys), scores + tl.sum(tl.where(is_best, x[:, None, :], 0.0), 2)
    return tl.sum(tl.where((columns == groups) | (GROUPS == 1), scores[:, :, None], 0.0), 1)


@triton.jit
def put(x, index, fill, WIDTH: tl.constexpr, COUNT: tl.constexpr):
    columns = tl.arange(0, x.shape[1])[None, :]
    for place in range(COUNT):
        target = tl.max(tl.where(columns == place, index.to(tl.int32), 0), 1, keep_dims=True)
        x = tl.where((columns == target) | (WIDTH == 1), fill, x)
    return x


@triton.jit
def repeated(x, WIDTH: tl.constexpr, SIZE: tl.constexpr):
    return take(x, tl.broadcast(tl.arange(0, x.shape[1])[None, :] // SIZE, x)[0], WIDTH)


@triton.jit
def joined(x, y, WIDTH: tl.constexpr, OTHER: tl.constexpr):
    columns = tl.broadcast(tl.arange(0, x.shape[1])[None, :], x)[0]
    return tl.where(columns < WIDTH, x, take(y, columns - WIDTH, OTHER))


@triton.jit(do_not_specialize=["M"])
def router(operands, widths, outputs, M, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GPU: tl.constexpr):
    start_next_kernel(GPU)
    wait_for_earlier_kernels(GPU)
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.arange(0, BLOCK_N)[None, :].to(tl.int64)
    formulas(operands, widths, outputs, rows, columns, rows < M, tl.zeros((BLOCK_M, BLOCK_N), tl.float32))
