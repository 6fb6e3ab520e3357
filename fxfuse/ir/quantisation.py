"""`Quantisation`: how a weight follows from its codes and scales. `DEQUANTISE` is the op that says so in a graph."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from fxfuse.ir.expr import Expr, evaluate, numbered, operand

T = TypeVar("T")
_LOAD_BITS, _WORD_BITS = 128, 32
_CHUNK = 1 << 22  # weights


@dataclass(frozen=True)
class Blocks:
    """A tensor with one element for each block of `rows` x `columns` weights, where 0 stands for the whole axis.

    If `flat`, it is a vector, and a block is `columns` consecutive weights that may run on into the next row. If
    `looked_up`, its elements are bytes that index a table of 256 numbers, which is the next tensor.
    """

    rows: int
    columns: int
    flat: bool = False
    looked_up: bool = False

    def shape(self, rows: int, columns: int) -> tuple[int, ...]:
        if self.flat:
            return (-(-rows * columns // self.columns),)
        return -(-rows // (self.rows or rows)), -(-columns // (self.columns or columns))


@dataclass(frozen=True)
class Quantisation:
    """`weight = value * scale + shift`, where `scale` and `shift` are formulas whose operands are the `blocks`.

    The codes are a matrix of bytes with one row for each output. With 8 `bits`, a value is an int8 or FP8 code itself.
    With 4, it is half a byte as an integer or, with a `table`, that entry of it.
    """

    bits: int
    blocks: tuple[Blocks, ...]
    scale: Expr
    shift: Expr | None = None
    signed: bool = False
    high_first: bool = False  # a byte's upper half is the earlier column
    table: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        _BY_NAME[self.name] = self

    @cached_property
    def name(self) -> str:
        """The name by which `DEQUANTISE` knows it, which is the same in every process."""
        return f"{self.bits} bits {hashlib.sha256(repr(self).encode()).hexdigest()[:16]}"

    @staticmethod
    def named(name: str) -> Quantisation:
        return _BY_NAME[name]

    @property
    def tensors(self) -> int:
        """The number of tensors beside the codes."""
        return sum(1 + each.looked_up for each in self.blocks)

    @property
    def has_row_scales(self) -> bool:
        """Whether each row is its codes times one number, which can then scale the product instead."""
        is_plain = self.bits == 8 and self.scale == operand(0) and self.shift is None
        return is_plain and self.blocks in ((Blocks(1, 0),), (Blocks(0, 0),))

    def with_tables(self, scales: Sequence[T]) -> Iterator[tuple[Blocks, T, T | None]]:
        rest = iter(scales)
        return ((each, next(rest), next(rest) if each.looked_up else None) for each in self.blocks)

    def columns(self, codes: Tensor) -> int:
        return codes.shape[-1] * 8 // self.bits

    def run(self, columns: int) -> int:
        """Returns how many adjacent weights a thread loads at once. They share their scale and shift."""
        return math.gcd(_LOAD_BITS // self.bits, columns, *(each.columns for each in self.blocks))

    def why_unreadable(self, columns: int) -> str | None:
        if self.run(columns) * self.bits >= _WORD_BITS:
            return None
        return f"its {columns} inputs, or those that share a scale, are not a multiple of {_WORD_BITS // self.bits}"

    def shapes(self, rows: int, columns: int) -> list[tuple[int, ...]]:
        """Returns the shapes of the tensors beside the codes."""
        return [shape for each in self.blocks for shape in [each.shape(rows, columns), *[(256,)] * each.looked_up]]

    def why_unfit(self, shape: tuple[int, ...], scales: Sequence[tuple[int, ...]]) -> str | None:
        if list(scales) == (expected := [(*shape[:-2], *each) for each in self.shapes(*shape[-2:])]):
            return None
        found, wanted = (" and ".join(map(str, each)) for each in (scales, expected))
        return f"its scales have the shape {found}, but a weight of shape {shape} needs {wanted}"

    def dequantise(self, codes: Tensor, scales: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Takes a large weight some rows at a time, since the steps need many times its memory. A trace fuses them."""
        rows, columns = codes.shape[0], self.columns(codes)
        numbers, height = torch.arange(rows, device=codes.device)[:, None], _CHUNK // columns + 1
        if rows <= height or type(codes) not in (Tensor, torch.nn.Parameter) or codes.is_meta:
            return self._rows(codes, scales, numbers).to(dtype)
        weight = codes.new_empty((rows, columns), dtype=dtype)
        for part, own, row in zip(weight.split(height), codes.split(height), numbers.split(height), strict=True):
            part.copy_(self._rows(own, scales, row))
        return weight

    def _rows(self, codes: Tensor, scales: Sequence[Tensor], row: Tensor) -> Tensor:
        rows, columns = codes.shape[0], self.columns(codes)
        group = math.gcd(columns, *(each.columns for each in self.blocks))
        column = torch.arange(0, columns, group, device=codes.device)
        operands = []
        for blocks, tensor, table in self.with_tables(scales):
            if blocks.flat:
                own = tensor[(row * columns + column) // blocks.columns]
            else:
                own = tensor[row // blocks.rows if blocks.rows else row * 0, column // (blocks.columns or columns)]
            operands.append((own if table is None else table[own.int()])[..., None])
        scale, *shift = evaluate([self.scale, *filter(None, [self.shift])], numbered(operands), codes.device)
        weight = self._values(codes).reshape(rows, -1, group) * scale
        return sum(shift, weight).reshape(rows, columns)

    def _values(self, codes: Tensor) -> Tensor:
        if self.bits == 8:
            return codes.float()
        shifts = 4 * (torch.arange(2, dtype=torch.int32, device=codes.device) ^ self.high_first)
        halves = (codes.int()[..., None] >> shifts) & 15
        if self.table:  # not `torch.tensor`, which would copy from the host
            return torch.stack([halves.new_full((), entry, dtype=torch.float32) for entry in self.table])[halves]
        return ((halves ^ 8) - 8 if self.signed else halves).float()


_BY_NAME: dict[str, Quantisation] = {}


def _dequantise(codes: Tensor, scales: Sequence[Tensor], name: str, dtype: torch.dtype) -> Tensor:
    """A stack of weights has a first axis in all its tensors."""
    if codes.dim() == 2:
        return Quantisation.named(name).dequantise(codes, scales, dtype)
    stack = _allocate(codes, scales, name, dtype)
    for weight, own, *others in zip(stack, codes, *scales, strict=True):
        weight.copy_(_dequantise(own, others, name, dtype))
    return stack


def _allocate(codes: Tensor, scales: Sequence[Tensor], name: str, dtype: torch.dtype) -> Tensor:
    return codes.new_empty((*codes.shape[:-1], Quantisation.named(name).columns(codes)), dtype=dtype)


_library = torch.library.Library("fxfuse", "FRAGMENT")
_library.define("dequantise(Tensor codes, Tensor[] scales, str name, ScalarType dtype) -> Tensor")
DEQUANTISE = torch.ops.fxfuse.dequantise.default
_library.impl(DEQUANTISE, _dequantise, "CompositeExplicitAutograd")
torch.library.register_fake(DEQUANTISE, _allocate, lib=_library)
