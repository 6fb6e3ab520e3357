"""Records what a schedule does on a GPU, so that later calls with the same layouts only allocate and launch.

Binding tensors to parameters, finding the bucket and Triton's JIT wrapper cost the host several times what a launch
does. All of that depends only on the layouts.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxfuse.codegen.launch import Call, bind
from fxfuse.codegen.source import Source
from fxfuse.codegen.tiles import Sizes, Tile
from fxfuse.ir.specs import KernelSpec
from fxfuse.runtime.devices import Gpu
from fxfuse.runtime.schedules import Launch, Schedule, announce
from fxfuse.torch_private import launching, storage_of


def key_for(tensors: Sequence[Tensor]) -> Hashable:
    """All that the steps of a call depend on. None where they would have to switch the device or autocast.

    Triton compiles for the alignment of each pointer, and packed weights show in their offsets.
    """
    if (index := tensors[0].get_device()) != launching.current_device() or torch.is_autocast_enabled():
        return None
    key: list[Any] = [index, launching.fp32_precision(), launching.attention_settings()]
    for t in tensors:
        key += t.shape, t.stride(), t.dtype, t.data_ptr() % 16, not t.storage_offset()
    return tuple(key)


@dataclass(frozen=True, slots=True)
class _Slot:
    """Stands for a tensor: one of the op's own, or the result of an earlier step."""

    index: int


class _Step:
    """A call of one of torch's functions, or of a compiled kernel."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], result: int) -> None:
        self.function, self.args, self.kwargs, self.result = function, list(args), kwargs, result
        self.places = [(place, arg.index) for place, arg in enumerate(args) if isinstance(arg, _Slot)]
        self.reads = [slot.index for slot in _leaves((args, kwargs), _Slot)]
        self.is_flat = len(self.reads) == len(self.places)


@dataclass(frozen=True)
class Steps:
    """One run of a schedule, for any tensors with the same key."""

    steps: list[_Step]
    blanks: list[None]  # a slot for each result
    outputs: list[int]
    launches: list[Launch]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        values: list[Any] = [*tensors, *self.blanks]
        for step in self.steps:
            if step.is_flat:
                args, kwargs = step.args.copy(), step.kwargs
                for place, index in step.places:
                    args[place] = values[index]
            else:
                args, kwargs = _mapped((step.args, step.kwargs), _Slot, lambda slot: values[slot.index])
            values[step.result] = step.function(*args, **kwargs)
        announce(self.launches)
        return [values[index] for index in self.outputs]


def record(schedule: Schedule, gpu: Gpu, call: Call) -> tuple[list[Tensor], Steps | None]:
    """Runs the schedule. There are no steps if it used a tensor whose origin the recorder did not see."""
    # Aliases, because a later call need not pass one tensor twice just because this one does.
    tensors = [tensor.detach() for tensor in call.tensors]
    with _Recorder(gpu, tensors) as recorder:
        outputs = schedule.run(recorder, bind(call.spec, tensors, call.source))
    return outputs, recorder.finish(outputs)


class _Recorder(TorchFunctionMode):
    """Also the schedule's device, so that it sees torch's functions and the generated kernels in their order."""

    def __init__(self, gpu: Gpu, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._gpu, self._inputs = gpu, len(tensors)
        self._values: list[Any] = list(tensors)  # which keeps their ids in use
        self._slots = {id(tensor): _Slot(index) for index, tensor in enumerate(tensors)}
        self._same_pointer: dict[int, Tensor] = {}  # a view's base, which a kernel can take in its place
        self._steps: list[tuple[_Step, bool]] = []  # and whether it can be left out if nothing reads its result
        self._launches: list[Launch] = []
        self._is_complete = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        writes = (name.endswith("_") and not name.endswith("__")) or name == "__setitem__" or "out" in (kwargs or {})
        results = _leaves(result, Tensor)
        if not writes and all(id(each) in self._slots for each in results):  # such as `shape`, or a `to` that is none
            return result
        if "empty" in name and result.is_cuda:
            function, args, kwargs = launching.empty_strided, (tuple(result.shape), result.stride(), result.dtype), {}
        self._add(function, args, kwargs or {}, result, is_pure=not writes)
        if isinstance(result, tuple | list):
            whole = _Slot(len(self._values) - 1)
            for index, each in enumerate(result):
                self._add(operator.getitem, (whole, index), {}, each, is_pure=True)
        elif results and args and isinstance(base := args[0], Tensor) and _start(base) == _start(result):
            self._same_pointer[id(result)] = self._same_pointer.get(id(base), base)
        return result

    def tiles(self, spec: KernelSpec, sizes: Sizes) -> list[Tile]:
        return self._gpu.tiles(spec, sizes)

    def launch(self, source: Source, call: Call, tile: Tile) -> None:
        launcher, arguments = self._gpu.launcher(source, call, tile)
        launcher(*arguments)
        self._add(launcher, [self._same_pointer.get(id(each), each) for each in arguments], {}, None, is_pure=False)
        self._launches.append(Launch(source.name, call.spec, tile))

    def finish(self, outputs: Sequence[Tensor]) -> Steps | None:
        indices = [self._slot(output).index for output in outputs]
        needed, steps = set(indices), []
        for step, is_pure in reversed(self._steps):
            if not is_pure or step.result in needed:
                needed.update(step.reads)
                steps.append(step)
        blanks = [None] * (len(self._values) - self._inputs)
        return Steps(steps[::-1], blanks, indices, self._launches) if self._is_complete else None

    def _add(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any, *, is_pure: bool) -> None:
        args, kwargs = _mapped((args, kwargs), Tensor, self._slot)
        self._steps.append((_Step(function, args, kwargs, len(self._values)), is_pure))
        if isinstance(result, Tensor):
            self._slots.setdefault(id(result), _Slot(len(self._values)))
        self._values.append(result)

    def _slot(self, tensor: Tensor) -> _Slot:
        self._is_complete &= id(tensor) in self._slots
        return self._slots.get(id(tensor), _Slot(0))


def _start(tensor: Tensor) -> Hashable:
    return storage_of(tensor), tensor.storage_offset(), tensor.dtype


def _mapped(tree: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """torch's pytree would take as long as all the steps."""
    if type(tree) in (list, tuple):
        return type(tree)([_mapped(each, kind, function) for each in tree])
    if type(tree) is dict:
        return {key: _mapped(each, kind, function) for key, each in tree.items()}
    return function(tree) if isinstance(tree, kind) else tree


def _leaves(tree: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    _mapped(tree, kind, found.append)
    return found
