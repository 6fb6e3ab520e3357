"""bitsandbytes' `Linear4bit`, in NF4 or FP4, with or without quantised scales."""

from __future__ import annotations

import sys
from typing import Any

import torch

from fxfuse.integrations.quantised.stored import NO_SCALES, Stored
from fxfuse.ir.expr import operand
from fxfuse.ir.quantisation import Blocks, Quantisation


def read(module: Any, given: torch.dtype) -> Stored | str:
    weight = module.weight
    state = getattr(weight, "quant_state", None)
    if (state := module.quant_state if state is None else state) is None:  # FSDP replaces the parameter
        return "its weight is not quantised yet" if weight.is_floating_point() or weight.is_meta else NO_SCALES
    if len(state.shape) != 2 or state.shape[1] != module.in_features:
        return "its weight is not stored as [out, in]"
    if getattr(state, "packing_format_for_cpu", False):
        return "bitsandbytes has rearranged its weight for this CPU"
    if not module.compute_type_is_set and torch.compiler.is_dynamo_compiling():  # as its first call does
        module.compute_dtype = module.compute_dtype if given == torch.float16 else given
        module.compute_type_is_set = True
    if state.nested:
        scales = [state.absmax, state.state2.code, state.state2.absmax, state.offset.reshape(1, 1)]
        name = _scheme(state.quant_type, state.blocksize, state.state2.blocksize)
    else:
        scales, name = [state.absmax], _scheme(state.quant_type, state.blocksize, 0)
    return Stored(name, weight, scales, tuple(state.shape), module.bias, module.compute_dtype or given, given)


@torch.compiler.assume_constant_result
def _scheme(kind: str, block: int, scales_in_block: int) -> str:
    table = tuple(sys.modules["bitsandbytes.functional"].get_4bit_type(kind, "cpu").tolist())
    if not scales_in_block:
        return Quantisation(4, (Blocks(0, block, flat=True),), operand(0), high_first=True, table=table).name
    blocks = Blocks(0, block, flat=True, looked_up=True), Blocks(0, block * scales_in_block, flat=True), Blocks(0, 0)
    return Quantisation(4, blocks, operand(0) * operand(1) + operand(2), high_first=True, table=table).name
