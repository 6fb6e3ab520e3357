"""Picks a schedule: each candidate is checked against the reference, and the fastest that passes wins."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fxfuse.accuracy import relative_error
from fxfuse.codegen.launch import Call, bind, dot_precision
from fxfuse.codegen.tiles import power_of_two
from fxfuse.ir.reference import reference
from fxfuse.ir.specs import AttentionSpec, MatmulSpec, RowSpec, Spec
from fxfuse.remarks import summary
from fxfuse.runtime.devices import Device
from fxfuse.runtime.schedules import Schedule

# These catch a broken schedule. A few roundings in the narrowest dtype that the spec touches stay well inside them.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Choice:
    """The `schedule` is None if every candidate was dropped."""

    schedule: Schedule | None
    milliseconds: dict[Schedule, float] = field(default_factory=dict)
    dropped: dict[Schedule, str] = field(default_factory=dict)


def bucket(call: Call) -> Hashable:
    """Calls that share a choice. Batch sizes and lengths count only to the next power of two."""
    sizes = call.sizes
    columns = power_of_two(sizes.columns[0]) if isinstance(call.spec, AttentionSpec) else sizes.columns
    shape = (power_of_two(sizes.batches), power_of_two(sizes.rows), columns, sizes.depth)
    layouts = tuple(tensor.stride()[-1:] == (1,) for tensor in call.tensors)
    return shape, layouts, sizes.element_bytes, call.arguments.get("PRECISION")


def tune(device: Device, call: Call, candidates: Sequence[Schedule]) -> Choice:
    spec, tensors = call.spec, scratch(call.spec, call.tensors)
    expected = reference(spec, tensors, exact=True)
    milliseconds, dropped = {}, {}
    for schedule in candidates:
        trial = bind(spec, tensors, call.source)
        for output in trial.outputs:  # they may lie where the last candidate left its right answer
            output.fill_(math.nan if output.is_floating_point() else 1)
        try:
            error = disagreement(schedule.run(device, trial), expected)
            if error <= tolerance(spec, [*tensors, *expected]):
                milliseconds[schedule] = device.time(functools.partial(schedule.run, device, trial))
            else:
                dropped[schedule] = f"its result is off by {error:.1e}"
        except torch.OutOfMemoryError:  # which says nothing against the candidate
            raise
        except Exception as failure:
            dropped[schedule] = summary(failure)
    return Choice(min(milliseconds, key=milliseconds.__getitem__, default=None), milliseconds, dropped)


def scratch(spec: Spec, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Random activations, because a warm-up's zeros would hide a wrong index. Weights and masks are only read."""
    count = spec.inputs if isinstance(spec, MatmulSpec) else 3 if isinstance(spec, AttentionSpec) else 1
    generator = torch.Generator(tensors[0].device).manual_seed(0)
    fresh = [torch.empty_like(t).normal_(generator=generator) if t.is_floating_point() else t for t in tensors[:count]]
    return [*fresh, *tensors[count:]]


def tolerance(spec: Spec, tensors: Sequence[Tensor]) -> float:
    dtypes = {tensor.dtype for tensor in tensors}
    if not isinstance(spec, RowSpec):
        dtypes.add(spec.dtype)
        if dot_precision() == "tf32":
            dtypes.add(torch.float16)  # which has as many digits
    return max(_TOLERANCES.get(dtype, 0.0) for dtype in dtypes)


def disagreement(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error of an output, or infinity if they are not finite in the same places."""
    pairs = list(zip(actual, expected, strict=True))
    if not all(torch.equal(got.isfinite(), want.isfinite()) for got, want in pairs):
        return math.inf
    return max(relative_error(got, want) for got, want in pairs)
