"""The devices that kernels run on. Only `Gpu` needs a real GPU."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from fxfuse.codegen.kernel import Call, Launcher, Schedule, Spec, kernel_for
from fxfuse.codegen.source import Source
from fxfuse.codegen.tiles import Hardware, Sizes, Tile
from fxfuse.runtime import overlap
from fxfuse.runtime.cuda_graphs.capture import TIMER_PRIORITY, capture
from fxfuse.runtime.garbage_collector import collection_paused
from fxfuse.runtime.loader import TRITON_LOCK, keywords_for, load
from fxfuse.runtime.schedules import Launch, announce

# The timer repeats a run in a CUDA graph until that takes about this long, and takes the median of several replays.
_GRAPH_MILLISECONDS, _MAX_REPEATS, _REPLAYS = 1.0, 16, 7
_MIN_L2_BYTES = 32 << 20  # some drivers report only a part of the last cache


class Device(Launcher, Protocol):
    def identity(self) -> str | None:
        """Returns a name that all devices with interchangeable timings share, or None if timings mean nothing."""

    def can_time(self) -> bool: ...

    def time(self, run: Callable[[], object]) -> float:
        """Returns the milliseconds that one call of `run` takes."""


class Interpreter:
    """Runs kernels on CPU tensors in Triton's interpreter, which checks their logic but not their speed."""

    def tiles(self, spec: Spec, sizes: Sizes) -> list[Tile]:
        return [kernel_for(spec).interpreter_tile(sizes)]

    def launch(
        self, source: Source, call: Call, tile: Tile, watcher: Callable[[np.ndarray], None] | None = None
    ) -> None:
        from fxfuse.private import triton_api

        with TRITON_LOCK:
            triton_api.interpret(load(source), call.programs(tile), keywords_for(call, tile), watcher)
        announce([Launch(source.name, call.spec, tile)])

    def identity(self) -> str | None:
        return None

    def can_time(self) -> bool:
        return False

    def time(self, run: Callable[[], object]) -> float:
        raise NotImplementedError("the interpreter's timings mean nothing")


class DryRun:
    """A fake GPU, which records launches and runs nothing."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self._launches: list[tuple[Call, Tile]] = []

    def launches_of(self, call: Call, schedules: Sequence[Schedule]) -> list[tuple[Call, Tile]]:
        self._launches = []
        for schedule in schedules:
            schedule.run(self, call)
        return self._launches

    def tiles(self, spec: Spec, sizes: Sizes) -> list[Tile]:
        return kernel_for(spec).gpu_tiles(sizes, self.hardware)

    def launch(self, source: Source, call: Call, tile: Tile) -> None:
        self._launches.append((call, tile))


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    @functools.cached_property
    def hardware(self) -> Hardware:
        gpu = torch.cuda.get_device_properties(self.device)
        shared_bytes = getattr(gpu, "shared_memory_per_block_optin", None) or gpu.shared_memory_per_block  # as on ROCm
        return Hardware(0 if torch.version.hip else 10 * gpu.major + gpu.minor, gpu.multi_processor_count, shared_bytes)

    def tiles(self, spec: Spec, sizes: Sizes) -> list[Tile]:
        return kernel_for(spec).gpu_tiles(sizes, self.hardware)

    def launch(self, source: Source, call: Call, tile: Tile) -> None:
        with torch.cuda.device(self.device):
            launcher, arguments = self.launcher(source, call, tile)
            launcher(*arguments)
        announce([Launch(source.name, call.spec, tile)])

    def launcher(self, source: Source, call: Call, tile: Tile) -> tuple[Callable[..., None], list[Any]]:
        """Returns a function that launches the compiled kernel, and its arguments. This device must be current."""
        from fxfuse.private import triton_api

        keywords = keywords_for(call, tile, self.hardware.capability)
        with TRITON_LOCK:
            launch, dependent, arguments = triton_api.launcher(load(source), call.programs(tile), keywords, self.device)
        if self.hardware.capability >= overlap.CAPABILITY:
            launch = overlap.plain_or_dependent(launch, dependent, arguments, call.kernel.early_reads(call, tile))
        return launch, arguments

    def compile(self, launches: Sequence[tuple[Call, Tile]]) -> None:
        """Compiles the kernels of `launches` in parallel, without running them."""
        from fxfuse.private import triton_api

        # In Python 3.11, `ast.parse` fails if a collection's finalisers let another thread parse meanwhile.
        with TRITON_LOCK, torch.cuda.device(self.device), collection_paused():
            capability = self.hardware.capability
            triton_api.compile_together([(load(c.source), keywords_for(c, tile, capability)) for c, tile in launches])

    def identity(self) -> str | None:
        gpu = torch.cuda.get_device_properties(self.device)
        # A MIG slice has fewer multiprocessors than the whole GPU.
        return f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {gpu.multi_processor_count} multiprocessors"

    def can_time(self) -> bool:
        """Returns False during a CUDA graph capture, which forbids the synchronisation that timing needs."""
        with torch.cuda.device(self.device):
            return not torch.cuda.is_current_stream_capturing()

    def time(self, run: Callable[[], object]) -> float:
        """Returns the milliseconds of one run with a cold L2 cache, timed in a CUDA graph to leave out Python's cost.

        Reading a large tensor empties L2 as the other layers' weights would. Writing one, as Triton's `do_bench` does,
        would leave dirty lines for the run to write back. A graph of those reads alone gives the time to subtract.
        """
        l2_bytes = max(torch.cuda.get_device_properties(self.device).L2_cache_size, _MIN_L2_BYTES)
        with torch.cuda.device(self.device):
            torch.cuda.synchronize()  # the run's tensors were filled on the caller's stream
            try:
                with torch.cuda.stream(self._stream):
                    ballast = torch.zeros(2 * l2_bytes // 4096, 1024, dtype=torch.float32, device=self.device)
                    evict = functools.partial(ballast.sum, 1)
                    evict(), run()  # warm up: a capture cannot set up a stream's cuBLAS workspace
                    repeats = min(int(_GRAPH_MILLISECONDS / max(elapsed(run), 1e-3)) + 1, _MAX_REPEATS)
                    whole, rest = self._capture([evict, run] * repeats), self._capture([evict] * repeats)
                    times = [elapsed(whole.replay) - elapsed(rest.replay) for _ in range(_REPLAYS)]
            finally:
                torch.cuda.synchronize()
        del whole, rest
        torch.cuda.empty_cache()  # or the memory of each graph would stay reserved
        return max(statistics.median(times) / repeats, 0.0)

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        """One stream for all timings: the default one cannot be captured, and each new one costs a cuBLAS workspace."""
        return torch.cuda.Stream(self.device, priority=TIMER_PRIORITY)

    def _capture(self, steps: list[Callable[[], object]]) -> torch.cuda.CUDAGraph:
        def run() -> None:
            for step in steps:
                step()

        return capture(run, self.device, self._stream, torch.cuda.graph_pool_handle())[0]


def elapsed(run: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


@functools.cache
def device_for(device: torch.device) -> Device:
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"generated kernels run on cuda and cpu tensors, not on {device.type}")
    return Gpu(device) if device.type == "cuda" else Interpreter()
