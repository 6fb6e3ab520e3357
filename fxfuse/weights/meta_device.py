"""Refuses to run a model whose weights are still on the meta device, where torch may return garbage."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Module

from fxfuse.compat import picklable
from fxfuse.private import tree_leaves
from fxfuse.private.distributed import remove_pre_hook


def first_unloaded(model: Module) -> str | None:
    """Returns the name of the first meta parameter, or None. accelerate's offloaded models count as loaded."""
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        return None
    return next((name for name, parameter in model.named_parameters() if parameter.is_meta), None)


def check_loaded(model: Module, inputs: Any = ()) -> None:
    """Raises if a weight is on the meta device, unless an input is too, in which case the call only asks for shapes."""
    if (name := first_unloaded(model)) and not any(isinstance(x, Tensor) and x.is_meta for x in tree_leaves(inputs)):
        raise RuntimeError(
            f"{name} of {type(model).__name__} is still on the meta device; call fxfuse.load(model, path) first"
        )


def guard_until_loaded(model: Module) -> None:
    remove_pre_hook(model, _guard)
    if first_unloaded(model) is not None:
        model.register_forward_pre_hook(_guard)


def remove_guards(model: Module) -> None:
    for module in model.modules():
        remove_pre_hook(module, _guard)


@picklable
def _guard(model: Module, args: Any) -> None:
    check_loaded(model)
    remove_pre_hook(model, _guard)
