"""What `optimize` does to `generate`. Importing this package does not import transformers."""

from __future__ import annotations

import torch

_ATTRIBUTES = ("generate", "get_compiled_call")


def install(model: torch.nn.Module) -> None:
    """Sets attributes of the one instance. One that it already has, such as a Hub model's own `generate`, stays."""
    if not any(kind.__name__ == "GenerationMixin" and is_stock(kind) for kind in type(model).__mro__):
        return
    from fxfuse.integrations.generation.entry import AlreadyCompiled, OptimizedGenerate

    uninstall(model)
    for name, kind in zip(_ATTRIBUTES, (OptimizedGenerate, AlreadyCompiled), strict=True):
        vars(model).setdefault(name, kind(model))


def uninstall(model: torch.nn.Module) -> None:
    for name in _ATTRIBUTES:
        if type(vars(model).get(name)).__module__.startswith(__name__):
            del vars(model)[name]


def is_stock(thing: object) -> bool:
    """Whether a class or a function, or an object's class, is transformers' own."""
    return str(getattr(thing, "__module__", "")).startswith("transformers.")
