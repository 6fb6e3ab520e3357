"""Writes frozen dataclasses as JSON, and reads them back as their annotations say.

Specs are printed into Triton source, so reading admits only bounded numbers, dtypes and words from closed lists. A
field at its default is left out. A class can therefore gain a field with a default, but a default must never change.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import re
import types
import typing
import zlib
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeVar

import torch

from fxfuse.ir import expr
from fxfuse.ir.expr import PRIMITIVES, Expr, dtype_name, walk

T = TypeVar("T")

VERSION = 1
_MAX_CHARACTERS = 1 << 22
_MAX_ITEMS = 1 << 14  # of a tuple, and of the subexpressions of all formulas
_MAX_NESTING = 32
_MAX_FORMULA_DEPTH = 400  # `walk` recurses
_DTYPES = {dtype_name(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_NAMED_VARIABLES = {each.name for each in vars(expr).values() if isinstance(each, Expr)}
_NUMBERED_VARIABLE = re.compile(r"(v|step)(0|[1-9][0-9]{0,3})")
_ARITY = {name: len(set(re.findall(r"\{\d\}", each.triton))) for name, each in PRIMITIVES.items()}
_HEADER = re.compile(r"fxfuse:([0-9]{1,6}):([0-9a-f]{8}):")


class SavedGraphError(ValueError):
    """A saved graph is damaged, or comes from a newer release."""


def damaged(why: str) -> SavedGraphError:
    return SavedGraphError(f"this saved fxfuse graph is damaged: {why}; save it again from the model")


def _newer(what: str) -> SavedGraphError:
    return SavedGraphError(f"a newer fxfuse saved this graph, which needs {what}; upgrade fxfuse to run it")


@dataclasses.dataclass(frozen=True)
class Codec:
    classes: Mapping[str, type]  # by the keys that files hold
    words: Mapping[tuple[type, str], Collection[str]]  # what each field of type `str` may hold

    def write(self, value: Any) -> str:
        keys, places = {cls: key for key, cls in self.classes.items()}, dict[Expr, int]()

        def plain(value: Any) -> Any:
            if isinstance(value, Expr):
                for step in walk([value]):
                    places.setdefault(step, len(places))
                return {"formula": places[value]}
            if dataclasses.is_dataclass(value):
                given = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
                return {"class": keys[type(value)]} | {f.name: plain(own) for f, own in given if own != f.default}
            if isinstance(value, tuple):
                return list(map(plain, value))
            return dtype_name(value) if isinstance(value, torch.dtype) else value

        root = plain(value)
        steps = [[e.op, [places[arg] for arg in e.args], e.value, e.name, e.boolean] for e in places]
        return sealed(json.dumps([root, steps], separators=(",", ":")))

    def read(self, text: str, kind: type[T]) -> T:
        try:
            root, steps = json.loads(unsealed(text))
            return _Reader(self, _formulas(steps)).read(root, kind, kind.__name__, 0)
        except SavedGraphError:
            raise
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise damaged(f"an op's data does not parse ({error})") from error


def sealed(body: str) -> str:
    return f"fxfuse:{VERSION}:{zlib.crc32(body.encode()):08x}:{body}"


def unsealed(text: str) -> str:
    if not (header := _HEADER.match(text)) or not int(header[1]):
        raise damaged("an op's data has no header")
    if int(header[1]) > VERSION:
        raise _newer(f"format {header[1]}")
    if len(text) > _MAX_CHARACTERS:
        raise damaged("an op's data is too long")
    if zlib.crc32((body := text[header.end() :]).encode(errors="replace")) != int(header[2], 16):
        raise damaged("an op's data does not match its checksum")
    return body


@functools.cache
def annotations_of(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def _formulas(steps: Any) -> list[Expr]:
    """Reads the list of all subexpressions, in which each refers to earlier ones by their places."""
    if type(steps) is not list or len(steps) > _MAX_ITEMS:
        raise damaged("an op's formulas are not a list, or are too long")
    found, depths = list[Expr](), list[int]()
    for op, args, value, name, boolean in steps:
        if list(map(type, (op, args, name, boolean))) != [str, list, str, bool] or type(value) not in (float, int):
            raise damaged("a step of a formula has a part of the wrong type")
        if op not in (*PRIMITIVES, "constant", "variable"):
            raise _unknown("the primitive", op)
        is_variable = name in _NAMED_VARIABLES or _NUMBERED_VARIABLE.fullmatch(name)
        if not is_variable if op == "variable" else name:
            raise _unknown("the variable", name)
        if len(args) != _ARITY.get(op, 0) or not all(type(arg) is int and 0 <= arg < len(found) for arg in args):
            raise damaged(f"a formula's {op} has the wrong arguments")
        depths.append(1 + max((depths[arg] for arg in args), default=0))
        if depths[-1] > _MAX_FORMULA_DEPTH:
            raise damaged("a formula is too deep")
        found.append(Expr(op, tuple(found[arg] for arg in args), float(value), name, boolean))
        hash(found[-1])  # computed now, it needs no recursion
    return found


def _unknown(kind: str, word: str) -> SavedGraphError:
    """The checksum holds, so a word that could be a name most likely comes from a later release."""
    return _newer(f"{kind} {word!r}") if re.fullmatch(r"[\w-]{1,40}", word) else damaged(f"{kind} {word[:40]!r}")


@dataclasses.dataclass(frozen=True)
class _Reader:
    codec: Codec
    formulas: list[Expr]

    def read(self, data: Any, kind: Any, where: str, depth: int, words: Collection[str] = ()) -> Any:
        if depth > _MAX_NESTING:
            raise damaged(f"{where} is nested too deeply")
        is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
        for choice in typing.get_args(kind) if is_union else [kind]:
            origin, parts = typing.get_origin(choice), typing.get_args(choice)
            if origin is Literal:
                if any(type(data) is type(part) and data == part for part in parts):
                    return data
            elif origin is tuple:
                if type(data) is list and len(data) <= _MAX_ITEMS:
                    kinds = parts[:1] * len(data) if parts[-1] is ... else parts
                    if len(kinds) == len(data):
                        return tuple(self.read(*pair, where, depth + 1) for pair in zip(data, kinds, strict=True))
            elif choice is Expr:
                if type(data) is dict and type(place := data.get("formula")) is int and 0 <= place < len(self.formulas):
                    return self.formulas[place]
            elif choice is torch.dtype:
                if type(data) is str and data in _DTYPES:
                    return _DTYPES[data]
            elif choice is float:
                if type(data) in (float, int):
                    return float(data)
            elif choice in (int, bool, str, type(None)):
                if type(data) is choice and (choice is not int or abs(data) < 1 << 40):
                    if choice is str and data not in words:
                        raise _unknown(where, data)
                    return data
            elif type(data) is dict and type(key := data.get("class")) is str:
                if key not in self.codec.classes:
                    raise _unknown("the class", key)
                if issubclass(self.codec.classes[key], choice):
                    return self._instance(self.codec.classes[key], data, depth)
        raise damaged(f"{where} cannot be {repr(data)[:40]}")

    def _instance(self, cls: type, data: dict[str, Any], depth: int) -> Any:
        kinds, fields = annotations_of(cls), {}
        for name in data.keys() - {"class"}:
            if name not in kinds:
                raise _unknown(f"{cls.__name__}'s field", name)
            words = self.codec.words.get((cls, name), ())
            fields[name] = self.read(data[name], kinds[name], f"{cls.__name__}.{name}", depth + 1, words)
        return cls(**fields)
