"""Lets a trace see bitsandbytes' `Linear8bitLt` as one op.

Its `forward` assigns to its weight, and with an outlier threshold has sizes that depend on the data, so Dynamo breaks
the graph in each such layer. The op calls bitsandbytes' own matmul.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fxfuse.compat import picklable
from fxfuse.frontend.optimized import Attribute
from fxfuse.options import Options

_SCHEMA = "(Tensor x, Tensor codes, Tensor scales, Tensor? bias, float threshold, bool training) -> Tensor"


def states(model: Module) -> list[Any]:
    """Returns what a copy of `model` must share if it shares the weights, whose scales a first call moves there."""
    kind = getattr(sys.modules.get("bitsandbytes.nn"), "Linear8bitLt", ())
    return [vars(each)["state"] for each in model.modules() if isinstance(each, kind)]


@picklable
class OneOpWhenTraced(Attribute):
    @staticmethod
    def serves(module: Module, options: Options) -> bool:
        return type(module) is getattr(sys.modules.get("bitsandbytes.nn"), "Linear8bitLt", None)

    def __call__(self, /, x: Tensor) -> Tensor:
        module = self.model
        weight, state = module.weight, module.state
        holder = state if getattr(weight, "CB", None) is None else weight  # the first call moves them to the state
        if not torch.compiler.is_dynamo_compiling() or state.has_fp16_weights or holder.CB is None or not x.numel():
            return type(module).forward(module, x)
        ops = torch.ops.fxfuse_bitsandbytes
        bias = None if module.bias is None else module.bias.to(x.dtype)
        op = ops.linear_with_outliers if state.threshold > 0 else ops.linear
        return op(x, holder.CB, holder.SCB, bias, state.threshold, module.training)


def _linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, threshold: float, training: bool) -> Tensor:
    import bitsandbytes

    state = bitsandbytes.MatmulLtState()
    vars(state).update(CB=codes, SCB=scales, threshold=threshold, is_training=training, has_fp16_weights=False)
    with torch.no_grad():
        rows = bitsandbytes.matmul(x.reshape(-1, x.shape[-1]), codes, bias=bias, state=state)
    return rows.to(x.dtype).reshape(*x.shape[:-1], -1).contiguous()


def _allocate(x: Tensor, codes: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], codes.shape[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    codes, scales = ctx.saved_tensors
    weight = (codes.to(gradient.dtype) * (scales.unsqueeze(1) * (1 / 127))).to(gradient.dtype)
    of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if ctx.needs_input_grad[3] else None
    return gradient @ weight if ctx.needs_input_grad[0] else None, None, None, of_bias, None, None


# Finding the outliers' columns makes the host wait for the device.
for _name, _tags in (("linear", ()), ("linear_with_outliers", (torch.Tag.cudagraph_unsafe,))):
    _op = torch.library.custom_op(f"fxfuse_bitsandbytes::{_name}", _linear, mutates_args=(), schema=_SCHEMA, tags=_tags)
    _op.register_fake(_allocate)
    _op.register_autograd(_backward, setup_context=_save)
