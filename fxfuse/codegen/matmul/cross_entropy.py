"""Cross-entropy and its gradient as row formulas, on one chunk of the classes at a time.

Labels and the numbers of the columns are fp32, like every value of a formula. Each row's tensors are [..., 1].
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxfuse.codegen.kernel import Run
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.expr import FLOAT32, apply, operand, row_max, row_sum, where

UNUSED = -1  # the label of a row that the loss does not read, as after a shift

_LOGIT, _COLUMN, _LABEL, _PEAK, _LOG_TOTAL, _OF_LOSS, _OF_LOGIT = map(operand, range(7))
_IS_LABEL = apply("eq", _COLUMN, _LABEL)
_BY_COLUMN, _BY_ROW = Operand(torch.float32, rows=False), Operand(torch.float32, columns=False)


class Statistics(NamedTuple):
    """The peak stays apart from the log of the total, whose digits a large peak would cost."""

    losses: Tensor
    peak: Tensor
    log_total: Tensor


def statistics(
    run: Run, chunks: Iterable[tuple[Tensor, Tensor]], labels: Tensor, classes: int, smoothing: float
) -> Statistics:
    """`chunks` yields logits with the numbers of their columns."""
    parts = []
    for logits, columns in chunks:
        parts.append(run(_sums(logits.dtype, bool(smoothing)), [logits, columns, labels]))
        del logits
    peaks, totals, *sums = (torch.stack(each) for each in zip(*parts, strict=True))
    peak = peaks.amax(0)
    log_total = (totals * (peaks - peak).exp()).sum(0).log()
    losses = log_total - (sums[0].sum(0) - peak)
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * (log_total - (sums[1].sum(0) / classes - peak))
    return Statistics(losses, peak, log_total)


def gradient(
    run: Run,
    logits: Tensor,
    columns: Tensor,
    rows: Sequence[Tensor],
    other: Tensor | None,
    classes: int,
    smoothing: float,
) -> Tensor:
    """`rows` are the labels, peaks, logs of the totals and gradients of the losses. `other` is added to the result."""
    spec = _gradient(logits.dtype, None if other is None else other.dtype, classes, smoothing)
    return run(spec, [logits, columns, *rows, *([] if other is None else [other])])[0]


@functools.cache
def _sums(dtype: torch.dtype, smooths: bool) -> RowSpec:
    peak = apply("maximum", row_max(_LOGIT), FLOAT32.min)  # a whole chunk may be -inf
    sums = peak, row_sum(apply("exp", _LOGIT - peak)), row_sum(where(_IS_LABEL, _LOGIT, 0.0)), row_sum(_LOGIT)
    outputs = tuple(Output(each, torch.float32, columns=False) for each in sums[: 3 + smooths])
    return RowSpec((Operand(dtype), _BY_COLUMN, _BY_ROW), outputs)


@functools.cache
def _gradient(dtype: torch.dtype, other: torch.dtype | None, classes: int, smoothing: float) -> RowSpec:
    target = where(_IS_LABEL, 1 - smoothing + smoothing / classes, smoothing / classes)
    # The minimum changes nothing in a real call. On the tuner's random logits it prevents an overflow.
    slope = apply("exp", apply("minimum", _LOGIT - _PEAK, 0.0) - _LOG_TOTAL) - target
    value = where(apply("eq", _LABEL, UNUSED), 0.0, slope * _OF_LOSS)
    operands = Operand(dtype), _BY_COLUMN, *[_BY_ROW] * 4, *([Operand(other)] if other else [])
    return RowSpec(operands, (Output(value + _OF_LOGIT if other else value, dtype),))
