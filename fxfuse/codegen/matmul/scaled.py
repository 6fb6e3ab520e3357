"""A matmul on quantised factors. Their scales are operands of its epilogues, so it needs no skeleton of its own."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxfuse.ir.expr import FLOAT32, Expr, apply, operand, rounded, row_max, substitute, where
from fxfuse.ir.specs import FP8, Branch, MatmulSpec, Operand, Output, RowSpec


@dataclass(frozen=True)
class Scaled:
    """`values * scale`, as tensors or as a graph's nodes. The scale is one fp32 number, or one for each row."""

    values: Any
    scale: Any
    by_row: bool = False


def rescaled(spec: MatmulSpec, tensors: Sequence[Any], factors: Mapping[int, Scaled]) -> tuple[MatmulSpec, list[Any]]:
    """Puts `factors` in their places among the tensors: all the weights, and in FP8 all the inputs too."""
    places: Any = range(len(tensors))
    parts: Sequence[Any] = spec.split(places)
    branches, new = [], [factors[x].values if x in factors else tensors[x] for x in range(spec.inputs)]
    for branch, part in zip(spec.branches, parts, strict=True):
        operands, added, products = list(branch.epilogue.operands), [], {}
        for index, (x, weight, bias) in enumerate(zip(part.inputs, part.weights, part.biases, strict=True)):
            value = operand(index)
            for place in (each for each in (x, weight) if each in factors):
                by_row = factors[place].by_row
                value *= operand(len(operands))
                operands.append(Operand(torch.float32, rows=by_row and place == x, columns=by_row and place == weight))
                added.append(factors[place].scale)
            if bias is not None:
                value += operand(len(operands))
                operands.append(Operand(spec.dtype, rows=False))
                added.append(tensors[bias])
            products[operand(index)] = value
        outputs = tuple(replace(out, value=substitute(out.value, products)) for out in branch.epilogue.outputs)
        unbiased = tuple(replace(product, bias=False) for product in branch.products)
        branches.append(Branch(unbiased, RowSpec(tuple(operands), outputs)))
        new += [*(factors[weight].values for weight in part.weights), *(tensors[i] for i in part.operands), *added]
    new += spec.prologue_tensors(tensors)[1:] if spec.prologue else []
    return replace(spec, dtype=FP8[0] if 0 in factors else spec.dtype, branches=tuple(branches)), new


def rows_in_fp8(source: RowSpec) -> RowSpec:
    """The one result of `source` in e4m3, and a scale for each row. An infinity becomes NaN, which e4m3 can hold."""
    x, largest = rounded(source.outputs[0].value, source.outputs[0].dtype), torch.finfo(FP8[0]).max
    size = apply("abs", x)
    scale = apply("maximum", row_max(where(size < math.inf, size, 0.0)) / largest, FLOAT32.tiny)
    values: Expr = where(size < math.inf, apply("minimum", apply("maximum", x / scale, -largest), largest), math.nan)
    return replace(source, outputs=(Output(values, FP8[0]), Output(scale, torch.float32, columns=False)))
