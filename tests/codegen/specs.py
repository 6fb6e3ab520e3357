"""Small specs, written out as the passes would lower them."""

import math
from dataclasses import replace

import torch

from fxfuse.codegen.attention.spec import AttentionSpec
from fxfuse.codegen.matmul.spec import Branch, MatmulSpec, Product
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.expr import IN_SPAN, PRIMITIVES, PRODUCTS, WIDTH, apply, number, operand, row_max, row_sum, where

V0, V1, V2, V3 = map(operand, range(4))
PRODUCT = Operand(torch.float32)
OF_TWO_OPERANDS = [name for name in PRIMITIVES if name not in PRODUCTS]


def add_and_layer_norm(dtype):
    """Takes x, the residual, a weight and a bias. Gives the norm, the sum, and each row's mean."""
    x = V0 + V1
    mean = row_sum(x) / WIDTH
    normed = (x - mean) * apply("rsqrt", row_sum((x - mean) * (x - mean)) / WIDTH + 1e-5) * V2 + V3
    full, along_row = Operand(dtype), Operand(dtype, rows=False)
    outputs = (Output(normed, dtype), Output(x, dtype), Output(mean, torch.float32, columns=False))
    return RowSpec((full, full, along_row, along_row), outputs)


def linear(dtype, bias=True, source=0):
    return Branch((Product(source, bias),), RowSpec((Operand(dtype),), (Output(V0, dtype),)))


def gated(dtype):
    """Takes the gate's weight and the up projection's."""
    epilogue = RowSpec((PRODUCT, PRODUCT), (Output(V0 * apply("sigmoid", V0) * V1, dtype),))
    return Branch((Product(0, False), Product(0, False)), epilogue)


def summed(dtype):
    """Takes a weight for input 0, a weight and a bias for input 1, and the residual."""
    epilogue = RowSpec((PRODUCT, PRODUCT, Operand(dtype)), (Output(V0 + V1 + V2, dtype),))
    return Branch((Product(0, False), Product(1, True)), epilogue)


def matmul(dtype, *branches):
    return MatmulSpec(dtype, 1 + max(product.input for branch in branches for product in branch.products), branches)


def attention(dtype, mask=None, fill=-math.inf, **settings):
    """`mask` is an `Operand`: a boolean one selects between the score and `fill`, and any other is added."""
    score = V0 * 0.25
    if mask is not None:
        score = where(operand(1, mask.dtype), score, fill) if mask.dtype == torch.bool else score + V1
    return AttentionSpec(score, () if mask is None else (mask,), settings.pop("key_dtype", dtype), dtype, **settings)


def attention_with_spans(dtype, mask=None, fill=-math.inf, **settings):
    """Takes any boolean `mask`, which is an `Operand`, and then the spans."""
    spec, seen = attention(dtype, mask, **settings), IN_SPAN if mask is None else IN_SPAN & operand(1, torch.bool)
    return replace(spec, score=where(seen, V0 * 0.25, fill), solid_score=V0 * 0.25)


def primitive(name):
    """The primitive `name` applied to operands 0 and 1."""
    special = {
        "where": where(V0 > 0.0, V0, V1),
        "and": (V0 > 0.0) & (V1 > 0.0),
        "or": (V0 > 0.0) | (V1 > 0.0),
        "not": ~(V0 > 0.0),
        "number": number(V0 > 0.0),
        "row_sum": row_sum(V0),
        "row_max": row_max(where(V0 > 0.0, V0, 0.0)),
        "uniform": apply("uniform", V0, where(V1 > 0.0, 3.0, 70_000.0)),
    }
    return special.get(name) or apply(name, *(V0, V1)[: 1 + ("{1}" in PRIMITIVES[name].triton)])
