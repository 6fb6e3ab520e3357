"""Checks each candidate schedule against the reference, and times those that pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fxfuse.accuracy import relative_error
from fxfuse.codegen.launch import Call, bind, dot_precision
from fxfuse.ir.reference import reference
from fxfuse.ir.specs import RowSpec, Spec
from fxfuse.remarks import summary
from fxfuse.runtime.devices import Device
from fxfuse.runtime.schedules import Schedule
from fxfuse.runtime.scratch import scratch
from fxfuse.runtime.store import Measurements

# These catch a broken schedule. A few roundings in the narrowest dtype that the spec touches stay well inside them.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def measure(device: Device, call: Call, candidates: Iterable[Schedule]) -> Measurements:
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
                milliseconds[str(schedule)] = device.time(functools.partial(schedule.run, device, trial))
            else:
                dropped[str(schedule)] = f"its result is off by {error:.1e}"
        except torch.OutOfMemoryError:  # which says nothing against the candidate
            raise
        except Exception as failure:
            dropped[str(schedule)] = summary(failure)
    return Measurements(milliseconds, dropped)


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
