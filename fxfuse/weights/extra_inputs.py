"""The extra inputs of a low-precision graph, which are fetched for each call: quantised weights and amaxes."""

from __future__ import annotations

import pickle
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxfuse.weights.changes import ChangeDetector
from fxfuse.weights.quantised import Quantised, quantise
from fxfuse.weights.scaling import Histories


class _Copy:
    """A quantised copy of a weight, which is refreshed when the weight changes."""

    def __init__(self, quant_dtype: torch.dtype, axis: int) -> None:
        self.quant_dtype, self.axis = quant_dtype, axis
        self._tensors: tuple[Tensor, ...] = ()
        self._detector, self._lock = ChangeDetector(), threading.Lock()

    def of(self, weight: Tensor) -> tuple[Tensor, ...]:
        if self._detector.is_untouched(weight) and (tensors := self._tensors):
            return tensors
        with self._lock:
            if not (self._tensors and self._detector.is_untouched(weight)):  # another thread may have updated it
                self._update(weight)
            return self._tensors

    def _update(self, weight: Tensor) -> None:
        has_changed = True
        if not self._tensors or self._detector.is_replaced(weight):
            self._tensors = ()  # free the old copy before making the new one
            self._tensors = quantise(weight, self.quant_dtype, self.axis)
        elif has_changed := not self._detector.has_same_values(weight):
            # Like the write to the weight, this is in place and bumps no version, so CUDA graphs stay valid.
            for old, new in zip(self._tensors, quantise(weight, self.quant_dtype, self.axis), strict=True):
                old.data.copy_(new)
        self._detector.reset(weight, has_changed=has_changed)


# All graphs that read a weight share its copy, which is freed with the last of them.
_copies: weakref.WeakValueDictionary[tuple[object, ...], _Copy] = weakref.WeakValueDictionary()


@dataclass
class ExtraInputs:
    """Turns a call's inputs into the rewritten graph's: drops the positions in `dropped`, and appends `extras`."""

    weights: list[tuple[int, torch.dtype, int]] = field(default_factory=list)  # position, dtype and channel axis
    dropped: set[int] = field(default_factory=set)
    scaled: list[int] = field(default_factory=list)  # the positions of the weights that have amax histories
    histories: Histories | None = None
    name_of: Callable[[Tensor], str] = lambda weight: str(id(weight))
    records: bool = False
    _own: dict[tuple[object, ...], tuple[_Copy, object]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.scaled:
            raise pickle.PicklingError("amax histories belong to one model")
        return ExtraInputs, (self.weights, self.dropped)

    def __bool__(self) -> bool:
        return bool(self.weights or self.scaled)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        return [*(each for place, each in enumerate(inputs) if place not in self.dropped), *self.extras(inputs)]

    def extras(self, inputs: Sequence[Any]) -> list[Tensor]:
        found: list[Tensor] = []
        for place, quant_dtype, axis in self.weights:
            weight = inputs[place]
            if type(weight) is Quantised:
                found += weight.codes, weight.scales
            else:
                key = id(weight), quant_dtype, axis
                found += (self._own.get(key) or self._add_copy(key, weight))[0].of(weight)
        if self._own and found[0].is_cuda and torch.cuda.is_current_stream_capturing():
            warnings.warn(
                "the CUDA graph that you are capturing reads quantised copies of the weights, so its replays will not "
                "see a change of the weights; capture it again after one",
                stacklevel=1,
            )
        if self.histories is not None:
            names = [self.name_of(inputs[place]) for place in self.scaled]
            found.append(self.histories.amaxes(names, inputs[self.scaled[0]].device, records=self.records))
        return found

    def _add_copy(self, key: tuple[int, torch.dtype, int], weight: Tensor) -> tuple[_Copy, object]:
        owner = weakref.ref(self)
        release = weakref.ref(weight, lambda _: (alive := owner()) is not None and alive._own.pop(key, None))
        return self._own.setdefault(key, (_copies.setdefault(key, _Copy(*key[1:])), release))
