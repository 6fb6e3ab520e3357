"""What each library's reader gives, and the checks that all of them share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.ir.limits import FLOATS, FP8
from fxfuse.ir.quantisation import Quantisation
from fxfuse.weights.quantised import why_no_fp8

NO_SCALES = "its scales are missing"


@dataclass
class Stored:
    """A linear as the library holds it. `dtype` is that of its product, and `result` that of what it returns."""

    quantisation: str  # its name
    codes: Tensor  # in any shape, and perhaps in a wider dtype
    scales: Sequence[Tensor]
    shape: tuple[int, ...]
    bias: Tensor | None
    dtype: torch.dtype
    result: torch.dtype | None = None


def class_name(thing: object) -> str:
    """Returns the library's and the class's name, which stay when a library moves a class to another module."""
    return name_of_class(type(thing))


@torch.compiler.assume_constant_result
def name_of_class(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def is_sound(stored: Stored | str) -> bool:
    return isinstance(stored, Stored) and why_damaged(stored) is None and why_unreadable(stored) is None


def why_damaged(stored: Stored) -> str | None:
    """Returns how the codes or the scales fail to fit the weight's shape, or None if they do fit."""
    shapes, size = [tuple(each.shape) for each in stored.scales], stored.codes.numel() * stored.codes.element_size()
    return _why_damaged(stored.quantisation, stored.shape, tuple(shapes), size)


@torch.compiler.assume_constant_result
def _why_damaged(name: str, shape: tuple[int, ...], scales: tuple[tuple[int, ...], ...], size: int) -> str | None:
    quantisation = Quantisation.named(name)
    if size != -(-math.prod(shape) * quantisation.bits // 8):
        return f"its codes take {size:,} bytes, which does not fit a weight of shape {shape}"
    return quantisation.why_unfit(shape, scales)


def why_unreadable(stored: Stored) -> str | None:
    """Returns why the kernels cannot read an undamaged weight, or None if they can."""
    return _why_unreadable(stored.quantisation, stored.shape[-1], stored.dtype, stored.codes.dtype, stored.codes.device)


@torch.compiler.assume_constant_result
def _why_unreadable(
    name: str, columns: int, dtype: torch.dtype, codes: torch.dtype, device: torch.device
) -> str | None:
    quantisation = Quantisation.named(name)
    if dtype not in FLOATS or (quantisation.bits == 8 and codes not in (torch.int8, *FP8)):
        return f"it computes in {dtype} on codes in {codes}"
    return quantisation.why_unreadable(columns) or (why_no_fp8([device]) if codes in FP8 else None)
