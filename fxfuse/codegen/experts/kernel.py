"""Generates and launches the experts' kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse.codegen import source
from fxfuse.codegen.arguments import (
    Constant,
    FactorMatrix,
    Matrix,
    Repeated,
    Strided,
    Vector,
    dot_precision,
    matrix,
    strided,
    vector,
)
from fxfuse.codegen.dequantise.kernel import check_fit, reading_code
from fxfuse.codegen.experts import backward, tiles, vendor
from fxfuse.codegen.experts.order import sort_pairs
from fxfuse.codegen.experts.random_ids import random_ids
from fxfuse.codegen.experts.spec import ExpertsSpec, Stack, unchanged
from fxfuse.codegen.kernel import (
    Call,
    Kernel,
    Launcher,
    Run,
    Schedule,
    bind,
    counters,
    fused,
    is_finite,
    reference,
    run_default,
    staged,
)
from fxfuse.codegen.matmul import kernel as matmul
from fxfuse.codegen.row import kernel as row
from fxfuse.codegen.row.spec import Operand, RowSpec
from fxfuse.codegen.tiles import Bucket, Hardware, Sizes, Tile, Work, blocks
from fxfuse.ir.expr import Expr, operand, substitute
from fxfuse.ir.routed import PRODUCT


class Routes(NamedTuple):
    ids: Vector
    gates: tuple[Vector, ...]  # one or none
    experts: Constant
    choices: Constant
    slots: Constant  # the pairs in the block of a program that computes one row
    scanned: Constant  # the size of a block that holds all pairs, if they are not sorted


class StackArguments(NamedTuple):
    pointer: Tensor
    expert: int
    row: int
    column: int
    bias: tuple[Matrix, ...]  # one or none
    scale: tuple[Matrix, ...]
    blocks: tuple[Strided, ...]


class Results(NamedTuple):
    operands: tuple[Matrix | Repeated | FactorMatrix, ...]
    outputs: tuple[Tensor, ...]
    width: Constant


class Partials(NamedTuple):
    """The memory in which the programs that have a token's pairs meet."""

    sums: Tensor
    counters: Tensor


class ExpertsKernel(Kernel[ExpertsSpec]):
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        spec = self.spec
        # A product of quantised weights could overflow fp16 before it is scaled.
        dtype = torch.float32 if exact or (spec.scaled and spec.dtype == torch.float16) else spec.dtype

        def multiply(x: Tensor, ids: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
            return [PRODUCT(x.to(spec.dtype), ids, weight, spec.repeats, dtype) for weight in weights]

        return vendor.in_steps(spec, tensors, multiply, reference)

    def generate(self) -> source.Source:
        spec = self.spec
        products = {operand(index).name: f"products[{index}]" for index in range(spec.products)}
        return source.fill(
            "fxfuse.codegen.experts.skeleton",
            "experts",
            DTYPE=spec.dtype,
            REPEATS=spec.repeats,
            SUMS=spec.sums is not None,
            INTERLEAVED=spec.interleaved,
            finish=row.formulas(spec.epilogue, row.loads(spec.epilogue, spec.products) | products),
            **matmul.prologue_code(spec.prologue),
            **reading_code(spec.quantisation),
        )

    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        named = self.spec.split(tensors)
        weight, choices = named.stacks[0].weight, named.ids.shape[1]
        count, width, depth = weight.shape
        widest = max(named.x.element_size(), weight.element_size())
        sizes = Sizes(named.ids.numel(), (width,), (depth,), count, widest, weight.stride(2) != 1, choices=choices)
        norm = row.operands(named.prologue, named.x.shape[:-1]) or None
        gates = () if named.gates is None else (vector(named.gates.flatten()),)
        numbers = map(Constant, (count, choices, tiles.slots(self.spec, sizes), tiles.FEW_PAIRS))
        arguments = {
            "x": matmul.Input(*matrix(named.x), Constant(depth)),
            "norm": norm,
            "routes": Routes(vector(named.ids.flatten()), gates, *numbers),
            "stacks": tuple(map(self._stack, named.stacks)),
            "results": Results(
                row.operands(named.operands, outputs[0].shape[:1]), tuple(outputs), Constant(outputs[0].shape[1])
            ),
            "order": None,  # `launch` adds these two
            "partials": None,
            "M": sizes.rows,
            "N": width,
        }
        return arguments, sizes

    def _stack(self, stack: Stack[Tensor]) -> StackArguments:
        weight, quantisation = stack.weight, self.spec.quantisation
        if quantisation is None or stack.scale is None:
            return StackArguments._make((weight, *weight.stride(), _table(stack.bias), _table(stack.scale), ()))
        check_fit(quantisation, weight, [stack.scale])
        weight = weight if weight.stride(2) == 1 else weight.contiguous()
        return StackArguments._make((weight, *weight.stride(), _table(stack.bias), (), (strided(stack.scale),)))

    def constants(self, sizes: Sizes, tile: Tile) -> dict[str, Any]:
        loop = matmul.loop_for(self.spec.prologue, sizes, tile, early=False, quantisation=self.spec.quantisation)
        return super().constants(sizes, tile) | {"LOOP": loop}

    def programs(self, sizes: Sizes, tile: Tile) -> int:
        return tiles.count(self.spec, sizes, tile)

    def gpu_tiles(self, sizes: Sizes, gpu: Hardware) -> list[Tile]:
        return tiles.for_gpu(self.spec, sizes, gpu)

    def interpreter_tile(self, sizes: Sizes) -> Tile:
        return tiles.for_interpreter(self.spec, sizes)

    def launch(self, device: Launcher, call: Call, tile: Tile) -> None:
        x, ids, sizes, added = *call.tensors[:2], call.sizes, dict[str, Any]()
        if tile.m > 1 and sizes.rows > tiles.FEW_PAIRS:
            if self.spec.sums:
                _sum_afterwards(device, call, tile)
                return
            added["order"] = sort_pairs(device, ids, sizes.batches)
        elif tile.m > 1 and self.spec.sums:
            sums = x.new_empty((sizes.rows, *sizes.columns), dtype=torch.float32)
            added["partials"] = Partials(sums, counters(x, blocks(sizes.columns[0], tile.n)))
        device.launch(self.source, replace(call, arguments=call.arguments | added), tile)

    def schedules(self, call: Call, offered: Sequence[Tile]) -> list[Schedule]:
        if self.spec.prologue is None or call.sizes.rows <= tiles.FEW_PAIRS:
            return list(map(fused, offered))
        return [staged(tile, matmul.run_prologue) for tile in offered]

    def vendor_schedules(self, call: Call) -> list[Schedule]:
        is_offered = call.sizes.rows > tiles.FEW_PAIRS and vendor.takes(self.spec, call.tensors)
        return [Schedule("vendor library", _grouped)] if is_offered else []

    def with_gradients(self, run: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
        return backward.experts(run, self.spec, tensors)

    def bucket(self, call: Call) -> Bucket:
        bucket, sizes = super().bucket(call), call.sizes
        return bucket._replace(batches=sizes.batches, depth=(*sizes.depth, sizes.choices), precision=dot_precision())

    def family(self, bucket: Bucket) -> Hashable:
        """Keeps apart the gathered rows, the unsorted tiles and the sorted ones, which compile separately."""
        sizes = Sizes(bucket.rows, (), batches=bucket.batches, choices=bucket.depth[-1])
        return bucket._replace(rows=0), tiles.is_gathered(sizes), bucket.rows <= tiles.FEW_PAIRS

    def work(self, sizes: Sizes, tile: Tile) -> Work:
        return tiles.work(self.spec, sizes, tile)

    def test_inputs(self, tensors: Sequence[Tensor], random_like: Callable[[Tensor], Tensor]) -> list[Tensor]:
        x, ids, *others = tensors
        ids = random_ids(ids, len(others[0]), random_like)
        return [
            random_like(x),
            ids,
            *(each if each.element_size() == 1 or is_finite(each) else random_like(each) for each in others),
        ]

    @property
    def product_dtype(self) -> torch.dtype:
        return self.spec.dtype


def _table(tensor: Tensor | None) -> tuple[Matrix, ...]:
    return () if tensor is None else (matrix(tensor),)


def _grouped(device: Launcher, call: Call) -> list[Tensor]:
    multiply = functools.partial(vendor.grouped, device, call.spec.repeats)
    return vendor.in_steps(call.spec, call.tensors, multiply, functools.partial(run_default, device))


def _sum_afterwards(device: Launcher, call: Call, tile: Tile) -> None:
    """Stores each pair's product, and adds up each token's in a row kernel. One program would take too long."""
    spec, named = call.spec, call.spec.split(call.tensors)
    unsummed = replace(spec, sums=None, epilogue=unchanged(spec.dtype))
    products = bind(unsummed, replace(named, gates=None, operands=[]).flat())
    products.kernel.launch(device, products, tile)
    terms = products.outputs[0].unflatten(0, named.ids.shape).unbind(1)
    gates = () if named.gates is None else named.gates.split(1, 1)
    adding = _adding(spec, len(terms), gates[0].dtype if gates else None)
    run_default(device, adding, [terms[0], *named.operands, *terms[1:], *gates], call.outputs)


@functools.cache
def _adding(spec: ExpertsSpec, choices: int, gates: torch.dtype | None) -> RowSpec:
    """Returns the epilogue with the sum before it. Its further operands are the other terms, then any gates."""
    count = len(spec.epilogue.operands)
    terms: list[Expr] = [operand(0), *(operand(count + slot) for slot in range(choices - 1))]
    operands = (Operand(spec.dtype), *spec.epilogue.operands[1:], *[Operand(spec.dtype)] * (choices - 1))
    if gates is not None:
        terms = [term * operand(len(operands) + slot) for slot, term in enumerate(terms)]
        operands += (Operand(gates, columns=False),) * choices
    total = {operand(0): sum(terms[1:], terms[0])}
    return RowSpec(operands, tuple(replace(out, value=substitute(out.value, total)) for out in spec.epilogue.outputs))
