"""Lets a trace see the experts that transformers runs in a loop, for `experts_implementation="eager"`.

The loop goes over the experts that the data has chosen, so no graph can hold it. Each such class of transformers also
has a form with grouped products, which a trace gets in its place.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from fxfuse.compat import picklable
from fxfuse.frontend.optimized import Attribute
from fxfuse.options import Options

_SPELLINGS = "transformers.integrations.moe"


def install(model: Module, options: Options) -> list[Module]:
    """Returns the modules that it has changed. One with a `forward` of its own keeps that."""
    found = [] if "experts" in options.disable else [each for each in model.modules() if _loops(each)]
    for module in found:
        vars(module)["forward"] = GroupedWhenTraced(module, "forward")
    return found


@contextlib.contextmanager
def installed(model: Module, options: Options) -> Iterator[None]:
    changed = install(model, options)
    try:
        yield
    finally:
        for module in changed:
            remove(module)


def remove(model: Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("forward"), GroupedWhenTraced):
            del vars(module)["forward"]


@picklable
class GroupedWhenTraced(Attribute):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not kwargs and _asks_for_loop(self.model):
            from transformers.integrations.moe import grouped_mm_experts_forward

            return grouped_mm_experts_forward(self.model, *args)
        return type(self.model).forward(self.model, *args, **kwargs)


def _loops(module: Module) -> bool:
    has_spellings = getattr(type(module).forward, "__globals__", {}).get("__name__") == _SPELLINGS
    is_stock = type(module).__module__.startswith("transformers.models.") and "forward" not in vars(module)
    return has_spellings and is_stock and _asks_for_loop(module)


def _asks_for_loop(module: Any) -> bool:
    return module.config._experts_implementation in ("eager", None)
