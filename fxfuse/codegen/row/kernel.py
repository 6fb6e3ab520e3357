"""Generates and launches the row kernel."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxfuse.codegen import source
from fxfuse.codegen.arguments import Constant, FactorMatrix, Matrix, Repeated, fixed_strides, matrix
from fxfuse.codegen.kernel import Call, Kernel, Launcher, Run, without_autocast
from fxfuse.codegen.row import backward
from fxfuse.codegen.row.spec import Factor, Operand, RowSpec
from fxfuse.codegen.tiles import (
    Hardware,
    Sizes,
    Tile,
    blocks,
    dot_size,
    power_of_two,
    row_tiles,
    snug_block,
    tallest_tile,
)
from fxfuse.ir.expr import IN_ROW, WIDTH, evaluate, numbered, operand

_SUMMING_PROGRAMS = 1024  # enough to keep a large GPU's memory busy, and few enough that their sums stay small
_RANK_STEP = 32


class RowKernel(Kernel[RowSpec]):
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        first, variables = tensors[0], numbered(tensors)
        if self.spec.reduces:
            variables[IN_ROW.name] = first.new_ones(first.shape[-1], dtype=torch.bool)
            variables[WIDTH.name] = first.new_full((), first.shape[-1], dtype=torch.float32)
        with without_autocast(first) if self.spec.multiplies else contextlib.nullcontext():
            values = evaluate([output.value for output in self.spec.outputs], variables, first.device)
        results = []
        for value, output in zip(values, self.spec.outputs, strict=True):
            shape = output.shape(first.shape)
            value = value.expand(shape) if output.rows else value.expand(first.shape).sum_to_size(shape)
            results.append(value.to(output.dtype, copy=True, memory_format=torch.contiguous_format))
        return results

    def generate(self) -> source.Source:
        return source.fill("fxfuse.codegen.row.skeleton", "row", formulas=formulas(self.spec, loads(self.spec)))

    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        rows, width = tensors[0].shape[:-1], tensors[0].shape[-1]
        arguments = {
            "operands": operands(tensors, rows, self.spec.operands),
            "outputs": tuple(outputs),
            "partial_sums": tuple(outputs[index] for index in self.spec.summed),  # `launch` replaces these
            "M": rows.numel(),
            "N": width,
        }
        return arguments, Sizes(rows.numel(), (width,))

    def programs(self, sizes: Sizes, tile: Tile) -> int:
        down, across = blocks(sizes.rows, tile.m), blocks(sizes.columns[0], tile.n)
        return across * (min(down, blocks(_SUMMING_PROGRAMS, across)) if self.spec.summed else down)

    def gpu_tiles(self, sizes: Sizes, gpu: Hardware) -> list[Tile]:
        if self.spec.multiplies:
            return [Tile(1, 32) if sizes.rows == 1 else Tile(min(dot_size(sizes.rows), 64), 64, stages=2)]
        whole = power_of_two(sizes.columns[0])
        return row_tiles(sizes.rows, whole if self.spec.reduces else min(whole, 1024))

    def interpreter_tile(self, sizes: Sizes) -> Tile:
        (width,) = sizes.columns
        rows = dot_size(sizes.rows) if self.spec.multiplies else sizes.rows
        return tallest_tile(rows, power_of_two(width) if self.spec.reduces else snug_block(width, 1024))

    def launch(self, device: Launcher, call: Call, tile: Tile) -> None:
        (width,) = call.sizes.columns
        count = call.programs(tile) // blocks(width, tile.n)
        partial_sums = tuple(call.outputs[index].new_empty(count, width) for index in self.spec.summed)
        device.launch(self.source, replace(call, arguments=call.arguments | {"partial_sums": partial_sums}), tile)
        for index, sums in zip(self.spec.summed, partial_sums, strict=True):
            torch.sum(sums, 0, out=call.outputs[index])

    def with_gradients(self, run: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
        return backward.row(run, self.spec, tensors)


def operands(
    tensors: Sequence[Tensor], rows: torch.Size, kinds: Sequence[Operand] = ()
) -> tuple[Matrix | Repeated | FactorMatrix, ...]:
    """Returns the tensors as matrices. One that varies along leading axes that are not adjacent is copied.

    `kinds` is needed only if some of them are factors.
    """

    def as_matrix(tensor: Tensor, kind: Operand | None) -> Matrix | Repeated | FactorMatrix:
        if isinstance(kind, Factor):
            whole = dot_size(rank := tensor.shape[-1])
            return FactorMatrix(*fixed_strides(tensor), *map(Constant, (rank, whole, min(whole, _RANK_STEP))))
        if tensor.dim() < 2 or (count := tensor.shape[:-1].numel()) in (1, rows.numel()):
            return matrix(tensor)
        varying = [axis for axis, size in enumerate(tensor.shape[:-1], len(rows) + 1 - tensor.dim()) if size != 1]
        if rows[varying[0] : varying[-1] + 1].numel() != count:
            return matrix(tensor.expand(*rows, -1))
        return Repeated(*matrix(tensor), rows[varying[-1] + 1 :].numel(), count)

    return tuple(itertools.starmap(as_matrix, itertools.zip_longest(tensors, kinds)))


def loads(spec: RowSpec, first: int = 0) -> dict[str, str]:
    """Returns the code that loads each variable. The kernel's `operands` tuple starts at operand number `first`."""
    variables = {WIDTH.name: "tl.full((1, 1), N, tl.float32)"}
    for place, each in enumerate(spec.operands[first:]):
        if isinstance(each, Factor):
            along = "rows, in_batch" if each.rows else "columns, in_row"
            variables[operand(first + place).name] = f"load_factor(operands[{place}], rows, {along}, {each.rows})"
            continue
        address = f"row_starts(operands[{place}], rows)" if each.rows else f"operands[{place}].pointer"
        masks = ["in_batch"] if each.rows else []
        if each.columns:
            address += f" + columns * operands[{place}].column"
            masks.append("in_row")
        variables[operand(first + place).name] = source.load(address, masks, each.dtype)
    return variables


def formulas(spec: RowSpec, variables: dict[str, str]) -> list[str]:
    """Returns the Triton code that evaluates the outputs and stores them."""
    lines, results = source.statements([output.value for output in spec.outputs], variables)
    totals: list[str] = []
    for index, (output, result) in enumerate(zip(spec.outputs, results, strict=True)):
        if not output.rows:
            totals.append(f"totals[{len(totals)}] + tl.where(in_batch, {result}, 0.0)")
        elif output.columns:
            lines.append(f"tl.store(outputs[{index}] + rows * N + columns, {result}, in_batch & in_row)")
        else:
            lines.append(f"tl.store(outputs[{index}] + rows, {result}, in_batch)")
    return [*lines, f"return [{', '.join(totals)}]"] if totals else lines
