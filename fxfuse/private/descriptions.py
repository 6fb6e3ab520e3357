"""Describes what a guard checks in text that another process can compare. An identity means nothing there, so a
function or a class is described by its code."""

from __future__ import annotations

import enum
import functools
import hashlib
import logging
import re
import types
from typing import Any

import torch
from torch import Tensor

from fxfuse.private import sources
from fxfuse.private.names import find

# Whatever follows this in a string tells objects of one process apart, and changes no graph.
PROCESS_LOCAL = " of this process: "

_is_literal = find("torch._dynamo.variables.constant.ConstantVariable.is_literal")
_BY_TYPE = {"TYPE_MATCH", "NOT_NONE_MATCH"}
_BY_KEYS = {"DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"}
_BY_LENGTH = {"SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"}
_BY_VALUE = {"CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH", "ID_MATCH", "NN_MODULE", "BUILTIN_MATCH"}
_BY_VALUE |= {"FUNCTION_MATCH", "CLOSURE_MATCH", "CLASS_MATCH", "MODULE_MATCH"}
# These hold what they expect in their own arguments, so they are simply built and checked again.
_SELF_CONTAINED = {"DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS", "DUPLICATE_INPUT"}
_SELF_CONTAINED |= {"NOT_PRESENT_IN_GENERIC_DICT"}
_CONSTANTS = (int, float, str, bytes, type(None), torch.dtype, torch.device)
_BOOKKEEPING = ("__doc__", "__slotnames__", "__annotations__")  # Python may add these to a class on first use
# The marks on a tensor's sizes. Dynamo itself marks the address of each parameter that it meets.
_IS_MARK = re.compile("_dynamo_(?!static_input_type)").match


class UndescribableError(Exception):
    """A graph depends on something that another process cannot compare."""


class Describer:
    """Describes the guards of one frame. They must come in the same order in both processes."""

    def __init__(self, scope: sources.Scope) -> None:
        self._scope = scope
        self._classes: dict[type, str] = {}
        self._numbers: dict[int, tuple[int, Any]] = {}

    def guard(self, kind: str, source: Any, keywords: dict[str, Any]) -> str:
        if kind == "HASATTR":
            owner, name = sources.attribute_tested(source, keywords)
            return f"{self._type(self._scope[owner])} {hasattr(self._scope[owner], name)}"
        value = self._scope[source]
        if kind in _BY_TYPE or kind in _SELF_CONTAINED:
            return self._type(value)
        if kind in _BY_LENGTH:
            return f"{self._type(value)} {len(value)}"
        if kind in _BY_KEYS:
            return f"{self._type(value)} {[self.value(key) for key in value]}"
        if kind in _BY_VALUE:
            return self.value(value)
        if kind == "TENSOR_MATCH" and type(value) in (Tensor, torch.nn.Parameter):
            marks = sorted((name, repr(mark)) for name, mark in vars(value).items() if _IS_MARK(name))
            flags = (value.dtype, value.device, value.dim(), value.requires_grad, torch._C._dispatch_keys(value))
            return f"{self._class(type(value))} {flags} {marks}"
        raise UndescribableError(f"{source.name} has the guard {kind}")

    def value(self, value: Any) -> str:
        if isinstance(value, str):
            return repr(value.partition(PROCESS_LOCAL)[0])
        if isinstance(value, tuple | list | set | frozenset):
            items = [self.value(each) for each in value]
            return f"{self._type(value)} {items if isinstance(value, tuple | list) else sorted(items)}"
        if isinstance(value, types.CodeType):
            return _digest(value)
        if isinstance(value, re.Pattern):
            return repr((value.pattern, value.flags))
        if _is_literal(value) or isinstance(value, enum.Enum):
            return f"{self._type(value)} {value!r}"
        number = self._numbers.setdefault(id(value), (len(self._numbers), value))[0]  # tells which are one object
        return f"{number} {self._object(value)}"

    def _object(self, value: Any) -> str:
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.ModuleType | logging.Logger):
            return value.name if isinstance(value, logging.Logger) else value.__name__
        if isinstance(value, types.FunctionType):
            return f"{value.__module__} {value.__qualname__} {_sketch(value)}"
        if isinstance(value, types.MethodType):
            return f"{self.value(value.__func__)} of {self.value(value.__self__)}"
        if isinstance(value, Tensor):
            raise UndescribableError("it depends on which tensor it is given")
        if type(value).__module__.partition(".")[0] in ("builtins", "functools", "typing", "torch", "operator"):
            if not isinstance(value, torch.nn.Module | functools.partial | dict):
                return re.sub("0x[0-9a-f]+", "", repr(value))
        elif not hasattr(value, "__dict__"):  # Dynamo guards each attribute that it reads from a `__dict__`
            raise UndescribableError(f"it depends on which {type(value).__qualname__} it is given")
        return self._type(value)

    def _type(self, value: Any) -> str:
        """Describes a value's class, and the attributes of its own that hide one of the class, such as a method."""
        own = () if isinstance(value, type | types.ModuleType) else getattr(value, "__dict__", ())
        return f"{self._class(type(value))} {sorted(name for name in own if callable(getattr(type(value), name, 0)))}"

    def _class(self, kind: type) -> str:
        """Hashes all methods and constants, since Dynamo takes those of a known class for fixed and guards few."""
        if kind not in self._classes:
            own = sorted((str(name), _sketch(held)) for name, held in vars(kind).items() if name not in _BOOKKEEPING)
            text = repr((own, [self._class(base) for base in kind.__bases__]))
            self._classes[kind] = f"{kind.__module__}.{kind.__qualname__}#{_hash(text)}"
        return self._classes[kind]


def _sketch(held: Any, depth: int = 3) -> str:
    """Describes a constant by its value, a function by its code and its defaults, and anything else by its type."""
    if isinstance(held, property):
        return _sketch(held.fget) + _sketch(held.fset)
    if isinstance(held, staticmethod | classmethod):
        return _sketch(held.__func__)
    if isinstance(held, types.FunctionType) and depth:
        parts = (held.__defaults__, tuple((held.__kwdefaults__ or {}).values()), vars(held).get("__wrapped__"))
        return _digest(held.__code__) + _sketch(parts, depth - 1)
    if isinstance(held, enum.Enum):
        return _sketch(tuple(vars(held).values()), depth - 1) if depth else ""
    if isinstance(held, tuple):
        return repr([_sketch(each, depth) for each in held])
    return repr(held) if isinstance(held, _CONSTANTS) else type(held).__qualname__


@functools.lru_cache(1 << 14)
def _digest(code: types.CodeType) -> str:
    def constant(each: Any) -> Any:
        if isinstance(each, frozenset):
            return sorted(map(repr, each))
        return _digest(each) if isinstance(each, types.CodeType) else each

    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    return _hash(repr((code.co_code, code.co_exceptiontable, [*map(constant, code.co_consts)], counts, names)))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:20]
