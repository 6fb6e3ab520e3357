"""The gradient of a stack of weights in Triton. A program sums one tile of one expert over that expert's pairs."""

import triton
import triton.language as tl

from fxfuse.codegen.heads.skeleton import within
from fxfuse.codegen.sync_skeleton import start_next_kernel, wait_for_earlier_kernels


@triton.jit
def gradient(
    given,
    x,
    order,
    result,
    REPEATS: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    GPU: tl.constexpr,
):
    start_next_kernel(GPU)
    wait_for_earlier_kernels(GPU)
    down: tl.constexpr = (OUT + BLOCK_M - 1) // BLOCK_M
    across: tl.constexpr = (IN + BLOCK_N - 1) // BLOCK_N
    program = tl.program_id(0).to(tl.int64)
    expert = program // across // down
    rows = program // across % down * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = program % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    in_column, in_row = within(rows, OUT, BLOCK_M), within(columns, IN, BLOCK_N)
    start, end = tl.load(order.ends + expert - 1, expert > 0, 0), tl.load(order.ends + expert)
    dtype: tl.constexpr = result.dtype.element_ty
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(start, end, BLOCK_K):
        places = first + tl.arange(0, BLOCK_K)
        inside = places < end
        pairs = tl.load(order.pairs + places, inside, 0).to(tl.int64)
        left = tl.load(
            given.pointer + pairs[None, :] * given.row + rows * given.column, in_column & inside[None, :], 0.0
        )
        right = tl.load(
            x.pointer + pairs[:, None] // REPEATS * x.row + columns * x.column, inside[:, None] & in_row, 0.0
        )
        total = tl.dot(left.to(dtype), right.to(dtype), total, input_precision=PRECISION)
    tl.store(result + (expert * OUT + rows) * IN + columns, total, in_column & in_row)
