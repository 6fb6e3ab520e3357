"""Triton code for the primitives of `ir/expr.py` that need more than one expression.

They cannot call libdevice, which does not run in Triton's interpreter.
"""

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    # Near zero the closed form loses precision to cancellation, so use the Taylor series there.
    return tl.where(tl.abs(x) < 0.05, x - x * x * x * (1 / 3 - x * x * (2 / 15)), 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))


@triton.jit
def expm1(x):
    return tl.where(tl.abs(x) < 0.05, x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24))), tl.exp(x) - 1.0)


@triton.jit
def log1p(x):
    return tl.where(tl.abs(x) < 0.03, x - x * x * (1 / 2 - x * (1 / 3 - x * (1 / 4))), tl.log(1.0 + x))


@triton.jit
def uniform(seed, column):
    x = seed.to(tl.uint32, bitcast=True) + column.to(tl.uint32) * 0x9E3779B9
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return (x >> 8).to(tl.float32) * (1 / 16777216)


@triton.jit
def row_starts(operand, rows):
    """Returns the addresses at which `rows` start in a `Matrix` or in a `Repeated`, which has more fields."""
    if len(operand) > 3:
        rows = rows // operand.repeat % operand.period
    return operand.pointer + rows * operand.row


@triton.jit
def factor_dot(x, w, acc, SPLIT: tl.constexpr):
    """Returns `acc + x @ w`, with w rounded to x's dtype unless SPLIT is set.

    With SPLIT, a factor that is not bf16 is taken as the sum of two bf16 parts. That keeps 16 bits and fp32's range on
    tensor cores, where a product in fp32 would run on scalar units.
    """
    if not SPLIT:
        w = w.to(x.dtype)
    if x.shape[0] == 1:
        acc += tl.sum(tl.reshape(x, (x.shape[1], 1)).to(tl.float32) * w.to(tl.float32), 0, keep_dims=True)
    elif not SPLIT:
        acc = tl.dot(x, w, acc, input_precision="ieee")
    else:
        x_high, w_high = x.to(tl.bfloat16), w.to(tl.bfloat16)
        if x.dtype != tl.bfloat16:
            acc = tl.dot((x.to(tl.float32) - x_high.to(tl.float32)).to(tl.bfloat16), w_high, acc)
        if w.dtype != tl.bfloat16:
            acc = tl.dot(x_high, (w.to(tl.float32) - w_high.to(tl.float32)).to(tl.bfloat16), acc)
        acc = tl.dot(x_high, w_high, acc)
    return acc


@triton.jit
def factor_step(start, inside, stride, rank, k, depths):
    return tl.load(start + (depths + k).to(tl.int64) * stride, inside & (depths + k < rank), 0.0)


@triton.jit
def load_factor(factor, rows, index, inside, LEFT: tl.constexpr):
    """Loads a factor's first step along the rank, which for one row is all of it. Also returns how to find the rest."""
    depths = tl.arange(0, factor.whole if rows.shape[0] == 1 else factor.step)
    place = factor.pointer + index * factor.row, inside, factor.column, factor.rank
    return factor_step(*place, 0, depths[None, :] if LEFT else depths[:, None]), place


@triton.jit
def add_product(acc, left, right, SPLIT: tl.constexpr):
    STEP: tl.constexpr = left[0].shape[1]
    acc, depths = factor_dot(left[0], right[0], acc, SPLIT), tl.arange(0, STEP)
    if acc.shape[0] > 1:
        for k in range(STEP, left[1][3], STEP):
            x, w = factor_step(*left[1], k, depths[None, :]), factor_step(*right[1], k, depths[:, None])
            acc = factor_dot(x, w, acc, SPLIT)
    return acc
