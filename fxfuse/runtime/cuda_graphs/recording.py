"""One captured call, with the copies in and out that make a replay look like a call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxfuse.private import storage_of
from fxfuse.runtime.cuda_graphs.cuda import Pool
from fxfuse.runtime.cuda_graphs.plan import Plan


@dataclass(frozen=True)
class View:
    """Describes an output as a view of an input, or of the copy of a captured result."""

    of_input: bool
    place: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    byte_offset: int  # from the first element of its base
    is_base: bool  # the output is the base object itself
    requires_grad: bool

    def of(self, base: Tensor) -> Tensor:
        if self.is_base:
            return base
        base = base.detach() if base.requires_grad and not self.requires_grad else base
        offset = (_byte_offset(base) + self.byte_offset) // self.dtype.itemsize
        if base.dtype != self.dtype:
            return base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage(), offset, self.shape, self.strides)
        return base.as_strided(self.shape, self.strides, offset)


class Recording:
    """A captured call. It keeps no reference to pinned inputs, so it does not keep a cache or a weight alive."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], plan: Plan, pool: Pool) -> None:
        self.function = function
        self.plan, self.pool, self.held_bytes = plan, pool, plan.held_bytes(args)
        self._written = {args[place].untyped_storage().data_ptr() for place in plan.written}
        static = list(args)
        for place in plan.copied:
            static[place] = args[place].new_empty_strided(args[place].shape, args[place].stride())
        self._buffers = [without_broadcast(static[place]) for place in plan.copied]
        with pool.lock:
            self._replay, outputs = pool.capture(function, static)

        inputs = {storage_of(static[place]): place for place in (*plan.pinned, *plan.copied)}
        sharers = Counter(storage_of(output) for output in outputs if isinstance(output, Tensor))
        places: dict[Hashable, int] = {}
        self._results: list[Tensor] = []
        self._outputs = list(outputs)
        for index, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                continue
            storage = storage_of(output)
            if storage not in inputs and storage not in places:
                places[storage] = len(self._results)
                self._results.append(output if sharers[storage] == 1 and _fills_storage(output) else _whole(output))
            place = inputs[storage] if storage in inputs else places[storage]
            base = (static if storage in inputs else self._results)[place]
            layout = (output.dtype, output.shape, output.stride(), _byte_offset(output) - _byte_offset(base))
            self._outputs[index] = View(storage in inputs, place, *layout, output is base, output.requires_grad)

    def admits(self, args: Sequence[Any]) -> bool:
        """Returns False if a copied input shares memory with a written one, since the copy would miss the write."""
        return not any(args[place].untyped_storage().data_ptr() in self._written for place in self.plan.copied)

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        with self.pool.lock:
            for buffer, place in zip(self._buffers, self.plan.copied, strict=True):
                source = args[place].detach() if args[place].requires_grad else args[place]
                buffer.copy_(source if source.shape == buffer.shape else without_broadcast(source))
            self._replay()
            results = [result.clone() for result in self._results]
        torch.autograd.graph.increment_version([args[place] for place in self.plan.written])
        return [
            output.of((args if output.of_input else results)[output.place]) if isinstance(output, View) else output
            for output in self._outputs
        ]


def without_broadcast(tensor: Tensor) -> Tensor:
    """Returns a view with each expanded axis cut to size 1, because `copy_` refuses to write an element twice."""
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())


def _fills_storage(tensor: Tensor) -> bool:
    """Returns whether `tensor` covers its whole storage densely, so that `clone` keeps its strides and offset."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.nbytes == tensor.untyped_storage().nbytes() and tensor.permute(order).is_contiguous()


def _whole(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _byte_offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()
