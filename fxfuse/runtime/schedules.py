"""Lets a program see which generated kernels run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fxfuse.codegen.kernel import Spec
from fxfuse.codegen.tiles import Tile


@dataclass(frozen=True)
class Launch:
    kernel: str
    spec: Spec
    tile: Tile


_observers: dict[int, list[Launch]] = {}


@contextlib.contextmanager
def launches() -> Iterator[list[Launch]]:
    """Yields a list that collects every generated kernel that this process launches inside the block."""
    seen: list[Launch] = []
    _observers[id(seen)] = seen
    try:
        yield seen
    finally:
        del _observers[id(seen)]


def announce(launched: Sequence[Launch]) -> None:
    for seen in list(_observers.values()) if _observers else ():
        seen.extend(launched)
