"""The inputs that a graph in lower precision takes beside its own, fetched anew for each call."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from fxfuse import torch_private
from fxfuse.precision.quantised import Quantised, quantise
from fxfuse.precision.scaling import Histories
from fxfuse.recipe import FP8Recipe


@dataclass
class Ledger:
    """What the graphs of one model agree on. Weights go by their names."""

    first: str | None = None  # of the first linear
    histories: Histories | None = None
    unfreed: dict[str, int] = field(default_factory=dict)  # read only by quantised linears, each with its channel axis

    def histories_for(self, recipe: FP8Recipe) -> Histories:
        self.histories = self.histories or Histories(recipe)
        return self.histories


class _Copy:
    """A weight's quantised form. It follows what autograd counts as a change, and a move to other memory."""

    def __init__(self, held: torch.dtype, axis: int) -> None:
        self.held, self.axis = held, axis
        self.tensors: tuple[Tensor, ...] = ()
        self.forget()

    def forget(self) -> None:
        self._seen: Any = None
        self._storage: Callable[[], object] = lambda: None

    def of(self, weight: Tensor) -> tuple[Tensor, ...]:
        if (seen := (torch_private.version_of(weight), weight.data_ptr())) != self._seen or self._storage() is None:
            self.tensors = ()
            self.tensors = quantise(weight, self.held, self.axis)
            self._seen, self._storage = seen, weakref.ref(weight.untyped_storage())
        return self.tensors


# A weight's graphs share its copy, which goes with the last of them.
_copies: weakref.WeakValueDictionary[tuple[object, ...], _Copy] = weakref.WeakValueDictionary()


@functools.cache
def _watch_optimisers() -> None:
    """A fused optimiser's step is a change that autograd does not count."""

    @torch.compiler.disable
    def forget(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        stepped = {id(p) for group in optimiser.param_groups for p in group["params"] if p.grad is not None}
        for key, copy in list(_copies.items()):
            if key[0] in stepped:
                copy.forget()

    register_optimizer_step_post_hook(forget)


@dataclass
class Supply:
    """Inputs go by their places. Those that are `freed` leave, and the new ones follow the rest in the order below."""

    weights: list[tuple[int, torch.dtype, int]] = field(default_factory=list)  # each gives its codes and its scales
    freed: set[int] = field(default_factory=set)
    scaled: list[int] = field(default_factory=list)  # the weights whose rows make up one tensor of amaxes
    histories: Histories | None = None
    name_of: Callable[[Tensor], str] = lambda weight: str(id(weight))
    records: bool = False
    _own: dict[tuple[object, ...], tuple[_Copy, object]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.weights or self.scaled)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        return [*(each for place, each in enumerate(inputs) if place not in self.freed), *self.extras(inputs)]

    def extras(self, inputs: Sequence[Any]) -> list[Tensor]:
        found: list[Tensor] = []
        for place, held, axis in self.weights:
            weight = inputs[place]
            found += (
                (weight.codes, weight.scales)
                if isinstance(weight, Quantised)
                else self._copy(weight, held, axis).of(weight)
            )
        if self.histories is not None:
            names = [self.name_of(inputs[place]) for place in self.scaled]
            found.append(self.histories.amaxes(names, inputs[self.scaled[0]].device, records=self.records))
        return found

    def _copy(self, weight: Tensor, held: torch.dtype, axis: int) -> _Copy:
        if (key := (id(weight), held, axis)) not in self._own:
            copy, supply = _copies.setdefault(key, _Copy(held, axis)), weakref.ref(self)
            _watch_optimisers()
            copy.forget()  # a new graph may come of a change that left no other sign, such as merging an adapter
            self._own[key] = (
                copy,
                weakref.ref(weight, lambda _: (alive := supply()) is not None and alive._own.pop(key)),
            )
        return self._own[key][0]
