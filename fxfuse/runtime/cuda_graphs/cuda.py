"""The part of CUDA graph replay that needs a real GPU, behind protocols that tests can fake."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import torch

from fxfuse.runtime.cuda_graphs.capture import DEVICE_LOCK, REPLAY_PRIORITY, capture


class Pool(Protocol):
    """The memory that graphs share. A replay may overwrite any of their outputs, so those are read under `lock`."""

    lock: threading.Lock

    def capture(self, function: Callable[..., Any], args: Sequence[Any]) -> tuple[Callable[[], None], Any]:
        """Returns a function that replays the call, and the outputs that it fills. They hold no values until then."""


class Recorder(Protocol):
    def stream(self) -> Hashable | None:
        """Returns a handle of the current stream, or None while that stream is being captured."""

    def pool(self) -> Pool:
        """Returns the current stream's pool. Graphs on different streams may run at once, so they share no memory."""


class CudaPool:
    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.Lock()
        self._start_afresh()

    def _start_afresh(self) -> None:
        # cuBLAS keeps a workspace for each stream, which Inductor's CUDA graphs free without asking. With a stream that
        # is used only for capture, the workspace lies in this pool, where only our graphs can reuse it.
        self._stream = torch.cuda.Stream(self.device, priority=REPLAY_PRIORITY)
        self._handle = torch.cuda.graph_pool_handle()
        self._first: torch.cuda.CUDAGraph | None = None  # torch cannot reuse a pool whose last graph has gone

    def capture(self, function: Callable[..., Any], args: Sequence[Any]) -> tuple[Callable[[], None], Any]:
        graph, outputs = self.graph_of(lambda: function(*args))
        return graph.replay, outputs

    def graph_of(self, function: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        try:
            with _no_autocast_cache():
                graph, outputs = capture(function, self.device, self._stream, self._handle)
        except BaseException:
            self._start_afresh()
            raise
        self._first = self._first or graph
        return graph, outputs


@contextlib.contextmanager
def _no_autocast_cache() -> Iterator[None]:
    """Turns off autocast's cache of cast weights, which would be freed while the CUDA graph still reads them."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


_pools: weakref.WeakValueDictionary[Hashable, CudaPool] = weakref.WeakValueDictionary()


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def stream(self) -> Hashable | None:
        with torch.cuda.device(self.device):
            return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream().cuda_stream

    def pool(self) -> Pool:
        key = (self.device, self.stream())
        with DEVICE_LOCK:
            return _pools.get(key) or _pools.setdefault(key, CudaPool(self.device))


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None
