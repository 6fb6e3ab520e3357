"""Compiles a kernel for a GPU that this machine need not have, and reads its use of registers and shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fxfuse.codegen.kernel import Call, Spec, bind, candidates
from fxfuse.codegen.tiles import Hardware, Tile
from fxfuse.runtime.devices import DryRun
from fxfuse.runtime.loader import TRITON_LOCK, keywords_for, load

# A100, A10, L40S, H100, B200 and RTX 5090. A kernel that needs more shared memory compiles, and fails only at launch.
TARGETS = {
    "sm_80": Hardware(80, 108, 166_912),
    "sm_86": Hardware(86, 72, 101_376),
    "sm_89": Hardware(89, 142, 101_376),
    "sm_90": Hardware(90, 132, 232_448),
    "sm_100": Hardware(100, 148, 232_448),
    "sm_120": Hardware(120, 170, 101_376),
}


@dataclass(frozen=True)
class Compiled:
    name: str
    source: str
    target: str
    tile: Tile
    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_cores: bool
    ptx: str
    cubin: bytes


class OfflineGpu(DryRun):
    """A fake GPU of the architecture `target`, on which schedules run with meta tensors."""

    def __init__(self, target: str) -> None:
        if target not in TARGETS:
            raise ValueError(f"unknown target {target!r}; the targets are {', '.join(TARGETS)}")
        super().__init__(TARGETS[target])

    def launches(self, spec: Spec, tensors: Sequence[Tensor], *, every: bool = False) -> list[tuple[Call, Tile]]:
        """Returns the launches of the default schedule, or those of all candidates if `every` is set."""
        call = bind(spec, tensors)
        return self.launches_of(call, candidates(self, call, vendor=every)[: None if every else 1])


def compile_offline(spec: Spec, tensors: Sequence[Tensor], target: str, tile: Tile | None = None) -> Compiled:
    """Compiles the spec's main kernel with `tile`, or the target's default one. `tensors` may be on the meta device."""
    call = bind(spec, tensors)
    return compile_launch(call, tile or OfflineGpu(target).tiles(spec, call.sizes)[0], target)


def compile_launch(call: Call, tile: Tile, target: str) -> Compiled:
    from fxfuse.private import triton_api

    source, capability = call.source, TARGETS[target].capability
    with TRITON_LOCK:
        keywords = keywords_for(call, tile, capability)
        kernel, registers, spill_bytes = triton_api.compile_for(load(source), capability, keywords)
    ptx = kernel.asm["ptx"]
    tensor_cores = any(name in ptx for name in ("mma.sync", "wgmma.mma_async", "tcgen05.mma"))
    resources = registers, spill_bytes, kernel.metadata.shared
    return Compiled(source.name, source.text, target, tile, *resources, tensor_cores, ptx, kernel.asm["cubin"])
