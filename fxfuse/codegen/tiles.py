"""The tiles that a kernel may run with. The first that fits is the default; the tuner times the others."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fxfuse.ir.specs import FP8, AttentionGradSpec, AttentionSpec, HeadsSpec, KernelSpec, MatmulSpec, MergeSpec, RowSpec

_MAX_BLOCK = 1 << 20  # Triton's limit on the elements of one block
_BLOCK_REGISTERS, _THREAD_REGISTERS = 65_536, 255
_WAVE = 256  # programs that keep a large GPU busy: two for each of about 128 multiprocessors
DECODE_ROWS = 16  # of a matmul that does little but stream its weights
DECODE_PAIRS = 32  # of a query and a head, in an attention that does little but stream K and V


@dataclass(frozen=True)
class Tile:
    """Rows and columns of one program's block (queries and keys in attention), and its step in depth."""

    m: int
    n: int
    k: int = 0
    stages: int = 1
    warps: int = 4
    registers: int = 0  # that a thread may use; with 0 the assembler decides
    splits: int = 1  # programs that share an attention's keys, a power of two

    def __str__(self) -> str:
        block = "x".join(str(size) for size in (self.m, self.n, self.k) if size)
        text = "/".join(str(part) for part in (block, self.stages, self.warps, self.registers) if part)
        return text if self.splits == 1 else f"{text} in {self.splits} splits"


@dataclass(frozen=True)
class Sizes:
    """The sizes of one call that tiles depend on."""

    rows: int  # in attention, queries times the heads of a group
    columns: tuple[int, ...]  # one for each branch; in attention, the keys
    depth: tuple[int, ...] = ()  # one for each input; in attention, the two head sizes
    batches: int = 1  # in attention, batch size times key heads
    element_bytes: int = 4  # of the widest factor as it lies in memory
    transposed: bool = False  # a matmul's weights lie in memory as [in, out]


def power_of_two(size: int) -> int:
    """The smallest that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def dot_size(size: int) -> int:
    """`tl.dot` takes no axis under 16."""
    return max(power_of_two(size), 16)


def gpu_tiles(spec: KernelSpec, sizes: Sizes, shared_bytes: int) -> list[Tile]:
    """The candidates for a GPU that gives a block `shared_bytes` of shared memory."""
    if isinstance(spec, MergeSpec):
        return [Tile(sizes.rows, power_of_two(sizes.columns[0]))]
    if isinstance(spec, RowSpec | HeadsSpec):
        return _row_tiles(spec, sizes)
    if isinstance(spec, MatmulSpec):
        tiles = _matmul_tiles(spec, sizes)
    elif isinstance(spec, AttentionGradSpec):
        tiles = _attention_grad_tiles(spec, sizes)
    else:
        tiles = [replace(tile, splits=1) if spec.statistics else tile for tile in _attention_tiles(spec, sizes)]
    tiles = list(dict.fromkeys(tiles))
    first, *others = [tile for tile in tiles if _shared_estimate(spec, sizes, tile) <= shared_bytes] or tiles[-1:]
    # Left to itself, ptxas spills a few registers to fit one more block on a multiprocessor. The default may not
    # spill, but with 8 warps that trade can pay, so the tuner gets to time it.
    default = replace(first, registers=min(_BLOCK_REGISTERS // (32 * first.warps), _THREAD_REGISTERS))
    return [default, first, *others] if first.warps >= 8 else [default, *others]


def interpreter_tile(spec: KernelSpec, sizes: Sizes) -> Tile:
    """The interpreter pays for each block and for each element of padding, so its blocks are large and snug."""
    if isinstance(spec, RowSpec | HeadsSpec | MergeSpec):
        n = power_of_two(sizes.columns[0]) if _needs_whole_rows(spec) else _snug(sizes.columns[0], 1024)
        return Tile(min(power_of_two(sizes.rows), _MAX_BLOCK // n), n)
    if isinstance(spec, MatmulSpec):
        k = max(_snug(max(sizes.depth), 1024), _least_depth(spec))
        return Tile(min(dot_size(sizes.rows), 256), _snug(max(sizes.columns), 1024), k)
    m, n = (min(dot_size(size), 256) for size in (sizes.rows, sizes.columns[0]))
    if isinstance(spec, AttentionGradSpec):
        return Tile(max(m, n), max(m, n))
    return Tile(m, n, dot_size(sizes.depth[0]), splits=1 if spec.statistics else min(_splits(sizes, n), 2))


def _snug(size: int, largest: int) -> int:
    """The largest block that pads `size` by no more than a quarter, or one block for a small size."""
    block = min(dot_size(size), largest)
    while block > 128 and -size % block > size // 4:
        block //= 2
    return block


def _needs_whole_rows(spec: RowSpec | HeadsSpec | MergeSpec) -> bool:
    return not isinstance(spec, RowSpec) or spec.reduces


def _row_tiles(spec: RowSpec | HeadsSpec, sizes: Sizes) -> list[Tile]:
    n = power_of_two(sizes.columns[0]) if _needs_whole_rows(spec) else min(power_of_two(sizes.columns[0]), 1024)
    m = min(max(1024 // n, 1), power_of_two(sizes.rows))
    warps = 32 if n >= 16_384 else 16 if n >= 8192 else 8 if n >= 2048 else 4
    return [Tile(m, n, warps=count) for count in (warps, warps // 2, warps * 2) if count <= 32]


def _matmul_tiles(spec: MatmulSpec, sizes: Sizes) -> list[Tile]:
    if spec.dtype.itemsize == 4:
        # Without TF32 the product runs on scalar units, and its factors take registers too.
        few = [Tile(16, 32, 32, 3), Tile(16, 64, 32, 3), Tile(16, 16, 64, 3)]
        tiles = few if sizes.rows <= 32 else [Tile(64, 64, 16, 3, 8), Tile(128, 64, 16, 3, 8), Tile(64, 64, 32, 3)]
    elif sizes.rows <= DECODE_ROWS:
        narrow, wide = [Tile(16, 16, 256, 4, 2)], [Tile(16, 32, 128, 4), Tile(16, 32, 256, 5), Tile(16, 64, 128, 5)]
        tiles = [*narrow, *wide] if sum(sizes.columns) < 16 * _WAVE else [*wide, *narrow]
    elif sizes.rows <= 128:
        m = min(power_of_two(sizes.rows), 64)
        tiles = [Tile(m, 64, 64, 4), Tile(m, 64, 128, 5), Tile(m, 32, 128, 4), Tile(m, 128, 64, 3)]
    else:
        narrow = [Tile(128, 64, 64, 3, 8), Tile(64, 64, 64, 4), Tile(128, 64, 32, 3, 8)]
        wide = [Tile(128, 128, 64, 3, 8), Tile(128, 128, 64, 5, 8)]
        tiles = [*narrow, *wide] if _accumulators(spec) > 1 else [*wide, Tile(128, 256, 64, 3, 8), *narrow]
    if sizes.rows == 1:
        tiles = [*_one_row_tiles(spec, sizes), *tiles[:2]]
    if spec.dtype in FP8:  # the same bytes in each step
        tiles = [tile if tile.m == 1 else replace(tile, k=2 * tile.k) for tile in tiles]
    depth = max(dot_size(max(sizes.depth)), _least_depth(spec))
    return [Tile(t.m, t.n, min(t.k, depth), t.stages, t.warps) for t in (*tiles, Tile(16, 32, 32, 2))]


def _least_depth(spec: MatmulSpec) -> int:
    return 32 if spec.dtype in FP8 else 16


def _one_row_tiles(spec: MatmulSpec, sizes: Sizes) -> list[Tile]:
    """Memory runs at full speed only with megabytes of loads under way, so narrow weights get more threads a column.

    Each thread loads 64 bytes a step, and keeps a sum for each element of them.
    """
    is_narrow = sum(sizes.columns) < 16 * _WAVE
    if sizes.transposed:  # where 16 columns fill a 32-byte sector
        narrow, wide = [(16, 1, 16), (8, 1, 8)], [(16, 1, 8), (32, 1, 4), (16, 3, 4)]
    else:  # each program repeats the prologue, so that wants fewer of them
        narrow, wide = [(2, 1, 4), (4, 1, 4)], [(8, 1, 4), (16, 1, 8), (8, 3, 4)]
        is_narrow &= spec.prologue is None
    per_warp = 32 * 64 // sizes.element_bytes // _accumulators(spec)
    shapes = [*narrow, *wide] if is_narrow else [*wide, *narrow]
    return [Tile(1, n, per_warp * warps // n, stages, warps) for n, stages, warps in shapes]


def _attention_tiles(spec: AttentionSpec, sizes: Sizes) -> list[Tile]:
    head = dot_size(max(sizes.depth))
    if 4 in (spec.dtype.itemsize, spec.key_dtype.itemsize):
        tiles = [Tile(32, 32 if head <= 64 else 16, 0, 2, 8), Tile(32, 32, 0, 2), Tile(64, 32, 0, 2, 8)]
    elif sizes.rows <= DECODE_PAIRS:
        default = Tile(32, 64, 0, 2) if head <= 64 else Tile(32, 32, 0, 2, 8)
        tiles = [default, Tile(32, 64, 0, 2), Tile(32, 128, 0, 2), Tile(32, 32, 0, 3)]
    elif head <= 64:
        # Unless 16 divides its rows, a mask is read element by element, with an address in registers for each.
        n = 64 if not spec.operands else 16 if sizes.columns[0] % 16 else 32
        tiles = [Tile(64, n, 0, 3), Tile(64, 64, 0, 3), Tile(128, 64, 0, 3, 8), Tile(128, 128, 0, 3, 8)]
    elif head <= 128:
        tiles = [Tile(128, 32, 0, 3, 8), Tile(128, 64, 0, 3, 8), Tile(64, 64, 0, 3), Tile(64, 32, 0, 2)]
    else:
        tiles = [Tile(32, 32, 0, 2, 8), Tile(64, 32, 0, 3), Tile(64, 32, 0, 2, 8), Tile(128, 32, 0, 2, 8)]
    # Only a kernel with fp32 keys steps through the head. The others hold all of it.
    rows, k = dot_size(sizes.rows), 16 if spec.key_dtype.itemsize == 4 else dot_size(sizes.depth[0])
    tiles = [replace(t, m=min(t.m, rows), k=k, splits=_splits(sizes, t.n)) for t in tiles]
    splits = [] if sizes.rows > DECODE_PAIRS else [1, max(tiles[0].splits // 2, 1), _splits(sizes, tiles[0].n, waves=4)]
    smallest = Tile(rows if sizes.rows <= DECODE_PAIRS else 16, 16, k)
    return [*tiles, *(replace(tiles[0], splits=count) for count in splits), smallest]


def _attention_grad_tiles(spec: AttentionGradSpec, sizes: Sizes) -> list[Tile]:
    """A program keeps `m` keys and walks over the queries in steps of `n`, or the other way round."""
    head, forward = dot_size(max(sizes.depth)), spec.forward
    if 4 in (forward.dtype.itemsize, forward.key_dtype.itemsize):
        tiles = [Tile(32 if head <= 64 else 16, 16, 0, 1, 8), Tile(32, 32, 0, 1, 8)]
    elif head <= 64:
        n = 16 if any(operand.rows and operand.columns for operand in forward.operands) else 32
        tiles = [Tile(64, n, 0, 3), Tile(64, 64, 0, 3), Tile(128, 32, 0, 3, 8), Tile(128, 64, 0, 3, 8)]
    elif head <= 128:
        tiles = [Tile(64, 32, 0, 2, 8), Tile(128, 32, 0, 3, 8), Tile(64, 32, 0, 3), Tile(64, 64, 0, 2, 8)]
    else:
        tiles = [Tile(32, 16, 0, 2, 8), Tile(32, 32, 0, 2, 8), Tile(64, 32, 0, 2, 8)]
    return [*tiles, Tile(16, 16)]


def _splits(sizes: Sizes, keys_per_tile: int, waves: int = 1) -> int:
    """Enough to fill the GPU, but none for a cache so short that the merge would cost more than it saves."""
    keys = power_of_two(sizes.columns[0])
    if sizes.rows > DECODE_PAIRS or keys <= 256:
        return 1
    return max(min(waves * _WAVE // power_of_two(sizes.batches), keys // keys_per_tile, 64), 1)


def _accumulators(spec: MatmulSpec) -> int:
    return max(branch.accumulators for branch in spec.branches)


def _shared_estimate(spec: MatmulSpec | AttentionSpec | AttentionGradSpec, sizes: Sizes, tile: Tile) -> int:
    """A buffer for each stage of each tile that the loop loads. The compiler has the last word."""
    if isinstance(spec, MatmulSpec):
        return tile.stages * tile.k * (tile.m + tile.n * _accumulators(spec)) * sizes.element_bytes
    if isinstance(spec, AttentionGradSpec):
        return (tile.m + (tile.stages + 1) * tile.n) * sum(map(dot_size, sizes.depth)) * sizes.element_bytes
    head, value = tile.k, dot_size(sizes.depth[1])
    masks = sum(tile.m * tile.n * operand.dtype.itemsize for operand in spec.operands)
    factors = tile.m * (head + tile.n) + tile.stages * tile.n * (head + value)
    return factors * sizes.element_bytes + tile.stages * masks
