"""Reads one step of a quantised weight, as [rows, columns]. A weight is a tuple from `with_int64_strides`.

A run is `RUN` adjacent weights of a row. One thread loads it whole, and it has one scale and one shift.
"""

import triton
import triton.language as tl

BITS = tl.constexpr(0)  # 0 if the kernel's weights have no scales inside its loop
SIGNED = tl.constexpr(False)
HIGH_FIRST = tl.constexpr(False)
HAS_TABLE = tl.constexpr(False)
HAS_SHIFT = tl.constexpr(False)


@triton.jit
def table_entry(code):
    """Generated. Returns the entry that the four lowest bits of `code` select."""


@triton.jit
def load_scales(scales, rows, columns, inside, K: tl.constexpr):
    """Generated. Loads the elements of the blocks in which the weights at `rows` and `columns` lie."""


@triton.jit
def scale_and_shift(scales, loaded, ROWS: tl.constexpr):
    """Generated. Evaluates both formulas on what `load_scales` gave, as [ROWS, runs]."""


@triton.jit
def with_int64_strides(w):
    scales = [(each.pointer, tl.cast(each.row, tl.int64), tl.cast(each.column, tl.int64)) for each in w.scales]
    return w.pointer, tl.cast(w.row, tl.int64), scales


@triton.jit
def in_a_line(block):
    return tl.reshape(block, (block.shape[0] * block.shape[1],))


@triton.jit
def load_step(w, rows, in_rows, k, K: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr):
    """Returns the codes and the scales of the step that starts at `k`. Eight 4-bit codes stay in one register."""
    EACH: tl.constexpr = 8 if BITS == 4 else 1
    starts, places = w[0] + rows * w[1], k // EACH + tl.arange(0, BLOCK // EACH)[None, :]
    if BITS == 4:
        starts = starts.to(tl.pointer_type(tl.int32))
    codes = tl.load(starts + places, in_rows & ((places < K // EACH) | (K % BLOCK == 0)), 0.0)
    firsts = k + RUN * tl.arange(0, BLOCK // RUN)[None, :]
    # Along one axis, the scales reach the threads that hold their runs. With two, Triton 3.6 gives a thread a column.
    rows, firsts = tl.broadcast(rows, firsts)
    inside = in_rows & ((firsts < K) | (K % BLOCK == 0))
    return codes, load_scales(w[2], in_a_line(rows), in_a_line(firsts), in_a_line(inside), K)


@triton.jit
def int8_in_fp32(block):
    """The GPU's own conversion is slower than its memory, so this goes through 1.5 * 2^23."""
    return (block.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def half_byte(words, COLUMN: tl.constexpr, GPU: tl.constexpr):
    """Returns the value of each word's code number COLUMN."""
    PLACE: tl.constexpr = 4 * (COLUMN ^ 1 if HIGH_FIRST else COLUMN)
    if not HAS_TABLE:
        # The code's bits stay where they are, in a float whose exponent makes the lowest of them count 1.
        BIT: tl.constexpr = PLACE % 16
        ZERO: tl.constexpr = 8 if SIGNED else 0
        kept, flipped = tl.full((), 15 << BIT, tl.int32), tl.full((), (150 - BIT) << 23 | ZERO << BIT, tl.int32)
        half = words if PLACE < 16 else words >> 16
        if GPU > 0:  # one instruction, where the compiler would make two
            bits = tl.inline_asm_elementwise(
                "lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r", [half, kept, flipped], tl.int32, True, 1
            )
        else:
            bits = (half & kept) ^ flipped
        return bits.to(tl.float32, bitcast=True) - ((1 << (23 - BIT)) + ZERO)
    elif GPU > 0:
        # Each thread of a warp holds one entry, and a shuffle reads the thread that the index's five lowest bits name.
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        shuffle: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        return tl.inline_asm_elementwise(shuffle, "=f,f,r", [table_entry(lane), words >> PLACE], tl.float32, True, 1)
    else:
        return table_entry(words >> PLACE)


@triton.jit
def values_of(codes, RUN: tl.constexpr, GPU: tl.constexpr):
    """Returns the values in fp32, as [rows, runs, RUN]."""
    if BITS == 4:
        # Each join adds the lowest bit of the column, and keeps its two sides in one thread.
        even = tl.join(
            tl.join(half_byte(codes, 0, GPU), half_byte(codes, 4, GPU)),
            tl.join(half_byte(codes, 2, GPU), half_byte(codes, 6, GPU)),
        )
        odd = tl.join(
            tl.join(half_byte(codes, 1, GPU), half_byte(codes, 5, GPU)),
            tl.join(half_byte(codes, 3, GPU), half_byte(codes, 7, GPU)),
        )
        return tl.reshape(tl.join(even, odd), (codes.shape[0], codes.shape[1] * 8 // RUN, RUN))
    else:
        values = int8_in_fp32(codes) if codes.dtype == tl.int8 else codes.to(tl.float32)
        return tl.reshape(values, (codes.shape[0], codes.shape[1] // RUN, RUN))


@triton.jit
def dequantised(w, step, RUN: tl.constexpr, GPU: tl.constexpr):
    scale, shift = scale_and_shift(w[2], step[1], step[0].shape[0])
    block = values_of(step[0], RUN, GPU) * scale[:, :, None]
    if HAS_SHIFT:
        block += shift[:, :, None]
    return tl.reshape(block, (block.shape[0], block.shape[1] * RUN))
