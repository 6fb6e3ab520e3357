"""Lowers norms and linears, whose formulas run along the last axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch.fx import Node

from fxfuse.codegen import kernel
from fxfuse.codegen.matmul.spec import Branch, BranchTensors, MatmulSpec, MatmulTensors, Product
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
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
    inputs = list(dict.fromkeys(match.x for match in group.matches if isinstance(match, Linear)))
    results, branches, tensors = [], [], []
    base = dtype(group.parts[0].root)
    for part in group.parts:
        linears = [match for match in part.matches if isinstance(match, Linear)]
        reader = Reader(part.nodes, base, [linear.root for linear in linears])
        epilogue, stored = formulas(reader, sorted(part.nodes, key=position.__getitem__), shape(part.root))
        operands = [Argument(node, is_operand=True) for node in reader.operands[len(linears) :]]
        tensors.append(BranchTensors(list(map(_arguments, linears)), operands))
        products = tuple(Product(inputs.index(linear.x), linear.bias is not None) for linear in linears)
        branches.append(Branch(products, epilogue))
        results.extend(stored)
    prologue, operands, _ = row_of(group.prologue, position) if group.prologue else (None, [], [])
    named = MatmulTensors(operands[:1] or [Argument(x) for x in inputs], tensors, operands)
    return Lowered(MatmulSpec(base, len(inputs), tuple(branches), prologue), named.flat(), results)


def _arguments(linear: Linear) -> kernel.Linear[Argument]:
    bias = None if linear.bias is None else Argument(linear.bias)
    return kernel.Linear(Argument(linear.x), Argument(linear.weight, linear.transposed), bias)
