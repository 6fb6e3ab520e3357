"""Captures a CUDA graph so that a failure leaves the stream, the allocator and the random generator working."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fxfuse import private
from fxfuse.private.generators import capture_on_copy
from fxfuse.runtime.garbage_collector import collection_paused

Result = TypeVar("Result")

# Held during each capture and each tuning. The tuner synchronises the device, which a capture forbids, and two tunings
# at once would spoil each other's timings.
DEVICE_LOCK = threading.RLock()
# torch cycles through 32 streams per priority. We use rare priorities, or others' work could land in our capture.
REPLAY_PRIORITY, TIMER_PRIORITY = -2, -3
# torch 2.11's host allocator keeps a pointer to a graph whose capture did not end.
_unended: list[torch.cuda.CUDAGraph] = []


def capture(
    function: Callable[[], Result], device: torch.device, stream: torch.cuda.Stream, pool: Any
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Captures `function`, which must draw no random numbers. After a failure, `pool` cannot be used again."""
    # We avoid `torch.cuda.graph`: it empties the allocator's cache, and a failure leaves its stream current. Garbage
    # collection is paused because it could destroy another CUDA graph, which a capturing thread must not do.
    with DEVICE_LOCK, collection_paused(), torch.cuda.device(device), torch.cuda.stream(stream):
        graph = torch.cuda.CUDAGraph()
        with capture_on_copy(torch.cuda.default_generators[device.index]):
            graph.capture_begin(pool, "thread_local")
        try:
            result = function()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # this error would only hide the original one
                _end(graph, device, pool)
            raise
        _end(graph, device, pool)
    return graph, result


def _end(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:  # CUDA has invalidated the capture
        private.abandon_capture(device, pool)
        _unended.append(graph)
        raise
