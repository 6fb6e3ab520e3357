"""Generates and launches the heads kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse.codegen import source
from fxfuse.codegen.arguments import WITH_ASSERTS, Strided, strided, vector
from fxfuse.codegen.heads import backward
from fxfuse.codegen.heads.spec import HeadFormula, HeadsSpec, JoinedHeadsSpec, Read
from fxfuse.codegen.kernel import Kernel, Run, kernel_for, reference
from fxfuse.codegen.tiles import Hardware, Sizes, Tile, blocks, power_of_two, row_tiles, tallest_tile
from fxfuse.ir.expr import COLUMN, IN_ROW, WIDTH, dtype_name, evaluate, numbered, operand

_SKELETON = "fxfuse.codegen.heads.skeleton"


class StreamArguments(NamedTuple):
    tensors: tuple[Strided, ...]
    out: Strided
    rows: int
    tokens: int
    heads: int


class HeadsKernel(Kernel[HeadsSpec]):
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        if self.spec.scatters:
            *sources, positions, cache = tensors
            return [cache.index_copy_(-2, positions, evaluated(self.spec.formula, sources))]
        return [self.spec.allocate(tensors)[0].copy_(evaluated(self.spec.formula, tensors))]

    def generate(self) -> source.Source:
        formula = self.spec.formula
        return source.fill(_SKELETON, "heads", WIDTH=formula.width, head_formula=code(formula))

    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        batch, heads, tokens, _ = (1, 1, *tensors[0].shape)[-4:]
        arguments = {
            "tensors": tuple(map(strided, tensors[: len(self.spec.formula.tensors)])),
            "out": strided(outputs[0]),
            "positions": None,
            "KEYS": None,
            "ROWS": batch * heads * tokens,
            "TOKENS": tokens,
            "HEADS": heads,
        }
        if self.spec.scatters:
            *_, positions, cache = tensors
            arguments.update(WITH_ASSERTS, positions=vector(positions), KEYS=cache.shape[-2])
        return arguments, Sizes(batch * heads * tokens, (self.spec.formula.width,))

    def programs(self, sizes: Sizes, tile: Tile) -> int:
        return blocks(sizes.rows, tile.m)

    def gpu_tiles(self, sizes: Sizes, gpu: Hardware) -> list[Tile]:
        return row_tiles(sizes.rows, power_of_two(sizes.columns[0]))

    def interpreter_tile(self, sizes: Sizes) -> Tile:
        return tallest_tile(sizes.rows, power_of_two(sizes.columns[0]))

    def with_gradients(self, run: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [backward.heads(run, self.spec, tensors)]


class JoinedHeadsKernel(Kernel[JoinedHeadsSpec]):
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        return [self.spec.in_parts(lambda spec, own: reference(spec, own)[0], tensors)]

    def generate(self) -> source.Source:
        formulas = [stream.formula for stream in self.spec.streams]
        bodies = source.cases("STREAM", map(code, formulas))
        return source.fill(_SKELETON, "joined_heads", WIDTH=formulas[0].width, stream_formula=bodies)

    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        (out,), inputs, streams = outputs, [own for _, own in self.spec.split(tensors)], []
        parts = out.split([own[0].shape[self.spec.axis] for own in inputs], self.spec.axis)
        for own, part in zip(inputs, parts, strict=True):
            batch, heads, tokens, _ = (1, 1, *part.shape)[-4:]
            sizes = batch * heads * tokens, tokens, heads
            streams.append(StreamArguments(tuple(map(strided, own)), strided(part), *sizes))
        return {"streams": tuple(streams)}, Sizes(out.shape[:-1].numel(), (out.shape[-1],))

    def programs(self, sizes: Sizes, tile: Tile) -> int:
        return blocks(sizes.rows, tile.m) + len(self.spec.streams) - 1  # each stream may end in a partial block

    def gpu_tiles(self, sizes: Sizes, gpu: Hardware) -> list[Tile]:
        return row_tiles(sizes.rows, power_of_two(sizes.columns[0]))

    def interpreter_tile(self, sizes: Sizes) -> Tile:
        return tallest_tile(sizes.rows, power_of_two(sizes.columns[0]))

    def with_gradients(self, run: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self.spec.in_parts(lambda spec, own: kernel_for(spec).differentiable(run, own)[0], tensors)]


def evaluated(formula: HeadFormula, tensors: Sequence[Tensor]) -> Tensor:
    first = tensors[0]
    variables = numbered([_moved(tensors[read.tensor], read, formula.width) for read in formula.reads])
    variables[COLUMN.name] = torch.arange(formula.width, device=first.device)
    variables[IN_ROW.name] = first.new_ones(formula.width, dtype=torch.bool)
    variables[WIDTH.name] = first.new_full((), formula.width, dtype=torch.float32)
    (value,) = evaluate([formula.value], variables, first.device)
    return value.expand(*first.shape[:-1], formula.width).to(formula.dtype)


def _moved(tensor: Tensor, read: Read, width: int) -> Tensor:
    """Gathers the columns that `read` names. The other columns hold arbitrary values, which the formula ignores."""
    if not read.step:
        return tensor[..., read.offset : read.offset + 1] if tensor.dim() else tensor
    columns = torch.arange(width, device=tensor.device).clamp(read.first, read.end - 1)
    return tensor.index_select(-1, (columns + read.shift) // read.repeat * read.step + read.offset)


def code(formula: HeadFormula) -> list[str]:
    """Returns the formula as Triton code, for the body of a function such as the skeleton's `head_formula`."""
    variables = {COLUMN.name: "columns.to(tl.float32)", WIDTH.name: f"tl.full((1, 1), {formula.width}, tl.float32)"}
    variables |= {operand(index).name: _load(read, formula) for index, read in enumerate(formula.reads)}
    lines, (result,) = source.statements([formula.value], variables)
    return [
        "columns = tl.arange(0, BLOCK)[None, :]",
        f"in_row = within(columns, {formula.width}, BLOCK)",
        *(f"start{index} = at(tensors[{index}], rows)" for index in range(len(formula.tensors))),
        *lines,
        f"return tl.where(in_row, {result}, 0.0).to(tl.{dtype_name(formula.dtype)})",
    ]


def _load(read: Read, formula: HeadFormula) -> str:
    moved = f"(columns + {read.shift})" if read.shift else "columns"
    for operator, amount, neutral in (("//", read.repeat, 1), ("*", read.step, 1), ("+", read.offset, 0)):
        if amount != neutral:
            moved += f" {operator} {amount}"
    masks = ["rows.inside", f"(columns < {read.end})" if read.end < formula.width else "in_row"]
    if read.first:
        masks.append(f"(columns >= {read.first})")
    address = f"start{read.tensor} + ({moved}).to(tl.int64) * tensors[{read.tensor}].column"
    return source.load(address, masks, formula.tensors[read.tensor])
