"""Lowers norms and linears, whose formulas run along the last axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fxfuse.codegen import kernel
from fxfuse.codegen.matmul.adapters import down_product
from fxfuse.codegen.matmul.low_rank_spec import LowRankTensors
from fxfuse.codegen.matmul.scaled import Scaled, rescaled
from fxfuse.codegen.matmul.spec import Adapter, Branch, BranchTensors, MatmulSpec, MatmulTensors, Product
from fxfuse.codegen.row.spec import Factor, Operand, Output, RowSpec
from fxfuse.ir.expr import Expr, add_product, operand, substitute
from fxfuse.passes.group import Group, Part
from fxfuse.passes.lower.reader import Argument, Lowered, Reader, as_operand
from fxfuse.patterns.nodes import agree, dtype, memory_order, rank, shape, sizes, value
from fxfuse.patterns.projections import Linear


def lower_row(part: Part, position: Mapping[Node, int]) -> Lowered:
    """Lowers a norm to a row kernel. Rows are independent, so the kernel takes them in memory order."""
    spec, operands, results = row_of(part, position)
    row = value(operands[0].node)
    order = [*(axis for axis in memory_order(row) if axis != row.dim() - 1), row.dim() - 1]
    return Lowered(spec, operands, results, order=order)


def row_of(part: Part, position: Mapping[Node, int]) -> tuple[RowSpec, list[Argument], list[Node]]:
    full = shape(part.root)
    ordered = sorted(part.nodes, key=position.__getitem__)
    read = [s for node in ordered for s in node.all_input_nodes if s not in part.nodes and rank(s) == len(full)]
    # Compare with `agree`, because torch does not always simplify two expressions for one size to the same form.
    row = next(s for s in sorted(read, key=lambda s: shape(s) != full) if agree(sizes(s), sizes(part.root)))
    reader = Reader(part.nodes, dtype(row), [row])
    spec, results = formulas(reader, ordered, full)
    return spec, [Argument(node, is_operand=node is not row) for node in reader.operands], results


def formulas(reader: Reader, ordered: Sequence[Node], full: tuple[object, ...]) -> tuple[RowSpec, list[Node]]:
    results = [node for node in ordered if not reader.nodes.issuperset(node.users)]
    outputs = tuple(Output(reader(node), dtype(node), columns=shape(node)[-1] == full[-1]) for node in results)
    # A full-size operand counts as varying by row even if it has one row, so one token and many share a kernel.
    operands = tuple(
        Operand(dtype(node)) if shape(node) == full else as_operand(node, slice(-1)) for node in reader.operands
    )
    return RowSpec(operands, outputs), results


def lower_matmul(group: Group, position: Mapping[Node, int]) -> Lowered:
    matches = [match for match in group.matches if isinstance(match, Linear)]
    inputs = list(dict.fromkeys(match.x for match in matches))
    results, branches, tensors = [], [], []
    base, adapters = matches[0].product_dtype, _Adapters(inputs)
    for part in group.parts:
        linears = [match for match in part.matches if isinstance(match, Linear)]
        reader = Reader(part.nodes, base, [linear.root for linear in linears])
        epilogue, stored = formulas(reader, sorted(part.nodes, key=position.__getitem__), shape(part.root))
        operands = [Argument(node, is_operand=True) for node in reader.operands[len(linears) :]]
        epilogue = adapters.add_to(epilogue, operands, linears)
        tensors.append(BranchTensors(list(map(_arguments, linears)), operands))
        products = tuple(Product(inputs.index(linear.x), linear.bias is not None) for linear in linears)
        branches.append(Branch(products, epilogue))
        results.extend(stored)
    prologue, operands, _ = row_of(group.prologue, position) if group.prologue else (None, [], [])
    named = MatmulTensors(operands[:1] or [Argument(x) for x in inputs], tensors, operands, downs=adapters.downs)
    spec = MatmulSpec(base, len(inputs), tuple(branches), prologue, adapters=tuple(adapters.specs))
    if (codes := matches[0].quantised) is None:
        return Lowered(spec, named.flat(), results)
    spec = replace(spec, quantisation=codes.quantisation)
    if not codes.quantisation.has_row_scales or dtype(codes.scales[0]) != torch.float32:
        return Lowered(spec, named.flat(), results)

    def scaled(linear: kernel.Linear[Any]) -> kernel.Linear[Any]:
        scale, by_row = Argument(linear.scales[0].node, tail=2), codes.quantisation.blocks[0].rows == 1
        return kernel.Linear(linear.x, Scaled(linear.weight, scale, by_row), linear.bias)

    return Lowered(*rescaled(*spec.with_weights(named.flat(), scaled, None)), results)


class _Adapters:
    """Collects the down products of a group's adapters."""

    def __init__(self, inputs: list[Node]) -> None:
        self.inputs, self.specs, self.downs = inputs, list[Adapter](), list[LowRankTensors[Argument]]()

    def add_to(self, epilogue: RowSpec, arguments: list[Argument], linears: Sequence[Linear]) -> RowSpec:
        """Returns the epilogue with the up products added to its first operands. Appends to its `arguments`."""
        operands, sums = list(epilogue.operands), dict[Expr, Expr]()

        def take(argument: Argument, kind: Operand | None = None) -> Expr:
            arguments.append(argument)
            operands.append(kind or as_operand(argument.node, slice(-1)))
            return operand(len(operands) - 1)

        for index, linear in enumerate(linears):
            total = operand(index)
            for each in linear.adapters:  # the biases come first, so that the whole sum ends in a product
                if each.up.bias is not None:
                    bias = take(Argument(each.up.bias)) * each.outer
                    total += bias if each.scale is None else bias * take(Argument(each.scale))
            for each in linear.adapters:
                mask, scale = (Argument(node) if node else None for node in (each.mask, each.scale))
                dtypes, constant = (linear.product_dtype, dtype(each.down.root)), each.inner * each.outer
                product = down_product(*dtypes, constant, masked=bool(mask), scaled=bool(scale))
                down, up = _arguments(each.down).weight, _arguments(each.up).weight
                left, right = Factor.pair(product.dtype, dtype(up.node))
                total = add_product(total, take(down, left), take(up, right), split=product.split)
                self.specs.append(Adapter(self.inputs.index(linear.x), product))
                self.downs.append(LowRankTensors(Argument(linear.x), down, mask, scale))
            sums[operand(index)] = total
        outputs = (replace(output, value=substitute(output.value, sums)) for output in epilogue.outputs)
        return RowSpec(tuple(operands), tuple(outputs))


def _arguments(linear: Linear) -> kernel.Linear[Argument]:
    bias = None if linear.bias is None else Argument(linear.bias)
    if codes := linear.quantised:
        return kernel.Linear(Argument(linear.x), Argument(codes.codes), bias, tuple(map(Argument, codes.scales)))
    return kernel.Linear(Argument(linear.x), Argument(linear.weight, linear.transposed), bias)
