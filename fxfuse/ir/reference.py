"""Each spec on PyTorch's own ops: what `kernels="torch"` runs, and what generated kernels are checked against."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.ir.expr import IN_ROW, WIDTH, evaluate, number, operand, where
from fxfuse.ir.specs import AttentionSpec, BranchTensors, MatmulSpec, RowSpec, Spec

Epilogue = Callable[[RowSpec, Sequence[Tensor]], list[Tensor]]
Products = Callable[[MatmulSpec, Sequence[Tensor]], list[list[Tensor]]]


def reference(spec: Spec, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
    """With `exact`, products run in fp32 whatever the spec's dtype, as a yardstick for other schedules."""
    if isinstance(spec, RowSpec):
        return row(spec, tensors)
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

    parts, outputs = spec.split(tensors), []
    with _own_dtypes(tensors[0]):
        by_branch = multiply(spec, tensors) if multiply else [linears(part) for part in parts]
    for branch, part, products in zip(spec.branches, parts, by_branch, strict=True):
        if branch.epilogue.is_identity:
            outputs.append(products[0].to(spec.dtype).contiguous())
        else:
            outputs.extend(epilogue(branch.epilogue, [*products, *part.operands]))
    return outputs


def attention(spec: AttentionSpec, tensors: Sequence[Tensor], *, exact: bool = False) -> Tensor:
    q, k, v, *operands = tensors
    q, k, v = q.to(spec.key_dtype), k.to(spec.key_dtype), v.to(spec.dtype)
    grouped = min(q.dim(), k.dim(), v.dim()) > 2 and bool(k.shape[-3] != q.shape[-3])
    scale = None if exact else _sdpa_scale(spec)
    if scale is not None:
        mask = operands[0] if operands else None
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=spec.causal, scale=scale, enable_gqa=grouped)
    else:
        if grouped:
            k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
        (scores,) = evaluate([spec.score], _numbered([q.float() @ k.float().mT, *operands]), q.device)
        if spec.causal:
            scores = scores.masked_fill(~q.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
        if spec.zero_if_all_masked:
            unseen = (scores == -math.inf).all(-1, keepdim=True)
            probabilities = scores.masked_fill(unseen, 0.0).softmax(-1).masked_fill(unseen, 0.0)
        else:
            probabilities = scores.softmax(-1)
        out = (probabilities @ v.float() if exact else probabilities.to(spec.dtype) @ v).to(spec.dtype)
    return out.transpose(1, 2).contiguous().transpose(1, 2) if spec.heads_inner else out.contiguous()


def _sdpa_scale(spec: AttentionSpec) -> float | None:
    """The scale at which one SDPA call computes `spec`, if there is one."""
    if not spec.zero_if_all_masked or (spec.causal and spec.operands):
        return None
    scaled = spec.score
    if spec.operands:
        mask = operand(1, spec.operands[0].dtype)
        scaled = next((arg for arg in scaled.args if arg != mask), scaled)
        if spec.score != (where(mask, scaled, -math.inf) if mask.boolean else scaled + mask):
            return None
    scale = scaled.args[-1].value if scaled.args else 1.0
    return scale if number(operand(0) * scale) == scaled else None


def _numbered(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {operand(index).name: tensor for index, tensor in enumerate(tensors)}


def _own_dtypes(like: Tensor) -> torch.autocast:
    """A spec already says what autocast chose, so the caller's autocast must not choose again."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)
