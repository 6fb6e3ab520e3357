"""Notices that a weight has changed, without reading it.

Autograd's version counter misses writes through `.data`, NumPy, collectives and fused optimisers. All of those ask the
storage for a writable pointer, which clears a mark on it. There are two exceptions: a pointer that was taken before the
mark was set, and CUDA's `foreach` and fused kernels, which write through a read-only pointer.
"""

from __future__ import annotations

import ctypes
import functools
import warnings
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import register_optimizer_step_post_hook

from fxfuse.private import frames, storages, version_of

_CALLS_BEFORE_WARNING = 3  # the calls in a row that had to quantise a GPU weight again
_on_gpu: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # the watched weights, by id


class ChangeDetector:
    """Detects whether one weight has changed since the last `reset`."""

    def __init__(self) -> None:
        self._layout: tuple[object, ...] = ()
        self._storage: Callable[[], object] = lambda: None
        self._mark: object = None
        self._checksum: int | None = None
        self._rereads = 0

    def is_untouched(self, weight: Tensor) -> bool:
        """Returns True if the weight has certainly not been written. This is cheap enough for every call."""
        if self._mark is None or storages.mark_of(weight) is not self._mark or _layout(weight) != self._layout:
            return False
        self._rereads = 0
        return True

    def is_replaced(self, weight: Tensor) -> bool:
        """Returns whether the weight has new storage or strides, or autograd has counted a write to it."""
        return self._storage() is not weight.untyped_storage() or _layout(weight) != self._layout

    def has_same_values(self, weight: Tensor) -> bool:
        """Compares a CPU weight's checksum. For a GPU weight it returns False, since reading that would sync."""
        return weight.is_cpu and _checksum(weight) == self._checksum

    def reset(self, weight: Tensor, *, has_changed: bool) -> None:
        """Records the weight's state. If a write could go unnoticed, it sets no mark, so `is_untouched` stays false."""
        self._rereads = 0 if self.is_replaced(weight) else self._rereads + 1
        self._layout, self._storage = _layout(weight), weakref.ref(weight.untyped_storage())
        if weight.is_cpu and has_changed:
            self._checksum = _checksum(weight)
        obstacle = _why_no_mark(weight)
        self._mark = None if obstacle else storages.mark(weight)
        if not weight.is_cuda:
            return
        _on_gpu[id(weight)] = weight
        _watch_foreach_kernels()
        if self._rereads == _CALLS_BEFORE_WARNING:
            if obstacle is None and self._mark is None:
                obstacle = "its memory belongs to another library or process"
            reason = obstacle or "something takes its .data or its address between calls; exclude= leaves it out"
            warnings.warn(f"fxfuse quantises a weight again on every call, which is slow: {reason}", stacklevel=1)


def _layout(weight: Tensor) -> tuple[object, ...]:
    return version_of(weight), weight.storage_offset(), weight.stride()


def _checksum(weight: Tensor) -> int:
    """Returns a CRC of the weight's bytes. It avoids `.numpy()`, after which the storage could never be resized."""
    dense = weight.detach().contiguous()
    return zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))


def _why_no_mark(weight: Tensor) -> str | None:
    if storages.count_sharers(weight) > 1:
        return "another tensor shares its memory, such as one in a kept state_dict; delete or clone that tensor"
    if weight.is_cuda and weight.is_inference():
        return "it was made under inference_mode, and has no version counter; load the model under no_grad instead"
    if weight.is_cuda and weight.grad is not None:
        return "it has a gradient, so a CUDA graph may replay an optimiser's step on it; call zero_grad()"
    return None


@functools.cache
def _watch_foreach_kernels() -> None:
    """Makes `Parameter.data` and optimiser steps clear a GPU weight's mark, which `foreach` kernels would not do."""
    stock: Any = Tensor.data

    def data(parameter: Parameter) -> Tensor:
        if id(parameter) in _on_gpu:
            parameter.data_ptr()
        return stock.__get__(parameter)

    @torch.compiler.disable
    def after_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        for parameter in (each for group in optimiser.param_groups for each in group["params"]):
            if id(parameter) in _on_gpu and parameter.grad is not None:
                parameter.data_ptr()

    frames.skip_code(data.__code__)
    Parameter.data = property(data, stock.__set__, doc=stock.__doc__)  # type: ignore[assignment]
    register_optimizer_step_post_hook(after_step)
