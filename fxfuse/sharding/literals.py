"""Corrects the literal sizes in a module's views, splits and slices to those of a rank's shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxfuse.sharding.plan import Sizes

_aten = torch.ops.aten
_RESHAPES = (Tensor.view, Tensor.reshape, torch.reshape, _aten.view.default, _aten.reshape.default)
_SPLITS = (Tensor.split, torch.split, _aten.split.Tensor, _aten.split_with_sizes.default)


class Resizing(TorchFunctionMode):
    """Replaces unsharded sizes in the arguments of torch functions. Dynamo traces it, so it is free once compiled."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) < 2:
            return func(*args, **kwargs)
        x, given = args[0], args[1] if isinstance(args[1], (tuple, list)) else args[1:]
        if func in _RESHAPES and not isinstance(args[1], torch.dtype):
            args = x, self._reshaped(x, list(given))
        elif (func is Tensor.unflatten or func is torch.unflatten) and len(args) == 3:
            axis = args[1] % x.dim()
            sizes = self._reshaped(x, [*x.shape[:axis], *args[2], *x.shape[axis + 1 :]])
            args = x, axis, sizes[axis : axis + len(args[2])]
        elif func is Tensor.expand or func is _aten.expand.default:
            args = x, self._expanded(x, list(given))
        elif func in _SPLITS:
            width = x.shape[args[2] if len(args) > 2 else kwargs.get("dim", 0)]
            args = x, self._pieces(width, args[1]), *args[2:]
        elif func is Tensor.__getitem__ and isinstance(args[1], tuple) and isinstance(given[-1], slice):
            last = given[-1]
            if given[0] is Ellipsis or len(given) == x.dim():
                start, stop = self._bound(x.shape[-1], last.start), self._bound(x.shape[-1], last.stop)
                args = x, (*given[:-1], slice(start, stop, last.step))
        return func(*args, **kwargs)

    def _reshaped(self, x: Tensor, sizes: list[Any]) -> list[Any]:
        for before, after, axis, widths in self.sizes.reshapes:
            if before == x.dim() and after == len(sizes):
                if not any(size == -1 for size in sizes) and x.numel() > 0:
                    sizes[axis] = -1  # this changes no call that was already valid
                for width, whole, own in widths:
                    if sizes[axis] == whole and x.shape[-1] == width:
                        sizes[axis] = own
                        break
        return sizes

    def _expanded(self, x: Tensor, sizes: list[Any]) -> list[Any]:
        for axis, whole, own in self.sizes.expansions:
            if -axis <= len(sizes) and sizes[axis] == whole and (-axis > x.dim() or x.shape[axis] in (1, own)):
                sizes[axis] = own
                break
        return sizes

    def _pieces(self, width: int, sizes: int | Sequence[int]) -> int | list[int]:
        if not isinstance(sizes, (tuple, list)):
            return self._bound(width, sizes)
        if sum(sizes) == width:
            return list(sizes)
        ends = [self._bound(width, sum(sizes[:count])) for count in range(len(sizes) + 1)]
        return [ends[place + 1] - ends[place] for place in range(len(sizes))]

    def _bound(self, width: int, place: Any) -> Any:
        for packed, whole, own in self.sizes.bounds:
            if place is not None and width == packed and place == whole:
                return own
        return place
