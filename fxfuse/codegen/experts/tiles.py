"""The candidate tile sizes for the experts' products. `Sizes.rows` counts pairs, and `batches` experts."""

from __future__ import annotations

from dataclasses import replace

from fxfuse.codegen.experts.spec import ExpertsSpec
from fxfuse.codegen.tiles import Hardware, Sizes, Tile, Work, blocks, dot_size, fitting, power_of_two, snug_block

FEW_PAIRS = 256  # up to this many, a program finds its expert's pairs by itself, and nothing is sorted
_SECTOR_BYTES = 32  # the least that a read of memory fetches


def for_gpu(spec: ExpertsSpec, sizes: Sizes, gpu: Hardware) -> list[Tile]:
    def shared_estimate(tile: Tile) -> int:
        return 0 if tile.m == 1 else tile.stages * tile.k * (tile.m + tile.n * spec.stacks) * sizes.element_bytes

    tiles = [replace(tile, k=min(tile.k, dot_size(sizes.depth[0]))) for tile in _with_dot(spec, sizes)]
    if is_gathered(sizes) and not spec.quantisation:
        tiles = [*_gathering(spec, sizes, gpu), tiles[0]]
    return fitting([*tiles, Tile(16, 32, 32, 2)], shared_estimate, gpu)


def for_interpreter(spec: ExpertsSpec, sizes: Sizes) -> Tile:
    n, k = snug_block(sizes.columns[0], 1024), snug_block(sizes.depth[0], 1024)
    if sizes.rows == sizes.choices and not spec.quantisation:
        return Tile(1, min(n, 256), min(k, 256))
    return Tile(min(dot_size(sizes.rows), 256), n, k)


def is_gathered(sizes: Sizes) -> bool:
    """Returns whether the pairs are so few that hardly any two share an expert."""
    return power_of_two(sizes.rows) <= max(power_of_two(sizes.choices), sizes.batches // 4)


def slots(spec: ExpertsSpec, sizes: Sizes) -> int:
    """Returns the number of pairs in the block of a program that computes one row."""
    return power_of_two(sizes.choices) if spec.sums else 1


def count(spec: ExpertsSpec, sizes: Sizes, tile: Tile) -> int:
    """Returns the number of programs. With tensor cores it is an upper bound, and those with no rows end at once."""
    if tile.m == 1:
        down = sizes.rows // sizes.choices if spec.sums else sizes.rows
    else:
        down = sizes.rows if sizes.rows <= FEW_PAIRS else min(sizes.rows, sizes.rows // tile.m + sizes.batches + 1)
    return down * blocks(sizes.columns[0], tile.n)


def work(spec: ExpertsSpec, sizes: Sizes, tile: Tile) -> Work:
    """Spreads the work of the programs that have rows over all programs, and takes the pairs to be spread evenly."""
    chosen, (depth,), size = min(sizes.rows, sizes.batches), sizes.depth, sizes.element_bytes
    tiles = sizes.rows if tile.m == 1 else chosen * blocks(blocks(sizes.rows, chosen), tile.m)
    share = tiles * blocks(sizes.columns[0], tile.n) / count(spec, sizes, tile)
    loaded = (min(tile.m, blocks(sizes.rows, chosen)) + tile.n * spec.stacks) * size
    flops = 2 * tile.m * tile.n * spec.stacks * depth * share
    step = loaded * tile.k * (slots(spec, sizes) if tile.m == 1 else 1)
    return Work(step, loaded * depth * share, flops, chosen * sizes.columns[0] * spec.stacks * depth * size)


def _with_dot(spec: ExpertsSpec, sizes: Sizes) -> list[Tile]:
    rows = power_of_two(sizes.rows) // sizes.batches  # of an average expert; a bucket's calls share their candidates
    if spec.dtype.itemsize == 4:
        is_short = rows <= 32 or sizes.rows <= FEW_PAIRS
        return [Tile(16, 32, 32, 3), Tile(16, 64, 32, 3)] if is_short else [Tile(64, 64, 16, 3, 8)]
    if rows <= 8 or sizes.rows <= FEW_PAIRS:
        return [Tile(16, 64 // spec.stacks, 128, 4), Tile(16, 32 // spec.stacks, 256, 4), Tile(32, 64, 128, 3)]
    if rows <= 64:
        m = min(2 * power_of_two(rows), 64)
        return [Tile(m, 64, 64, 4), Tile(m, 128 // spec.stacks, 128, 3, 8), Tile(16, 64 // spec.stacks, 128, 4)]
    n = 128 // spec.stacks
    return [Tile(128, n, 64, 3, 8), Tile(128, 2 * n, 64, 3, 8), Tile(64, n, 64, 4)]


def _gathering(spec: ExpertsSpec, sizes: Sizes, gpu: Hardware) -> list[Tile]:
    """Returns the tiles for one row, whose threads hold up to 128 weights each, in enough programs to fill the GPU."""
    (depth,), pairs = sizes.depth, slots(spec, sizes)
    least = max(_SECTOR_BYTES // sizes.element_bytes if sizes.transposed else 1, 1 + spec.interleaved)
    rows = blocks(power_of_two(sizes.rows), pairs)
    most = max(power_of_two(rows * sizes.columns[0] // (2 * gpu.multiprocessors) + 1) // 2, least)
    tiles = []
    for held, warps in ((128, 4), (64, 4), (128, 8)):
        # A thread also holds its part of the rows in fp32, for each operand of the prologue.
        threads, row = 32 * warps, 16 if spec.prologue else 32
        weights = threads * min(held, 256 // spec.dtype.itemsize) // (spec.stacks * pairs)
        k = snug_block(depth, max(min(weights // least, threads * row // pairs), 16))
        tiles.append(Tile(1, min(max(weights // k, least), most), k, 1, warps))
    return tiles
