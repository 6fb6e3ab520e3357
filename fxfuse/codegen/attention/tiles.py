"""The candidate tile sizes for an attention and its backward pass."""

from __future__ import annotations

from dataclasses import replace

from fxfuse.codegen.attention.spec import AttentionSpec
from fxfuse.codegen.tiles import WAVE, Hardware, Sizes, Tile, Work, blocks, dot_size, fitting, power_of_two

DECODE_PAIRS = 32  # up to this many (query, head) pairs, attention is bound by reading K and V
_MAX_SPLITS, _LEAST_KEYS = 64, 128


def for_gpu(spec: AttentionSpec, sizes: Sizes, gpu: Hardware) -> list[Tile]:
    def shared_estimate(tile: Tile) -> int:
        """Estimates shared memory as one buffer per stage for each loaded block. Only compiling gives the true size."""
        masks = sum(tile.m * tile.n * operand.dtype.itemsize for operand in spec.operands)
        factors = tile.m * (tile.k + tile.n) + tile.stages * tile.n * (tile.k + dot_size(sizes.depth[1]))
        return factors * sizes.element_bytes + tile.stages * masks

    tiles = [replace(tile, splits=1) if spec.statistics else tile for tile in _forward(spec, sizes)]
    return fitting(tiles, shared_estimate, gpu)


def backward_for_gpu(spec: AttentionSpec, sizes: Sizes, gpu: Hardware) -> list[Tile]:
    def shared_estimate(tile: Tile) -> int:
        return (tile.m + (tile.stages + 1) * tile.n) * sum(map(dot_size, sizes.depth)) * sizes.element_bytes

    return fitting(_backward(spec, sizes, gpu), shared_estimate, gpu)


def work(sizes: Sizes, tile: Tile) -> Work:
    elements = power_of_two(sizes.columns[0]) * sum(sizes.depth)  # in one head's keys and values
    share, size = elements / tile.splits, sizes.element_bytes
    return Work(tile.n * sum(sizes.depth) * size, share * size, 2 * tile.m * share, sizes.batches * elements * size)


def least_steps(sizes: Sizes, tile: Tile) -> int:
    """Returns the steps that a split takes if its row has that many left.

    Splits of equal length balance a ragged batch, since a short row then uses fewer of them. But a cache that needs the
    most splits may be nearly empty, so there each row divides its own keys.
    """
    keys = _LEAST_KEYS if tile.splits == _MAX_SPLITS else power_of_two(sizes.columns[0]) // tile.splits
    return max(blocks(keys, tile.n), 1)


def for_interpreter(spec: AttentionSpec, sizes: Sizes) -> Tile:
    m, n = (min(dot_size(size), 256) for size in (sizes.rows, sizes.columns[0]))
    return Tile(m, n, dot_size(sizes.depth[0]), splits=1 if spec.statistics else min(_splits(sizes), 2))


def _forward(spec: AttentionSpec, sizes: Sizes) -> list[Tile]:
    head = dot_size(max(sizes.depth))
    if 4 in (spec.dtype.itemsize, spec.key_dtype.itemsize):
        tiles = [Tile(32, 32 if head <= 64 else 16, 0, 2, 8), Tile(32, 32, 0, 2), Tile(64, 32, 0, 2, 8)]
    elif head > 256:  # with more rows, a pipelined loop spills
        tiles = [Tile(16, 32, 0, 2, 8), Tile(32, 32, 0, 1, 8), Tile(16, 16, 0, 3, 8), Tile(64, 16, 0, 2, 8)]
    elif sizes.rows <= DECODE_PAIRS:
        # A loop has one buffer fewer than its stages.
        default = Tile(32, 64, 0, 4) if head <= 64 else Tile(32, 32, 0, 4 if head <= 128 else 3, 8)
        tiles = [default, Tile(32, 64, 0, 3), Tile(32, 32, 0, 3)]
    elif head <= 64:
        # If the key count is no multiple of 16, a mask is loaded element by element, each address in a register.
        n = 64 if not spec.operands else 16 if sizes.columns[0] % 16 else 32
        tiles = [Tile(64, n, 0, 3), Tile(64, 64, 0, 3), Tile(128, 64, 0, 3, 8), Tile(128, 128, 0, 3, 8)]
    elif head <= 128:
        tiles = [Tile(128, 32, 0, 3, 8), Tile(128, 64, 0, 3, 8), Tile(64, 64, 0, 3), Tile(64, 32, 0, 2)]
    else:
        tiles = [Tile(32, 32, 0, 2, 8), Tile(64, 32, 0, 3), Tile(64, 32, 0, 2, 8), Tile(128, 32, 0, 2, 8)]
    # Only a kernel with fp32 keys steps through the head. The others hold all of it.
    rows, k = dot_size(sizes.rows), 16 if spec.key_dtype.itemsize == 4 else dot_size(sizes.depth[0])
    tiles = [replace(t, m=min(t.m, rows), k=k, splits=_splits(sizes)) for t in tiles]
    splits = [max(tiles[0].splits // divisor, 1) for divisor in (2, 4, _MAX_SPLITS)]
    smallest = Tile(rows if sizes.rows <= DECODE_PAIRS else 16, 16, k, warps=4 if head <= 256 else 8)
    return [*tiles, *(replace(tiles[0], splits=count) for count in splits), smallest]


def _backward(spec: AttentionSpec, sizes: Sizes, gpu: Hardware) -> list[Tile]:
    """Returns tiles in which a program owns `m` keys and loops over queries in steps of `n`, or the reverse."""
    head = dot_size(max(sizes.depth))
    n = 16 if any(operand.rows and operand.columns for operand in spec.operands) else 32  # a dense mask takes registers
    if 4 in (spec.dtype.itemsize, spec.key_dtype.itemsize):
        tiles = [Tile(32 if head <= 64 else 16, 16, 0, 1, 8), Tile(32, 32, 0, 1, 8)]
    elif head <= 64:
        tiles = [Tile(64, n, 0, 3), Tile(64, 64, 0, 3), Tile(128, 32, 0, 3, 8), Tile(128, 64, 0, 3, 8)]
        if gpu.capability in (86, 89, 120):  # there the first spills under a padding mask
            tiles.insert(0, Tile(64, 16, 0, 2) if gpu.capability == 120 else Tile(128, n, 0, 3, 8))
    elif head <= 128:
        tiles = [Tile(64, n, 0, 2, 8), Tile(128, 32, 0, 3, 8), Tile(64, 32, 0, 3), Tile(64, 64, 0, 2, 8)]
    elif head <= 256:
        tiles = [Tile(32, 16, 0, 2, 8), Tile(32, 32, 0, 2, 8), Tile(64, 32, 0, 2, 8)]
    else:
        tiles = [Tile(16, 16, 0, 2, 8), Tile(32, 16, 0, 2, 8)]
    return [*tiles, Tile(16, 16, warps=4 if head <= 256 else 8)]


def _splits(sizes: Sizes) -> int:
    """Returns enough splits for several waves of programs, or 1 if the cache is too short to repay the merge."""
    keys = power_of_two(sizes.columns[0])
    if sizes.rows > DECODE_PAIRS or keys <= 2 * _LEAST_KEYS:
        return 1
    return max(min(4 * WAVE // power_of_two(sizes.batches), keys // _LEAST_KEYS, _MAX_SPLITS), 1)
