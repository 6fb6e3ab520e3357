"""What sharding does to a model, as plain data that is the same on every rank. Modules and tensors go by path."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from fxfuse.compat import picklable
from fxfuse.reports.remarks import Remark

Runs = tuple[tuple[int, int], ...]  # each a start and a stop
Place = tuple[int | str, ...]  # of an argument: its position or keyword, then any position in a tuple


@picklable
@dataclass(frozen=True)
class Split:
    """Each rank holds its `runs` along one axis of a tensor whose whole `shape` is this."""

    shape: tuple[int, ...]
    axis: int
    runs: tuple[Runs, ...]

    @classmethod
    def evenly(cls, shape: Sequence[int], axis: int, ranks: int) -> Split:
        step = shape[axis] // ranks
        return cls(tuple(shape), axis, tuple(((rank * step, (rank + 1) * step),) for rank in range(ranks)))

    @property
    def local_shape(self) -> tuple[int, ...]:
        size = sum(stop - start for start, stop in self.runs[0])
        return (*self.shape[: self.axis], size, *self.shape[self.axis + 1 :])

    @property
    def overlaps(self) -> bool:
        """As when there are fewer key and value heads than ranks."""
        return self.local_shape[self.axis] * len(self.runs) > self.shape[self.axis]

    def rows(self, rank: int) -> list[int]:
        """The positions along `axis` that a rank holds, in its own order."""
        return [row for start, stop in self.runs[rank] for row in range(start, stop)]

    def take(self, whole: Any, rank: int) -> Tensor:
        """A copy of one rank's part, from a tensor or anything else that slices like one."""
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
    """A module that computes `x @ weight + bias` and nothing else, with the names that it has for those."""

    weight: str
    bias: str | None
    transposed: bool  # the weight is [in, out]


@picklable
@dataclass(frozen=True)
class Projection:
    """Split by `columns`, a rank computes some of the outputs. By `rows`, it computes a term of each."""

    by: Literal["columns", "rows"]
    form: Form
    scope: str | None = None  # the module in whose call it shares an all-reduce with its siblings
    defers: bool = False  # its term goes into the all-reduce of a later sibling
    collects: bool = False


@picklable
@dataclass(frozen=True)
class Cut:
    """An argument that arrives whole, and that only split work reads.

    Along `axis`, which counts from the end, each rank takes its run of every `period` entries.
    """

    place: Place
    axis: int | None = None
    period: int = 0
    runs: Runs = ()


@picklable
@dataclass(frozen=True)
class Sizes:
    """What a rank puts in the place of sizes that a module's code spells out."""

    # By the numbers of axes before and after: the axis that is split, and for each width before, its two sizes.
    reshapes: tuple[tuple[int, int, int, tuple[tuple[int, int, int], ...]], ...]
    bounds: tuple[tuple[int, int, int], ...]  # a rank's width of a packed tensor, a place in the whole, and its own
    expansions: tuple[tuple[int, int, int], ...]  # an axis, counted from the end, and its two sizes


@dataclass
class Surroundings:
    """What happens around the call of a module that is not a linear."""

    cuts: list[Cut] = field(default_factory=list)
    summed: list[str] = field(default_factory=list)  # parameters of whose gradient each rank computes a term
    sizes: Sizes | None = None
    is_scope: bool = False
    watched: list[str] = field(default_factory=list)  # the modules that would notice a deferred term


@dataclass(frozen=True)
class Block:
    """An attention or an MLP that is split. It reduces 0 bytes for each token if it joins another's all-reduce."""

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
    attributes: dict[tuple[str, tuple[str, ...]], Any] = field(default_factory=dict)  # by module and names under it
    blocks: list[Block] = field(default_factory=list)
    inner: list[str] = field(default_factory=list)  # the modules inside blocks, whose hooks would see a rank's part
    branches_on_values: bool = False
    cache_bytes: tuple[int, int] = (0, 0)  # for each token: in all, and on one rank
    remarks: list[Remark] = field(default_factory=list)

    def around(self, path: str) -> Surroundings:
        return self.surroundings.setdefault(path, Surroundings())


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
