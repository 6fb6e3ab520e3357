"""The matmul kernel's loops over quantised weights, whose codes `dequantise/shared_skeleton.py` reads."""

import triton
import triton.language as tl

from fxfuse.codegen.dequantise.shared_skeleton import HAS_SHIFT, dequantised, load_step, scale_and_shift, values_of
from fxfuse.codegen.matmul.shared_skeleton import dot, in_depth, input_at, input_block


@triton.jit
def load_steps(weights, place, k, K: tl.constexpr, LOOP: tl.constexpr):
    width: tl.constexpr = place[1].shape[1]
    rows, in_rows = tl.reshape(place[1], (width, 1)), tl.reshape(place[3], (width, 1))
    steps = ()
    for j in tl.static_range(len(weights)):
        steps += (load_step(weights[j], rows, in_rows, k, K, LOOP.block, LOOP.run),)
    return steps


@triton.jit
def add_dots(x, weights, steps, accs, LOOP: tl.constexpr, GPU: tl.constexpr):
    added = ()
    for j in tl.static_range(len(weights)):
        added += (dot(x, dequantised(weights[j], steps[j], LOOP.run, GPU).to(x.dtype).T, accs[j], LOOP),)
    return added


@triton.jit
def multiply_quantised(x, weights, accs, norm, sums, begin, end, place, LOOP: tl.constexpr, GPU: tl.constexpr):
    """Returns `acc + x[:, begin:end] @ weight[:, begin:end].T` for each of the weights and its `acc`."""
    for k in range(begin, end, LOOP.block):
        block = input_block(x, norm, sums, place[0], place[2], k, in_depth(k, x.depth, LOOP.block), LOOP)
        accs = add_dots(block, weights, load_steps(weights, place, k, x.depth, LOOP), accs, LOOP, GPU)
    return accs


@triton.jit
def unstacked(block):
    """Returns the slices along the last of three axes, which must lie inside each thread."""
    if block.shape[2] == 1:
        return (tl.reshape(block, (block.shape[0], block.shape[1])),)
    else:
        even, odd = tl.split(tl.reshape(block, (block.shape[0], block.shape[1], block.shape[2] // 2, 2)))
        evens, odds, slices = unstacked(even), unstacked(odd), ()
        for i in tl.static_range(len(evens)):
            slices += (evens[i], odds[i])
        return slices


@triton.jit
def input_runs(x, norm, sums, place, k, LOOP: tl.constexpr):
    """Returns a step of the row as [1, runs, run], with each run in the thread that holds that run of the weights.

    Triton gives each thread 16 bytes in turn, so the columns are loaded in an order that undoes that. Otherwise it
    would move the weights to the row's threads, through shared memory.
    """
    RUNS: tl.constexpr = LOOP.block // LOOP.run
    PART: tl.constexpr = min(LOOP.run, 128 // x.pointer.dtype.element_ty.primitive_bitwidth)
    order = tl.arange(0, LOOP.block)
    depths = k + order // PART % RUNS * LOOP.run + order // (PART * RUNS) * PART + order % PART
    inside = (depths < x.depth) | (x.depth % LOOP.block == 0)
    block = input_at(x, norm, sums, place[0], place[2], depths[None, :].to(tl.int64), inside, LOOP).to(tl.float32)
    return tl.reshape(tl.permute(tl.reshape(block, (LOOP.run // PART, RUNS, PART)), 1, 0, 2), (1, RUNS, LOOP.run))


@triton.jit
def add_runs(totals, x, weights, steps, LOOP: tl.constexpr, GPU: tl.constexpr):
    """Adds one step to the sums of each run. Scaling the sums and not the weights saves an instruction a weight."""
    added, xs = (), unstacked(x)
    for j in tl.static_range(len(weights)):
        values = unstacked(values_of(steps[j][0], LOOP.run, GPU))
        total = values[0] * xs[0]
        for i in tl.static_range(1, LOOP.run):  # `tl.sum` adds in a tree, which cannot fuse every product with a sum
            total += values[i] * xs[i]
        scale, shift = scale_and_shift(weights[j][2], steps[j][1], total.shape[0])
        total = total * scale + totals[j]
        if HAS_SHIFT:
            total += tl.sum(x, 2) * shift
        added += (total,)
    return added


@triton.jit
def quantised_row(x, weights, steps, norm, sums, place, LOOP: tl.constexpr, GPU: tl.constexpr):
    """Returns one row's product with each weight. `steps` holds their first step, and each next one loads meanwhile."""
    totals = [tl.zeros((place[1].shape[1], LOOP.block // LOOP.run), tl.float32) for _ in weights]
    LAST: tl.constexpr = (x.depth - 1) // LOOP.block * LOOP.block
    for k in range(0, LAST, LOOP.block):
        block = input_runs(x, norm, sums, place, k, LOOP)
        following = load_steps(weights, place, k + LOOP.block, x.depth, LOOP)
        totals = add_runs(totals, block, weights, steps, LOOP, GPU)
        steps = following
    totals = add_runs(totals, input_runs(x, norm, sums, place, LAST, LOOP), weights, steps, LOOP, GPU)
    return [tl.sum(total, 1) for total in totals]
