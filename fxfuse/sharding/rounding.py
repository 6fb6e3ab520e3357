"""Keeps int8 and FP8 weights rounded as they would be in one process."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import Module

from fxfuse.sharding.forwards import split_forward
from fxfuse.sharding.plan import Projection, Split, owner_of
from fxfuse.weights.quantised import Quantised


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
    codes = Split(tuple(whole.codes.shape), int(not is_by_output), split.runs).take(whole.codes, rank)
    scales = Split(tuple(whole.scales.shape), 0, split.runs).take(whole.scales, rank) if is_by_output else whole.scales
    return Quantised(codes, scales, whole.axis, whole.dtype)
