"""The convolution's kernel in Triton. Each tensor has strides of its own, so none is transposed or padded first."""

import triton
import triton.language as tl

from fxfuse.codegen.sync_skeleton import start_next_kernel, wait_for_earlier_kernels

FIRST = tl.constexpr(0)
STEP = tl.constexpr(1)
TAPS = tl.constexpr(1)


@triton.jit
def at(tensor, batch, tokens, channels):
    return tensor.pointer + batch * tensor.head + tokens * tensor.row + channels * tensor.column


@triton.jit
def epilogue(total, operands, outputs, batch, tokens, channels, inside):
    """Generated. Adds any bias to `total`, and stores the results."""


@triton.jit
def convolution(
    x,
    terms,
    operands,
    outputs,
    LENGTH,
    TOKENS,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GPU: tl.constexpr,
):
    start_next_kernel(GPU)
    wait_for_earlier_kernels(GPU)
    program, across, down = tl.program_id(0).to(tl.int64), tl.cdiv(CHANNELS, BLOCK_N), tl.cdiv(TOKENS, BLOCK_M)
    batch = program // across // down
    tokens = program // across % down * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    channels = program % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    in_row = channels < CHANNELS
    inside = (tokens < TOKENS) & in_row
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for tap in tl.static_range(TAPS):
        weight = tl.zeros((1, BLOCK_N), tl.float32)
        for i in tl.static_range(len(terms)):
            term = terms[i]
            address = term.pointer + channels // GROUP * term.group + channels % GROUP * term.channel + tap * term.tap
            if len(term) > 4:
                weight = weight + tl.load(address + batch * term.batch + tokens * term.token, inside, 0).to(tl.float32)
            else:
                weight = weight + tl.load(address, in_row, 0).to(tl.float32)
        read = tokens + (FIRST + tap * STEP)
        total += weight * tl.load(at(x, batch, read, channels), inside & (read >= 0) & (read < LENGTH), 0).to(
            tl.float32
        )
    epilogue(total, operands, outputs, batch, tokens, channels, inside)
