"""The candidate tile sizes for a matmul."""

from __future__ import annotations

from dataclasses import replace

from fxfuse.codegen.matmul.spec import MatmulSpec
from fxfuse.codegen.tiles import WAVE, Sizes, Tile, Work, dot_size, fitting, power_of_two, snug_block
from fxfuse.ir.limits import FP8

DECODE_ROWS = 16  # up to this many rows, a matmul is bound by reading its weights


def for_gpu(spec: MatmulSpec, sizes: Sizes, shared_bytes: int) -> list[Tile]:
    def shared_estimate(tile: Tile) -> int:
        """Estimates shared memory as one buffer per stage for each loaded block. Only compiling gives the true size."""
        return tile.stages * tile.k * (tile.m + tile.n * _accumulators(spec)) * sizes.element_bytes

    return fitting(_candidates(spec, sizes), shared_estimate, shared_bytes)


def work(spec: MatmulSpec, sizes: Sizes, tile: Tile) -> Work:
    depth, weights = sum(sizes.depth), _accumulators(spec)
    loaded = min(tile.m, sizes.rows) + tile.n * weights
    distinct = sizes.rows + sum(sizes.columns) * weights
    flops = 2 * tile.m * tile.n * weights * depth
    size = sizes.element_bytes
    return Work(loaded * tile.k * size, loaded * depth * size, flops, distinct * depth * size)


def for_interpreter(spec: MatmulSpec, sizes: Sizes) -> Tile:
    k = max(snug_block(max(sizes.depth), 1024), _least_depth(spec))
    return Tile(min(dot_size(sizes.rows), 256), snug_block(max(sizes.columns), 1024), k)


def _candidates(spec: MatmulSpec, sizes: Sizes) -> list[Tile]:
    if spec.dtype.itemsize == 4:
        # Without TF32 the product runs on scalar units, and its factors take registers too.
        few = [Tile(16, 32, 32, 3), Tile(16, 64, 32, 3), Tile(16, 16, 64, 3)]
        tiles = few if sizes.rows <= 32 else [Tile(64, 64, 16, 3, 8), Tile(128, 64, 16, 3, 8), Tile(64, 64, 32, 3)]
    elif sizes.rows <= DECODE_ROWS:
        narrow, wide = [Tile(16, 16, 256, 4, 2)], [Tile(16, 32, 128, 4), Tile(16, 32, 256, 5), Tile(16, 64, 128, 5)]
        tiles = [*narrow, *wide] if sum(sizes.columns) < 16 * WAVE else [*wide, *narrow]
    elif sizes.rows <= 128:
        m = min(power_of_two(sizes.rows), 64)
        tiles = [Tile(m, 64, 64, 4), Tile(m, 64, 128, 5), Tile(m, 32, 128, 4), Tile(m, 128, 64, 3)]
    else:
        narrow = [Tile(128, 64, 64, 3, 8), Tile(64, 64, 64, 4), Tile(128, 64, 32, 3, 8)]
        wide = [Tile(128, 128, 64, 3, 8), Tile(128, 128, 64, 5, 8)]
        tiles = [*narrow, *wide] if _accumulators(spec) > 1 else [*wide, Tile(128, 256, 64, 3, 8), *narrow]
    if sizes.rows == 1:
        tiles = [*_one_row_tiles(spec, sizes), *tiles[:2]]
    if spec.dtype in FP8:  # double k, so that each step loads as many bytes as in half precision
        tiles = [tile if tile.m == 1 else replace(tile, k=2 * tile.k) for tile in tiles]
    depth = max(dot_size(max(sizes.depth)), _least_depth(spec))
    return [Tile(t.m, t.n, min(t.k, depth), t.stages, t.warps) for t in (*tiles, Tile(16, 32, 32, 2))]


def _least_depth(spec: MatmulSpec) -> int:
    return 32 if spec.dtype in FP8 else 16


def _one_row_tiles(spec: MatmulSpec, sizes: Sizes) -> list[Tile]:
    """Returns the tiles for a single row. Each thread loads 64 bytes of weights per step.

    Full memory bandwidth needs megabytes of loads in flight. With few output columns, narrow tiles therefore come
    first, so that more programs run.
    """
    is_narrow = sum(sizes.columns) < 16 * WAVE
    if sizes.transposed:  # here 16 columns fill a 32-byte sector
        narrow, wide = [(16, 1, 16), (8, 1, 8)], [(16, 1, 8), (32, 1, 4), (16, 3, 4)]
    else:  # each program recomputes the prologue, so with one prefer fewer, wider tiles
        narrow, wide = [(2, 1, 4), (4, 1, 4)], [(8, 1, 4), (16, 1, 8), (8, 3, 4)]
        is_narrow &= spec.prologue is None
    per_warp = 32 * 64 // sizes.element_bytes // _accumulators(spec)
    shapes = [*narrow, *wide] if is_narrow else [*wide, *narrow]
    return [Tile(1, n, per_warp * warps // n, stages, warps) for n, stages, warps in shapes]


def _accumulators(spec: MatmulSpec) -> int:
    return max(branch.accumulators for branch in spec.branches)
