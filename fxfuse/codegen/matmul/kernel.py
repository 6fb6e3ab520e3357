"""Generates and launches the matmul kernel."""

from __future__ import annotations

import functools
import math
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
    Vector,
    dot_precision,
    matrix,
    tensors_in,
    vector,
)
from fxfuse.codegen.dequantise.kernel import Codes, codes, reading_code
from fxfuse.codegen.kernel import (
    Call,
    Kernel,
    Launcher,
    Linear,
    Run,
    Schedule,
    Spec,
    bind,
    counters,
    fused,
    is_finite,
    reference,
    run_default,
    staged,
)
from fxfuse.codegen.matmul import backward, fp8, loss, packed, tiles, vendor
from fxfuse.codegen.matmul.adapters import after_downs
from fxfuse.codegen.matmul.spec import Branch, MatmulSpec
from fxfuse.codegen.row import kernel as row
from fxfuse.codegen.row.spec import RowSpec
from fxfuse.codegen.tiles import Bucket, Hardware, Sizes, Tile, Work, power_of_two
from fxfuse.ir.expr import Expr, operand, substitute, walk
from fxfuse.ir.limits import FP8
from fxfuse.ir.quantisation import Quantisation

_PROLOGUE_ROWS = 128  # up to this many rows, recomputing a norm in each column tile may cost less than a launch
_SKIPPING_ROWS = 256  # below this, reading the order of the rows costs more than skipping some saves


class Input(NamedTuple):
    pointer: Tensor
    row: int
    column: int
    depth: int


class BranchArguments(NamedTuple):
    number: Constant
    width: Constant
    skips_rows: Constant
    weights: tuple[tuple[Matrix | Codes, ...], ...]  # for each input of the group, the weights that multiply it
    # The biases, the operands and the outputs.
    tensors: tuple[tuple[Vector, ...], tuple[Matrix | Repeated | FactorMatrix, ...], tuple[Tensor, ...]]


class Group(NamedTuple):
    inputs: tuple[Input, ...]
    branches: tuple[BranchArguments, ...]
    summed: Constant


class Loop(NamedTuple):
    """The compile-time settings of the loop over K."""

    block: Constant
    sum_block: Constant  # the step of the prologue's sums
    precision: str
    early: bool  # the first step of the weights is loaded before the wait
    narrow: bool  # a step has fewer than two elements for each thread
    persistent: bool
    x_transposed: bool
    w_transposed: bool
    even_rows: bool  # 16 divides M, which matters only for a transposed input
    run: Constant  # how many quantised weights share a scale and a load


class Partials(NamedTuple):
    """The memory in which the programs that share a tile's depth meet."""

    sums: Tensor
    counters: Tensor
    products: Constant


class MatmulKernel(Kernel[MatmulSpec]):
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        if self.spec.loss:
            return loss.reference(self.spec, tensors)
        plain = vendor.dequantised(self.spec, tensors, _in_steps)
        return vendor.matmul(*plain, functools.partial(vendor.products, exact=exact), reference)

    def generate(self) -> source.Source:
        spec = self.spec
        return source.fill(
            "fxfuse.codegen.matmul.skeleton",
            "matmul",
            DTYPE=torch.float32 if spec.dtype in FP8 else spec.dtype,
            IN_FP8=spec.dtype in FP8,
            ANY_DEPTH=spec.any_depth,
            EPILOGUE_MULTIPLIES=any(branch.epilogue.multiplies for branch in spec.branches),
            epilogue_inputs=source.cases("BRANCH", map(_epilogue_inputs, spec.branches)),
            epilogue=source.cases("BRANCH", map(_epilogue, spec.branches)),
            **prologue_code(spec.prologue),
            **reading_code(spec.quantisation),
        )

    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        spec, tensors = after_downs(lambda downs, own: downs.allocate(own), self.spec, tensors)  # `launch` fills them
        named, rows = spec.split(tensors), tensors[0].shape[:-1]
        linears = [linear for branch in named.branches for linear in branch.linears]
        # Branches choose among their weights' pointers, which must have one type. Only autocast lets the dtypes differ.
        is_mixed = len(spec.branches) > 1 and len({linear.weight.dtype for linear in linears}) > 1
        norm = row.operands(named.prologue, rows) or None

        def weight_of(each: Linear[Tensor]) -> Matrix | Codes:
            if spec.quantisation:
                return codes(spec.quantisation, each.weight, each.scales)
            return matrix(each.weight.to(spec.dtype) if is_mixed else each.weight)

        inputs = [
            Input(*(norm[0][:3] if norm else matrix(x)), x.shape[-1] if spec.any_depth else Constant(x.shape[-1]))
            for x in named.inputs
        ]
        alike: dict[tuple[bool, tuple[int, ...]], list[BranchArguments]] = {}
        unassigned = iter(outputs)
        for number, (branch, own) in enumerate(zip(spec.branches, named.branches, strict=True)):
            weights = list(map(weight_of, own.linears))
            biases = tuple(vector(each.bias) for each in own.linears if each.bias is not None)
            stored = tuple(next(unassigned) for _ in branch.epilogue.outputs)
            by_input = tuple(tuple(weights[index] for index in readers) for readers in _readers(branch).values())
            arguments = BranchArguments(
                Constant(number),
                Constant(len(own.linears[0].weight)),
                Constant(number in spec.skips_rows),
                by_input,
                (biases, row.operands(own.operands, rows, branch.operands), stored),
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
            transposed=linears[0].weight.stride(1) != 1 and not spec.quantisation,
            x_transposed=inputs[0].column != 1,
            suits_tma=len(groups) == len(inputs) == 1 and named.order is None and _suits_tma(spec, groups[0]),
        )
        order = named.order if sizes.rows >= _SKIPPING_ROWS else None
        return {"groups": groups, "norm": norm, "order": order, "partials": None, "M": sizes.rows}, sizes

    def constants(self, sizes: Sizes, tile: Tile) -> dict[str, Any]:
        spec = self.spec
        loop = loop_for(
            spec.prologue, sizes, tile, early=_loads_early(spec, sizes, tile), quantisation=spec.quantisation
        )
        return super().constants(sizes, tile) | {"splits": tile.splits, "LOOP": loop}

    def programs(self, sizes: Sizes, tile: Tile) -> int:
        count = tiles.count(sizes, tile) * tile.splits
        return min(count, tile.persistent or count)

    def gpu_tiles(self, sizes: Sizes, gpu: Hardware) -> list[Tile]:
        return tiles.for_gpu(self.spec, sizes, gpu)

    def interpreter_tile(self, sizes: Sizes) -> Tile:
        return tiles.for_interpreter(self.spec, sizes)

    def launch(self, device: Launcher, call: Call, tile: Tile) -> None:
        if not call.sizes.suits_tma:  # the calls of one bucket may differ in their alignment
            tile = replace(tile, persistent=0)
        if self.spec.adapters:
            call = bind(*after_downs(functools.partial(run_default, device), self.spec, call.tensors), call.outputs)
        device.launch(self.source, with_partials(call, tile, tiles.accumulators(self.spec)), tile)

    def early_reads(self, call: Call, tile: Tile) -> list[Tensor]:
        branches = [branch for group in call.arguments["groups"] for branch in group.branches]
        return tensors_in([branch.weights[0] for branch in branches if _loads_early(self.spec, call.sizes, tile)])

    def schedules(self, call: Call, offered: Sequence[Tile]) -> list[Schedule]:
        own = self._in_one_matmul(call, offered)
        if self.spec.quantisation and call.sizes.rows >= tiles.DEQUANTISED_ROWS:
            return [Schedule("dequantised first", _dequantised_first), *own]
        return own

    def _in_one_matmul(self, call: Call, offered: Sequence[Tile]) -> list[Schedule]:
        if self.spec.prologue is None:
            return list(map(fused, offered))
        whole = [fused(tile) for tile in offered if not tile.persistent]
        in_stages = [staged(tile, run_prologue) for tile in offered]
        if call.sizes.rows <= tiles.DECODE_ROWS:  # a single row's norm costs less than a launch
            return whole + in_stages[: 2 * (call.sizes.rows > 1)]
        return in_stages + whole[:1] if call.sizes.rows <= _PROLOGUE_ROWS else in_stages

    def vendor_schedules(self, call: Call) -> list[Schedule]:
        plain = Schedule("vendor library", _using(vendor.fp8_products if self.spec.dtype in FP8 else vendor.products))
        if packed.adjacency(self.spec, call.tensors):
            return [Schedule("vendor library, packed", _using(packed.products), reads_addresses=True), plain]
        return [plain]

    def differentiable(self, run: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.spec.loss:
            return loss.head_and_loss(run, self.spec, tensors)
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

    def defined(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if (order := self.spec.split(tensors).order) is None:
            return outputs
        is_wanted = (order >= 0)[torch.where(order < 0, ~order, order).argsort()]
        return [
            torch.where(is_wanted.view(*output.shape[:-1], 1), output, 0) if number in self.spec.skips_rows else output
            for number, output in zip(self.spec.branch_of_outputs, outputs, strict=True)
        ]

    @property
    def product_dtype(self) -> torch.dtype:
        return self.spec.dtype


def prologue_code(prologue: RowSpec | None) -> dict[str, Any]:
    """Returns what `shared_skeleton.py` needs for a prologue, as keywords for `source.fill`."""
    if prologue is None:
        return {}
    (output,) = prologue.outputs
    passes = _passes(output.value)
    variables = row.loads(prologue) | {f"sum{i}": f"sums[{i}]" for i in range(len(passes))}
    bodies = source.cases("PASS", (source.returning([each], variables) for each in (*passes, output.value)))
    return {"PROLOGUE_SUMS": len(passes) - 1, "PROLOGUE_DTYPE": output.dtype, "prologue": bodies}


def loop_for(
    prologue: RowSpec | None, sizes: Sizes, tile: Tile, *, early: bool, quantisation: Quantisation | None = None
) -> Loop:
    # A step of the prologue's sums gives each thread 16 terms.
    sum_block = min(power_of_two(sizes.depth[0]), max(512 * tile.warps // tile.m, tile.k))
    blocks = Constant(tile.k), Constant(sum_block if prologue else 0)
    form = early, tile.k < 64 * tile.warps, bool(tile.persistent), sizes.x_transposed, sizes.transposed
    run = math.gcd(tile.k, *map(quantisation.run, sizes.depth)) if quantisation else 0
    return Loop(
        *blocks, dot_precision(), *form, even_rows=sizes.x_transposed and sizes.rows % 16 == 0, run=Constant(run)
    )


def with_partials(call: Call, tile: Tile, products: int) -> Call:
    """Returns the call with the memory that the tile's splits need."""
    if tile.splits == 1:
        return call
    like, count = call.outputs[0], call.programs(tile) // tile.splits
    sums = like.new_empty((count, tile.splits, products, tile.m, tile.n), dtype=torch.float32)
    partials = Partials(sums, counters(like, count), Constant(products))
    return replace(call, arguments=call.arguments | {"partials": partials})


def _loads_early(spec: MatmulSpec, sizes: Sizes, tile: Tile) -> bool:
    """Returns whether the weights' first step is loaded before the wait. An fp32 dot has no registers to spare."""
    return tile.m == 1 or (tile.m <= tiles.DECODE_ROWS and sizes.element_bytes < 4 and not spec.quantisation)


def _suits_tma(spec: MatmulSpec, group: Group) -> bool:
    weights = [weight for branch in group.branches for weight in branch.weights[0] if isinstance(weight, Matrix)]

    def suits(factor: Input | Matrix) -> bool:
        tensor, (inner, outer) = factor.pointer, sorted((factor.row, factor.column))
        is_aligned = not (tensor.data_ptr() % 16 or outer * tensor.element_size() % 16)
        return is_aligned and inner == 1 and (tensor.dtype == spec.dtype or spec.dtype in FP8)

    is_uniform = len({weight.column == 1 for weight in weights}) == 1
    return is_uniform and all(map(suits, group.inputs)) and all(map(suits, weights))


def run_prologue(device: Launcher, call: Call) -> tuple[Spec, Sequence[Tensor]]:
    spec, tensors = call.spec, call.tensors
    return spec.after_prologue(tensors, *run_default(device, spec.prologue, spec.split(tensors).prologue))


def _in_steps(whole: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Runs a `DequantiseSpec` on ops that a compiler can fuse."""
    return [whole.quantisation.dequantise(tensors[0], tensors[1:], whole.dtype)]


def _dequantised_first(device: Launcher, call: Call) -> list[Tensor]:
    spec, tensors = vendor.dequantised(call.spec, call.tensors, functools.partial(run_default, device))
    rest = run_prologue(device, bind(spec, tensors, call.outputs)) if spec.prologue else (spec, tensors)
    return run_default(device, *rest, call.outputs)


def _using(multiply: vendor.Multiply) -> Callable[[Launcher, Call], list[Tensor]]:
    return lambda device, call: vendor.matmul(call.spec, call.tensors, multiply, functools.partial(run_default, device))


def _readers(branch: Branch) -> dict[int, list[int]]:
    """Maps each input to the indices of the products that read it. The kernel computes them in this order."""
    readers: dict[int, list[int]] = {}
    for number, product in enumerate(branch.products):
        readers.setdefault(product.input, []).append(number)
    return readers


def _epilogue_inputs(branch: Branch) -> list[str]:
    biases = [f"biases[{index}]" for index in range(sum(product.bias for product in branch.products))]
    loads = [source.load(f"{bias}.pointer + columns * {bias}.stride", ["in_row"], torch.float32) for bias in biases]
    loads += _operand_loads(branch).values()
    return [f"return ({''.join(f'{load}, ' for load in loads)})"]


def _operand_loads(branch: Branch) -> dict[str, str]:
    read = {expr.name for expr in walk(output.value for output in branch.epilogue.outputs)}
    return {name: load for name, load in row.loads(branch.epilogue, branch.accumulators).items() if name in read}


def _epilogue(branch: Branch) -> list[str]:
    computed = [number for readers in _readers(branch).values() for number in readers]
    biased = [number for number, product in enumerate(branch.products) if product.bias]
    variables = {name: f"inputs[{index}]" for index, name in enumerate(_operand_loads(branch), len(biased))}
    for number in range(branch.accumulators):
        value = f"products[{computed.index(number)}]"
        variables[operand(number).name] = f"{value} + inputs[{biased.index(number)}]" if number in biased else value
    return row.formulas(branch.epilogue, variables)


def _passes(root: Expr) -> list[Expr]:
    """Returns the terms of each row sum, then `root`, with earlier sums replaced by `sum0`, `sum1` and so on."""
    sums = [expr for expr in walk([root]) if expr.op == "row_sum"]
    known = {expr: Expr("variable", name=f"sum{index}") for index, expr in enumerate(sums)}
    return [substitute(expr, known) for expr in (*(each.args[0] for each in sums), root)]
