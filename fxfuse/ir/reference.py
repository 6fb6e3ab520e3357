"""Each spec on PyTorch's own ops: what `kernels="torch"` runs, and what generated kernels are checked against."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.ir.expr import (
    COLUMN,
    D_COUNT,
    DELTA,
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
from fxfuse.ir.specs import (
    FP8,
    AttentionGradSpec,
    AttentionSpec,
    AttentionTensors,
    Branch,
    BranchTensors,
    HeadFormula,
    HeadsSpec,
    MatmulSpec,
    Read,
    RowSpec,
    Spec,
)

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
        return (
            attention(spec, tensors, exact=exact) if isinstance(spec, AttentionSpec) else attention_grad(spec, tensors)
        )


def row(spec: RowSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    first = tensors[0]
    width = first.shape[-1]
    variables = _numbered(tensors)
    if spec.reduces:
        variables[IN_ROW.name] = first.new_ones(width, dtype=torch.bool)
        variables[WIDTH.name] = first.new_full((), width, dtype=torch.float32)
    values = evaluate([output.value for output in spec.outputs], variables, first.device)
    results = []
    for value, output in zip(values, spec.outputs, strict=True):
        shape = output.shape(first.shape)
        value = value.expand(shape) if output.rows else value.expand(first.shape).sum_to_size(shape)
        results.append(value.to(output.dtype, copy=True, memory_format=torch.contiguous_format))
    return results


def matmul(
    spec: MatmulSpec,
    tensors: Sequence[Tensor],
    *,
    exact: bool = False,
    epilogue: Epilogue = row,
    multiply: Products | None = None,
) -> list[Tensor]:
    def factor(tensor: Tensor) -> Tensor:
        tensor = tensor if spec.dtype in FP8 else tensor.to(spec.dtype)
        return tensor.float() if exact or needs_range(spec, tensors) else tensor

    def linears(branch: Branch, part: BranchTensors) -> list[Tensor]:
        if branch.summed:
            first, *others = (
                (factor(x), factor(weight).mT) for x, weight in zip(part.inputs, part.weights, strict=True)
            )
            total = torch.atleast_2d(first[0]).flatten(0, -2) @ first[1]
            for x, weight in others:
                total = total.addmm(torch.atleast_2d(x).flatten(0, -2), weight)
            return [total.view(*first[0].shape[:-1], total.shape[-1])]
        return [
            F.linear(factor(x), factor(weight), None if bias is None else factor(bias))
            for x, weight, bias in zip(part.inputs, part.weights, part.biases, strict=True)
        ]

    if spec.prologue is not None:
        spec, tensors = spec.after_prologue(tensors, *row(spec.prologue, spec.prologue_tensors(tensors)))
    parts, outputs = spec.split(tensors), []
    with _own_dtypes(tensors[0]):
        by_branch = multiply(spec, tensors) if multiply else list(map(linears, spec.branches, parts))
    for branch, part, products in zip(spec.branches, parts, by_branch, strict=True):
        if branch.epilogue.is_identity:
            outputs.append(products[0].to(spec.dtype).contiguous())
        else:
            outputs.extend(epilogue(branch.epilogue, [*products, *part.operands]))
    return outputs


def needs_range(spec: MatmulSpec, tensors: Sequence[Tensor]) -> bool:
    """Whether a product of quantised factors could overflow the spec's dtype before the epilogue has scaled it."""
    return spec.dtype in FP8 or (spec.dtype == torch.float16 and tensors[spec.inputs].element_size() == 1)


def heads(spec: HeadsSpec, tensors: Sequence[Tensor]) -> Tensor:
    if spec.scatters:
        *tensors, positions, cache = tensors
        return cache.index_copy_(-2, positions, _head_formula(spec.formula, tensors))
    return spec.allocate(tensors)[0].copy_(_head_formula(spec.formula, tensors))


def attention(spec: AttentionSpec, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
    parts = spec.split(tensors)
    q = _head_formula(spec.query, parts.query) if spec.query else parts.query[0]
    if spec.new and parts.positions is not None:
        for formula, sources, cache in zip(spec.new, (parts.new_key, parts.new_value), (parts.k, parts.v), strict=True):
            heads(HeadsSpec(formula, scatters=True), [*sources, parts.positions, cache])
    q, k, v = q.to(spec.key_dtype), parts.k.to(spec.key_dtype), parts.v.to(spec.dtype)
    variables, statistics = _score_variables(spec, parts), []
    grouped = min(q.dim(), k.dim(), v.dim()) > 2 and bool(k.shape[-3] != q.shape[-3])
    if not exact and not spec.statistics and (form := as_sdpa(spec)):
        scale, mask = form[0], _sdpa_mask(form[1], variables, q)
        if grouped and mask is not None:
            out = _masked_groups(q, k, v, mask, scale)
        else:
            out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=spec.causal, scale=scale, enable_gqa=grouped)
    else:
        if grouped:
            k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
        scores = _scores(spec, variables | _numbered([q.float() @ k.float().mT]))
        if spec.zero_if_all_masked:
            unseen = (scores == -math.inf).all(-1, keepdim=True)
            probabilities = scores.masked_fill(unseen, 0.0).softmax(-1).masked_fill(unseen, 0.0)
        else:
            probabilities = scores.softmax(-1)
        (weights,) = evaluate([spec.weight], variables | {WEIGHT.name: probabilities}, q.device)
        out = weights @ v.float() if exact or spec.result != spec.dtype else weights.to(spec.dtype) @ v
        if spec.finish != RESULT:
            (out,) = evaluate([spec.finish], variables | _statistics(scores) | {RESULT.name: out}, q.device)
        out = out.to(spec.result)
        if spec.statistics:
            peak, total = _statistics(scores).values()
            log_total = peak if spec.statistics == "peak" else peak + total.log()
            rest = torch.where(total == 0, float(spec.zero_if_all_masked), total * (peak - log_total).exp())
            statistics.append(torch.cat([log_total, rest], -1))
    return [out.transpose(1, 2).contiguous().transpose(1, 2) if spec.heads_inner else out.contiguous(), *statistics]


def attention_grad(spec: AttentionGradSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    *given, _, statistics, d_out, delta = tensors
    forward, parts = spec.forward, spec.forward.split(given)
    q, d_out, key_heads = parts.query[0].to(forward.key_dtype).float(), d_out.float(), parts.k.shape[1]
    group = q.shape[1] // max(key_heads, 1)
    k, v = (t.float().repeat_interleave(group, 1) for t in (parts.k.to(forward.key_dtype), parts.v.to(forward.dtype)))
    variables = _score_variables(forward, parts) | _numbered([q @ k.mT])
    log_total, rest = statistics.split(1, -1)
    probabilities = (_scores(forward, variables) - log_total.masked_fill(log_total == -math.inf, 0.0)).exp() / rest
    variables |= {WEIGHT.name: probabilities, D_COUNT.name: d_out @ v.mT, DELTA.name: delta}
    counts, d_product, *d_operands = evaluate(spec.formulas, variables, q.device)
    d_k, d_v = (t.unflatten(1, (key_heads, group)).sum(2) for t in (d_product.mT @ q, counts.mT @ d_out))
    results = (d_product @ k, d_k, d_v, *d_operands)
    return [empty.copy_(result) for empty, result in zip(spec.allocate(tensors), results, strict=True)]


def _score_variables(spec: AttentionSpec, parts: AttentionTensors) -> dict[str, Tensor]:
    variables = _numbered(parts.operands, first=1)
    if parts.spans is not None or spec.weight != WEIGHT:
        variables[COLUMN.name] = keys = torch.arange(parts.k.shape[-2], device=parts.k.device)
    if parts.spans is not None:
        variables[IN_SPAN.name] = (parts.spans[..., :1] <= keys) & (keys < parts.spans[..., 1:2])
    return variables


def _scores(spec: AttentionSpec, variables: dict[str, Tensor]) -> Tensor:
    (scores,) = evaluate([spec.score], variables, variables[operand(0).name].device)
    if not spec.causal:
        return scores
    return scores.masked_fill(~scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)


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
    return tensor.index_select(-1, (columns + read.shift) // read.repeat * read.step + read.offset)


def as_sdpa(spec: AttentionSpec) -> tuple[float, Expr | None] | None:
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


def _masked_groups(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Given a mask and `enable_gqa`, SDPA may fall back to its math backend, which stores the scores."""
    key_heads = k.shape[-3]
    if q.shape[-2] == 1 and mask.shape[-3:-2] in ((), (1,)):  # a group's heads become queries, so K and V are read once
        queries = q.squeeze(-2).unflatten(-2, (key_heads, -1))
        return F.scaled_dot_product_attention(queries, k, v, mask, scale=scale).flatten(-3, -2).unsqueeze(-2)
    k, v = (t.repeat_interleave(q.shape[-3] // key_heads, -3) for t in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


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
