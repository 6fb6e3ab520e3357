"""Finds the methods other than `forward` through which a model is entered. It does not import transformers."""

from __future__ import annotations

import inspect
import re

import torch

_FEATURES = re.compile(r"get_\w+_features")
_KNOWN = ("transformers.", "torch.", "peft.", "bitsandbytes.", "torchao.")


def called_directly(model: torch.nn.Module) -> dict[torch.nn.Module, list[str]]:
    """Maps each transformers model inside `model` to the names of its methods to compile."""
    # `generate` calls an encoder by itself, and a wrapper such as PEFT's leaves `generate` to the model inside it.
    return {
        module: ["forward", *(name for name in dir(type(module)) if _gets_features(type(module), name))]
        for module in model.modules()
        if derives_from(module, "PreTrainedModel")
    }


def derives_from(thing: object, name: str) -> bool:
    return any(kind.__name__ == name and is_stock(kind) for kind in type(thing).__mro__)


def is_stock(thing: object) -> bool:
    """Returns whether a class or a function, or an object's class, is defined in transformers."""
    return str(getattr(thing, "__module__", "")).startswith("transformers.")


def is_ours(thing: object) -> bool:
    """The same for fxfuse."""
    return str(getattr(thing, "__module__", "")).startswith("fxfuse.")


def is_custom(module: torch.nn.Module) -> bool:
    """Returns whether the `forward` of the module's class is defined outside the libraries that are known here."""
    return not type(module).forward.__module__.startswith(_KNOWN)


def _gets_features(kind: type, name: str) -> bool:
    return bool(_FEATURES.fullmatch(name)) and inspect.isfunction(inspect.getattr_static(kind, name))
