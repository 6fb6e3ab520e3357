"""Runs every schedule of one kernel against its reference."""

import torch

from benchmarks.bench import worst_error
from fxfuse.codegen.launch import bind
from fxfuse.ir.specs import AttentionSpec
from fxfuse.remarks import summary
from fxfuse.runtime import scratch, tuner
from fxfuse.runtime.schedules import Library, Split, candidates


def check_sample(device, sample, where, reruns):
    spec, tensors = sample.spec, sample.tensors(where)
    expected = scratch.expected(spec, tensors)
    return check_schedules(device, spec, tensors, expected, tuner.tolerance(spec, [*tensors, *expected]), reruns)


def check_schedules(device, spec, tensors, expected, allowed, reruns=0):
    """Returns each schedule's error, and what is wrong with those that fail.

    `expected` holds the outputs, and then the cache slots that the call stores into.
    """

    def run(schedule):
        call = bind(spec, tensors)
        scratch.spoil(call)
        return [*schedule.run(device, call), *scratch.written(spec, tensors)]

    errors, problems = {}, []
    for schedule in candidates(device, bind(spec, tensors), vendor=True):
        try:
            before, first = _other_slots(spec, tensors), run(schedule)
            assert _identical(_other_slots(spec, tensors), before), "it wrote to another slot of the cache"
            errors[str(schedule)] = error = worst_error(first, expected)
            assert error <= allowed, f"off by {error:.2e}, where {allowed:.2e} is allowed"
            # A generated kernel adds in a fixed order, so any bit that moves is a race.
            for _ in range(0 if isinstance(schedule, Split | Library) else reruns):
                assert _identical(run(schedule), first), "the result changes from run to run"
        except Exception as failure:
            problems.append(f"{schedule}: {summary(failure)}")
    return errors, problems


def _other_slots(spec, tensors):
    positions = spec.split(tensors).positions if isinstance(spec, AttentionSpec) else None
    return [] if positions is None else [cache.index_fill(-2, positions, 0) for cache in tensors[1:3]]


def _identical(these, those):
    return all(torch.allclose(a.float(), b.float(), 0, 0, equal_nan=True) for a, b in zip(these, those, strict=True))
