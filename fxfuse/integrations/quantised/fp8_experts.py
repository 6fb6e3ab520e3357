"""Lets a trace see transformers' `FP8Experts` as routed products on `DEQUANTISE`, whose codes the kernels read."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fxfuse.compat import picklable
from fxfuse.frontend.optimized import Attribute
from fxfuse.integrations.quantised import block_fp8
from fxfuse.integrations.quantised.stored import Stored, class_name, is_sound
from fxfuse.integrations.quantised.tracing import is_traced
from fxfuse.ir.quantisation import DEQUANTISE
from fxfuse.ir.routed import ROUTED
from fxfuse.options import Options


def are_experts(module: Module) -> bool:
    return class_name(module) == "transformers.FP8Experts"


def read(module: Any, given: torch.dtype) -> list[Stored | str]:
    """Returns the first stack of weights and the second."""
    if module.block_size is None or getattr(module, "has_post_expert_norm", False):
        return ["its experts have no blocks, or have a norm"]
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    return [
        block_fp8.stored(getattr(module, name), getattr(module, f"{name}_scale_inv", None), module.block_size, given)
        for name in names
    ]


@picklable
class RoutedWhenTraced(Attribute):
    @staticmethod
    def serves(module: Module, options: Options) -> bool:
        return "experts" not in options.disable and are_experts(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.model
        # Autograd would keep every expert's dequantised weights.
        if is_traced() and len(args) == 3 and not (torch.is_grad_enabled() and args[0].requires_grad):
            (x, ids, gates), stacks = args, read(module, args[0].dtype)
            if all(map(is_sound, stacks)):
                hidden = ROUTED(x, ids, _weight(stacks[0]), None, None, True, x.dtype)
                hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
                return ROUTED(hidden, ids, _weight(stacks[1]), None, gates.to(x.dtype), False, x.dtype)
        return type(module).forward(module, *args, **kwargs)


def _weight(stored: Any) -> Tensor:
    return DEQUANTISE(stored.codes, list(stored.scales), stored.quantisation, stored.dtype)
