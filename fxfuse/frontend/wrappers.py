"""Looks through the wrappers that other libraries, and users, put around a module's `forward`."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

# An accelerate hook calls this attribute of the module, and makes it `forward` again when the hook is removed.
INSIDE_HOOK = "_old_forward"
_MAX_OBJECTS = 10_000


def slot_of(module: Module, name: str) -> str:
    """Returns the attribute in which an override of the method `name` survives removal of accelerate's hook."""
    own = vars(module)
    is_hooked = name == "forward" and INSIDE_HOOK in own and reaches(module, lambda thing: thing is own[INSIDE_HOOK])
    return INSIDE_HOOK if is_hooked else name


def reaches(module: Module, is_wanted: Callable[[object], bool]) -> bool:
    """Returns whether the instance's `forward` is, or refers to, a wanted object. If not, it cannot call one."""
    own = vars(module)
    waiting = deque([own.get("forward")])
    seen: dict[int, object] = {id(module): module}
    while waiting and len(seen) < _MAX_OBJECTS:
        if id(thing := waiting.popleft()) not in seen and not isinstance(thing, type | ModuleType | Tensor):
            if is_wanted(thing):
                return True
            seen[id(thing)] = thing
            waiting += _held_by(thing, own) if isinstance(thing, FunctionType) else gc.get_referents(thing)
    return False


def _held_by(function: FunctionType, attributes: Mapping[str, Any]) -> list[Any]:
    """Returns the objects that `function` refers to, including any global or attribute that its code names."""
    tables = (function.__globals__, attributes, vars(function))
    named = [table[name] for table in tables for name in function.__code__.co_names if name in table]
    return [function.__closure__, function.__defaults__, function.__kwdefaults__, *named]
