"""What a heads kernel computes. An attention applies the same formulas to its query and its new keys."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.codegen.kernel import Spec
from fxfuse.ir.expr import Expr


@dataclass(frozen=True)
class Read:
    """Column c of a head reads column `(c + shift) // repeat * step + offset` of a tensor, if `first <= c < end`."""

    tensor: int
    first: int
    end: int
    step: int = 1
    offset: int = 0
    repeat: int = 1
    shift: int = 0


@dataclass(frozen=True)
class HeadFormula:
    """A formula, such as a norm and a rotary embedding, that computes each head from rearranged input columns.

    Operand i of `value` is `reads[i]`. The tensors broadcast to the leading axes of the first.
    """

    value: Expr
    reads: tuple[Read, ...]
    tensors: tuple[torch.dtype, ...]
    width: int
    dtype: torch.dtype


@dataclass(frozen=True)
class HeadsSpec(Spec):
    """A `HeadFormula` that runs as its own kernel. `order` is the memory order of the result's axes.

    If `scatters` is set, two more tensors follow the formula's: each token's position, and the KV cache to store it in.
    """

    skeleton = "heads"
    formula: HeadFormula
    order: tuple[int, ...] = ()
    scatters: bool = False

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.scatters:
            return [tensors[-1]]
        shape = (*tensors[0].shape[:-1], self.formula.width)
        order = self.order or tuple(range(len(shape)))
        return [torch.empty_permuted(shape, order, dtype=self.formula.dtype, device=tensors[0].device)]


@dataclass(frozen=True)
class Stream:
    """One part of a joined result. The tensors numbered `shared`, such as rotary tables, have the rows of all parts."""

    formula: HeadFormula
    shared: tuple[int, ...] = ()


@dataclass(frozen=True)
class JoinedHeadsSpec(Spec):
    """Formulas whose results are concatenated along the negative `axis`, such as a text's and an image's keys.

    The tensors are those of each stream in turn. `order` is the memory order of the result's axes.
    """

    skeleton = "joined_heads"
    streams: tuple[Stream, ...]
    axis: int
    order: tuple[int, ...]

    def split(self, tensors: Sequence[Tensor]) -> Iterator[tuple[HeadFormula, list[Tensor]]]:
        """Yields each stream's formula and tensors. The shared ones are cut to the stream's own rows."""
        rest, start = iter(tensors), 0
        for stream in self.streams:
            own = [next(rest) for _ in stream.formula.tensors]
            length = own[0].shape[self.axis]
            cut = [t.narrow(self.axis, start, length) if i in stream.shared else t for i, t in enumerate(own)]
            yield stream.formula, cut
            start += length

    def in_parts(self, run: Callable[[HeadsSpec, list[Tensor]], Tensor], tensors: Sequence[Tensor]) -> Tensor:
        """Computes the result with one call of `run` for each stream."""
        parts = [run(HeadsSpec(formula, self.order), own).permute(self.order) for formula, own in self.split(tensors)]
        joined = torch.cat(parts, self.order.index(self.axis + len(self.order)))
        return joined.contiguous().permute([self.order.index(axis) for axis in range(len(self.order))])

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        firsts = itertools.accumulate((len(stream.formula.tensors) for stream in self.streams[:-1]), initial=0)
        formula = self.streams[0].formula
        shape = [*tensors[0].shape[:-1], formula.width]
        shape[self.axis] = sum(tensors[first].shape[self.axis] for first in firsts)
        return [torch.empty_permuted(shape, self.order, dtype=formula.dtype, device=tensors[0].device)]
