"""Quantises a model's linears as torchao, bitsandbytes and transformers hold them, and dequantises them again."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def _torchao(config: str, *args: Any, group: int = 0, **settings: Any) -> Callable[[nn.Linear], nn.Linear]:
    def quantise(linear: nn.Linear) -> nn.Linear:
        from torchao import quantization

        groups = {"granularity": quantization.PerGroup(group)} if group else {}
        quantization.quantize_(linear, getattr(quantization, config)(*args, **groups, **settings))
        return linear

    return quantise


def _plain_int4(linear: nn.Linear, group: int = 32) -> nn.Linear:
    """torchao's own quantiser for this layout needs the MSLK library, which runs only on a GPU."""
    from torchao.quantization import Int4Tensor

    weight = linear.weight.detach()
    groups = weight.float().unflatten(1, (-1, group))
    low, high = torch.aminmax(groups, dim=2, keepdim=True)
    scale = (high - low) / 15
    codes = (((groups - low) / scale).round() - 8).to(torch.int8).flatten(1)
    scales = (each[..., 0].T.contiguous().to(weight.dtype) for each in (scale, low + 8 * scale))
    packed = Int4Tensor(codes[:, 0::2] & 15 | codes[:, 1::2] << 4, *scales, [1, group], weight.shape)
    linear.weight = nn.Parameter(packed, requires_grad=False)
    return linear


def _four_bits(linear: nn.Linear, kind: str = "nf4", nested: bool = True, **settings: Any) -> nn.Linear:
    from bitsandbytes.nn import Linear4bit, Params4bit

    weight, storage = linear.weight.detach(), settings.get("quant_storage", torch.uint8)
    settings = {"compute_dtype": weight.dtype} | settings
    new: Any = Linear4bit(linear.in_features, linear.out_features, False, device="meta", **settings)
    new.weight = Params4bit(weight, compress_statistics=nested, quant_type=kind, quant_storage=storage, module=new)
    new.weight, new.bias = new.weight.to(weight.device), linear.bias
    new.support_avx512bf16_for_cpu = False  # or its first call on such a CPU would rearrange the weight
    return new.train(linear.training)


def _block_fp8(linear: nn.Linear, block: tuple[int, int] = (16, 32)) -> nn.Linear:
    from transformers.integrations.finegrained_fp8 import FP8Linear

    weight, (rows, columns) = linear.weight.detach().float(), linear.weight.shape
    with torch.device("meta"):
        new = FP8Linear(columns, rows, block)
    scales = nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
    new.weight = nn.Parameter((weight / _for_each_weight(scales, block, weight)).to(torch.float8_e4m3fn))
    new.weight_scale_inv, new.bias = nn.Parameter(scales), linear.bias
    return new.train(linear.training)


def _for_each_weight(scales: Tensor, block: tuple[int, int], weight: Tensor) -> Tensor:
    return scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(weight), : weight.shape[1]]


FORMATS: dict[str, Callable[..., nn.Linear]] = {
    "torchao-int8": _torchao("Int8WeightOnlyConfig", set_inductor_config=False),
    "torchao-int8-groups": _torchao("Int8WeightOnlyConfig", group=32, set_inductor_config=False),
    "torchao-int4": _plain_int4,
    "torchao-int4-in-bytes": _torchao("IntxWeightOnlyConfig", torch.int4, group=32),  # type: ignore[attr-defined]
    "torchao-fp8": _torchao("Float8WeightOnlyConfig", set_inductor_config=False),
    "block-fp8": _block_fp8,
    "nf4": _four_bits,
    "fp4": functools.partial(_four_bits, kind="fp4", nested=False),
}


def quantised(model: Any, form: str, *, head: bool = False, **settings: Any) -> Any:
    """Quantises the model in place. Like transformers, it leaves the output head alone unless told otherwise."""
    kept = None if head else getattr(model, "get_output_embeddings", lambda: None)()
    return _replaced(model, lambda linear: linear if linear is kept else FORMATS[form](linear, **settings))


def dequantised(model: Any) -> Any:
    """Returns a copy of the model whose linears are plain, with frozen weights that their library has dequantised."""
    dtype = next(p.dtype for p in model.parameters() if p.dim() == 1)

    def plain(linear: nn.Linear) -> nn.Linear:
        if (weight := _weight_of(linear)) is None:
            return linear
        new = nn.Linear(linear.in_features, linear.out_features, bias=False, device="meta")
        new.weight, new.bias = nn.Parameter(weight.detach().to(dtype), requires_grad=False), linear.bias
        return new

    return _replaced(copy.deepcopy(model), plain)


def _weight_of(linear: Any) -> Tensor | None:
    weight = linear.weight
    if hasattr(linear, "weight_scale_inv"):
        return weight.float() * _for_each_weight(linear.weight_scale_inv, linear.block_size, weight)
    if hasattr(weight, "quant_state"):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(weight.data, weight.quant_state)
    if type(weight).__name__ == "Int4Tensor":
        from torchao.prototype.gptq.api import _int4_row_dequantize_zp

        codes = torch.stack([weight.qdata << 4 >> 4, weight.qdata >> 4], 2).flatten(1)
        return _int4_row_dequantize_zp(codes, weight.scale.float(), weight.zero_point.float(), weight.block_size[1])
    return weight.dequantize() if hasattr(weight, "qdata") else None


def _replaced(model: Any, change: Callable[[nn.Linear], nn.Linear]) -> Any:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, change(child))
    return model
