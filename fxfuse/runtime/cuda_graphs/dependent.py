"""Decides whether a CUDA graph uses programmatic dependent launch, by capturing it both ways.

The tuner runs each kernel alone, so it sees neither what the overlap gains nor a race that it might open.
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.codegen.tiles import power_of_two
from fxfuse.reports.text import summary
from fxfuse.runtime.cuda_graphs.capture import DEVICE_LOCK
from fxfuse.runtime.cuda_graphs.cuda import CudaPool, Pool
from fxfuse.runtime.cuda_graphs.plan import Plan
from fxfuse.runtime.cuda_graphs.trial import TooLargeError, Trial
from fxfuse.runtime.devices import Gpu, elapsed
from fxfuse.runtime.overlap import CAPABILITY, overlapping

# The results of this many replays are compared, or of as many as fit in the time.
COMPARED, COMPARED_SECONDS = 64, 0.25
_TIMED = 7


class _Differs(Exception):
    pass


class DependentLaunches:
    """The choices for one compiled graph, one for each power of two of its sizes. `decline` receives any reason."""

    def __init__(self, function: Callable[..., Any], plan: Plan, decline: Callable[[str], None], *, tune: bool) -> None:
        self._plain, self._plan, self._decline, self._tune = function, plan, decline, tune
        self._unchanging = [place for place in plan.pinned if place not in plan.written]
        self._dependent = functools.partial(_call_overlapping, function, self._unchanging)
        self._is_faster: dict[tuple[int, ...], bool] = {}
        self._is_off = not plan.has_kernels or plan.restored is None

    def function_for(self, args: Sequence[Any], pool: Pool) -> Callable[..., Any]:
        """Returns the function to capture for this call. Its replay undoes all that the trials leave in the inputs."""
        if self._is_off or not isinstance(pool, CudaPool) or Gpu(pool.device).hardware.capability < CAPABILITY:
            return self._plain
        key = tuple(power_of_two(args[place]) for place in self._plan.numbers)
        if key not in self._is_faster:
            try:
                with pool.lock, DEVICE_LOCK, torch.cuda.device(pool.device):
                    self._is_faster[key] = self._try_both(args, pool)
            except TooLargeError as error:
                self._is_faster[key] = False
                self._decline(str(error))
            except torch.OutOfMemoryError:
                self._is_faster[key] = False
                self._decline("at some sizes there was no memory to compare it in")
            except Exception as error:
                self._is_off = True
                self._decline("its results differed" if isinstance(error, _Differs) else f"it raised {summary(error)}")
                return self._plain
        return self._dependent if self._is_faster[key] else self._plain

    def _try_both(self, args: Sequence[Any], pool: CudaPool) -> bool:
        trial = Trial(self._plan, args)

        def outcome(graph: torch.cuda.CUDAGraph, results: Sequence[Any]) -> list[Tensor]:
            trial.restore()
            graph.replay()
            return trial.outcome(results)

        def milliseconds(graph: torch.cuda.CUDAGraph) -> float:
            trial.restore()
            return elapsed(graph.replay)

        try:
            plain, results = pool.graph_of(lambda: self._plain(*args))
            wanted = outcome(plain, results)
            del results  # so that the next capture can use their memory
            with overlapping(args[place] for place in self._unchanging) as overlap:
                dependent, results = pool.graph_of(lambda: self._plain(*args))
            if not overlap.launches:
                return False
            deadline = time.monotonic() + COMPARED_SECONDS
            for _ in range(COMPARED):
                if not all(map(torch.equal, outcome(dependent, results), wanted)):
                    raise _Differs
                if time.monotonic() > deadline:
                    break
            gains = (milliseconds(plain) - milliseconds(dependent) for _ in range(_TIMED))
            return not self._tune or statistics.median(gains) >= 0
        finally:
            trial.restore()


def _call_overlapping(function: Callable[..., Any], unchanging: Sequence[int], *args: Any) -> Any:
    # Outside a capture, work from before the call could still be writing to the weights.
    if not torch.cuda.is_current_stream_capturing():
        return function(*args)
    with overlapping(args[place] for place in unchanging):
        return function(*args)
