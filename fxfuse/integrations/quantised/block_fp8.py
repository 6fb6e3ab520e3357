"""transformers' FP8 weights: e4m3 codes with a scale for each block, or one for the whole weight."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.integrations.quantised.stored import NO_SCALES, Stored
from fxfuse.ir.expr import operand
from fxfuse.ir.limits import FLOATS, FP8
from fxfuse.ir.quantisation import Blocks, Quantisation


def read(module: Any, given: torch.dtype) -> Stored | str:
    return stored(module.weight, getattr(module, "weight_scale_inv", None), module.block_size, given, module.bias)


def stored(
    codes: Tensor, scales: Tensor | None, block: Sequence[int] | None, given: torch.dtype, bias: Tensor | None = None
) -> Stored | str:
    if scales is None:
        return NO_SCALES if codes.dtype in FP8 else "its weight is not quantised"
    if type(codes) is not torch.nn.Parameter:
        return "its weight is a tensor subclass"
    if codes.dtype not in FP8 or scales.dtype not in FLOATS:
        return f"its codes are {codes.dtype} and its scales {scales.dtype}"
    if block is None and scales.numel() == 1:
        scales = scales.reshape(1, 1)
    # Its parameters ask for gradients, but transformers gives them none.
    name, bias = _scheme(*(block or (0, 0))), None if bias is None else bias.detach()
    return Stored(name, codes.detach(), [scales.detach()], tuple(codes.shape), bias, given, given)


@torch.compiler.assume_constant_result
def _scheme(rows: int, columns: int) -> str:
    return Quantisation(8, (Blocks(rows, columns),), operand(0)).name
