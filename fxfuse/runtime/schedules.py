"""The ways to compute a spec: its generated kernel with some tile, or the vendor's library."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from fxfuse.codegen.launch import Call, bind
from fxfuse.codegen.tiles import Tile
from fxfuse.ir import reference
from fxfuse.ir.specs import MatmulSpec, RowSpec, Spec
from fxfuse.runtime.devices import Device
from fxfuse.runtime.packed import adjacency, products


@dataclass(frozen=True)
class Launch:
    kernel: str
    spec: Spec
    tile: Tile


_observers: dict[int, list[Launch]] = {}


@contextlib.contextmanager
def launches() -> Iterator[list[Launch]]:
    """Collects the generated kernels that this process launches meanwhile."""
    seen: list[Launch] = []
    _observers[id(seen)] = seen
    try:
        yield seen
    finally:
        del _observers[id(seen)]


@dataclass(frozen=True)
class Fused:
    """One launch of the generated kernel."""

    tile: Tile

    def __str__(self) -> str:
        return f"tile {self.tile}"

    def run(self, device: Device, call: Call) -> list[Tensor]:
        device.launch(call.source, call, self.tile)
        for seen in list(_observers.values()):
            seen.append(Launch(call.source.name, call.spec, self.tile))
        return call.outputs


@dataclass(frozen=True)
class Split:
    """The vendor's matmul or attention. A matmul's epilogue follows as a generated row kernel."""

    packed: bool = False  # one product for adjacent weights

    def __str__(self) -> str:
        return "vendor library, packed" if self.packed else "vendor library"

    def run(self, device: Device, call: Call) -> list[Tensor]:
        def epilogue(spec: RowSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
            row = bind(spec, tensors)
            return Fused(device.tiles(spec, row.sizes)[0]).run(device, row)

        if isinstance(call.spec, MatmulSpec):
            return reference.matmul(
                call.spec, call.tensors, epilogue=epilogue, multiply=products if self.packed else None
            )
        return reference.reference(call.spec, call.tensors)


Schedule = Fused | Split


def candidates(device: Device, call: Call, *, vendor: bool) -> list[Schedule]:
    """The default comes first."""
    fused: list[Schedule] = [Fused(tile) for tile in device.tiles(call.spec, call.sizes)]
    splits = [Split(packed=True), Split()] if adjacency(call.spec, call.tensors) else [Split()]
    return [*fused, *splits] if vendor and not isinstance(call.spec, RowSpec) else fused
