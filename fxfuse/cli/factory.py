"""Runs `file.py:factory`, and reads what it returns."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fxfuse.integrations.errors import BadInput, as_bad_input

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

_FORMS = "Return (model, args), (model, kwargs), (model, args, kwargs), or a transformers model alone."


def names_factory(text: str) -> bool:
    return (text.endswith(".py") or text.rpartition(":")[0].endswith(".py")) and not os.path.isdir(text)


def call_factory(text: str) -> tuple[torch.nn.Module, Inputs | None]:
    """Calls `file.py:factory`, and returns its model and its inputs, or None for those if it gives none."""
    file, _, name = (f"{text}:" if text.endswith(".py") else text).rpartition(":")
    path = Path(os.path.expanduser(file))
    if not os.path.isfile(path):
        raise BadInput(f"there is no file {file}", "Check the path.")
    if not name:
        raise BadInput(f"{file} is given without a factory", f"Name the function that builds the model: {file}:build.")
    module = _import(path)
    factory = getattr(module, name, None)
    if not callable(factory) or isinstance(factory, torch.nn.Module):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise BadInput(f"{file} has no function {name!r}", f"It defines: {', '.join(own) or 'nothing'}.")
    with as_bad_input(f"{text} raised", "A factory is called with no arguments. --debug prints the traceback."):
        made = factory()
    match made:
        case torch.nn.Module():
            return made, None
        case (torch.nn.Module() as model, Mapping() as kwargs):
            return model, ((), dict(kwargs))
        case (torch.nn.Module() as model, torch.Tensor() | tuple() | list() as args):
            return model, (_positional(args), {})
        case (torch.nn.Module() as model, torch.Tensor() | tuple() | list() as args, Mapping() as kwargs):
            return model, (_positional(args), dict(kwargs))
    raise BadInput(f"{text} returned {_kind(made)}", _FORMS)


def _import(path: Path) -> ModuleType:
    # The module gets a unique name, so that a file called torch.py or model.py displaces no other module.
    name = f"fxfuse_factory_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    # Dynamo and dataclasses look a class's module up by name.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)  # as `python file.py` does, for the file's imports of its neighbours
    with as_bad_input(f"importing {path} failed", "Correct the file. --debug prints the traceback."):
        spec.loader.exec_module(module)
    return module


def _positional(args: Any) -> tuple[Any, ...]:
    return (args,) if isinstance(args, torch.Tensor) else tuple(args)


def _kind(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(type(part).__name__ for part in value[:4])})"
    return "None" if value is None else type(value).__name__
