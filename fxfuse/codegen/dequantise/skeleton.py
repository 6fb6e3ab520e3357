"""The dequantising kernel in Triton."""

import triton
import triton.language as tl

from fxfuse.codegen.dequantise.shared_skeleton import dequantised, load_step, with_int64_strides
from fxfuse.codegen.sync_skeleton import start_next_kernel, wait_for_earlier_kernels


@triton.jit
def dequantise(
    weight,
    result,
    M,
    N: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GPU: tl.constexpr,
):
    start_next_kernel(GPU)
    wait_for_earlier_kernels(GPU)
    across = (N + BLOCK_N - 1) // BLOCK_N
    rows = (tl.program_id(0) // across).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    first, w = tl.program_id(0) % across * BLOCK_N, with_int64_strides(weight)
    block = dequantised(w, load_step(w, rows, rows < M, first, N, BLOCK_N, RUN), RUN, GPU)
    columns = first + tl.arange(0, BLOCK_N)[None, :]
    tl.store(result + rows * N + columns, block, (rows < M) & (columns < N))
