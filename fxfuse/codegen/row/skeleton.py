"""The row kernel in Triton. `rows` and `columns` are int64 blocks of shape [BLOCK_M, 1] and [1, BLOCK_N]."""

import triton
import triton.language as tl

from fxfuse.codegen.sync_skeleton import start_next_kernel, wait_for_earlier_kernels


@triton.jit
def formulas(operands, outputs, totals, rows, columns, in_batch, in_row, N: tl.constexpr):
    """Generated. Stores the per-row outputs, and returns `totals` with the terms of the summed outputs added."""


@triton.jit(do_not_specialize=["M"])
def row(
    operands, outputs, partial_sums, M, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GPU: tl.constexpr
):
    start_next_kernel(GPU)
    wait_for_earlier_kernels(GPU)
    # A formula that sums along the row gets a BLOCK_N that covers it.
    program, across = tl.program_id(0).to(tl.int64), (N + BLOCK_N - 1) // BLOCK_N
    columns = program % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    in_row = columns < N
    if len(partial_sums) == 0:
        rows = program // across * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        formulas(operands, outputs, None, rows, columns, rows < M, in_row, N)
    else:
        # Each program sums some of the rows. The caller adds those sums up, so the order never varies.
        totals = [tl.zeros((BLOCK_M, BLOCK_N), tl.float32) for _ in partial_sums]
        for first in range(program // across * BLOCK_M, M, tl.num_programs(0) // across * BLOCK_M):
            rows = first + tl.arange(0, BLOCK_M)[:, None].to(tl.int64)
            totals = formulas(operands, outputs, totals, rows, columns, rows < M, in_row, N)
        for i in tl.static_range(len(partial_sums)):
            tl.store(partial_sums[i] + program // across * N + columns, tl.sum(totals[i], 0, keep_dims=True), in_row)
