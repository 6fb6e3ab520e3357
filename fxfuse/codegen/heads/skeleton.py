"""The heads kernel in Triton, and the addressing of [batch, heads, tokens, columns] tensors that attention shares."""

from typing import NamedTuple

import triton
import triton.language as tl

from fxfuse.codegen.sync_skeleton import start_next_kernel, wait_for_earlier_kernels

WIDTH = tl.constexpr(64)  # the head size


class Rows(NamedTuple):
    """A set of rows of a [batch, heads, tokens, columns] tensor. Each field is a scalar, or has one element per row."""

    batch: tl.tensor
    heads: tl.tensor
    tokens: tl.tensor
    inside: tl.tensor


@triton.jit
def at(tensor, rows):
    return tensor.pointer + (rows.batch * tensor.batch + rows.heads * tensor.head + rows.tokens * tensor.row)


@triton.jit
def within(index, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Returns `index < SIZE`, in a form that compiles to nothing if BLOCK divides SIZE."""
    return (index < SIZE) | (tl.constexpr(SIZE) % BLOCK == 0)


@triton.jit
def load_rows(tensor, rows, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)[None, :].to(tl.int64)
    return tl.load(at(tensor, rows) + columns * tensor.column, rows.inside & within(columns, SIZE, BLOCK), 0)


@triton.jit
def store_rows(tensor, rows, block, SIZE: tl.constexpr):
    columns = tl.arange(0, block.shape[1])[None, :].to(tl.int64)
    tl.store(at(tensor, rows) + columns * tensor.column, block, rows.inside & within(columns, SIZE, block.shape[1]))


@triton.jit
def cache_slots(positions, rows, KEYS):
    """Returns the rows at which these tokens are stored in a KV cache of KEYS slots."""
    slots = tl.load(positions.pointer + rows.tokens * positions.stride, rows.inside, 0)
    in_cache = (slots >= 0) & (slots < KEYS)
    tl.device_assert(in_cache, "a position lies outside the cache")
    return Rows(rows.batch, rows.heads, slots, rows.inside & in_cache)


@triton.jit
def head_formula(tensors, rows, BLOCK: tl.constexpr):
    """Generated. Returns the result for these rows, with zeros past the head's last column."""


@triton.jit
def stream_formula(STREAM: tl.constexpr, tensors, rows, BLOCK: tl.constexpr):
    """Generated. Returns what `head_formula` does, for stream number STREAM."""


@triton.jit
def rows_of(program, ROWS, TOKENS, HEADS, BLOCK_M: tl.constexpr):
    # Heads are innermost, as a projection leaves them, so that a token's heads share its rotary table.
    index = program.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    return Rows(index // HEADS // TOKENS, index % HEADS, index // HEADS % TOKENS, index < ROWS)


@triton.jit(do_not_specialize=["ROWS", "TOKENS"])
def heads(
    tensors, out, positions, KEYS, ROWS, TOKENS, HEADS, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GPU: tl.constexpr
):
    start_next_kernel(GPU)
    wait_for_earlier_kernels(GPU)
    rows = rows_of(tl.program_id(0), ROWS, TOKENS, HEADS, BLOCK_M)
    block = head_formula(tensors, rows, BLOCK_N)
    if positions is not None:
        rows = cache_slots(positions, rows, KEYS)
    store_rows(out, rows, block, WIDTH)


@triton.jit
def joined_heads(streams, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GPU: tl.constexpr):
    start_next_kernel(GPU)
    wait_for_earlier_kernels(GPU)
    program = tl.program_id(0)
    for i in tl.static_range(len(streams)):
        count = tl.cast((streams[i].rows + BLOCK_M - 1) // BLOCK_M, tl.int32)
        if (program >= 0) & (program < count):
            rows = rows_of(program, streams[i].rows, streams[i].tokens, streams[i].heads, BLOCK_M)
            store_rows(streams[i].out, rows, stream_formula(i, streams[i].tensors, rows, BLOCK_N), WIDTH)
        program -= count
