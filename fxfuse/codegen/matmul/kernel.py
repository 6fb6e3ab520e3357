"""Generates and launches the matmul kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse.codegen import source
from fxfuse.codegen.arguments import Constant, Matrix, Vector, dot_precision, matrix, vector
from fxfuse.codegen.kernel import (
    Call,
    Kernel,
    Launcher,
    Run,
    Schedule,
    fused,
    is_finite,
    reference,
    run_default,
    staged,
)
from fxfuse.codegen.matmul import backward, fp8, packed, tiles, vendor
from fxfuse.codegen.matmul.spec import Branch, MatmulSpec
from fxfuse.codegen.row import kernel as row
from fxfuse.codegen.tiles import Bucket, Sizes, Tile, Work, blocks, power_of_two
from fxfuse.ir.expr import Expr, operand, substitute, walk
from fxfuse.ir.limits import FP8

_PROLOGUE_ROWS = 128  # up to this many rows, recomputing a norm in each column tile may cost less than a launch


class Input(NamedTuple):
    pointer: Tensor
    row: int
    column: int
    depth: int


class BranchArguments(NamedTuple):
    number: Constant
    width: Constant
    weights: tuple[tuple[Matrix, ...], ...]  # for each input of the group, the weights that multiply it
    tensors: tuple[tuple[Vector, ...], tuple[Matrix, ...], tuple[Tensor, ...]]  # biases, operands and outputs


class Group(NamedTuple):
    inputs: tuple[Input, ...]
    branches: tuple[BranchArguments, ...]
    summed: Constant


class Loop(NamedTuple):
    """The compile-time settings of the loop over K."""

    block: Constant
    stages: int | None
    precision: str


class MatmulKernel(Kernel[MatmulSpec]):
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        return vendor.matmul(self.spec, tensors, functools.partial(vendor.products, exact=exact), reference)

    def generate(self) -> source.Source:
        spec, with_prologue = self.spec, {}
        if spec.prologue is not None:
            (output,) = spec.prologue.outputs
            passes = _passes(output.value)
            variables = row.loads(spec.prologue) | {f"sum{i}": f"sums[{i}]" for i in range(len(passes))}
            bodies = source.cases("PASS", (source.returning([each], variables) for each in passes))
            with_prologue = {"PROLOGUE_SUMS": len(passes) - 1, "PROLOGUE_DTYPE": output.dtype, "prologue": bodies}
        return source.fill(
            "fxfuse.codegen.matmul.skeleton",
            "matmul",
            DTYPE=torch.float32 if spec.dtype in FP8 else spec.dtype,
            IN_FP8=spec.dtype in FP8,
            ANY_DEPTH=spec.any_depth,
            epilogue=source.cases("BRANCH", map(_epilogue, spec.branches)),
            **with_prologue,
        )

    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        spec, named, rows = self.spec, self.spec.split(tensors), tensors[0].shape[:-1]
        linears = [linear for branch in named.branches for linear in branch.linears]
        # Branches choose among their weights' pointers, which must have one type. Only autocast lets the dtypes differ.
        is_mixed = len(spec.branches) > 1 and len({linear.weight.dtype for linear in linears}) > 1
        norm = row.operands(named.prologue, rows) or None
        inputs = [
            Input(*(norm[0] if norm else matrix(x)), x.shape[-1] if spec.any_depth else Constant(x.shape[-1]))
            for x in named.inputs
        ]
        alike: dict[tuple[bool, tuple[int, ...]], list[BranchArguments]] = {}
        unassigned = iter(outputs)
        for number, (branch, own) in enumerate(zip(spec.branches, named.branches, strict=True)):
            weights = [matrix(each.weight.to(spec.dtype) if is_mixed else each.weight) for each in own.linears]
            biases = tuple(vector(each.bias) for each in own.linears if each.bias is not None)
            stored = tuple(next(unassigned) for _ in branch.epilogue.outputs)
            by_input = tuple(tuple(weights[index] for index in readers) for readers in _readers(branch).values())
            arguments = BranchArguments(
                Constant(number),
                Constant(len(own.linears[0].weight)),
                by_input,
                (biases, row.operands(own.operands, rows), stored),
            )
            alike.setdefault((branch.summed, tuple(each.input for each in branch.products)), []).append(arguments)
        groups = tuple(
            Group(tuple(inputs[index] for index in dict.fromkeys(read)), tuple(branches), Constant(summed))
            for (summed, read), branches in alike.items()
        )
        sizes = Sizes(
            rows.numel(),
            columns=tuple(len(branch.linears[0].weight) for branch in named.branches),
            depth=tuple(x.shape[-1] for x in named.inputs),
            element_bytes=max(t.element_size() for linear in linears for t in (linear.x, linear.weight)),
            transposed=linears[0].weight.stride(1) != 1,
        )
        return {"groups": groups, "norm": norm, "M": sizes.rows}, sizes

    def constants(self, sizes: Sizes, tile: Tile) -> dict[str, Any]:
        # Triton pipelines a loop with no dot only on request. A step of the prologue's sums gives each thread 16 terms.
        loop = Loop(Constant(tile.k), tile.stages if tile.m == 1 else None, dot_precision())
        block_sum = min(power_of_two(sizes.depth[0]), max(512 * tile.warps // tile.m, tile.k))
        return super().constants(sizes, tile) | {"BLOCK_SUM": block_sum if self.spec.prologue else None, "LOOP": loop}

    def programs(self, sizes: Sizes, tile: Tile) -> int:
        return blocks(sizes.rows, tile.m) * sum(blocks(width, tile.n) for width in sizes.columns)

    def gpu_tiles(self, sizes: Sizes, shared_bytes: int) -> list[Tile]:
        return tiles.for_gpu(self.spec, sizes, shared_bytes)

    def interpreter_tile(self, sizes: Sizes) -> Tile:
        return tiles.for_interpreter(self.spec, sizes)

    def schedules(self, call: Call, offered: Sequence[Tile]) -> list[Schedule]:
        whole = [fused(tile) for tile in offered]
        if self.spec.prologue is None:
            return whole
        in_stages = [staged(tile, _run_prologue) for tile in offered]
        if call.sizes.rows <= tiles.DECODE_ROWS:
            return whole + in_stages[:2]
        return in_stages + whole[:1] if call.sizes.rows <= _PROLOGUE_ROWS else in_stages

    def vendor_schedules(self, call: Call) -> list[Schedule]:
        plain = Schedule("vendor library", _using(vendor.fp8_products if self.spec.dtype in FP8 else vendor.products))
        if packed.adjacency(self.spec, call.tensors):
            return [Schedule("vendor library, packed", _using(packed.products), reads_addresses=True), plain]
        return [plain]

    def differentiable(self, run: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.spec.recipe is None:
            return super().differentiable(run, tensors)
        return fp8.matmul(run, replace(self.spec, recipe=None), tensors, self.spec.recipe)

    def with_gradients(self, run: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
        return backward.matmul(run, self.spec, tensors)

    def bucket(self, call: Call) -> Bucket:
        depth = tuple(map(power_of_two, call.sizes.depth)) if self.spec.any_depth else call.sizes.depth
        adjacency = packed.adjacency(self.spec, call.tensors)
        return super().bucket(call)._replace(depth=depth, precision=dot_precision(), packed=adjacency)

    def family(self, bucket: Bucket) -> Hashable:
        """Keeps decoding apart from prompts, which come first and would otherwise pass their tiles on to it."""
        regime = bucket.rows == 1, bucket.rows <= tiles.DECODE_ROWS
        return super().family(bucket._replace(depth=()) if self.spec.any_depth else bucket), regime

    def work(self, sizes: Sizes, tile: Tile) -> Work:
        return tiles.work(self.spec, sizes, tile)

    def test_inputs(self, tensors: Sequence[Tensor], random_like: Callable[[Tensor], Tensor]) -> list[Tensor]:
        return [random_like(t) if i < self.spec.inputs or not is_finite(t) else t for i, t in enumerate(tensors)]

    @property
    def product_dtype(self) -> torch.dtype:
        return self.spec.dtype


def _run_prologue(device: Launcher, call: Call) -> tuple[MatmulSpec, Sequence[Tensor]]:
    spec, tensors = call.spec, call.tensors
    return spec.after_prologue(tensors, *run_default(device, spec.prologue, spec.split(tensors).prologue))


def _using(multiply: vendor.Multiply) -> Callable[[Launcher, Call], list[Tensor]]:
    return lambda device, call: vendor.matmul(call.spec, call.tensors, multiply, functools.partial(run_default, device))


def _readers(branch: Branch) -> dict[int, list[int]]:
    """Maps each input to the indices of the products that read it. The kernel computes them in this order."""
    readers: dict[int, list[int]] = {}
    for number, product in enumerate(branch.products):
        readers.setdefault(product.input, []).append(number)
    return readers


def _epilogue(branch: Branch) -> list[str]:
    computed = [number for readers in _readers(branch).values() for number in readers]
    biased = [number for number, product in enumerate(branch.products) if product.bias]
    variables = {}
    for number in range(branch.accumulators):
        value = f"products[{computed.index(number)}]"
        if number in biased:
            bias = f"biases[{biased.index(number)}]"
            value += " + " + source.load(f"{bias}.pointer + columns * {bias}.stride", ["in_row"], torch.float32)
        variables[operand(number).name] = value
    return row.formulas(branch.epilogue, variables | row.loads(branch.epilogue, branch.accumulators))


def _passes(root: Expr) -> list[Expr]:
    """Returns the terms of each row sum, then `root`, with earlier sums replaced by `sum0`, `sum1` and so on."""
    sums = [expr for expr in walk([root]) if expr.op == "row_sum"]
    known = {expr: Expr("variable", name=f"sum{index}") for index, expr in enumerate(sums)}
    return [substitute(expr, known) for expr in (*(each.args[0] for each in sums), root)]
