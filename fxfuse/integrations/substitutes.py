"""Gives some modules of other libraries a `forward` that a trace can see through. Only a trace runs it."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator

from torch.nn import Module

from fxfuse.frontend.wrappers import INSIDE_HOOK, slot_of
from fxfuse.integrations.expert_loops import GroupedWhenTraced
from fxfuse.integrations.llm_int8 import OneOpWhenTraced
from fxfuse.integrations.quantised.fp8_experts import RoutedWhenTraced
from fxfuse.integrations.quantised.linears import DequantisedWhenTraced
from fxfuse.options import Options

_KINDS = (GroupedWhenTraced, OneOpWhenTraced, DequantisedWhenTraced, RoutedWhenTraced)


def install(model: Module, options: Options) -> list[Module]:
    """Returns the modules that it has changed. One with a `forward` of its own keeps that."""
    changed = []
    for module in model.modules():
        if kind := next((kind for kind in _KINDS if kind.serves(module, options)), None):
            own, slot = vars(module), slot_of(module, "forward")
            # accelerate keeps the class's method inside its hook, and leaves it on the instance when that is removed.
            if slot not in own or own[slot] == types.MethodType(type(module).forward, module):
                own[slot] = kind(module, "forward", own.get(slot))
                changed.append(module)
    return changed


@contextlib.contextmanager
def installed(model: Module, options: Options) -> Iterator[None]:
    changed = install(model, options)
    try:
        yield
    finally:
        for module in changed:
            remove(module)


def remove(model: Module) -> None:
    for own in map(vars, model.modules()):
        if isinstance(own.get("forward"), _KINDS) and (replaced := own.pop("forward").replaced):
            own["forward"] = replaced
        if isinstance(inner := own.get(INSIDE_HOOK), _KINDS):
            own[INSIDE_HOOK] = inner.__wrapped__
