"""Triton's interpreter with fxfuse's patches, and with what Inductor's kernels and GPU-only instructions also need."""

import contextlib
import dataclasses
import itertools
import warnings
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from fxfuse.private import triton_api
from fxfuse.private.triton_api import _STORED_AS_INTEGERS, Builder, Handle, _handle, _numbers
from fxfuse.runtime.loader import TRITON_LOCK

_LANES = 32
_LIBDEVICE = (
    *("rsqrt", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "cos", "sin", "pow"),
    *("floor", "ceil", "trunc", "isinf", "isnan", "signbit", "fmod", "nearbyint"),
)
# Work runs in order here, so there is nothing to wait for.
_DEPENDENT_LAUNCH = dict.fromkeys(("gdc_wait", "gdc_launch_dependents"), lambda *_, **__: None)


def run(source, grid, arguments):
    """`arguments` are by name. Each is an `Argument`, or a tuple of those."""
    function = source.fn.fn
    typed = {name: _typed(argument) for name, argument in arguments.items()}
    with TRITON_LOCK, contextlib.ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(warnings.catch_warnings(action="ignore", category=RuntimeWarning))
        scope = interpreter._LangPatchScope()
        stack.callback(scope.restore)
        for patch in (triton_api._patch_calls, triton_api._patch_arithmetic, _add_arithmetic, _add_gpu_functions):
            patch(scope)
        _poison_masked_loads(scope)
        builder = interpreter.interpreter_builder
        scope.set_attr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        for name in _DEPENDENT_LAUNCH.keys() & function.__globals__.keys():
            stack.callback(function.__globals__.update, {name: function.__globals__[name]})
            function.__globals__[name] = _DEPENDENT_LAUNCH[name]
        stack.callback(interpreter._patch_lang(tl.standard.sum.fn).restore)
        triton_api._interpreted(function)[grid](**typed)


def _typed(argument, in_tuple=False):
    """The interpreter would take an address for an integer, and choose an integer's width by its value."""
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)([_typed(each, in_tuple=True) for each in argument])
    value = argument.value
    if argument.kind == "constexpr" or value is None:
        return tl.constexpr(value) if in_tuple and value is not None else value
    dtype = tl.str_to_ty(argument.kind, None)
    return tl.tensor(Handle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def _add_arithmetic(scope):
    """Unlike fxfuse's kernels, Inductor's may compute in bf16, and call `x.sum()` for `tl.sum(x)`."""

    def binary_op(builder, left, right, op, stock=Builder.binary_op):
        if left.dtype.scalar not in _STORED_AS_INTEGERS:
            return stock(builder, left, right, op)
        result = op(_numbers(left), _numbers(right))
        return _handle(result, tl.int1 if result.dtype == bool else left.dtype.scalar)

    scope.set_attr(Builder, "binary_op", binary_op)
    scope.set_attr(Builder, "get_bf16", lambda builder, value: _handle(np.array([value]), tl.bfloat16))
    if hasattr(Builder, "create_fneg"):
        scope.set_attr(Builder, "create_fneg", lambda builder, x: _handle(-_numbers(x), x.dtype.scalar))
    for name, method in list(vars(tl.tensor).items()):
        if isinstance(method, JITFunction):
            scope.set_attr(tl.tensor, name, lambda *args, _method=method, **kwargs: _method(*args, **kwargs))


def _add_gpu_functions(scope):
    for name in _LIBDEVICE:
        for module in (libdevice, cuda.libdevice):
            scope.set_attr(module, name, _elementwise(getattr(torch, "round" if name == "nearbyint" else name)))
    for name, nothing in _DEPENDENT_LAUNCH.items():
        scope.set_attr(cuda, name, nothing)
    scope.set_attr(Builder, "create_inline_asm", _inline_asm)
    scope.set_attr(Builder, "create_splat", _splat)


def _elementwise(function):
    def operand(x):
        return torch.from_numpy(np.array(_numbers(x.handle))) if isinstance(x, tl.tensor) else getattr(x, "value", x)

    def call(*operands, **_):
        like = next(x for x in operands if isinstance(x, tl.tensor))
        result = function(*map(operand, operands))
        dtype = tl.int1 if result.dtype == torch.bool else like.dtype
        kind = tl.block_type(dtype, list(result.shape)) if like.type.is_block() else dtype
        return tl.tensor(_handle(result.numpy(), dtype), kind)

    return call


def _inline_asm(builder, asm, constraints, operands, *_):
    if any(hint in asm for hint in ("prefetch", "griddepcontrol")):  # Triton makes it return what no kernel reads
        result = Handle(np.zeros(operands[0].data.shape if operands else 1, np.int32), tl.int32)
    elif asm == "mov.b32 $0, $1;":
        result = operands[0]
    elif asm == "mov.u32 $0, %laneid;":  # a scalar that holds one value for each thread of a warp
        result = Handle(np.arange(_LANES, dtype=np.int32), tl.int32)
    elif asm == "shfl.sync.idx.b32 $0, $1, $2, 31, -1;":
        result = Handle(operands[0].attr["lanes"][operands[1].data % _LANES], tl.float32)
    elif asm.startswith("lop3.b32 $0, $1, $2, $3, "):
        table, (a, b, c) = int(asm.split()[-1].rstrip(";"), 16), (each.data for each in operands)
        rows = enumerate(itertools.product((~a, a), (~b, b), (~c, c)))
        result = Handle(np.bitwise_or.reduce([x & y & z for row, (x, y, z) in rows if table >> row & 1]), tl.int32)
    else:
        raise NotImplementedError(f"the simulator cannot run {asm!r}")
    return SimpleNamespace(get_result=lambda index: result)


def _splat(builder, kind, scalar, stock=Builder.create_splat):
    if scalar.data.shape != (_LANES,):
        return stock(builder, kind, scalar)
    block = stock(builder, kind, Handle(scalar.data[:1], scalar.dtype))
    block.attr["lanes"] = scalar.data
    return block


def _poison_masked_loads(scope):
    """With no `other`, what a masked load gives is undefined on a GPU. The interpreter's zeros would hide a use."""

    def load(builder, pointers, mask, other, *args, stock=Builder.create_masked_load, **kwargs):
        dtype = pointers.get_element_ty()
        # The interpreter takes an `other` of a single zero for none, because it gives such a block a truth value.
        if other is None and pointers.data.size > 1 and dtype.is_floating() and not mask.data.all():
            other = _handle(np.full(pointers.data.shape, np.nan, np.float32), dtype)
        return stock(builder, pointers, mask, other, *args, **kwargs)

    scope.set_attr(Builder, "create_masked_load", load)
