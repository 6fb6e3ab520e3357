"""The layout of a fake tensor, by which the tensors of two layers are compared and the results of a copy are made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse.private import formula
from fxfuse.private.subclasses import form_of, is_wrapper


def layout(value: Any) -> Any:
    """Returns all that traced code can learn of a fake tensor or a symbolic number, without adding a guard."""
    if not isinstance(value, torch.Tensor):
        return type(value), getattr(getattr(value, "node", None), "expr", value)
    constant = getattr(value, "constant", None)
    is_plain = value.layout == torch.strided and not value.is_conj() and not value.is_neg()
    flags = (value.requires_grad, value.is_leaf, value._is_view(), is_plain, constant is not None and id(constant))
    kind = Kind(value.dtype, value.device, *flags, is_wrapper(value) and form_of(value))
    return Layout(value.shape, value.stride(), value.storage_offset(), kind)


class Kind(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool
    is_view: bool
    is_plain: bool
    constant: int  # not 0 if the trace knows the tensor's values
    subclass: Any  # the form of a wrapper subclass, or False


@dataclass(frozen=True, eq=False)
class Layout:
    sizes: Sequence[Any]
    strides: Sequence[Any]
    offset: Any
    kind: Kind

    @property
    def numbers(self) -> list[Any]:
        return [*self.sizes, *self.strides, self.offset]

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Layout) and self.kind == other.kind
        return is_alike and [*map(formula, self.numbers)] == [*map(formula, other.numbers)]  # type: ignore[attr-defined]


def new_like(model: Layout) -> Tensor:
    """Returns a new tensor with this layout. Call it in a fake mode."""
    kind, placed = model.kind, (model.sizes, model.strides)
    with torch.enable_grad():
        made = torch.empty_strided(*placed, dtype=kind.dtype, device=kind.device, requires_grad=kind.requires_grad)
        made = made if kind.is_leaf else _Unchanged.apply(made)
        return made.as_strided(*placed) if kind.is_view else made


class _Unchanged(torch.autograd.Function):
    """Makes a tensor that is no leaf, and has exactly the strides of its input."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.new_empty_strided(tensor.shape, tensor.stride())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient
