"""Records what a schedule does on a GPU, so that later calls with the same layouts only allocate and launch.

Binding tensors to parameters, finding the bucket and Triton's JIT wrapper cost the host several times what a launch
does. All of that depends only on the layouts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxfuse.codegen.arguments import map_arguments, tensors_in
from fxfuse.codegen.kernel import Call, Schedule, Spec
from fxfuse.codegen.source import Source
from fxfuse.codegen.tiles import Sizes, Tile
from fxfuse.private import launching, storage_of
from fxfuse.runtime.devices import Gpu
from fxfuse.runtime.schedules import Launch, announce


def key_for(tensors: Sequence[Tensor]) -> Hashable:
    """Returns a key of all that a call's launches depend on, or None under autocast or if another device is current."""
    # Triton compiles for the alignment of each pointer, and the storage offsets tell packed weights from others.
    if (index := tensors[0].get_device()) != launching.current_device() or torch.is_autocast_enabled():
        return None
    key: list[Any] = [index, launching.fp32_precision(), launching.attention_settings()]
    for t in tensors:
        key += t.shape, t.stride(), t.dtype, t.data_ptr() % 16, not t.storage_offset()
    return tuple(key)


Steps = Callable[[Sequence[Tensor]], list[Tensor]]  # repeats a recorded schedule on any tensors with the same key


@dataclass(frozen=True)
class _Step:
    """A call of one of torch's functions or of a compiled kernel, as a line of Python."""

    result: str
    call: str
    reads: list[str]
    is_pure: bool  # it can be left out if nothing reads its result


def record(schedule: Schedule, gpu: Gpu, call: Call) -> tuple[list[Tensor], Steps | None]:
    """Runs the schedule, and returns its outputs and its recording, or None for that if it read an unknown tensor."""
    # Each input gets its own alias, because a later call need not pass one tensor twice just because this one does.
    tensors = [tensor.detach() for tensor in call.tensors]
    with _Recorder(gpu, tensors) as recorder:
        outputs = schedule.run(recorder, call.kernel.bind(tensors))
    return outputs, recorder.finish(outputs)


class _Recorder(TorchFunctionMode):
    """Records the torch functions and generated kernels that a schedule calls, in order, as a Python function.

    It acts as the schedule's device to see the kernels. In the source, a value other than a tensor is `c[i]`.
    """

    def __init__(self, gpu: Gpu, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._gpu, self._kept = gpu, list[Any](tensors)  # kept alive, so that no id is reused
        self._names = {id(tensor): f"t{index}" for index, tensor in enumerate(tensors)}
        self._inputs = list(self._names.values())
        self._same_pointer: dict[int, Tensor] = {}  # a view's base, which a kernel can take in its place
        self._constants: list[Any] = []
        self._steps: list[_Step] = []
        self._launches: list[Launch] = []
        self._is_complete = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        writes = (name.endswith("_") and not name.endswith("__")) or name == "__setitem__" or "out" in (kwargs or {})
        results = tensors_in(result)
        if not writes and all(id(each) in self._names for each in results):  # such as `shape`, or a no-op `to`
            return result
        if "empty" in name and result.is_cuda:
            function, args, kwargs = launching.empty_strided, (tuple(result.shape), result.stride(), result.dtype), {}
        whole = self._add(function, args, kwargs or {}, result, is_pure=not writes)
        if isinstance(result, tuple | list):
            for index, each in enumerate(result):
                self._steps.append(_Step(self._new_name(each), f"{whole}[{index}]", [whole], is_pure=True))
        elif results and args and isinstance(base := args[0], Tensor) and _start(base) == _start(result):
            self._same_pointer[id(result)] = self._same_pointer.get(id(base), base)
        return result

    def tiles(self, spec: Spec, sizes: Sizes) -> list[Tile]:
        return self._gpu.tiles(spec, sizes)

    def launch(self, source: Source, call: Call, tile: Tile) -> None:
        launcher, arguments = self._gpu.launcher(source, call, tile)
        launcher(*arguments)
        bases = map_arguments(arguments, Tensor, lambda each: self._same_pointer.get(id(each), each))
        self._add(launcher, bases, {}, None, is_pure=False)
        self._launches.append(Launch(source.name, call.spec, tile))
        announce(self._launches[-1:])

    def finish(self, outputs: Sequence[Tensor]) -> Steps | None:
        needed: list[str] = []
        lines = [
            f"return {self._code(list(outputs), needed)}",
            f"{self._constant(announce)}({self._constant(self._launches)})",
        ]
        for step in reversed(self._steps):
            if not step.is_pure or step.result in needed:
                needed += step.reads
                lines.append(f"{step.result} = {step.call}")
        lines += [f"[{', '.join(self._inputs)}] = tensors"]
        return functools.partial(_compiled(tuple(reversed(lines))), self._constants) if self._is_complete else None

    def _add(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any, *, is_pure: bool) -> str:
        reads: list[str] = []
        arguments = [
            *(self._code(each, reads) for each in args),
            *(f"{k}={self._code(v, reads)}" for k, v in kwargs.items()),
        ]
        call = f"{self._constant(function)}({', '.join(arguments)})"
        self._steps.append(_Step(self._new_name(result), call, reads, is_pure))
        return self._steps[-1].result

    def _code(self, value: Any, reads: list[str]) -> str:
        """Returns the source for `value`, and adds its tensors' names to `reads`. A named tuple becomes a plain one."""
        if isinstance(value, Tensor):
            self._is_complete &= id(value) in self._names
            reads.append(self._names.get(id(value), "None"))
            return reads[-1]
        if not tensors_in(value):
            return self._constant(value)
        items = "".join(f"{self._code(each, reads)}, " for each in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"

    def _constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c[{len(self._constants) - 1}]"

    def _new_name(self, result: Any) -> str:
        name = f"t{len(self._kept)}"
        self._kept.append(result)
        if isinstance(result, Tensor):
            self._names.setdefault(id(result), name)
        return name


@functools.lru_cache(1024)
def _compiled(lines: tuple[str, ...]) -> Callable[..., list[Tensor]]:
    """Compiles the recorded lines. The cache helps because calls that differ only in size have the same source."""
    namespace: dict[str, Any] = {}
    exec("\n    ".join(["def steps(c, tensors):", *lines]), namespace)
    return namespace["steps"]


def _start(tensor: Tensor) -> Hashable:
    return storage_of(tensor), tensor.storage_offset(), tensor.dtype
