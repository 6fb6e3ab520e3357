"""Triton code for an attention whose keys are split among programs. The last of them to finish merges their results."""

import triton
import triton.language as tl

from fxfuse.codegen.heads.skeleton import within


@triton.jit
def store_split(partials, softmax, rows, place, SHAPE: tl.constexpr):
    peak, total, acc = softmax
    dims = tl.arange(0, SHAPE.value_block)[None, :].to(tl.int64)
    in_value = within(dims, SHAPE.value_size, SHAPE.value_block)
    tl.store(partials.sums + place * SHAPE.value_size + dims, acc, rows.inside & in_value)
    tl.store(partials.statistics + place * 2, peak, rows.inside)
    tl.store(partials.statistics + place * 2 + 1, total, rows.inside)


@triton.jit
def load_split(partials, place, inside, SHAPE: tl.constexpr):
    """Loads what `store_split` stored. Another multiprocessor did that, so the loads pass L1 by."""
    dims = tl.arange(0, SHAPE.value_block)[None, :].to(tl.int64)
    in_value = within(dims, SHAPE.value_size, SHAPE.value_block)
    return (
        tl.load(partials.statistics + place * 2, inside, float("-inf"), cache_modifier=".cg"),
        tl.load(partials.statistics + place * 2 + 1, inside, 0.0, cache_modifier=".cg"),
        tl.load(partials.sums + place * SHAPE.value_size + dims, inside & in_value, 0.0, cache_modifier=".cg"),
    )


@triton.jit
def merged(partials, rows, first, used, SHAPE: tl.constexpr):
    """Returns the peak, the total and the sum over the `used` splits, which it adds in a fixed order."""
    peak, total = tl.full((partials.pairs, 1), float("-inf"), tl.float32), tl.zeros((partials.pairs, 1), tl.float32)
    acc = tl.zeros((partials.pairs, SHAPE.value_block), tl.float32)
    for start in tl.range(0, used, partials.step, num_stages=1):
        parts, new_peak = (), peak
        for i in tl.static_range(partials.step):
            parts += (load_split(partials, first + (start + i), rows.inside & (start + i < used), SHAPE),)
            new_peak = tl.maximum(new_peak, parts[i][0])
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        decay = tl.exp(peak - shift)
        peak, total, acc = new_peak, total * decay, acc * decay
        for i in tl.static_range(partials.step):
            weight = tl.exp(parts[i][0] - shift)
            total, acc = total + parts[i][1] * weight, acc + parts[i][2] * weight
    return peak, total, acc
