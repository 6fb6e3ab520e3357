"""Lets a backward pass recompute a tensor instead of saving it, if that takes one kernel and no other memory.

A norm saves its input and an activation its products, so their results are formulas of tensors that are saved anyway.
The op that makes such a result notes its formula, and a later op saves the formula's tensors in its place.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxfuse.codegen.kernel import Run, Spec


class Formula(NamedTuple):
    """`spec` takes `tensors`, and then one element of a gradient, which it does not read.

    Without that element, AOTAutograd would see the forward pass's call, and save its result after all.
    """

    spec: Spec
    tensors: Sequence[Tensor]


_formulas: dict[Tensor, Formula] = WeakIdKeyDictionary()  # type: ignore[assignment]
_run: contextvars.ContextVar[Run | None] = contextvars.ContextVar("run", default=None)


@contextlib.contextmanager
def through(run: Run | None) -> Iterator[None]:
    """Makes the ops that are differentiated in this block note formulas, and recompute them through any `run`."""
    token = _run.set(run)
    try:
        yield
    finally:
        _run.reset(token)


def note(formulas: Iterable[tuple[Tensor, Formula]]) -> None:
    if _run.get() is not None:
        for tensor, formula in formulas:
            _formulas[tensor] = formula


def forget(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        _formulas.pop(tensor, None)


class Saved:
    """Stands for an op's saved tensors. It lives as long as the autograd node, so holds no tensor."""

    def __init__(self) -> None:
        self._run, self._parts = _run.get(), list[tuple[Spec | None, int]]()

    def packed(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Returns the tensors to save for these."""
        saved: list[Tensor | None] = []
        for tensor in tensors:
            formula = _formulas.get(tensor) if self._run and tensor is not None else None
            self._parts.append((formula.spec, len(formula.tensors)) if formula else (None, 1))
            saved += formula.tensors if formula else [tensor]
        return saved

    def unpacked(self, saved: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
        rest, tensors = iter(saved), []
        for spec, count in self._parts:
            parts = list(itertools.islice(rest, count))
            tensors += (
                self._run(spec, [*parts, gradient[(slice(1),) * gradient.dim()]]) if self._run and spec else parts
            )
        return tensors
