"""Tiles, the sizes that they depend on, and the rules for them that all kinds of kernel share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

WAVE = 256  # programs that keep a large GPU busy: two for each of about 128 multiprocessors
_MAX_BLOCK = 1 << 20  # Triton's limit on the elements of one block


class Hardware(NamedTuple):
    """What the candidate tiles depend on."""

    capability: int  # such as 90 for sm_90, or 0 on ROCm
    multiprocessors: int
    shared_bytes: int  # that one block may use


@dataclass(frozen=True)
class Tile:
    """A launch configuration: a program's block of `m` rows and `n` columns (queries and keys), and its K step."""

    m: int
    n: int
    k: int = 0
    stages: int = 1
    warps: int = 4
    splits: int = 1  # how many programs share a product's depth or an attention's keys
    persistent: int = 0  # if set, so many programs loop over all tiles, and load them with TMA

    def __str__(self) -> str:
        block = "x".join(str(size) for size in (self.m, self.n, self.k) if size)
        text = f"{block}/{self.stages}/{self.warps}"
        if self.persistent:
            return f"{text} with TMA"
        return text if self.splits == 1 else f"{text} in {self.splits} splits"


@dataclass(frozen=True)
class Sizes:
    """The sizes of one call that tiles depend on."""

    rows: int  # in attention, queries times the heads of a group
    columns: tuple[int, ...]  # one for each branch; in attention, the keys
    depth: tuple[int, ...] = ()  # one for each input; in attention, the two head sizes
    batches: int = 1  # in attention, batch size times key heads
    element_bytes: int = 4  # the element size of the widest factor in memory
    transposed: bool = False  # a matmul's weights lie in memory as [in, out]
    x_transposed: bool = False  # and its input as [in, rows]
    suits_tma: bool = False  # a matmul's factors have the dtype, the strides and the alignment that TMA needs
    choices: int = 1  # the number of experts that each token has


class Work(NamedTuple):
    step: float  # the bytes that one program loads in one step of its loop
    loaded: float  # and in all steps
    flops: float  # of one program
    distinct: float  # the bytes that the whole call reads, each counted once


class Bucket(NamedTuple):
    """The key of the calls that share one tuned schedule. It is stored on disk, so it holds only numbers and text."""

    batches: int
    rows: int
    columns: tuple[int, ...]
    depth: tuple[int, ...]
    unit_strides: tuple[bool, ...]  # whether each tensor's last axis has stride 1
    element_bytes: int
    precision: str | None
    packed: tuple[int, ...]

    def __str__(self) -> str:
        """Returns text such as `16 x 2048+512+512 x 2048`: any batches, then rows, columns and depth."""
        batches = (self.batches,) if self.batches > 1 else ()
        axes = (batches, (self.rows,), self.columns, self.depth)
        return " x ".join("+".join(map(str, sizes)) for sizes in axes if sizes) + (", packed" if self.packed else "")


def power_of_two(size: int) -> int:
    """Returns the smallest power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def dot_size(size: int) -> int:
    """Returns the block size that covers `size`: a power of two, and at least the 16 that `tl.dot` requires."""
    return max(power_of_two(size), 16)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def snug_block(size: int, largest: int) -> int:
    """Returns the largest block that pads `size` by no more than a quarter, or one block for a small size."""
    block = min(dot_size(size), largest)
    while block > 128 and -size % block > size // 4:
        block //= 2
    return block


def row_tiles(rows: int, n: int) -> list[Tile]:
    """Returns the candidate tiles with `n` columns for a kernel that has no `tl.dot`."""
    m = min(max(1024 // n, 1), power_of_two(rows))
    warps = 32 if n >= 16_384 else 16 if n >= 8192 else 8 if n >= 2048 else 4
    return [Tile(m, n, warps=count) for count in (warps, warps // 2, warps * 2) if count <= 32]


def tallest_tile(rows: int, n: int) -> Tile:
    return Tile(min(power_of_two(rows), _MAX_BLOCK // n), n)


def fitting(tiles: Iterable[Tile], shared_estimate: Callable[[Tile], int], gpu: Hardware) -> list[Tile]:
    """Returns the tiles that are estimated to fit in shared memory, or the last tile if none does."""
    tiles = list(dict.fromkeys(tiles))
    return [tile for tile in tiles if shared_estimate(tile) <= gpu.shared_bytes] or tiles[-1:]
