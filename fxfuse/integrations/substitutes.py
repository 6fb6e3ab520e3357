"""Gives the modules whose own `forward` no graph can hold another one, which only a trace sees."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch.nn import Module

from fxfuse.integrations import expert_loops, llm_int8
from fxfuse.options import Options

_SUBSTITUTES = (expert_loops.GroupedWhenTraced, llm_int8.OneOpWhenTraced)


def install(model: Module, options: Options) -> list[Module]:
    """Returns the modules that it has changed. One with a `forward` of its own keeps that."""
    return [*expert_loops.install(model, options), *llm_int8.install(model)]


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
        if isinstance(vars(module).get("forward"), _SUBSTITUTES):
            del vars(module)["forward"]
