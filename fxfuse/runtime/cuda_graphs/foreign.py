"""Decides whether another library's op may be replayed, which repeats its work on the GPU but not its host code."""

from __future__ import annotations

import dis
import enum
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from fxfuse.private import custom_ops, schema

_CONSTANTS = (int, float, str, bytes, tuple, frozenset, type(None), enum.Enum, torch.dtype, torch.device)
_HOST_BUILTINS = ("print", "open", "input")
_HOST_MODULES = ("logging", "os", "random", "sys", "time", "warnings")


def why_unsafe(op: Any) -> str | None:
    """Returns why a replay could differ from a call of `op`, as far as its declaration and its source show."""
    if torch.Tag.cudagraph_unsafe in op.tags:
        return "is tagged cudagraph_unsafe, as an op is that needs values from the device on the host"
    if custom_ops.has_effects(op) or not (schema(op).returns or schema(op).is_mutable):
        return "is called for its side effects"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "is another library's op, which may communicate with other ranks"
    seen: set[FunctionType] = set()
    names = (name for kernel in custom_ops.python_kernels(op) for name in _host_state(kernel, seen))
    return next((f"uses `{name}` on the host, which a replay would not repeat" for name in names), None)


def _host_state(function: FunctionType, seen: set[FunctionType]) -> Iterator[str]:
    """Yields the names outside `function` that it assigns, or whose objects can change. Follows its own module."""
    seen.add(function)
    free = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for step in _instructions(function.__code__):
        name = step.argval
        if step.opname in ("STORE_GLOBAL", "STORE_ATTR") or (step.opname == "STORE_DEREF" and name in free):
            yield name
        elif step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_DEREF" and name in free):
            used = free[name].cell_contents if step.opname == "LOAD_DEREF" else function.__globals__.get(name)
            if isinstance(used, FunctionType) and used.__globals__ is function.__globals__ and used not in seen:
                yield from _host_state(used, seen)
            elif name in _HOST_BUILTINS or not _is_fixed(used):
                yield name


def _is_fixed(used: object) -> bool:
    if isinstance(used, ModuleType):
        return used.__name__ not in _HOST_MODULES
    return callable(used) or isinstance(used, _CONSTANTS)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
