"""The matmul kernel in Triton. `kernel.py` defines the tuples that it takes.

The column tiles of all branches lie side by side in the grid. Branches that read the same inputs form a group and share
one loop, because with a loop each, Triton may reserve their shared memory twice over.
"""

import triton
import triton.language as tl

from fxfuse.codegen.matmul.one_row_skeleton import one_row
from fxfuse.codegen.matmul.persistent_skeleton import persistent
from fxfuse.codegen.matmul.shared_skeleton import choose, column_tiles, tile_at, weights_of
from fxfuse.codegen.matmul.tile_skeleton import one_tile
from fxfuse.codegen.sync_skeleton import start_next_kernel


@triton.jit(do_not_specialize=["M", "splits"])
def matmul(
    groups,
    norm,
    order,
    partials,
    M,
    splits,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOOP: tl.constexpr,
    GPU: tl.constexpr,
):
    start_next_kernel(GPU)
    if LOOP.even_rows:  # or the mask along the input's contiguous axis would break its loads into single elements
        M = M // 16 * 16
    if LOOP.persistent:
        persistent(groups[0], M, BLOCK_M, BLOCK_N, LOOP, GPU)
    else:
        program = tl.program_id(0) if partials is None else tl.program_id(0) // splits
        tile_m, tile_n = tile_at(program, M, column_tiles(groups, BLOCK_N), BLOCK_M)
        rows = tile_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        for g in tl.static_range(len(groups)):
            count = column_tiles(groups[g : g + 1], BLOCK_N)
            if len(groups) == 1 or (tile_n >= 0) & (tile_n < count):
                candidates = [weights_of(branch) for branch in groups[g].branches]
                weights, chosen, _, columns, in_row = choose(groups[g].branches, candidates, tile_n, BLOCK_N)
                place = rows, columns, rows < M, in_row
                if BLOCK_M == 1:
                    one_row(groups[g], weights, chosen, norm, place, LOOP, GPU)
                else:
                    one_tile(groups[g], weights, chosen, norm, order, partials, splits, place, LOOP, GPU)
            tile_n -= count
