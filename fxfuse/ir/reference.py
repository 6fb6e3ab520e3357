"""Each spec on PyTorch's own ops: what `kernels="torch"` runs, and what generated kernels are checked against."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.ir.expr import (
    COLUMN,
    IN_ROW,
    IN_SPAN,
    PEAK,
    RESULT,
    TOTAL,
    WEIGHT,
    WIDTH,
    Expr,
    evaluate,
    number,
    operand,
    operands_in,
)
from fxfuse.ir.specs import AttentionSpec, BranchTensors, HeadFormula, HeadsSpec, MatmulSpec, Read, RowSpec, Spec

Epilogue = Callable[[RowSpec, Sequence[Tensor]], list[Tensor]]
Products = Callable[[MatmulSpec, Sequence[Tensor]], list[list[Tensor]]]


def reference(spec: Spec, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
    """With `exact`, products run in fp32 whatever the spec's dtype, as a yardstick for other schedules."""
    if isinstance(spec, RowSpec):
        return row(spec, tensors)
    if isinstance(spec, HeadsSpec):
        return [heads(spec, tensors)]
    if isinstance(spec, MatmulSpec):
        return matmul(spec, tensors, exact=exact)
    with _own_dtypes(tensors[0]):
        return [attention(spec, tensors, exact=exact)]


def row(spec: RowSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    first = tensors[0]
    *rows, width = first.shape
    variables = _numbered(tensors)
    if spec.reduces:
        variables[IN_ROW.name] = first.new_ones(width, dtype=torch.bool)
        variables[WIDTH.name] = first.new_full((), width, dtype=torch.float32)
    values = evaluate([output.value for output in spec.outputs], variables, first.device)
    return [
        value.expand(*rows, width if output.columns else 1).to(
            output.dtype, copy=True, memory_format=torch.contiguous_format
        )
        for value, output in zip(values, spec.outputs, strict=True)
    ]


def matmul(
    spec: MatmulSpec,
    tensors: Sequence[Tensor],
    *,
    exact: bool = False,
    epilogue: Epilogue = row,
    multiply: Products | None = None,
) -> list[Tensor]:
    def factor(tensor: Tensor) -> Tensor:
        return tensor.to(spec.dtype).float() if exact else tensor.to(spec.dtype)

    def linears(part: BranchTensors) -> list[Tensor]:
        return [
            F.linear(factor(x), factor(weight), None if bias is None else factor(bias))
            for x, weight, bias in zip(part.inputs, part.weights, part.biases, strict=True)
        ]

    if spec.prologue is not None:
        spec, tensors = spec.after_prologue(tensors, *row(spec.prologue, spec.prologue_tensors(tensors)))
    parts, outputs = spec.split(tensors), []
    with _own_dtypes(tensors[0]):
        by_branch = multiply(spec, tensors) if multiply else [linears(part) for part in parts]
    for branch, part, products in zip(spec.branches, parts, by_branch, strict=True):
        if branch.epilogue.is_identity:
            outputs.append(products[0].to(spec.dtype).contiguous())
        else:
            outputs.extend(epilogue(branch.epilogue, [*products, *part.operands]))
    return outputs


def heads(spec: HeadsSpec, tensors: Sequence[Tensor]) -> Tensor:
    if spec.scatters:
        *tensors, positions, cache = tensors
        return cache.index_copy_(-2, positions, _head_formula(spec.formula, tensors))
    return spec.allocate(tensors)[0].copy_(_head_formula(spec.formula, tensors))


def attention(spec: AttentionSpec, tensors: Sequence[Tensor], *, exact: bool = False) -> Tensor:
    parts = spec.split(tensors)
    q = _head_formula(spec.query, parts.query) if spec.query else parts.query[0]
    if spec.new and parts.positions is not None:
        for formula, sources, cache in zip(spec.new, (parts.new_key, parts.new_value), (parts.k, parts.v), strict=True):
            heads(HeadsSpec(formula, scatters=True), [*sources, parts.positions, cache])
    q, k, v = q.to(spec.key_dtype), parts.k.to(spec.key_dtype), parts.v.to(spec.dtype)
    variables = _numbered(parts.operands, first=1)
    if parts.spans is not None:
        keys = torch.arange(k.shape[-2], device=k.device)
        variables[IN_SPAN.name] = (parts.spans[..., :1] <= keys) & (keys < parts.spans[..., 1:2])
    grouped = min(q.dim(), k.dim(), v.dim()) > 2 and bool(k.shape[-3] != q.shape[-3])
    if not exact and (form := _as_sdpa(spec)):
        scale, mask = form[0], _sdpa_mask(form[1], variables, q)
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=spec.causal, scale=scale, enable_gqa=grouped)
    else:
        if grouped:
            k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
        (scores,) = evaluate([spec.score], variables | _numbered([q.float() @ k.float().mT]), q.device)
        if spec.causal:
            scores = scores.masked_fill(~q.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
        if spec.zero_if_all_masked:
            unseen = (scores == -math.inf).all(-1, keepdim=True)
            probabilities = scores.masked_fill(unseen, 0.0).softmax(-1).masked_fill(unseen, 0.0)
        else:
            probabilities = scores.softmax(-1)
        (weights,) = evaluate([spec.weight], variables | {WEIGHT.name: probabilities}, q.device)
        out = weights @ v.float() if exact else weights.to(spec.dtype) @ v
        if spec.finish != RESULT:
            (out,) = evaluate([spec.finish], variables | _statistics(scores) | {RESULT.name: out}, q.device)
        out = out.to(spec.dtype)
    return out.transpose(1, 2).contiguous().transpose(1, 2) if spec.heads_inner else out.contiguous()


def _statistics(scores: Tensor) -> dict[str, Tensor]:
    peak = F.pad(scores, (0, 1), value=-math.inf).amax(-1, keepdim=True)  # there may be no keys
    total = (scores - peak.masked_fill(peak == -math.inf, 0.0)).exp().sum(-1, keepdim=True)
    return {PEAK.name: peak, TOTAL.name: total}


def _head_formula(formula: HeadFormula, tensors: Sequence[Tensor]) -> Tensor:
    first = tensors[0]
    variables = _numbered([_moved(tensors[read.tensor], read, formula.width) for read in formula.reads])
    variables[COLUMN.name] = torch.arange(formula.width, device=first.device)
    variables[IN_ROW.name] = first.new_ones(formula.width, dtype=torch.bool)
    variables[WIDTH.name] = first.new_full((), formula.width, dtype=torch.float32)
    (value,) = evaluate([formula.value], variables, first.device)
    return value.expand(*first.shape[:-1], formula.width).to(formula.dtype)


def _moved(tensor: Tensor, read: Read, width: int) -> Tensor:
    """Outside the read's columns any value will do, since the formula selects another."""
    if not read.step:
        return tensor[..., read.offset : read.offset + 1] if tensor.dim() else tensor
    columns = torch.arange(width, device=tensor.device).clamp(read.first, read.end - 1)
    return tensor.index_select(-1, columns // read.repeat * read.step + read.offset)


def _as_sdpa(spec: AttentionSpec) -> tuple[float, Expr | None] | None:
    """The scale and the mask with which one SDPA call computes `spec`, if there are such."""
    scaled, mask = spec.score, None
    if scaled.op == "where" and scaled.args[2] == number(-math.inf):
        mask, scaled = scaled.args[:2]
    elif scaled.op == "add":
        scaled, mask = scaled.args
    if (spec.weight, spec.finish) != (WEIGHT, RESULT):
        return None
    if not spec.zero_if_all_masked or (mask is not None and (spec.causal or 0 in operands_in(mask))):
        return None
    scale = scaled.args[-1].value if scaled.args else 1.0
    return (scale, mask) if number(operand(0) * scale) == scaled else None


def _sdpa_mask(mask: Expr | None, variables: dict[str, Tensor], q: Tensor) -> Tensor | None:
    if mask is None:
        return None
    if mask.op == "variable":
        return variables[mask.name]
    (tensor,) = evaluate([mask], variables, q.device)
    return tensor if mask.boolean else tensor.to(q.dtype)


def _numbered(tensors: Sequence[Tensor], first: int = 0) -> dict[str, Tensor]:
    return {operand(index).name: tensor for index, tensor in enumerate(tensors, first)}


def _own_dtypes(like: Tensor) -> torch.autocast:
    """A spec already says what autocast chose, so the caller's autocast must not choose again."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)
