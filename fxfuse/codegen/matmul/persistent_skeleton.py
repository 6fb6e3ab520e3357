"""The matmul kernel for large tiles on sm_90 and later: TMA loads, and one program for each multiprocessor.

A program loops over tiles, so that one tile's loads overlap the epilogue of the tile before it.
"""

import triton
import triton.language as tl

from fxfuse.codegen.matmul.shared_skeleton import EPILOGUE_MULTIPLIES, choose, column_tiles, dot, finish, tile_at
from fxfuse.codegen.sync_skeleton import wait_for_earlier_kernels


@triton.jit
def describe(tensor, length, depth, BLOCK: tl.constexpr, STEP: tl.constexpr, TRANSPOSED: tl.constexpr):
    if TRANSPOSED:
        return tl.make_tensor_descriptor(tensor.pointer, (depth, length), (tensor.column, 1), (STEP, BLOCK))
    else:
        return tl.make_tensor_descriptor(tensor.pointer, (length, depth), (tensor.row, 1), (BLOCK, STEP))


@triton.jit
def persistent(group, M, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LOOP: tl.constexpr, GPU: tl.constexpr):
    wait_for_earlier_kernels(GPU)  # a descriptor is written to global memory
    x = group.inputs[0]
    x_blocks = describe(x, M, x.depth, BLOCK_M, LOOP.block, LOOP.x_transposed)
    candidates = [
        [describe(w, branch.width, x.depth, BLOCK_N, LOOP.block, LOOP.w_transposed) for w in branch.weights[0]]
        for branch in group.branches
    ]
    across = column_tiles((group,), BLOCK_N)
    # Triton 3.6 and 3.8 cannot flatten a loop that chooses among branches, and would serialise two products,
    # also if one is the epilogue's.
    flat: tl.constexpr = len(candidates) == 1 and len(candidates[0]) == 1 and not EPILOGUE_MULTIPLIES
    for program in tl.range(tl.program_id(0), tl.cdiv(M, BLOCK_M) * across, tl.num_programs(0), flatten=flat):
        tile_m, tile_n = tile_at(program, M, across, BLOCK_M)
        weights, chosen, left, columns, in_row = choose(group.branches, candidates, tile_n, BLOCK_N)
        top, products = tile_m * BLOCK_M, [tl.zeros((BLOCK_M, BLOCK_N), tl.float32) for _ in weights]
        for k in range(0, x.depth, LOOP.block):
            block = x_blocks.load([k, top]).T if LOOP.x_transposed else x_blocks.load([top, k])
            added = ()
            for j in tl.static_range(len(weights)):
                other = weights[j].load([k, left]) if LOOP.w_transposed else weights[j].load([left, k]).T
                added += (dot(block, other, products[j], LOOP),)
            products = added
        rows = top.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None]
        finish(group.branches, chosen, products, None, (rows, columns, rows < M, in_row))
