"""The indexer's kernel in Triton. A program keeps BLOCK_N keys, and takes the heads of BLOCK_M queries in turn."""

import triton
import triton.language as tl

from fxfuse.codegen.sync_skeleton import start_next_kernel, wait_for_earlier_kernels

DTYPE = tl.constexpr(tl.float32)


@triton.jit
def score(v0):
    """Generated. Returns what a head contributes, before its weight, given its product with the key."""


@triton.jit(do_not_specialize=["QUERIES"])
def indexer(
    q,
    k,
    weights,
    output,
    QUERIES,
    KEYS,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GPU: tl.constexpr,
):
    start_next_kernel(GPU)
    wait_for_earlier_kernels(GPU)
    program, across, down = tl.program_id(0).to(tl.int64), tl.cdiv(KEYS, BLOCK_N), tl.cdiv(QUERIES, BLOCK_M)
    batch, first = program // across // down, program // across % down * BLOCK_M
    keys = program % across * BLOCK_N + tl.arange(0, BLOCK_N)
    heads, depth = tl.arange(0, BLOCK_H).to(tl.int64), tl.arange(0, BLOCK_D).to(tl.int64)
    k_pointers = k.pointer + batch * k.batch + keys[:, None] * k.column + depth[None, :] * k.row
    k_block = tl.load(k_pointers, (keys < KEYS)[:, None] & (depth < SIZE)[None, :], 0.0).to(DTYPE)
    for query in range(first, tl.minimum(first + BLOCK_M, QUERIES)):
        q_pointers = q.pointer + batch * q.batch + query * q.head + heads[None, :] * q.row + depth[:, None] * q.column
        q_block = tl.load(q_pointers, (heads < HEADS)[None, :] & (depth < SIZE)[:, None], 0.0).to(DTYPE)
        weight_pointers = weights.pointer + batch * weights.batch + query * weights.head + heads * weights.column
        terms = score(tl.dot(k_block, q_block, input_precision=PRECISION))
        terms *= tl.load(weight_pointers, heads < HEADS, 0.0).to(tl.float32)[None, :]
        total = tl.sum(tl.where((heads < HEADS)[None, :], terms, 0.0), 1)
        tl.store(output + (batch * QUERIES + query) * KEYS + keys, total, keys < KEYS)
