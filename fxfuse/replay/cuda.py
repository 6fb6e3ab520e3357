"""All the code of a replay that only a GPU can execute."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import torch

from fxfuse import torch_private
from fxfuse.garbage import collection_paused
from fxfuse.runtime import chooser

# One capture at a time, and none during a tuning: the tuner waits for the whole device, which a capture forbids.
_capturing = chooser._tuning
# torch hands out 32 streams of each priority in turn. Work that others put on ours would be captured and not run.
_RARE_PRIORITY = -2
# torch 2.11's host allocator keeps a pointer to a graph whose capture did not end.
_unended: list[torch.cuda.CUDAGraph] = []


class Pool(Protocol):
    """The memory that graphs share. A replay may overwrite any of their outputs, so those are read under `lock`."""

    lock: threading.Lock

    def capture(self, function: Callable[..., Any], args: Sequence[Any]) -> tuple[Callable[[], None], Any]:
        """The replay, and the outputs that it fills. Nothing has run yet, so they hold no values."""


class Recorder(Protocol):
    def stream(self) -> Hashable | None:
        """The current stream, or None while it is being captured."""

    def pool(self) -> Pool:
        """The current stream's. Graphs on different streams may run at the same time, so they share nothing."""


class CudaPool:
    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.Lock()
        self._start_afresh()

    def _start_afresh(self) -> None:
        # cuBLAS keeps a workspace for each stream, which Inductor's CUDA graphs free without asking. On a stream that
        # only captures, it lies in this pool, where only these graphs can reuse it.
        self._stream = torch.cuda.Stream(self.device, priority=_RARE_PRIORITY)
        self._handle = torch.cuda.graph_pool_handle()
        self._first: torch.cuda.CUDAGraph | None = None  # torch cannot reuse a pool whose last graph has gone

    def capture(self, function: Callable[..., Any], args: Sequence[Any]) -> tuple[Callable[[], None], Any]:
        # Not `torch.cuda.graph`: it empties the allocator's cache, and a failure leaves its stream current.
        # A collection could destroy some other CUDA graph, which a capturing thread must not do.
        with _capturing, collection_paused(), torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            graph = torch.cuda.CUDAGraph()
            try:
                self._begin(graph)
                try:
                    outputs = function(*args)
                except BaseException:
                    with contextlib.suppress(RuntimeError):  # which would only say that there was an earlier error
                        self._end(graph)
                    raise
                self._end(graph)
            except BaseException:
                self._start_afresh()
                raise
        self._first = self._first or graph
        return graph.replay, outputs

    def _begin(self, graph: torch.cuda.CUDAGraph) -> None:
        """torch 2.11 bars the generator's state from use outside of the capture, and for good if the capture fails.

        These graphs draw no random numbers, so a copy takes that on, and other threads can go on sampling.
        """
        generator = torch.cuda.default_generators[self.device.index]
        state = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            graph.capture_begin(self._handle, "thread_local")
        finally:
            generator.graphsafe_set_state(state)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:  # CUDA has invalidated the capture
            torch_private.abandon_capture(self.device, self._handle)
            _unended.append(graph)
            raise


_pools: weakref.WeakValueDictionary[Hashable, CudaPool] = weakref.WeakValueDictionary()


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def stream(self) -> Hashable | None:
        with torch.cuda.device(self.device):
            return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream().cuda_stream

    def pool(self) -> Pool:
        key = (self.device, self.stream())
        with _capturing:
            return _pools.get(key) or _pools.setdefault(key, CudaPool(self.device))


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None
