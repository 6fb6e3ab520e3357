"""Checks each candidate schedule against the reference, and times those that pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fxfuse.accuracy import relative_error
from fxfuse.codegen.launch import Call, bind, dot_precision
from fxfuse.ir.specs import FP8, AttentionGradSpec, AttentionSpec, MatmulSpec, MergeSpec, Spec
from fxfuse.remarks import summary
from fxfuse.runtime import scratch
from fxfuse.runtime.devices import Device, Gpu
from fxfuse.runtime.schedules import DryRun, Schedule, candidates
from fxfuse.runtime.store import Measurements

# These catch a broken schedule. A few roundings in the narrowest dtype that the spec touches stay well inside them.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2} | dict.fromkeys(FP8, 3e-2)


def compile_ahead(gpu: Gpu, call: Call) -> None:
    """The kernels of all candidates at once. Compiling takes most of a tuning, and leaves Python's lock free."""
    dry_run = DryRun(gpu)
    for schedule in candidates(gpu, call, vendor=False):
        schedule.run(dry_run, call)
    gpu.compile(dry_run.launched)


def measure(device: Device, call: Call, offered: Iterable[Schedule]) -> Measurements:
    spec = call.spec
    assert not isinstance(spec, MergeSpec)
    tensors = scratch.scratch(spec, call.tensors)
    expected = scratch.expected(spec, tensors)
    milliseconds, dropped = {}, {}
    for schedule in offered:
        trial = bind(spec, tensors, call.source)
        scratch.spoil(trial)
        try:
            error = disagreement([*schedule.run(device, trial), *scratch.written(spec, tensors)], expected)
            if error <= tolerance(spec, [*tensors, *expected]):
                milliseconds[str(schedule)] = device.time(
                    functools.partial(schedule.run, device, scratch.typical(trial))
                )
            else:
                dropped[str(schedule)] = f"its result is off by {error:.1e}"
        except torch.OutOfMemoryError:  # which says nothing against the candidate
            raise
        except Exception as failure:
            dropped[str(schedule)] = summary(failure)
    return Measurements(milliseconds, dropped)


def tolerance(spec: Spec, tensors: Sequence[Tensor]) -> float:
    dtypes = {tensor.dtype for tensor in tensors}
    spec = spec.forward if isinstance(spec, AttentionGradSpec) else spec
    if isinstance(spec, MatmulSpec | AttentionSpec):
        dtypes.add(spec.dtype)
        if dot_precision() == "tf32":
            dtypes.add(torch.float16)  # which has as many digits
    return max(_TOLERANCES.get(dtype, 0.0) for dtype in dtypes)


def disagreement(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error of an output, or infinity if they are not finite in the same places."""
    pairs = [tuple(t.float() if t.dtype in FP8 else t for t in pair) for pair in zip(actual, expected, strict=True)]
    if not all(torch.equal(got.isfinite(), want.isfinite()) for got, want in pairs):
        return math.inf
    return max(relative_error(got, want) for got, want in pairs)
