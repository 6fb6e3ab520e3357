"""The sharding plan: plain data that is the same on every rank, and names modules and tensors by path."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module

from fxfuse.compat import picklable
from fxfuse.reports.remarks import Remark

Runs = tuple[tuple[int, int], ...]  # (start, stop) ranges
Place = tuple[int | str, ...]  # an argument's position or keyword, then its index if it is inside a tuple


@picklable
@dataclass(frozen=True)
class Split:
    """How a tensor of unsharded `shape` is sharded: rank r holds the ranges `runs[r]` along `axis`."""

    shape: tuple[int, ...]
    axis: int
    runs: tuple[Runs, ...]

    @property
    def local_shape(self) -> tuple[int, ...]:
        size = sum(stop - start for start, stop in self.runs[0])
        return (*self.shape[: self.axis], size, *self.shape[self.axis + 1 :])

    @property
    def overlaps(self) -> bool:
        """Whether several ranks hold the same rows, as when there are fewer KV heads than ranks."""
        return self.local_shape[self.axis] * len(self.runs) > self.shape[self.axis]

    def rows(self, rank: int) -> list[int]:
        """Returns the indices along `axis` that `rank` holds, in the order of its shard."""
        return [row for start, stop in self.runs[rank] for row in range(start, stop)]

    def take(self, whole: Any, rank: int) -> Tensor:
        """Returns a copy of one rank's shard of `whole`, which is a tensor or anything that slices like one."""
        before = (slice(None),) * self.axis
        return torch.cat([whole[(*before, slice(start, stop))] for start, stop in self.runs[rank]], self.axis)

    def put(self, whole: Tensor, part: Tensor, rank: int) -> None:
        done = 0
        for start, stop in self.runs[rank]:
            whole.narrow(self.axis, start, stop - start).copy_(part.narrow(self.axis, done, stop - start))
            done += stop - start


@picklable
@dataclass(frozen=True)
class Form:
    """The parameter names and weight layout of a module that computes only `x @ weight + bias`."""

    weight: str
    bias: str | None
    transposed: bool  # the weight is [in, out]


@picklable
@dataclass(frozen=True)
class Projection:
    """A sharded linear. By `columns`, each rank computes some outputs. By `rows`, it computes a partial sum of all."""

    by: Literal["columns", "rows"]
    form: Form
    scope: str | None = None  # the module in whose call it shares an all-reduce with its siblings
    defers: bool = False  # its partial sum joins the all-reduce of a later linear, which `collects` it
    collects: bool = False


@picklable
@dataclass(frozen=True)
class Cut:
    """A replicated argument that is sliced on entry to a module, because only sharded ops read it.

    Along `axis`, which counts from the end, rank r takes the range `runs[r]` of every `period` entries.
    """

    place: Place
    axis: int | None = None
    period: int = 0
    runs: Runs = ()


@picklable
@dataclass(frozen=True)
class Sizes:
    """The per-rank replacements for the literal sizes in a module's code."""

    # (axes before, axes after, split axis, cases), where a case is (input width, unsharded size, sharded size)
    reshapes: tuple[tuple[int, int, int, tuple[tuple[int, int, int], ...]], ...]
    bounds: tuple[tuple[int, int, int], ...]  # (sharded width of a packed tensor, unsharded index, sharded index)
    expansions: tuple[tuple[int, int, int], ...]  # (axis from the end, unsharded size, sharded size)


@dataclass
class Surroundings:
    """What must happen around each call of a module in a sharded block, other than a linear."""

    cuts: list[Cut] = field(default_factory=list)
    summed: list[str] = field(default_factory=list)  # the parameters whose gradients need an all-reduce
    sizes: Sizes | None = None
    is_scope: bool = False
    watched: list[str] = field(default_factory=list)  # the modules that would notice a deferred partial sum


@dataclass(frozen=True)
class Block:
    """A sharded attention or MLP. `reduced_bytes` is per token, and 0 if it shares another block's all-reduce."""

    kind: str
    module: str
    detail: str
    reduced_bytes: int
    calls: int  # in one call of the model


@dataclass
class Plan:
    ranks: int
    splits: dict[str, Split] = field(default_factory=dict)
    projections: dict[str, Projection] = field(default_factory=dict)
    surroundings: dict[str, Surroundings] = field(default_factory=dict)
    attributes: dict[tuple[str, tuple[str, ...]], Any] = field(default_factory=dict)  # by module and attribute path
    blocks: list[Block] = field(default_factory=list)
    inner: list[str] = field(default_factory=list)  # the modules whose hooks would see only a rank's shard
    branches_on_values: bool = False
    cache_bytes: tuple[int, int] = (0, 0)  # the KV cache per token: unsharded, and on one rank
    remarks: list[Remark] = field(default_factory=list)

    def around(self, path: str) -> Surroundings:
        return self.surroundings.setdefault(path, Surroundings())


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def owner_of(model: Module, name: str) -> tuple[Module, str]:
    """Returns the submodule that holds the tensor `name`, and the tensor's attribute name there."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute
