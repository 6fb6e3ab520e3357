"""Compiles a kernel for a GPU that is not there, and reads what it would use."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from fxfuse.codegen.launch import bind
from fxfuse.codegen.tiles import Tile, gpu_tiles
from fxfuse.ir.specs import Spec
from fxfuse.runtime.loader import TRITON_LOCK, load

# The shared memory that one block may use. A kernel that needs more still compiles, and fails only at launch.
SHARED_BYTES = {"sm_80": 166_912, "sm_86": 101_376, "sm_89": 101_376, "sm_90": 232_448}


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


def compile_offline(spec: Spec, tensors: Sequence[Tensor], target: str, tile: Tile | None = None) -> Compiled:
    """`tensors` may be on the meta device. Without a `tile`, the target's default is compiled."""
    if target not in SHARED_BYTES:
        raise ValueError(f"unknown target {target!r}; the targets are {', '.join(SHARED_BYTES)}")
    from fxfuse.runtime import triton_private

    call = bind(spec, tensors)
    source = call.source
    tile = tile or gpu_tiles(spec, call.sizes, SHARED_BYTES[target])[0]
    with TRITON_LOCK:
        kernel = triton_private.compile_for(load(source), int(target.removeprefix("sm_")), call.keywords(tile))
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        listing = subprocess.check_output([triton_private.cuobjdump_path(), "-res-usage", cubin], text=True)
    usage = {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", listing)}
    ptx = kernel.asm["ptx"]
    tensor_cores = "mma.sync" in ptx or "wgmma.mma_async" in ptx
    return Compiled(
        source.name, source.text, target, tile, usage["REG"], usage["STACK"], kernel.metadata.shared, tensor_cores, ptx
    )
