"""Tells which of the names that we use this release of torch or Triton lacks.

A module of this package imports private names with `find`, so that it loads even if one has moved. Nobody keeps a list
of the names: `used_in` reads them from the module's source, with those that it looks up only later.
"""

from __future__ import annotations

import ast
import functools
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGES = ("torch", "triton")


class MissingNameError(RuntimeError):
    """A feature needs a private name that this release of torch or Triton lacks."""


class _Missing(type):
    """Stands in for a name that has moved. It can be assigned and subclassed, and a call raises."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise MissingNameError(lack_of(cls.path))  # type: ignore[attr-defined]


def find(name: str) -> Any:
    """Returns the object with this dotted name, or a `_Missing`. A `()` in the name makes an instance of that class."""
    try:
        return list(_steps(name))[-1]
    except (ImportError, AttributeError):
        return _Missing("Missing", (), {"path": name})


def exists(name: str) -> bool:
    """Returns whether a dotted name resolves. It checks only modules and callables, since other objects can change."""
    try:
        all(isinstance(each, ModuleType) or callable(each) for each in _steps(name))
    except (ImportError, AttributeError):
        return False
    return True


def is_missing(*found: Any) -> bool:
    return any(isinstance(each, _Missing) for each in found)


def lack_of(name: str) -> str:
    package = name.partition(".")[0]
    return f"{package} {getattr(sys.modules.get(package), '__version__', '(not importable)')} has no {name}"


@functools.cache
def used_in(file: Path) -> list[str]:
    """Returns the dotted torch and Triton names that a source file uses, except through `getattr`."""
    module = ast.parse(file.read_bytes())
    nodes = list(ast.walk(module))
    aliases: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            aliases |= {each.asname or each.name: each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            aliases |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node in module.body:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and (name := _dotted(node.value, aliases)):
                aliases[target.id] = name
    names = {*aliases.values(), *(_dotted(node, aliases) for node in nodes)}
    return sorted(name for name in names if name.partition(".")[0] in _PACKAGES and "." in name)


def _dotted(node: ast.AST | None, aliases: dict[str, str]) -> str:
    match node:
        case ast.Name(name):
            return aliases.get(name, "")
        case ast.Attribute(owner, attribute, ast.Load()):
            return f"{prefix}.{attribute}" if (prefix := _dotted(owner, aliases)) else ""
        case ast.Call(ast.Name("find"), [ast.Constant(str(name))]):
            return name
    return ""


def _steps(name: str) -> Iterator[Any]:
    package, *parts = name.split(".")
    found: Any = importlib.import_module(package)
    for part in parts:
        attribute = part.removesuffix("()")
        if isinstance(found, ModuleType) and not hasattr(found, attribute):
            found = importlib.import_module(f"{found.__name__}.{attribute}")
        else:
            found = getattr(found, attribute)
        found = found if attribute == part else found()
        yield found
