"""The protocol that each kind of kernel implements: a `Spec` says what to compute, and its `Kernel` knows how.

An op takes its tensors as one flat list, as `torch.library` and autograd require. A spec's `split` gives them names.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, TypeVar, get_args

import torch
from torch import Tensor

from fxfuse.codegen.source import Source
from fxfuse.codegen.tiles import Bucket, Sizes, Tile, power_of_two
from fxfuse.ir.limits import FLOATS

T = TypeVar("T")  # a tensor, or what stands for one: a graph's node, or a place in the flat list


@dataclass(frozen=True)
class Linear(Generic[T]):
    """`x @ weight.T + bias`."""

    x: T
    weight: T
    bias: T | None


@dataclass(frozen=True)
class CacheWrite:
    positions: Tensor
    caches: tuple[Tensor, ...]


class Spec(ABC):
    """A frozen dataclass. It holds no sizes or strides, so all layers and all batches share it."""

    skeleton: ClassVar[str]  # the name of the kind, and of its Triton function

    @abstractmethod
    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Empty outputs, with the shapes and strides that every schedule must give."""

    @property
    def writes_cache(self) -> bool:
        """Whether the op writes to its second and third tensors."""
        return False

    def cache_write(self, tensors: Sequence[Tensor]) -> CacheWrite | None:
        return None

    def linears(self, tensors: Sequence[T]) -> list[Linear[T]]:
        """The products with a weight, for the passes that pack or quantise weights."""
        return []


S = TypeVar("S", bound=Spec)
Run = Callable[[Spec, Sequence[Tensor]], list[Tensor]]  # computes any spec, as an op


@dataclass(frozen=True)
class Call:
    """A kernel with its tensors. `arguments` are those of the Triton function that are the same for every tile."""

    kernel: Kernel[Any]
    tensors: Sequence[Tensor]
    outputs: list[Tensor]
    arguments: dict[str, Any]
    sizes: Sizes

    @property
    def spec(self) -> Any:
        return self.kernel.spec

    @property
    def source(self) -> Source:
        return self.kernel.source

    def programs(self, tile: Tile) -> int:
        return self.kernel.programs(self.sizes, tile)

    def keywords(self, tile: Tile) -> dict[str, Any]:
        """Everything that a launch with this tile passes, Triton's options included."""
        options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
        if tile.registers and not torch.version.hip:  # ROCm's backend refuses the option
            options["maxnreg"] = tile.registers
        return self.arguments | self.kernel.constants(self.sizes, tile) | options


class Launcher(Protocol):
    """What a schedule needs of a device."""

    def tiles(self, spec: Spec, sizes: Sizes) -> list[Tile]:
        """The candidates, the default first."""

    def launch(self, source: Source, call: Call, tile: Tile) -> None: ...


@dataclass(frozen=True)
class Schedule:
    """One way to compute a call, which the tuning cache knows by `name`. The vendor's schedules have no tile."""

    name: str
    run: Callable[[Launcher, Call], list[Tensor]] = field(compare=False)
    tile: Tile | None = None
    reads_addresses: bool = False  # its steps depend on where the tensors lie, and not only on their layouts

    def __str__(self) -> str:
        return self.name


class Kernel(ABC, Generic[S]):
    """A subclass of `Kernel[SomeSpec]` serves that spec. It defines the abstract methods, and may override the rest."""

    def __init_subclass__(cls) -> None:
        (spec,) = get_args(cls.__orig_bases__[0])  # type: ignore[attr-defined]
        _KERNELS[spec] = cls

    def __init__(self, spec: S) -> None:
        self.spec = spec

    @abstractmethod
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        """The result from PyTorch's own ops. With `exact`, products run in fp32 whatever the spec's dtype."""

    @abstractmethod
    def generate(self) -> Source:
        """The skeleton, filled in."""

    @abstractmethod
    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        """The Triton function's arguments by name. Tensors may have any strides, but are not empty."""

    @abstractmethod
    def programs(self, sizes: Sizes, tile: Tile) -> int:
        """The size of the grid. It has one axis, the only one on which CUDA allows more than 65,535 blocks."""

    @abstractmethod
    def gpu_tiles(self, sizes: Sizes, shared_bytes: int) -> list[Tile]:
        """The candidates for a GPU that gives a block `shared_bytes` of shared memory. The first is the default."""

    @abstractmethod
    def interpreter_tile(self, sizes: Sizes) -> Tile:
        """The interpreter pays for each block and for each element of padding, so its blocks are large and fit well."""

    def constants(self, sizes: Sizes, tile: Tile) -> dict[str, Any]:
        """The arguments that depend on the tile."""
        return {"BLOCK_M": tile.m, "BLOCK_N": tile.n}

    def launch(self, device: Launcher, call: Call, tile: Tile) -> None:
        """Fills the call's outputs."""
        device.launch(self.source, call, tile)

    def schedules(self, call: Call, tiles: Sequence[Tile]) -> list[Schedule]:
        """The default comes first. Each must be right for all calls of the same bucket."""
        return [fused(tile) for tile in tiles]

    def vendor_schedules(self, call: Call) -> list[Schedule]:
        return []

    def differentiable(self, run: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, tied into autograd. Both directions consist of calls of `run`."""
        return self.with_gradients(run, tensors) if needs_gradients(tensors) else run(self.spec, tensors)

    def with_gradients(self, run: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
        """By default, autograd differentiates the reference."""
        return self.reference(tensors)

    @property
    def trains_on_reference(self) -> bool:
        """Whether `kernels="torch"` should differentiate the reference, because torch has a better backward for it."""
        return False

    # What the tuner asks.

    def bucket(self, call: Call) -> Bucket:
        """Batch sizes and lengths count only to the next power of two."""
        sizes, unit_strides = call.sizes, tuple(tensor.stride()[-1:] == (1,) for tensor in call.tensors)
        batches, rows, precision = (
            power_of_two(sizes.batches),
            power_of_two(sizes.rows),
            call.arguments.get("PRECISION"),
        )
        return Bucket(batches, rows, sizes.columns, sizes.depth, unit_strides, sizes.element_bytes, precision, ())

    def test_inputs(self, tensors: Sequence[Tensor], random_like: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """To check candidates on. Activations are random, because the zeros of a warm-up would hide a wrong index."""
        return [random_like(tensors[0]), *(t if is_finite(t) else random_like(t) for t in tensors[1:])]

    def expected(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self.reference(tensors, exact=True)

    def timed_call(self, call: Call) -> Call:
        """The call whose time stands for its bucket."""
        return call

    @property
    def product_dtype(self) -> torch.dtype | None:
        """That to which the factors of `tl.dot` are rounded, if there is such a product."""
        return None

    # The same for all kinds.

    @functools.cached_property
    def source(self) -> Source:
        return self.generate()

    def bind(self, tensors: Sequence[Tensor], outputs: list[Tensor] | None = None) -> Call:
        outputs = outputs or self.spec.allocate(tensors)
        return Call(self, tensors, outputs, *self.arguments(tensors, outputs))


_KERNELS: dict[type[Spec], type[Kernel[Any]]] = {}


@functools.cache
def kernel_for(spec: Spec) -> Kernel[Any]:
    return _KERNELS[type(spec)](spec)


def bind(spec: Spec, tensors: Sequence[Tensor], outputs: list[Tensor] | None = None) -> Call:
    return kernel_for(spec).bind(tensors, outputs)


def reference(spec: Spec, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
    return kernel_for(spec).reference(tensors, exact=exact)


def needs_gradients(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_finite(tensor: Tensor) -> bool:
    """Right schedules disagree on a gradient that has overflowed, so the tuner replaces it."""
    return bool((tensor if tensor.dtype in FLOATS else tensor.bfloat16()).isfinite().all())


def without_autocast(like: Tensor) -> torch.autocast:
    """For a reference: its spec already says what autocast chose, so the caller's autocast must not choose again."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


def candidates(device: Launcher, call: Call, *, vendor: bool) -> list[Schedule]:
    own = call.kernel.schedules(call, device.tiles(call.spec, call.sizes))
    return own + call.kernel.vendor_schedules(call) if vendor else own


def fused(tile: Tile) -> Schedule:
    """The whole op in its generated kernel."""

    def run(device: Launcher, call: Call) -> list[Tensor]:
        call.kernel.launch(device, call, tile)
        return call.outputs

    return Schedule(f"tile {tile}", run, tile)


def staged(tile: Tile, first_stage: Callable[[Launcher, Call], tuple[Spec, Sequence[Tensor]]]) -> Schedule:
    """`first_stage` does a part of the op in launches of its own, and returns what is left."""
    rest = fused(tile).run
    return Schedule(f"staged, tile {tile}", lambda on, call: rest(on, bind(*first_stage(on, call), call.outputs)), tile)


def run_default(device: Launcher, spec: Spec, tensors: Sequence[Tensor]) -> list[Tensor]:
    """One launch with the default tile, as a step of a schedule."""
    call = bind(spec, tensors)
    call.kernel.launch(device, call, device.tiles(spec, call.sizes)[0])
    return call.outputs
