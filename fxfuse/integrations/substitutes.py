"""Gives some modules of other libraries a `forward` that a trace can see through. Only a trace runs it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch.nn import Module

from fxfuse.frontend.wrappers import INSIDE_HOOK
from fxfuse.integrations.expert_loops import GroupedWhenTraced
from fxfuse.integrations.llm_int8 import OneOpWhenTraced
from fxfuse.integrations.quantised.fp8_experts import RoutedWhenTraced
from fxfuse.integrations.quantised.linears import DequantisedWhenTraced
from fxfuse.options import Options

_KINDS = (GroupedWhenTraced, OneOpWhenTraced, DequantisedWhenTraced, RoutedWhenTraced)


def install(model: Module, options: Options) -> list[Module]:
    """Returns the modules that it has changed. One with a `forward` of its own keeps that."""
    changed = []
    for module in (each for each in model.modules() if "forward" not in vars(each)):
        if kind := next((kind for kind in _KINDS if kind.serves(module, options)), None):
            vars(module)["forward"] = kind(module, "forward")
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
        if isinstance(own.get("forward"), _KINDS):
            del own["forward"]
        if isinstance(inner := own.get(INSIDE_HOOK), _KINDS):
            own[INSIDE_HOOK] = inner.__wrapped__
