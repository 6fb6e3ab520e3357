"""Programmatic dependent launch, with which a kernel starts while the one before it still runs.

On sm_90 and later, every generated kernel waits for earlier ones before it touches anything but its `early_reads`. The
wait costs nothing after a plain launch, so one compiled kernel serves both kinds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fxfuse.codegen.arguments import tensors_in

CAPABILITY = 90


@dataclass
class Overlap:
    unchanging: frozenset[int]  # the addresses of the storages that no kernel writes
    launches: int = 0  # how many were dependent launches


_current: ContextVar[Overlap | None] = ContextVar("fxfuse_overlap", default=None)


@contextlib.contextmanager
def overlapping(unchanging: Iterable[Tensor]) -> Iterator[Overlap]:
    """Makes this thread's launches dependent ones, for a CUDA graph in which nothing writes to `unchanging`.

    Any number of earlier kernels may still be running, so a kernel that would read another tensor early, such as a
    weight that the graph computes, gets a plain launch.
    """
    token = _current.set(overlap := Overlap(frozenset(map(_address, unchanging))))
    try:
        yield overlap
    finally:
        _current.reset(token)


def plain_or_dependent(
    plain: Callable[..., None], dependent: Callable[..., None], example: Sequence[Any], early_reads: Sequence[Tensor]
) -> Callable[..., None]:
    """Returns a launch function that picks one of the two. `early_reads` are among the arguments `example`."""
    early = set(map(id, early_reads))
    places = [place for place, tensor in enumerate(tensors_in(example)) if id(tensor) in early]

    def launch(*arguments: Any) -> None:
        if (overlap := _current.get()) is not None:
            tensors = tensors_in(arguments)
            if overlap.unchanging.issuperset(_address(tensors[place]) for place in places):
                overlap.launches += 1
                return dependent(*arguments)
        return plain(*arguments)

    return launch


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
