"""Runs every schedule of one kernel against its reference."""

import torch

from fxfuse.codegen.kernel import bind, candidates
from fxfuse.reports.text import summary
from fxfuse.runtime.tuning import tuner
from testbed.checks import worst_error


def check_sample(device, sample, where, reruns):
    spec, tensors = sample.spec, sample.tensors(where)
    expected = tuner.expected(spec, tensors)
    return check_schedules(device, spec, tensors, expected, tuner.tolerance(spec, [*tensors, *expected]), reruns)


def check_schedules(device, spec, tensors, expected, allowed, reruns=0):
    """Returns each schedule's error, and what is wrong with those that fail.

    `expected` holds the outputs, and then the cache slots that the call stores into.
    """

    def run(schedule):
        call = bind(spec, tensors)
        tuner.fill_with_nan(call)
        return tuner.results(spec, tensors, schedule.run(device, call))

    errors, problems = {}, []
    for schedule in candidates(device, bind(spec, tensors), vendor=True):
        try:
            before, first = _other_slots(spec, tensors), run(schedule)
            assert _identical(_other_slots(spec, tensors), before), "it wrote to another slot of the cache"
            errors[str(schedule)] = error = worst_error(first, expected)
            assert error <= allowed, f"off by {error:.2e}, where {allowed:.2e} is allowed"
            # A generated kernel adds in a fixed order, so any bit that moves is a race.
            for _ in range(reruns if schedule.tile else 0):
                assert _identical(run(schedule), first), "the result changes from run to run"
        except Exception as failure:
            problems.append(f"{schedule}: {summary(failure)}")
    return errors, problems


def _other_slots(spec, tensors):
    write = spec.cache_write(tensors)
    return [cache.index_fill(-2, write.positions, 0) for cache in write.caches] if write else []


def _identical(these, those):
    return all(torch.allclose(a.float(), b.float(), 0, 0, equal_nan=True) for a, b in zip(these, those, strict=True))
