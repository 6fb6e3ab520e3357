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
