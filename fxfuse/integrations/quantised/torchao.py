"""torchao's weight-only tensor subclasses, as the weight of an `nn.Linear`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxfuse.integrations.quantised.stored import Stored, class_name
from fxfuse.ir.expr import operand
from fxfuse.ir.quantisation import Blocks, Quantisation

CLASSES = tuple(f"torchao.{kind}Tensor" for kind in ("Int8", "Int4", "IntxUnpackedToInt8", "Float8"))
_ACTIVATIONS = "it also quantises or scales its activations"


def read(module: Any, given: torch.dtype) -> Stored | str:
    weight, kind = module.weight, class_name(module.weight)
    if kind not in CLASSES or weight.dim() != 2 or weight.block_size is None:
        return "its weight is not a matrix in a layout that fxfuse knows"
    shape, block = tuple(weight.shape), tuple(weight.block_size)
    if kind == "torchao.Int4Tensor":
        if weight.act_pre_scale is not None or weight.activation_dtype != torch.bfloat16:
            return _ACTIVATIONS
        scales = [weight.scale.t(), weight.zero_point.t()]
        return Stored(_int4(block[1]), weight.qdata, scales, shape, module.bias, given, given)
    if kind == "torchao.IntxUnpackedToInt8Tensor":
        if weight.activation_quantization is not None:
            return _ACTIVATIONS
        scales = [weight.scale, weight.zero_point]
        return Stored(_bytes(shape, block, True), weight.qdata, scales, shape, module.bias, weight.dtype)
    if weight.act_quant_kwargs is not None:
        return _ACTIVATIONS
    if kind == "torchao.Float8Tensor":
        name, result = _bytes(shape, block, False), _after_bias(weight, module.bias)
        return Stored(name, weight.qdata, [weight.scale], shape, module.bias, weight.dtype, result)
    if weight.act_pre_scale is not None:
        return _ACTIVATIONS
    has_zeros = block[1] < shape[1] and weight.zero_point is not None  # its linear reads them only for groups
    scales = [weight.scale, weight.zero_point] if has_zeros else [weight.scale]
    return Stored(_bytes(shape, block, has_zeros), weight.qdata, scales, shape, module.bias, given, given)


def _after_bias(weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """A `Float8Tensor` adds its bias after the product, where autocast does not narrow it."""
    kind = weight.device.type
    product = torch.get_autocast_dtype(kind) if not weight.is_meta and torch.is_autocast_enabled(kind) else weight.dtype
    return None if bias is None else torch.promote_types(product, bias.dtype)


@torch.compiler.assume_constant_result
def _int4(group: int) -> str:
    return Quantisation(4, (Blocks(1, group),) * 2, operand(0), operand(1), signed=True).name


@torch.compiler.assume_constant_result
def _bytes(shape: tuple[int, ...], block: tuple[int, ...], has_zeros: bool) -> str:
    rows, columns = (0 if own == size else own for own, size in zip(block, shape, strict=True))
    shift = -operand(1) * operand(0) if has_zeros else None
    return Quantisation(8, (Blocks(rows, columns),) * (1 + has_zeros), operand(0), shift).name
