"""Keeps quantised weights rounded as they would be in one process."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import Module

from fxfuse.sharding.forwards import split_forward
from fxfuse.sharding.plan import Projection, Split, owner_of
from fxfuse.weights import int4
from fxfuse.weights.quantised import Quantised, quantise


def summed_axis(projection: Projection | None, name: str) -> int | None:
    """Returns the split axis if `name` is a row-parallel weight, whose output channels span the ranks, or else None."""
    is_such = projection is not None and projection.by == "rows" and name == projection.form.weight
    return int(not projection.form.transposed) if projection is not None and is_such else None


def summed_axis_in(model: Module, name: str) -> int | None:
    module, own = owner_of(model, name)
    forward = split_forward(module)
    return summed_axis(forward.projection if forward else None, own)


def peaks(weight: Tensor, axis: int) -> Tensor:
    return torch.linalg.vector_norm(weight.detach(), torch.inf, axis).float()


def part_of(whole: Tensor, split: Split, rank: int) -> Tensor:
    """Returns one rank's shard of `whole`. A weight that is already quantised keeps its codes and its scales."""
    if not isinstance(whole, Quantised):
        with torch.inference_mode(whole.is_inference()), torch.no_grad():
            return split.take(whole, rank)
    is_by_output = split.axis == whole.axis
    if whole.codes.dtype == int4.CODES and not is_by_output:
        return _int4_columns(whole, split, rank)
    codes = Split(tuple(whole.codes.shape), int(not is_by_output), split.runs).take(whole.codes, rank)
    scales = Split(tuple(whole.scales.shape), 0, split.runs).take(whole.scales, rank) if is_by_output else whole.scales
    return Quantised(codes, scales, whole.axis, whole.dtype)


def _int4_columns(whole: Quantised, split: Split, rank: int) -> Quantised:
    """A shard that cuts through a group has groups of its own, and so is rounded again."""
    if any(bound % int4.GROUP for runs in split.runs for run in runs for bound in run):
        codes, scales = quantise(split.take(whole.dequantised(), rank), int4.CODES, whole.axis)
    else:
        codes, scales = (
            torch.cat([tensor[:, start // size : stop // size] for start, stop in split.runs[rank]], 1)
            for tensor, size in ((whole.codes, 2), (whole.scales, int4.GROUP))
        )
    return Quantised(codes, scales, whole.axis, whole.dtype)
