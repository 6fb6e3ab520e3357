"""The matmul kernel for a single row, which cannot use tensor cores and is bound by reading its weights.

A program's weights go straight to registers, usually all in one step. Their loads come first, and all its other loads
follow the wait together, so that it meets the memory's latency once.
"""

import triton
import triton.language as tl

from fxfuse.codegen.dequantise.shared_skeleton import BITS, int8_in_fp32
from fxfuse.codegen.matmul.quantised_skeleton import load_steps, quantised_row
from fxfuse.codegen.matmul.shared_skeleton import (
    IN_FP8,
    as_factor,
    finish,
    in_depth,
    input_block,
    load_inputs,
    prologue_sums,
)
from fxfuse.codegen.sync_skeleton import wait_for_earlier_kernels


@triton.jit
def weight_rows(weights, columns, in_row, k, inside):
    """Loads one step of each weight, as [columns, depth]."""
    columns, in_row = tl.reshape(columns, (columns.shape[1], 1)), tl.reshape(in_row, (columns.shape[1], 1))
    steps = tl.arange(0, inside.shape[0])
    if not IN_FP8:  # a thread loads 8 elements of the row at once, and with more weights it would need another's
        steps = tl.max_contiguous(steps, min(inside.shape[0], 8))
    depths = k + steps[None, :].to(tl.int64)
    return [tl.load(w[0] + columns * w[1] + depths * w[2], in_row & inside[None, :], 0.0) for w in weights]


@triton.jit
def in_fp32(block):
    return int8_in_fp32(block) if block.dtype == tl.int8 else as_factor(block).to(tl.float32)


@triton.jit
def add_step(totals, x, blocks):
    added = ()
    for j in tl.static_range(len(blocks)):
        added += (totals[j] + tl.sum(in_fp32(blocks[j]) * x.to(tl.float32), 1),)
    return added


@triton.jit
def one_row(group, weights, chosen, norm, place, LOOP: tl.constexpr, GPU: tl.constexpr):
    rows, columns, _, in_row = place
    in_batch = tl.full((1, 1), 1, tl.int1)
    place = rows, columns, in_batch, in_row
    in_first = in_depth(0, group.inputs[0].depth, LOOP.block)
    if BITS:
        first = load_steps(weights[0], place, 0, group.inputs[0].depth, LOOP)
    else:
        first = weight_rows(weights[0], columns, in_row, 0, in_first)
    wait_for_earlier_kernels(GPU)
    loaded = load_inputs(group.branches, chosen, rows, columns, in_batch, in_row)
    sums = None
    if norm is not None and group.inputs[0].depth > LOOP.block:
        sums = prologue_sums(norm, rows, in_batch, group.inputs[0].depth, LOOP.sum_block)

    products, zero = (), tl.zeros((columns.shape[1],), tl.float32)
    for i in tl.static_range(len(group.inputs)):
        if BITS:
            steps = load_steps(weights[i], place, 0, group.inputs[i].depth, LOOP) if i else first
            totals = quantised_row(group.inputs[i], weights[i], steps, norm, sums, place, LOOP, GPU)
        else:
            x = group.inputs[i]
            if i == 0 or not group.summed:
                totals = [zero for _ in weights[i]]
            if i == 0:
                totals = add_step(totals, input_block(x, norm, sums, rows, in_batch, 0, in_first, LOOP), first)
            for k in range(0 if i else LOOP.block, x.depth, LOOP.block):
                inside = in_depth(k, x.depth, LOOP.block)
                blocks = weight_rows(weights[i], columns, in_row, k, inside)
                totals = add_step(totals, input_block(x, norm, sums, rows, in_batch, k, inside, LOOP), blocks)
        if i + 1 == len(group.inputs) or not group.summed:
            for j in tl.static_range(len(totals)):
                products += (totals[j][None, :],)
    finish(group.branches, chosen, products, loaded, place)
