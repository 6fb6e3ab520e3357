"""A matmul on quantised factors. Their scales are operands of its epilogues, so it needs no skeleton of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxfuse.codegen.kernel import Linear
from fxfuse.codegen.matmul.spec import Branch, BranchTensors, MatmulSpec
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.expr import FLOAT32, Expr, apply, operand, rounded, row_max, substitute, where
from fxfuse.ir.limits import FP8


@dataclass(frozen=True)
class Scaled:
    """`values * scale`, as tensors or as a graph's nodes. The scale is one fp32 number, or one for each row."""

    values: Any
    scale: Any
    by_row: bool = False


def rescaled(spec: MatmulSpec, tensors: Sequence[Any]) -> tuple[MatmulSpec, list[Any]]:
    """Returns a spec and tensors that apply the scales in the epilogues. All weights, and FP8 inputs, are `Scaled`."""
    named, branches, of_branches = spec.split(tensors), [], []
    for branch, own in zip(spec.branches, named.branches, strict=True):
        operands, added, products = list(branch.epilogue.operands), [], {}
        for index, linear in enumerate(own.linears):
            value = operand(index)
            if isinstance(linear.x, Scaled):
                value *= operand(len(operands))
                operands.append(Operand(torch.float32, rows=linear.x.by_row, columns=False))
                added.append(linear.x.scale)
            value *= operand(len(operands))
            operands.append(Operand(torch.float32, rows=False, columns=linear.weight.by_row))
            added.append(linear.weight.scale)
            if linear.bias is not None:
                value += operand(len(operands))
                operands.append(Operand(spec.dtype, rows=False))
                added.append(linear.bias)
            products[operand(index)] = value
        outputs = tuple(replace(out, value=substitute(out.value, products)) for out in branch.epilogue.outputs)
        unbiased = tuple(replace(product, bias=False) for product in branch.products)
        branches.append(Branch(unbiased, RowSpec(tuple(operands), outputs)))
        linears = [Linear(linear.x, linear.weight, None) for linear in own.linears]
        of_branches.append(BranchTensors(linears, own.operands + added))
    dtype = FP8[0] if isinstance(named.inputs[0], Scaled) else spec.dtype
    flat = [each.values if isinstance(each, Scaled) else each for each in replace(named, branches=of_branches).flat()]
    return replace(spec, dtype=dtype, branches=tuple(branches)), flat


def rows_in_fp8(source: RowSpec) -> RowSpec:
    """Returns a spec that gives the result of `source` in e4m3, with per-row scales. Infinities become NaN."""
    x, largest = rounded(source.outputs[0].value, source.outputs[0].dtype), torch.finfo(FP8[0]).max
    size = apply("abs", x)
    scale = apply("maximum", row_max(where(size < math.inf, size, 0.0)) / largest, FLOAT32.tiny)
    values: Expr = where(size < math.inf, apply("minimum", apply("maximum", x / scale, -largest), largest), math.nan)
    return replace(source, outputs=(Output(values, FP8[0]), Output(scale, torch.float32, columns=False)))
