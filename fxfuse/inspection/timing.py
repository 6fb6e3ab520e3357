"""Times several ways of doing one job against each other."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

# The first call compiles and tunes; CUDA graphs and the allocator's cache settle over the next few.
_WARM_UP_CALLS = 3


@dataclass(frozen=True)
class Timing:
    """`spread_ms` is the interquartile range. `warm_up_s` covers the untimed first calls, and so any compiling."""

    median_ms: float
    spread_ms: float
    warm_up_s: float


def time_interleaved(
    runs: Mapping[str, Callable[[], object]],
    device: torch.device,
    *,
    rounds: int = 20,
    before: Callable[[str], None] = lambda name: None,
) -> dict[str, Timing]:
    """Returns the wall-clock time per call of each run, with `device` synchronised before and after each call.

    Every round calls each run once, in a rotating order, so that drifting clock speeds favour none of them. `before` is
    called with the run's name ahead of each call, and is not timed.
    """
    if rounds < 1:
        raise ValueError(f"rounds must be at least 1, not {rounds}")

    def seconds(name: str) -> float:
        before(name)
        return _seconds(runs[name], device)

    warm_up = {name: sum(seconds(name) for _ in range(_WARM_UP_CALLS)) for name in runs}
    names = list(runs)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for place in range(len(names)):
            name = names[(turn + place) % len(names)]
            samples[name].append(1e3 * seconds(name))
    return {name: Timing(statistics.median(ms), _spread(ms), warm_up[name]) for name, ms in samples.items()}


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    backend = torch.get_device_module(device)
    backend.synchronize(device)
    start = time.perf_counter()
    run()
    backend.synchronize(device)
    return time.perf_counter() - start


def _spread(samples: list[float]) -> float:
    if len(samples) < 2:
        return 0.0
    low, _, high = statistics.quantiles(samples, n=4, method="inclusive")
    return high - low
