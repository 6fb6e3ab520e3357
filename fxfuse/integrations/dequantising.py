"""The reference for a quantised model: ordinary linears on weights that are dequantised without fxfuse's code.

The libraries' own matmuls cannot serve, since some need a GPU and some round their activations.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, Parameter

from fxfuse.integrations import llm_int8
from fxfuse.integrations.quantised.fp8_experts import RoutedWhenTraced, are_experts
from fxfuse.integrations.quantised.linears import DequantisedWhenTraced, remarks_on
from fxfuse.integrations.quantised.stored import class_name
from fxfuse.options import Options

_WIDENING = ("torchao.Int8Tensor", "torchao.Float8Tensor")  # whose `dequantize` takes a dtype


class Dequantising(Module):
    """Dequantises at each call, so that a copy in fp32 takes no more memory. It keeps what its linear holds."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.bias, self._values = linear.bias, lambda: _values_of(linear)
        # bitsandbytes may multiply in a dtype of its own. As a parameter, it is widened with the rest.
        own = linear.compute_dtype if getattr(linear, "compute_type_is_set", False) else None
        self.product = own and Parameter(torch.empty(0, dtype=own, device=linear.weight.device), requires_grad=False)

    @property
    def weight(self) -> Tensor:
        return self._values()

    def forward(self, x: Tensor) -> Tensor:
        dtype = x.dtype if self.product is None else self.product.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return F.linear(x.to(dtype), self.weight.to(dtype), bias).to(x.dtype)


class DequantisingExperts(Module):
    """The same for a mixture's experts in FP8, one expert at a time."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self._experts = lambda: experts

    def forward(self, x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
        own, total = self._experts(), torch.zeros_like(x, dtype=torch.float32)

        def product(rows: Tensor, name: str, expert: int) -> Tensor:
            weight = _scaled(getattr(own, name)[expert], getattr(own, f"{name}_scale_inv")[expert], own.block_size)
            return F.linear(rows, weight.to(rows.dtype))

        for expert in ids.unique().tolist():
            tokens, slots = torch.where(ids == expert)
            hidden = product(x[tokens], "gate_up_proj" if own.has_gate else "up_proj", expert)
            hidden = product(own._apply_gate(hidden) if own.has_gate else own.act_fn(hidden), "down_proj", expert)
            total.index_add_(0, tokens, (hidden * gates[tokens, slots, None].to(x.dtype)).float())
        return total.to(x.dtype)


def read_in_place(model: Module, options: Options) -> list[Module]:
    """Returns the quantised linears and experts whose codes the kernels read."""
    kinds = DequantisedWhenTraced, RoutedWhenTraced
    left = {remark.module for remark in remarks_on(model)}
    return [m for path, m in model.named_modules() if path not in left and any(k.serves(m, options) for k in kinds)]


def dequantising(model: Module, options: Options) -> Module:
    """Returns a copy of `model` that shares its parameters, and dequantises those that the kernels read in place."""
    plain = {id(m): (DequantisingExperts if are_experts(m) else Dequantising)(m) for m in read_in_place(model, options)}
    return copy.deepcopy(model, shared(model) | plain)


def convertible(model: Module) -> Module:
    """Returns a copy of `model` that shares its parameters, and that transformers does not refuse to make fp32."""
    copied = copy.deepcopy(model, shared(model))
    for own in map(vars, copied.modules()):
        own.pop("is_quantized", None)
    return copied


def shared(model: Module) -> dict[int, Any]:
    """Returns a memo with which `copy.deepcopy` shares the weights."""
    return {id(each): each for each in (*model.parameters(), *llm_int8.states(model))}


def settle(model: Any) -> None:
    """Readies bitsandbytes' linears for copies that share their weights, once the model is on its device."""
    for module in model.modules():
        if class_name(module) == "bitsandbytes.Linear4bit":
            module.support_avx512bf16_for_cpu = False  # or its first call on such a CPU would rearrange the weight
        elif class_name(module) == "bitsandbytes.Linear8bitLt" and (weight := module.weight).CB is not None:
            weight.CB, weight.SCB = weight.data, weight.SCB.to(weight.device)  # a parent's `to` leaves them behind


def _scaled(codes: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    scales = torch.atleast_2d(scales).float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return codes.float() * scales[: codes.shape[0], : codes.shape[1]]


def _values_of(linear: Any) -> Tensor:
    weight = linear.weight
    if (scales := getattr(linear, "weight_scale_inv", None)) is not None:
        return _scaled(weight, scales, linear.block_size or weight.shape)
    if hasattr(linear, "quant_state"):
        from bitsandbytes.functional import dequantize_4bit

        state = copy.copy(getattr(weight, "quant_state", None) or linear.quant_state)
        state.dtype = torch.float32
        return dequantize_4bit(weight.data, state)
    if class_name(weight) == "torchao.Int4Tensor":  # which has no `dequantize`
        codes = weight.qdata.view(torch.int8)
        spread = functools.partial(torch.repeat_interleave, repeats=weight.block_size[1], dim=1)
        values = torch.stack([codes << 4 >> 4, codes >> 4], 2).flatten(1)
        return values * spread(weight.scale.t().float()) + spread(weight.zero_point.t().float())
    return weight.dequantize(torch.float32) if class_name(weight) in _WIDENING else weight.dequantize()
