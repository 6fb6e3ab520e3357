"""The protocol that each kind of kernel implements: a `Spec` says what to compute, and its `Kernel` knows how.

An op takes its tensors as one flat list, as `torch.library` and autograd require. A spec's `split` gives them names.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, TypeVar, get_args

import torch
from torch import Tensor

from fxfuse.codegen.source import Source
from fxfuse.codegen.tiles import Bucket, Hardware, Sizes, Tile, Work, power_of_two
from fxfuse.ir.limits import FLOATS

T = TypeVar("T")  # a tensor, or what stands for one: an FX node, or an index into the flat list


@dataclass(frozen=True)
class Linear(Generic[T]):
    """`x @ weight.T + bias`. With `scales`, the weight is the codes of a quantised one."""

    x: T
    weight: T
    bias: T | None
    scales: tuple[T, ...] = ()


@dataclass(frozen=True)
class CacheWrite:
    positions: Tensor
    caches: tuple[Tensor, ...]


@dataclass(frozen=True)
class Attention:
    """`softmax(q @ k.T) @ v` in `dtype`, over the keys inside `spans`. The op also reads all of `others`."""

    q: Tensor
    k: Tensor
    v: Tensor
    spans: Tensor | None
    others: Sequence[Tensor]
    dtype: torch.dtype
    causal: bool


class Spec(ABC):
    """What a kernel computes, as a frozen dataclass. It holds no sizes or strides, so layers and batches share it."""

    skeleton: ClassVar[str]  # the name of the kind, and of its Triton function
    free_tensors: ClassVar[int | None] = None  # if set, later tensors must agree with each other, as a mask's spans do
    reference_waits: ClassVar[bool] = False  # its reference reads values on the host, so no CUDA graph can hold it

    @abstractmethod
    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns uninitialised outputs, with the shapes and strides that every schedule must produce."""

    @property
    def writes_cache(self) -> bool:
        """Whether the op writes to its second and third tensors."""
        return False

    def cache_write(self, tensors: Sequence[Tensor]) -> CacheWrite | None:
        return None

    def linears(self, tensors: Sequence[T]) -> list[Linear[T]]:
        """Returns the op's products with a weight, for the passes that pack or quantise weights."""
        return []

    def attention(self, tensors: Sequence[Tensor]) -> Attention | None:
        """Returns the op's attention, for the benchmarks that count its work and time it against SDPA."""
        return None


S = TypeVar("S", bound=Spec)
Run = Callable[[Spec, Sequence[Tensor]], list[Tensor]]  # computes any spec, as an op


@dataclass(frozen=True)
class Call:
    """A kernel bound to its tensors. `arguments` holds the Triton arguments that do not depend on the tile."""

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

    def keywords(self, tile: Tile, capability: int = 0) -> dict[str, Any]:
        """Returns all keyword arguments of a launch, Triton's options included. At `capability` 0 it runs anywhere."""
        options = {"GPU": capability, "num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
        return self.arguments | self.kernel.constants(self.sizes, tile) | options


class Launcher(Protocol):
    """The part of a device's interface that schedules use."""

    def tiles(self, spec: Spec, sizes: Sizes) -> list[Tile]:
        """Returns the candidate tiles, with the default first."""

    def launch(self, source: Source, call: Call, tile: Tile) -> None: ...


@dataclass(frozen=True)
class Schedule:
    """One way to compute a call, which the tuning cache knows by `name`. The vendor's schedules have no tile."""

    name: str
    run: Callable[[Launcher, Call], list[Tensor]] = field(compare=False)
    tile: Tile | None = None
    reads_addresses: bool = False  # its work depends on the tensors' addresses, and not only on their layouts
    is_staged: bool = False

    def __str__(self) -> str:
        return self.name


class Kernel(ABC, Generic[S]):
    """Generates and runs one kind of spec. Subclassing `Kernel[SomeSpec]` registers the class for that spec."""

    def __init_subclass__(cls) -> None:
        (spec,) = get_args(cls.__orig_bases__[0])  # type: ignore[attr-defined]
        _KERNELS[spec] = cls

    def __init__(self, spec: S) -> None:
        self.spec = spec

    @abstractmethod
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        """Computes the outputs with PyTorch ops. With `exact`, products run in fp32 whatever the spec's dtype."""

    @abstractmethod
    def generate(self) -> Source:
        """Returns the Triton source: the skeleton, filled in for this spec."""

    @abstractmethod
    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        """Returns the Triton arguments by name, and the sizes. Tensors may have any strides, but are not empty."""

    @abstractmethod
    def programs(self, sizes: Sizes, tile: Tile) -> int:
        """Returns the size of the 1D grid. CUDA allows more than 65,535 blocks only along the first axis."""

    @abstractmethod
    def gpu_tiles(self, sizes: Sizes, gpu: Hardware) -> list[Tile]:
        """Returns the candidate tiles, default first."""

    @abstractmethod
    def interpreter_tile(self, sizes: Sizes) -> Tile:
        """Returns a tile for Triton's interpreter, which is fastest with few blocks and little padding."""

    def constants(self, sizes: Sizes, tile: Tile) -> dict[str, Any]:
        """Returns the Triton arguments that depend on the tile."""
        return {"BLOCK_M": tile.m, "BLOCK_N": tile.n}

    def launch(self, device: Launcher, call: Call, tile: Tile) -> None:
        """Fills the call's outputs."""
        device.launch(self.source, call, tile)

    def early_reads(self, call: Call, tile: Tile) -> list[Tensor]:
        """Returns the arguments that the kernel reads before it waits for earlier kernels."""
        return []

    def schedules(self, call: Call, tiles: Sequence[Tile]) -> list[Schedule]:
        """Returns the schedules to try, default first. Each must be correct for all calls of the same bucket."""
        return [fused(tile) for tile in tiles]

    def vendor_schedules(self, call: Call) -> list[Schedule]:
        return []

    def differentiable(self, run: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Computes the outputs under autograd. Both the forward and the backward pass consist of calls of `run`."""
        return self.with_gradients(run, tensors) if needs_gradients(tensors) else run(self.spec, tensors)

    def with_gradients(self, run: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Computes outputs that need gradients. By default, autograd differentiates the reference."""
        return self.reference(tensors)

    @property
    def trains_on_reference(self) -> bool:
        """Whether `kernels="torch"` should differentiate the reference, because torch has a better backward for it."""
        return False

    # The tuner calls the following methods.

    def bucket(self, call: Call) -> Bucket:
        """Returns the call's key in the tuning cache. Batch sizes and lengths are rounded up to a power of two."""
        sizes, unit_strides = call.sizes, tuple(tensor.stride()[-1:] == (1,) for tensor in call.tensors)
        batches, rows = power_of_two(sizes.batches), power_of_two(sizes.rows)
        return Bucket(batches, rows, sizes.columns, sizes.depth, unit_strides, sizes.element_bytes, None, ())

    def family(self, bucket: Bucket) -> Hashable:
        """Returns a key of the buckets whose calls share compiled kernels."""
        return bucket._replace(batches=0, rows=0)

    def work(self, sizes: Sizes, tile: Tile) -> Work | None:
        """Returns what the tuner estimates a tile's time from. With None, it goes by the order of the tiles."""
        return None

    def test_inputs(self, tensors: Sequence[Tensor], random_like: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Returns inputs for checking schedules. Activations are random, since a warm-up's zeros would hide bugs."""
        return [random_like(tensors[0]), *(t if is_finite(t) else random_like(t) for t in tensors[1:])]

    def expected(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self.reference(tensors, exact=True)

    def defined(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns the outputs with zeros in the places where schedules may differ."""
        return outputs

    def timed_call(self, call: Call) -> Call:
        """Returns the call that the tuner times to represent this call's bucket."""
        return call

    @property
    def product_dtype(self) -> torch.dtype | None:
        """The dtype to which the factors of `tl.dot` are rounded, or None if the kernel has no `tl.dot`."""
        return None

    # Subclasses do not override the following methods.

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


def counters(like: Tensor, count: int) -> Tensor:
    """Returns memory for the skeletons' `is_last`. An interrupted interpreter could leave a counter in use."""
    return (like.new_zeros if like.is_cpu else like.new_empty)(count, dtype=torch.int64)


def is_finite(tensor: Tensor) -> bool:
    """Returns whether all elements are finite. Correct schedules can disagree on an input that has overflowed."""
    if not tensor.is_floating_point():
        return True
    return all(map(math.isfinite, torch.aminmax(tensor if tensor.dtype in FLOATS else tensor.bfloat16())))


def without_autocast(like: Tensor) -> torch.autocast:
    """Disables autocast around a reference, because its spec already holds the dtypes that autocast chose."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


def candidates(device: Launcher, call: Call, *, vendor: bool) -> list[Schedule]:
    own = call.kernel.schedules(call, device.tiles(call.spec, call.sizes))
    return own + call.kernel.vendor_schedules(call) if vendor else own


def fused(tile: Tile) -> Schedule:
    """Returns the schedule that runs the whole op in its generated kernel."""

    def run(device: Launcher, call: Call) -> list[Tensor]:
        call.kernel.launch(device, call, tile)
        return call.outputs

    return Schedule(f"tile {tile}", run, tile)


def staged(tile: Tile, first_stage: Callable[[Launcher, Call], tuple[Spec, Sequence[Tensor]]]) -> Schedule:
    """Returns a schedule that runs `first_stage` in separate launches, then the spec that `first_stage` returns."""
    rest = fused(tile).run

    def run(device: Launcher, call: Call) -> list[Tensor]:
        return rest(device, bind(*first_stage(device, call), call.outputs))

    return Schedule(f"staged, tile {tile}", run, tile, is_staged=True)


def run_default(
    device: Launcher, spec: Spec, tensors: Sequence[Tensor], outputs: list[Tensor] | None = None
) -> list[Tensor]:
    """Runs `spec` with its default tile and no tuning, as one step of a schedule."""
    call = bind(spec, tensors, outputs)
    call.kernel.launch(device, call, device.tiles(spec, call.sizes)[0])
    return call.outputs
