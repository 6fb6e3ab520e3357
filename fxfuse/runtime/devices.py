"""Where a kernel runs. `Gpu` is all the code that only a GPU can execute."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch

from fxfuse.codegen.launch import Call
from fxfuse.codegen.source import Source
from fxfuse.codegen.tiles import Sizes, Tile, gpu_tiles, interpreter_tile
from fxfuse.ir.specs import Spec
from fxfuse.runtime.loader import TRITON_LOCK, load


class Device(Protocol):
    def tiles(self, spec: Spec, sizes: Sizes) -> list[Tile]:
        """The candidates, the default first."""

    def launch(self, source: Source, call: Call, tile: Tile) -> None: ...

    def can_time(self) -> bool: ...

    def time(self, run: Callable[[], object]) -> float:
        """Milliseconds for one run."""


class Interpreter:
    """Runs the same source on CPU tensors. It proves a kernel's logic, and says nothing of its speed."""

    def tiles(self, spec: Spec, sizes: Sizes) -> list[Tile]:
        return [interpreter_tile(spec, sizes)]

    def launch(
        self, source: Source, call: Call, tile: Tile, watcher: Callable[[np.ndarray], None] | None = None
    ) -> None:
        from fxfuse.runtime import triton_private

        with TRITON_LOCK:
            triton_private.interpret(load(source), call.programs(tile), call.keywords(tile), watcher)

    def can_time(self) -> bool:
        return False

    def time(self, run: Callable[[], object]) -> float:
        raise NotImplementedError("the interpreter's timings mean nothing")


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def tiles(self, spec: Spec, sizes: Sizes) -> list[Tile]:
        properties = torch.cuda.get_device_properties(self.device)
        # ROCm has no opt-in limit.
        shared = getattr(properties, "shared_memory_per_block_optin", None) or properties.shared_memory_per_block
        return gpu_tiles(spec, sizes, shared)

    def launch(self, source: Source, call: Call, tile: Tile) -> None:
        with TRITON_LOCK, torch.cuda.device(self.device):
            load(source)[(call.programs(tile),)](**call.keywords(tile))

    def can_time(self) -> bool:
        """Timing synchronises, which a CUDA graph capture forbids."""
        with torch.cuda.device(self.device):
            return not torch.cuda.is_current_stream_capturing()

    def time(self, run: Callable[[], object]) -> float:
        from triton.testing import do_bench

        # do_bench clears L2 before each run, as the other layers' weights would.
        with torch.cuda.device(self.device):
            return float(do_bench(run, warmup=5, rep=25, return_mode="median"))


@functools.cache
def device_for(device: torch.device) -> Device:
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"generated kernels run on cuda and cpu tensors, not on {device.type}")
    return Gpu(device) if device.type == "cuda" else Interpreter()
