"""Checks each candidate schedule against the reference, and times those that pass."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fxfuse.codegen.arguments import dot_precision
from fxfuse.codegen.kernel import Call, Schedule, Spec, kernel_for
from fxfuse.ir.limits import FLOATS, FP8
from fxfuse.reports.text import summary
from fxfuse.runtime.accuracy import relative_error
from fxfuse.runtime.devices import Device, DryRun, Gpu
from fxfuse.runtime.tuning.store import Measurements

# These catch a broken schedule. A few roundings in the narrowest dtype that the spec touches stay well inside them.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2} | dict.fromkeys(FP8, 3e-2)


def compile_ahead(gpu: Gpu, call: Call, schedules: Sequence[Schedule]) -> None:
    """Compiles the schedules' kernels in parallel. Compiling takes most of the tuning time, and releases the GIL."""
    gpu.compile(DryRun(gpu.hardware).launches_of(call, schedules))


def measure(device: Device, call: Call, chosen: Iterable[Schedule], reserves: Sequence[Schedule] = ()) -> Measurements:
    """Checks and times the `chosen` schedules, and then `reserves` for as long as no generated kernel has passed."""
    spec, kernel = call.spec, call.kernel
    tensors = test_inputs(spec, call.tensors)
    wanted = expected(spec, tensors)
    milliseconds, dropped, has_own = {}, {}, False
    for schedule in itertools.chain(chosen, reserves):
        if has_own and schedule in reserves:
            break
        trial = kernel.bind(tensors)
        fill_with_nan(trial)
        try:
            error = disagreement(results(spec, tensors, schedule.run(device, trial)), wanted)
            if error <= tolerance(spec, [*tensors, *wanted]):
                run = functools.partial(schedule.run, device, kernel.timed_call(trial))
                milliseconds[str(schedule)] = device.time(run)
                has_own |= schedule.tile is not None
            else:
                dropped[str(schedule)] = f"its result is off by {error:.1e}"
        except torch.OutOfMemoryError:  # this is not the candidate's fault
            raise
        except Exception as failure:
            dropped[str(schedule)] = summary(failure)
    return Measurements(
        milliseconds, dropped, [name for name in map(str, reserves) if name not in milliseconds | dropped]
    )


def test_inputs(spec: Spec, tensors: Sequence[Tensor]) -> list[Tensor]:
    generator = torch.Generator(tensors[0].device).manual_seed(0)

    def random_like(t: Tensor) -> Tensor:
        drawn = torch.empty_like(t, dtype=t.dtype if t.dtype in FLOATS else torch.float32)
        return drawn.normal_(generator=generator).to(t.dtype) if t.is_floating_point() else t

    return kernel_for(spec).test_inputs(tensors, random_like)


def expected(spec: Spec, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the `results` of the reference, computed in fp32."""
    return results(spec, tensors, kernel_for(spec).expected(tensors))


def results(spec: Spec, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns what all schedules must agree on: the outputs where they are defined, then the cache's new slots."""
    write = spec.cache_write(tensors)
    slots = [cache.index_select(-2, write.positions) for cache in write.caches] if write else []
    return [*kernel_for(spec).defined(tensors, outputs), *slots]


def fill_with_nan(call: Call) -> None:
    """Overwrites all that the call writes, so that a candidate cannot pass on the previous candidate's results."""
    for output in call.outputs:
        output.fill_(math.nan if output.is_floating_point() else 1)
    if write := call.spec.cache_write(call.tensors):
        for cache in write.caches:
            cache.index_fill_(-2, write.positions, math.nan)


def tolerance(spec: Spec, tensors: Sequence[Tensor]) -> float:
    dtypes = {tensor.dtype for tensor in tensors}
    if (rounded_to := kernel_for(spec).product_dtype) is not None:
        dtypes.add(rounded_to)
        if dot_precision() == "tf32":
            dtypes.add(torch.float16)  # TF32 has as many mantissa bits
    return max(_TOLERANCES.get(dtype, 0.0) for dtype in dtypes)


def disagreement(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns the largest relative error of any output, or infinity if the non-finite elements differ in position."""
    pairs = [tuple(t if t.dtype in FLOATS else t.float() for t in pair) for pair in zip(actual, expected, strict=True)]
    # Two norms are quicker than the masks below, and are finite only if all elements are.
    norms = [
        [torch.linalg.vector_norm(each, dtype=torch.float32).item() for each in (got - want, want)]
        for got, want in pairs
    ]
    if all(map(math.isfinite, itertools.chain(*norms))):
        return max(error / size if size else math.inf if error else 0.0 for error, size in norms)
    if not all(torch.equal(got.isfinite(), want.isfinite()) for got, want in pairs):
        return math.inf
    return max(relative_error(got, want) for got, want in pairs)
