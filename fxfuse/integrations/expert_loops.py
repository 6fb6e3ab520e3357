"""Lets a trace see the experts that transformers runs in a loop, for `experts_implementation="eager"`.

The loop goes over the experts that the data has chosen, so no graph can hold it. Each such class of transformers also
has a form with grouped products, which a trace gets in its place.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Module

from fxfuse.compat import picklable
from fxfuse.frontend.optimized import Attribute, detach

_SPELLINGS = "transformers.integrations.moe"


def install(model: Module) -> None:
    for module in filter(_loops, model.modules()):
        vars(module).setdefault("forward", GroupedWhenTraced(module, "forward"))


def remove(model: Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("forward"), GroupedWhenTraced):
            detach(module)


@picklable
class GroupedWhenTraced(Attribute):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not kwargs and _asks_for_loop(self.model):
            from transformers.integrations.moe import grouped_mm_experts_forward

            return grouped_mm_experts_forward(self.model, *args)
        return type(self.model).forward(self.model, *args, **kwargs)


def _loops(module: Module) -> bool:
    has_spellings = getattr(type(module).forward, "__globals__", {}).get("__name__") == _SPELLINGS
    return has_spellings and type(module).__module__.startswith("transformers.models.") and _asks_for_loop(module)


def _asks_for_loop(module: Any) -> bool:
    return module.config._experts_implementation in ("eager", None)
