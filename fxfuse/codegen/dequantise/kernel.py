"""Generates the code that reads quantised weights, and launches the dequantising kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse.codegen import source
from fxfuse.codegen.arguments import Matrix, matrix
from fxfuse.codegen.dequantise.spec import DequantiseSpec
from fxfuse.codegen.kernel import Kernel
from fxfuse.codegen.tiles import Hardware, Sizes, Tile, blocks, power_of_two, snug_block, tallest_tile
from fxfuse.ir.expr import number, operand
from fxfuse.ir.quantisation import DEQUANTISE, Blocks, Quantisation


class Codes(NamedTuple):
    pointer: Tensor
    row: int
    scales: tuple[Matrix, ...]


class DequantiseKernel(Kernel[DequantiseSpec]):
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        """One opaque op. A compiler would share its steps with a forward pass's, and keep the weight for backward."""
        return [DEQUANTISE(tensors[0], tensors[1:], self.spec.quantisation.name, self.spec.dtype)]

    def generate(self) -> source.Source:
        return source.fill("fxfuse.codegen.dequantise.skeleton", "dequantise", **reading_code(self.spec.quantisation))

    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        (rows, columns), quantisation = outputs[0].shape, self.spec.quantisation
        weight = codes(quantisation, tensors[0], tensors[1:])
        arguments = {"weight": weight, "result": outputs[0], "M": rows, "N": columns, "RUN": quantisation.run(columns)}
        return arguments, Sizes(rows, (columns,))

    def programs(self, sizes: Sizes, tile: Tile) -> int:
        return blocks(sizes.rows, tile.m) * blocks(sizes.columns[0], tile.n)

    def gpu_tiles(self, sizes: Sizes, gpu: Hardware) -> list[Tile]:
        n = min(power_of_two(sizes.columns[0]), 512)
        return [Tile(4096 // n, n), Tile(8192 // n, n)]

    def interpreter_tile(self, sizes: Sizes) -> Tile:
        return tallest_tile(sizes.rows, snug_block(sizes.columns[0], 1024))

    def test_inputs(self, tensors: Sequence[Tensor], random_like: Callable[[Tensor], Tensor]) -> list[Tensor]:
        return list(tensors)


def check_fit(quantisation: Quantisation, weight: Tensor, scales: Sequence[Tensor]) -> None:
    shape, shapes = (*weight.shape[:-1], quantisation.columns(weight)), [tuple(each.shape) for each in scales]
    if reason := quantisation.why_unfit(shape, shapes) or quantisation.why_unreadable(shape[-1]):
        raise ValueError(f"no kernel can read this quantised weight: {reason}")


def codes(quantisation: Quantisation, weight: Tensor, scales: Sequence[Tensor]) -> Codes:
    """Returns a weight as a kernel takes it. Codes whose rows do not consist of aligned words are copied."""
    check_fit(quantisation, weight, scales)
    if weight.stride(1) != 1 or weight.stride(0) % 4 or weight.data_ptr() % 4:
        weight = weight.clone(memory_format=torch.contiguous_format)
    return Codes(weight, weight.stride(0), tuple(map(matrix, scales)))


def reading_code(quantisation: Quantisation | None) -> dict[str, Any]:
    """Returns what `shared_skeleton.py` needs, as keywords for `source.fill`."""
    if quantisation is None:
        return {}
    loads, variables = [], {}
    for index, (each, place, table) in enumerate(quantisation.with_tables(range(quantisation.tensors))):
        loads.append(f"tl.load({_address(each, f'scales[{place}]')}, inside, 0.0)")
        loaded = f"loaded[{index}]"
        if table is not None:
            loaded = f"tl.load(scales[{table}][0] + {loaded}.to(tl.int32) * scales[{table}][2])"
        by_row = f"tl.reshape({loaded}, (ROWS, loaded[0].shape[0] // ROWS))"
        variables[operand(index).name] = source.as_value(by_row, torch.float32)
    return {
        "BITS": quantisation.bits,
        "SIGNED": quantisation.signed,
        "HIGH_FIRST": quantisation.high_first,
        "HAS_TABLE": bool(quantisation.table),
        "HAS_SHIFT": quantisation.shift is not None,
        "table_entry": [f"return {_selection(quantisation.table)}"] if quantisation.table else [],
        "load_scales": [f"return ({', '.join(loads)},)"],
        "scale_and_shift": source.returning([quantisation.scale, quantisation.shift or number(0.0)], variables),
    }


def _address(each: Blocks, tensor: str) -> str:
    """Returns the addresses in the shape of the mask, also for a tensor with one element."""
    if each.flat:
        return f"{tensor}[0] + (rows * K + columns) // {each.columns} * {tensor}[2]"
    row = f"rows // {each.rows} * {tensor}[1]" if each.rows else "rows * 0"
    return f"{tensor}[0] + {row}" + (f" + columns // {each.columns} * {tensor}[2]" if each.columns else "")


def _selection(table: Sequence[float]) -> str:
    if (half := len(table) // 2) == 0:
        return f"tl.full((), {source.literal(table[0])}, tl.float32)"
    return f"tl.where((code & {half}) != 0, {_selection(table[half:])}, {_selection(table[:half])})"
