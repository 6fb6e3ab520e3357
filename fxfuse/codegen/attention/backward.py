"""The backward pass of an attention, which recomputes the probabilities from each query's log-sum-exp."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fxfuse.codegen.attention.spec import AttentionGradSpec, AttentionSpec
from fxfuse.codegen.autograd import Forward, Gradients, differentiate
from fxfuse.codegen.heads.backward import heads
from fxfuse.codegen.heads.spec import HeadsSpec
from fxfuse.codegen.kernel import Run, reference
from fxfuse.codegen.row.backward import row, summed_to
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.derivative import differentiable_operands
from fxfuse.ir.expr import PEAK, RESULT, TOTAL, apply, operand, operands_in, row_sum, substitute, where


def attention(run: Run, spec: AttentionSpec, tensors: Sequence[Tensor]) -> Tensor:
    if spec.new:  # gradients would flow through the cache to earlier calls, so let autograd track the reference
        return reference(spec, tensors)[0]
    parts = spec.split(tensors)
    if spec.epilogue:
        result = attention(run, replace(spec, epilogue=None), replace(parts, gates=[]).flat())
        return spec.with_epilogue(functools.partial(row, run), result, parts.gates)
    if spec.query:
        order = (0, 2, 1, 3) if tensors[0].dim() == 4 else ()
        parts = replace(parts, q=heads(run, HeadsSpec(spec.query, order), [parts.q, *parts.tables]), tables=[])
    core = replace(spec, query=None, statistics="log-sum-exp")
    if spec.finish != RESULT:  # `finish` may replace the NaN of a fully masked row, which must not reach a gradient
        core = replace(core, finish=RESULT, statistics="peak", zero_if_all_masked=True)
    elif not spec.zero_if_all_masked:  # a written-out attention has an exact `DELTA`, which needs an fp32 result
        core = replace(core, statistics="peak")
    tensors, missing = [t[(None,) * (4 - t.dim())] for t in parts.flat()], 4 - tensors[0].dim()
    out, statistics = differentiate(functools.partial(_forward, run, core), tensors)
    if spec.finish != RESULT:
        out = _finished(run, spec, out, statistics, tensors[3:])
    return (out[(0,) * missing] if missing else out).to(spec.dtype)


def _forward(run: Run, spec: AttentionSpec, tensors: Sequence[Tensor], wanted: list[int]) -> Forward:
    read = differentiable_operands(spec.score, spec.weight)
    operands = tuple(place - 2 for place in wanted if place > 2 and place - 2 in read)

    def backward(saved: Sequence[Tensor], given: Gradients) -> dict[int, Tensor]:
        (out, statistics), (d_out, d_statistics) = saved[-2:], given
        d_out = (torch.zeros_like(out) if d_out is None else d_out).to(spec.dtype)
        dot = Output(row_sum(operand(0) * operand(1)), torch.float32, columns=False)
        factors = [spec.by_rows(out), spec.by_rows(d_out)]
        delta = spec.by_rows(*run(RowSpec((Operand(out.dtype), Operand(d_out.dtype)), (dot,)), factors))
        if d_statistics is not None:  # the peak is treated as a constant, so only the sum has a gradient
            delta = delta - (statistics * d_statistics)[..., 1:]
        results = run(AttentionGradSpec(spec, operands, d_statistics is None), [*saved, d_out, delta])
        found = zip((0, 1, 2, *(index + 2 for index in operands)), results, strict=True)
        return {place: summed_to(gradient, saved[place].shape) for place, gradient in found if place in wanted}

    outputs = run(spec, tensors)
    return Forward(outputs, [*tensors, *outputs], backward)


def _finished(run: Run, spec: AttentionSpec, out: Tensor, statistics: Tensor, operands: Sequence[Tensor]) -> Tensor:
    used = operands_in(spec.finish)
    moved = {
        RESULT: where(apply("eq", operand(1), -math.inf), 0.0 if spec.zero_if_all_masked else math.nan, operand(0)),
        PEAK: operand(1),
        TOTAL: operand(2),
    }
    dtypes = [operands[index - 1].dtype for index in used]
    moved |= {
        operand(old, dtype): operand(new, dtype) for new, (old, dtype) in enumerate(zip(used, dtypes, strict=True), 3)
    }
    by_row = (Operand(dtype, columns=False) for dtype in (torch.float32, torch.float32, *dtypes))
    finish = RowSpec((Operand(out.dtype), *by_row), (Output(substitute(spec.finish, moved), spec.dtype),))
    others = (statistics[..., :1].detach(), statistics[..., 1:], *(operands[index - 1] for index in used))
    tensors = [spec.by_rows(t) for t in (out, *(other.expand(*out.shape[:-1], 1) for other in others))]
    return spec.by_rows(row(run, finish, tensors)[0])
