"""Defines ATen's pointwise ops and last-axis reductions as `Expr`s."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from fxfuse.ir.expr import WIDTH, Expr, Value, apply, extreme, number, row_sum, truth, where
from fxfuse.private import untraced

aten = torch.ops.aten
exp, expm1, log, log1p, tanh = (partial(apply, name) for name in ("exp", "expm1", "log", "log1p", "tanh"))
sqrt, rsqrt, sigmoid, absolute = (partial(apply, name) for name in ("sqrt", "rsqrt", "sigmoid", "abs"))


def _power(x: Expr, exponent: Value) -> Expr | None:
    if isinstance(exponent, Expr) or not math.isfinite(exponent):
        return None
    if exponent in (0.5, -0.5):
        return sqrt(x) if exponent > 0 else rsqrt(x)
    if exponent != int(exponent):
        return exp(log(where(apply("eq", x, -math.inf), math.inf, x)) * exponent)
    if not 0 < abs(exponent) <= 16:
        return None
    product = math.prod([x] * (int(abs(exponent)) - 1), start=x)
    return product if exponent > 0 else 1.0 / product


@cache
def _tie_of_clamp(*, on_tensor: bool) -> float:
    """Returns the gradient of `clamp` at its bound, by asking the installed torch, because releases differ."""
    with untraced(), torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(1, device="cpu", requires_grad=True)
        slopes = x.clamp(min=x.detach() if on_tensor else 1.0).grad_fn(x.detach())  # type: ignore[misc,operator]
        return float(slopes[0])


def _clamp(x: Value, low: Value | None = None, high: Value | None = None, tie: float | None = None) -> Expr:
    """Clamps `x`. `tie` is the share of the gradient that an `x` on a bound gets; the default is `torch.clamp`'s."""
    if tie is None:
        tie = _tie_of_clamp(on_tensor=isinstance(low, Expr) or isinstance(high, Expr))
    x = number(x) if low is None else extreme("maximum", x, low, tie)
    return x if high is None else extreme("minimum", x, high, tie)


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        return x * sigmoid((x + x * x * x * 0.044715) * (2 * math.sqrt(2 / math.pi)))
    return x * 0.5 * (1.0 + apply("erf", x * math.sqrt(0.5)))


def _softplus(x: Expr, beta: float = 1.0, threshold: float = 20.0) -> Expr:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def _elu(x: Expr, alpha: float, scale: float, input_scale: float) -> Expr:
    return where(x > 0.0, x * scale, expm1(x * input_scale) * (alpha * scale))


def _mean(x: Expr) -> Expr:
    return row_sum(x) / WIDTH


def _variance(x: Expr, correction: float) -> Expr:
    centred = x - _mean(x)  # in two passes: E[x²] - E[x]² cancels when the mean is large
    return row_sum(centred * centred) / (_clamp(WIDTH - correction, 0.0) if correction else WIDTH)


def _correction(unbiased: bool | None = None, correction: float | None = None, **_: Any) -> float:
    return 1.0 if unbiased is None and correction is None else float(unbiased or correction or 0)


def _affine(x: Expr, weight: Expr | None, bias: Expr | None = None) -> Expr:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(input: Expr, weight: Expr | None, bias: Expr | None, eps: float, **_: Any) -> Expr:
    return _affine((input - _mean(input)) * rsqrt(_variance(input, 0.0) + eps), weight, bias)


def _rms_norm(input: Expr, weight: Expr | None, eps: float | None, **_: Any) -> Expr:
    # By default, torch uses the eps of fp32, the dtype that it computes in.
    return _affine(
        input * rsqrt(_mean(input * input) + (torch.finfo(torch.float32).eps if eps is None else eps)), weight
    )


# Each entry takes the op's arguments in schema order, and returns None for a form that the kernels do not support.
POINTWISE: dict[Any, Callable[..., Expr | None]] = {
    aten.add: lambda x, y, alpha: number(x) + number(y) * alpha,
    aten.sub: lambda x, y, alpha: number(x) - number(y) * alpha,
    aten.rsub: lambda x, y, alpha: number(y) - number(x) * alpha,
    aten.mul: lambda x, y: number(x) * y,
    aten.div: lambda x, y, rounding_mode=None: None if rounding_mode else number(x) / y,
    aten.addcmul: lambda x, y, z, factor: x + y * z * factor,
    aten.addcdiv: lambda x, y, z, factor: x + y / z * factor,
    aten.neg: lambda x: -x,
    aten.reciprocal: lambda x: 1.0 / x,
    aten.square: lambda x: x * x,
    aten.pow: lambda x, exponent: _power(x, exponent) if isinstance(x, Expr) else None,
    aten.abs: absolute,
    aten.sign: partial(apply, "sign"),
    aten.floor: partial(apply, "floor"),
    aten.ceil: lambda x: -apply("floor", -x),
    aten.exp: exp,
    aten.exp2: lambda x: exp(x * math.log(2)),
    aten.expm1: expm1,
    aten.log: log,
    aten.log2: lambda x: log(x) / math.log(2),
    aten.log1p: log1p,
    aten.sqrt: sqrt,
    aten.rsqrt: rsqrt,
    aten.erf: partial(apply, "erf"),
    aten.special_ndtr: lambda x: (1.0 + apply("erf", x * math.sqrt(0.5))) * 0.5,
    aten.lerp: lambda x, end, weight: where(
        number(weight) < 0.5, x + (end - x) * weight, end - (end - x) * (1.0 - number(weight))
    ),
    aten.sin: partial(apply, "sin"),
    aten.cos: partial(apply, "cos"),
    aten.tanh: tanh,
    aten.sigmoid: sigmoid,
    aten.maximum: partial(extreme, "maximum", tie=0.5),
    aten.minimum: partial(extreme, "minimum", tie=0.5),
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda x, high: _clamp(x, None, high),
    aten.hardtanh: partial(_clamp, tie=0.0),
    aten.relu: lambda x: _clamp(x, 0.0, tie=0.0),
    aten.relu6: lambda x: _clamp(x, 0.0, 6.0, tie=0.0),
    aten.leaky_relu: lambda x, slope: where(x > 0.0, x, x * slope),
    aten.threshold: lambda x, limit, fill: where(x <= limit, fill, x),
    aten.hardshrink: lambda x, limit: where(absolute(x) <= limit, 0.0, x),
    aten.softshrink: lambda x, limit: x - _clamp(x, -limit, limit, tie=1.0),
    aten.hardsigmoid: lambda x: _clamp(x + 3.0, 0.0, 6.0, tie=0.0) / 6.0,
    aten.hardswish: lambda x: x * _clamp(x + 3.0, 0.0, 6.0, tie=0.0) / 6.0,
    aten.gelu: _gelu,
    aten.silu: lambda x: x * sigmoid(x),
    aten.softplus: _softplus,
    aten.mish: lambda x: x * tanh(_softplus(x)),
    aten.log_sigmoid: lambda x: _clamp(x, None, 0.0, tie=0.5) - log1p(exp(-absolute(x))),
    aten.elu: _elu,
    aten.celu: lambda x, alpha: _elu(x, alpha, 1.0, 1 / alpha),
    aten.selu: lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805, 1.0),
    aten.where: where,
    aten.masked_fill: lambda x, mask, fill: where(mask, fill, x),
    aten.clone: lambda x, memory_format: number(x),
}
COMPARISONS: dict[Any, Callable[[Expr, Expr], Expr]] = {
    aten.lt: lambda x, y: x < y,
    aten.le: lambda x, y: x <= y,
    aten.gt: lambda x, y: x > y,
    aten.ge: lambda x, y: x >= y,
    aten.eq: partial(apply, "eq"),
    aten.ne: lambda x, y: ~apply("eq", x, y),
}
LOGIC: dict[Any, Callable[..., Expr]] = {
    **dict.fromkeys((aten.logical_and, aten.bitwise_and, aten.__and__), lambda x, y: truth(x) & y),
    **dict.fromkeys((aten.logical_or, aten.bitwise_or, aten.__or__), lambda x, y: truth(x) | y),
    **dict.fromkeys((aten.logical_not, aten.bitwise_not), lambda x: ~truth(x)),
}
# These entries take the op's arguments by name.
REDUCTIONS: dict[Any, Callable[..., Expr | None]] = {
    aten.sum: lambda self, **_: row_sum(self),
    aten.mean: lambda self, **_: _mean(self),
    aten.var: lambda self, **named: _variance(self, _correction(**named)),
    aten.std: lambda self, **named: sqrt(_variance(self, _correction(**named))),
    aten.linalg_vector_norm: lambda self, ord, **_: sqrt(row_sum(self * self)) if ord == 2 else None,
    aten.linalg_norm: lambda self, ord, **_: sqrt(row_sum(self * self)) if ord in (2, None) else None,
    aten.norm: lambda self, p=2, **_: sqrt(row_sum(self * self)) if p in (2, None) else None,
}
NORMS: dict[Any, Callable[..., Expr]] = {aten.layer_norm: _layer_norm, aten.rms_norm: _rms_norm}
