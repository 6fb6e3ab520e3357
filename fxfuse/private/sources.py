"""Dynamo's sources, which say how a value is reached from a frame: `L['model']._modules['norm'].eps`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from fxfuse.private.names import find

Source: Any = find("torch._guards.Source")
NNModuleSource: Any = find("torch._dynamo.source.NNModuleSource")
_closure_vars = find("torch._dynamo.guards._get_closure_vars")


class Scope:
    """Evaluates sources in one frame, as guards do. It sees the real objects, without the trace's pending changes."""

    def __init__(self, local_scope: Mapping[str, Any], global_scope: Mapping[str, Any]) -> None:
        self._names = {**_closure_vars(), "L": local_scope, "G": global_scope}
        self._values: dict[str, Any] = {}

    def __getitem__(self, source: Any) -> Any:
        if (name := source.name) not in self._values:
            base = getattr(source, "base", None)
            bases = {} if base is None else {"base": self[base]}
            self._values[name] = eval(_compiled(source._name_template, base is not None), self._names, bases)
        return self._values[name]


@functools.lru_cache(4096)
def _compiled(template: str, has_base: bool) -> Any:
    return compile(template.format("base") if has_base else template, "<source>", "eval")


def bare(source: Any) -> Any:
    """Returns the source without the wrappers that only say that its value is a module."""
    while isinstance(source, NNModuleSource):
        source = source.base
    return source


def attribute_tested(source: Any, keywords: Mapping[str, Any]) -> tuple[Any, str]:
    """Returns the owner's source and the name that a HASATTR guard tests. torch 2.11 puts both into its source."""
    return (source, keywords["attr"]) if "attr" in keywords else (bare(source).base, bare(source).member)


def chain(source: Any) -> Iterator[Any]:
    """Yields the source and each one that it is reached through, back to a variable of the frame."""
    while source is not None:
        yield source
        source = getattr(source, "base", None)


def is_under(source: Any, root: Any) -> bool:
    return source is not None and root.name in source.name and any(each.name == root.name for each in chain(source))


class Mover:
    """Rewrites the sources that are reached through one of the `roots`, to go through its counterpart instead."""

    def __init__(self) -> None:
        self.roots: dict[str, Any] = {}
        self._moved: dict[int, tuple[Any, Any]] = {}

    def __call__(self, source: Any) -> Any:
        if id(source) not in self._moved:
            self._moved[id(source)] = source, self._move(source)
        return self._moved[id(source)][1]

    def _move(self, source: Any) -> Any:
        if not isinstance(source, NNModuleSource) and source.name in self.roots:
            return self.roots[source.name]
        parts = {field.name: getattr(source, field.name) for field in dataclasses.fields(source) if field.init}
        moved = {name: self(part) for name, part in parts.items() if isinstance(part, Source)}
        return source if all(part is parts[name] for name, part in moved.items()) else type(source)(**parts | moved)
