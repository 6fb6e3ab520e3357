"""The candidate tile sizes for a matmul."""

from __future__ import annotations

import math
from dataclasses import replace

from fxfuse.codegen.matmul.spec import Branch, MatmulSpec
from fxfuse.codegen.tiles import Hardware, Sizes, Tile, Work, blocks, dot_size, fitting, power_of_two, snug_block
from fxfuse.ir.expr import PRODUCTS, walk
from fxfuse.ir.limits import FP8

DECODE_ROWS = 16  # up to this many rows, a matmul is bound by reading its weights
DEQUANTISED_ROWS = 512  # an estimate: from here on, dequantising a weight once costs less than in each tile of rows
_MAX_SPLITS, _LEAST_STEPS = 8, 3  # fewer steps in a split would not repay the merge
_SECTOR_BYTES = 32  # the least that a read of memory fetches


def for_gpu(spec: MatmulSpec, sizes: Sizes, gpu: Hardware) -> list[Tile]:
    def shared_estimate(tile: Tile) -> int:
        """Estimates shared memory as one buffer per stage for each loaded block. Only compiling gives the true size."""
        if tile.m == 1:
            return 0
        loads = tile.stages * tile.k * (tile.m + tile.n * accumulators(spec)) * sizes.element_bytes
        return loads + bool(tile.persistent) * tile.m * tile.n * 2  # there the epilogue cannot reuse the buffers

    sizes = replace(sizes, rows=power_of_two(sizes.rows))  # a bucket's calls share their candidates
    tiles = _with_dot(spec, sizes, gpu)
    if sizes.rows == 1:
        tiles = [*(_quantised_row if spec.quantisation else _one_row)(spec, sizes, gpu), tiles[0]]
    return fitting(tiles, shared_estimate, gpu)


def count(sizes: Sizes, tile: Tile) -> int:
    """Returns the number of tiles in the results."""
    return blocks(sizes.rows, tile.m) * sum(blocks(width, tile.n) for width in sizes.columns)


def accumulators(spec: MatmulSpec) -> int:
    return max(branch.accumulators for branch in spec.branches)


def work(spec: MatmulSpec, sizes: Sizes, tile: Tile) -> Work:
    weights, size = accumulators(spec), sizes.element_bytes
    depth = sum(sizes.depth) / tile.splits * blocks(count(sizes, tile), tile.persistent or count(sizes, tile))
    stored = weights * spec.quantisation.bits / (8 * size) if spec.quantisation else weights
    loaded = min(tile.m, sizes.rows) + tile.n * stored
    distinct = (sizes.rows + sum(sizes.columns) * stored) * sum(sizes.depth)
    return Work(loaded * tile.k * size, loaded * depth * size, 2 * tile.m * tile.n * weights * depth, distinct * size)


def for_interpreter(spec: MatmulSpec, sizes: Sizes) -> Tile:
    k = max(snug_block(max(sizes.depth), 1024), _least_depth(spec))
    return Tile(min(dot_size(sizes.rows), 256), snug_block(max(sizes.columns), 1024), k)


def _with_dot(spec: MatmulSpec, sizes: Sizes, gpu: Hardware) -> list[Tile]:
    """Returns first the tiles that fill the GPU as they are, then the others with their depth split."""
    depth = max(dot_size(max(sizes.depth)), _least_depth(spec))
    # In FP8, k is doubled, so that each step loads as many bytes as in half precision.
    tiles = [replace(t, k=min(t.k * (1 + (spec.dtype in FP8)), depth)) for t in _shapes(spec, sizes, gpu)]

    def fills(tile: Tile) -> bool:
        return 4 * count(sizes, tile) * tile.splits >= 3 * gpu.multiprocessors

    def split(tile: Tile) -> Tile:
        steps = blocks(power_of_two(sizes.depth[0]) if spec.any_depth else sum(sizes.depth), tile.k)
        most = min(blocks(gpu.multiprocessors, count(sizes, tile)), steps // _LEAST_STEPS, _MAX_SPLITS)
        return replace(tile, splits=max(most, 1))

    full = [tile for tile in tiles if fills(tile)]
    others = [tile for tile in tiles if not fills(tile) and not tile.persistent]
    # Without a split there is no merge, so the tile with the most programs stays a candidate as it is.
    whole = sorted(others, key=lambda tile: -count(sizes, tile))[: not full]
    in_parts = sorted(map(split, others), key=lambda tile: (not fills(tile), tile.splits > 4))
    return [*full, *in_parts, *whole, Tile(16, 32, 32, 2)]


def _shapes(spec: MatmulSpec, sizes: Sizes, gpu: Hardware) -> list[Tile]:
    if spec.dtype.itemsize == 4:
        # Without TF32 the product runs on scalar units, and its factors take registers too.
        few = [Tile(16, 32, 32, 3), Tile(16, 64, 32, 3), Tile(16, 16, 64, 3)]
        return few if sizes.rows <= 32 else [Tile(64, 64, 16, 3, 8), Tile(128, 64, 16, 3, 8), Tile(64, 64, 32, 3)]
    if spec.quantisation:  # a weight passes through a register in fp32, so the steps are small
        m, n = min(dot_size(sizes.rows), 128), 64 // power_of_two(accumulators(spec))
        few = [Tile(m, n, 128, 4), Tile(m, 32, 4 * n, 3)]
        return few if m < 64 else [Tile(m, n, 128, 3, 8), Tile(m, 2 * n, 64, 4, 8)]
    if sizes.rows <= DECODE_ROWS:
        narrow = Tile(16, 16, 256, 5, 4 if spec.prologue else 2)  # two warps would spill a step of the norm
        return [Tile(16, 32, 128, 4, 2), narrow, Tile(16, 32, 256, 4), Tile(16, 64, 128, 4)]
    if sizes.rows <= 128:
        m = min(sizes.rows, 64)
        return [Tile(m, 64, 64, 4), Tile(m, 32, 64, 5), Tile(m, 64, 128, 5), Tile(m, 128, 64, 3)]
    has_tma = sizes.suits_tma and gpu.capability >= 90 and sizes.depth[0] > 256  # Triton 3.6 fails on a single step
    held = max(accumulators(spec), 1 + any(map(_masks_a_product, spec.branches)))
    n, persistent = max(128 // power_of_two(held), 16), gpu.multiprocessors * has_tma
    large = [Tile(128, 2 * n, 64, 3, 8, persistent=persistent), Tile(128, n, 64, 5, 8, persistent=persistent)]
    return [Tile(128, n, 64, 3, 8), *large, Tile(128, 64, 64, 3, 8), Tile(64, 64, 64, 4), Tile(128, 64, 32, 3, 8)]


def _masks_a_product(branch: Branch) -> bool:
    """Returns whether the epilogue holds the tile both with and without an adapter's product, as dropout needs."""
    steps = walk(output.value for output in branch.epilogue.outputs)
    return any(step.op == "where" and step.args[1].op in PRODUCTS for step in steps)


def _least_depth(spec: MatmulSpec) -> int:
    return 32 if spec.dtype in FP8 else 16


def _one_row(spec: MatmulSpec, sizes: Sizes, gpu: Hardware) -> list[Tile]:
    """Returns the tiles for a single row. A thread holds 128 weights in half precision, and a block the whole depth.

    Full memory bandwidth needs megabytes of loads in flight, so a narrow matrix gets narrow tiles and more programs.
    """
    # A second input takes steps of the same size. One as short as an adapter's would make them all short.
    weights, depth = accumulators(spec), power_of_two(min(each for each in sizes.depth if 8 * each >= max(sizes.depth)))
    least = _SECTOR_BYTES // sizes.element_bytes // 2 if sizes.transposed else 1
    most = max(power_of_two(sum(sizes.columns) // (2 * gpu.multiprocessors) + 1) // 2, least)
    tiles = []
    for held, warps in ((128, 4), (64, 4), (128, 8)):
        held = min(held, 256 // sizes.element_bytes) // power_of_two(weights) or 1
        # A thread also holds its part of the row in fp32, for each operand of the prologue.
        row = 16 if spec.prologue else 32
        while warps < 16 and depth > 32 * warps * min(held // least, row):
            warps *= 2
        held //= 2 if warps == 16 and held > 1 else 1  # which have half as many registers each
        k = min(depth, 32 * warps * min(max(held // least, 1), row))
        tiles.append(Tile(1, min(max(32 * warps * held // k, least), most), k, 1, warps))
    return tiles


def _quantised_row(spec: MatmulSpec, sizes: Sizes, gpu: Hardware) -> list[Tile]:
    """Returns the tiles for a single row and quantised weights. A thread loads one run of each of its rows."""
    assert spec.quantisation is not None
    run, depth = math.gcd(*map(spec.quantisation.run, sizes.depth)), max(sizes.depth)
    most = max(power_of_two(sum(sizes.columns) // (2 * gpu.multiprocessors) + 1) // 2, 1)
    # A masked part of a step costs as many instructions as any other.
    steps = [k for k in (128 * run, 64 * run) if -depth % k <= depth // 8] or [min(32 * run, power_of_two(depth))]
    # The next step's codes are loaded early, and take the registers of half the rows.
    held = [(k, rows) for k in steps for rows in ((16, 8) if k >= depth else (8, 4))]
    weights = power_of_two(accumulators(spec))
    if spec.quantisation.table and steps[0] < depth:  # Triton 3.6's assembler hoists the lookups, and would spill
        held.sort(key=lambda each: each[1])
    return [Tile(1, min(rows // weights, most), k, 1, blocks(k, 32 * run)) for k, rows in held]
