"""The ways to compute a spec: its generated kernel with some tile, or the vendor's library."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fxfuse.codegen.attention import vendor as library
from fxfuse.codegen.launch import Call, bind, bind_shares, bind_splits
from fxfuse.codegen.matmul.packed import adjacency, products
from fxfuse.codegen.source import Source
from fxfuse.codegen.tiles import DECODE_PAIRS, DECODE_ROWS, Sizes, Tile
from fxfuse.ir import reference
from fxfuse.ir.specs import FP8, AttentionSpec, HeadsSpec, KernelSpec, MatmulSpec, RowSpec, Spec, writes_cache
from fxfuse.runtime.devices import Device, Launcher

_PROLOGUE_ROWS = 128  # up to which a repeated norm may still cost less than a launch


@dataclass(frozen=True)
class Launch:
    kernel: str
    spec: KernelSpec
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


def announce(launched: Sequence[Launch]) -> None:
    for seen in list(_observers.values()) if _observers else ():
        seen.extend(launched)


@dataclass(frozen=True)
class Fused:
    """One launch of the generated kernel, and a second to merge its splits if it has any."""

    tile: Tile

    def __str__(self) -> str:
        return f"tile {self.tile}"

    def run(self, device: Launcher, call: Call) -> list[Tensor]:
        if isinstance(call.spec, RowSpec) and call.spec.sums_rows:
            summing, shares = bind_shares(call, self.tile)
            _launch(device, summing, self.tile)
            for index, share in shares.items():
                torch.sum(share, 0, out=call.outputs[index])
        elif self.tile.splits == 1:
            _launch(device, call, self.tile)
        else:
            split, merge = bind_splits(call, self.tile.splits)
            _launch(device, split, self.tile)
            _launch(device, merge)
        return call.outputs


@dataclass(frozen=True)
class Staged:
    """A norm prologue or a cache write as a launch of its own, and then the rest.

    Every column tile would repeat the norm, and one tile of queries would have to wait for another's keys.
    """

    tile: Tile

    def __str__(self) -> str:
        return f"staged, tile {self.tile}"

    def run(self, device: Launcher, call: Call) -> list[Tensor]:
        spec, tensors = _after_first_stage(device, call)
        return Fused(self.tile).run(device, bind(spec, tensors, outputs=call.outputs))


@dataclass(frozen=True)
class Split:
    """The vendor's matmul or attention, with generated kernels before and after it."""

    packed: bool = False  # one product for adjacent weights

    def __str__(self) -> str:
        return "vendor library, packed" if self.packed else "vendor library"

    def run(self, device: Launcher, call: Call) -> list[Tensor]:
        spec, tensors = _after_first_stage(device, call)
        if isinstance(spec, MatmulSpec):
            multiply = products if self.packed else library.fp8_products if spec.dtype in FP8 else None
            return reference.matmul(spec, tensors, epilogue=functools.partial(_run, device), multiply=multiply)
        if spec.query is not None:
            parts = spec.split(tensors)
            parts = replace(parts, query=_run(device, HeadsSpec(spec.query), parts.query))
            spec, tensors = replace(spec, query=None), parts.joined()
        return reference.reference(spec, tensors)


@dataclass(frozen=True)
class Library:
    """One of the vendor's attention kernels by `name`, in training, where SDPA itself would hide the statistics."""

    name: str

    def __str__(self) -> str:
        return f"vendor library, {self.name}"

    def run(self, device: Launcher, call: Call) -> list[Tensor]:
        return library.attention(self.name, call)


Schedule = Fused | Staged | Split | Library


def candidates(device: Device, call: Call, *, vendor: bool) -> list[Schedule]:
    """The default comes first. All calls of one bucket get candidates that are right for each of them."""
    spec, rows = call.spec, call.sizes.rows
    tiles = device.tiles(spec, call.sizes)
    offered: list[Schedule] = [Fused(tile) for tile in tiles]
    if isinstance(spec, MatmulSpec) and spec.prologue is not None:
        staged = [Staged(tile) for tile in tiles]
        offered = [*offered, *staged[:2]] if rows <= DECODE_ROWS else [*staged, *offered[: rows <= _PROLOGUE_ROWS]]
    elif writes_cache(spec):
        offered = [Fused(tile) if rows <= min(tile.m, DECODE_PAIRS) else Staged(tile) for tile in tiles]
    if vendor and (isinstance(spec, MatmulSpec) or (isinstance(spec, AttentionSpec) and not spec.statistics)):
        offered += [Split(packed=True), Split()] if adjacency(spec, call.tensors) else [Split()]
    elif vendor:
        offered += map(Library, library.attention_kernels(call))
    return offered


@dataclass
class DryRun:
    """Notes the launches that schedules would make on `device`."""

    device: Launcher
    launched: list[tuple[Call, Tile]] = field(default_factory=list)

    def tiles(self, spec: KernelSpec, sizes: Sizes) -> list[Tile]:
        return self.device.tiles(spec, sizes)

    def launch(self, source: Source, call: Call, tile: Tile) -> None:
        self.launched.append((call, tile))


def _after_first_stage(device: Launcher, call: Call) -> tuple[MatmulSpec | AttentionSpec, Sequence[Tensor]]:
    spec, tensors = call.spec, call.tensors
    assert isinstance(spec, MatmulSpec | AttentionSpec)
    if isinstance(spec, MatmulSpec) and spec.prologue is not None:
        return spec.after_prologue(tensors, *_run(device, spec.prologue, spec.prologue_tensors(tensors)))
    if isinstance(spec, AttentionSpec) and spec.new is not None:
        parts = spec.split(tensors)
        assert parts.positions is not None
        for formula, sources, cache in zip(spec.new, (parts.new_key, parts.new_value), (parts.k, parts.v), strict=True):
            _run(device, HeadsSpec(formula, scatters=True), [*sources, parts.positions, cache])
        return replace(spec, new=None), replace(parts, positions=None, new_key=[], new_value=[]).joined()
    return spec, tensors


def _run(device: Launcher, spec: Spec, tensors: Sequence[Tensor]) -> list[Tensor]:
    call = bind(spec, tensors)
    _launch(device, call)
    return call.outputs


def _launch(device: Launcher, call: Call, tile: Tile | None = None) -> None:
    tile = tile or device.tiles(call.spec, call.sizes)[0]
    device.launch(call.source, call, tile)
    if not isinstance(device, DryRun):
        announce([Launch(call.source.name, call.spec, tile)])
