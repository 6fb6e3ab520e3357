"""Lets a trace see the experts that transformers runs in a loop, for `experts_implementation="eager"`.

The loop goes over the experts that the data has chosen, so no graph can hold it. Each such class of transformers also
has forms with grouped and batched products, one of which a trace gets in its place.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.nn import Module

from fxfuse.compat import picklable
from fxfuse.frontend.optimized import Attribute
from fxfuse.ir.limits import FLOATS
from fxfuse.options import Options

_SPELLINGS = "transformers.integrations.moe"


@picklable
class GroupedWhenTraced(Attribute):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # A loop that computes in fp32 is more exact than the other forms are on narrower weights.
        self._widens = not {"float", "float32"}.isdisjoint(inspect.unwrap(type(self.model).forward).__code__.co_names)

    @staticmethod
    def serves(module: Module, options: Options) -> bool:
        has_spellings = getattr(type(module).forward, "__globals__", {}).get("__name__") == _SPELLINGS
        is_stock = has_spellings and type(module).__module__.startswith("transformers.models.")
        return "experts" not in options.disable and is_stock and _asks_for_loop(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        weight = self.model.down_proj
        is_exact = weight.dtype in FLOATS and (weight.dtype == torch.float32 or not self._widens)
        if not (torch.compiler.is_dynamo_compiling() and is_exact and _asks_for_loop(self.model)) or kwargs:
            return type(self.model).forward(self.model, *args, **kwargs)
        from transformers.integrations.moe import batched_mm_experts_forward, grouped_mm_experts_forward

        # Both forms become the same kernels, but the batched one would copy weights if it ever ran unfused. The grouped
        # one ignores autocast, and needs rows of a multiple of 16 bytes.
        if torch.is_autocast_enabled(weight.device.type) or weight.shape[1] % 8 or weight.shape[2] % 8:
            return batched_mm_experts_forward(self.model, *args)
        return grouped_mm_experts_forward(self.model, *args)


def _asks_for_loop(module: Any) -> bool:
    return module.config._experts_implementation in ("eager", None)
