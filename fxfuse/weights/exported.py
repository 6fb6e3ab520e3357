"""The op through which an exported graph gets the quantised copies of its weights. Its schema never changes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.private import exporting
from fxfuse.weights.extra_inputs import ExtraInputs
from fxfuse.weights.quantised import FORMATS, quantise


def exported_extras(extra_inputs: ExtraInputs, inputs: Sequence[Any]) -> list[Tensor]:
    """Returns what `extra_inputs.extras` does, through an op that export can record."""
    if extra_inputs.scaled:
        raise NotImplementedError(
            "torch.export cannot hold the amax histories of delayed scaling; use FP8Recipe(scaling='current')"
        )
    names = {stored: name for name, stored in FORMATS.items()}
    places, formats, axes = zip(*extra_inputs.weights, strict=True)
    return _QUANTISED([inputs[place] for place in places], [names[each] for each in formats], list(axes))


@functools.cache
def _source(precisions: tuple[str, ...], axes: tuple[int, ...], count: int) -> ExtraInputs:
    if unknown := set(precisions) - set(FORMATS):
        raise ValueError(f"a newer fxfuse saved this graph, or it is damaged: it needs precision={unknown.pop()!r}")
    if not len(precisions) == len(axes) == count or set(axes) - {0, 1}:
        raise ValueError("this saved fxfuse graph is damaged: its quantised weights have the wrong axes")
    return ExtraInputs([(place, FORMATS[precisions[place]], axes[place]) for place in range(count)])


@torch.compiler.disable
def _copies(weights: Sequence[Tensor], precisions: Sequence[str], axes: Sequence[int]) -> list[Tensor]:
    return _source(tuple(precisions), tuple(axes), len(weights)).extras(weights)


@torch.compiler.disable
def _without_gradients(weights: Sequence[Tensor], precisions: Sequence[str], axes: Sequence[int]) -> list[Tensor]:
    if torch.is_grad_enabled() and any(each.requires_grad for each in weights) and not torch.compiler.is_exporting():
        raise RuntimeError("this graph was exported in lower precision for inference; call it under torch.no_grad()")
    with exporting.below_autograd():
        return _QUANTISED(weights, precisions, axes)


def _traced(weights: Sequence[Tensor], precisions: Sequence[str], axes: Sequence[int]) -> list[Tensor]:
    if not torch.compiler.is_exporting():  # a compiler would reuse the memory of the copies, which later calls read
        exporting.refuse_to_trace(_QUANTISED)
    wanted = _source(tuple(precisions), tuple(axes), len(weights)).weights
    return [part for place, *how in wanted for part in quantise(weights[place], *how)]  # type: ignore[arg-type]


_library = torch.library.Library("fxfuse", "FRAGMENT")
_library.define("quantised(Tensor[] weights, str[] precisions, int[] axes) -> Tensor[]")
_QUANTISED = torch.ops.fxfuse.quantised.default
_library.impl(_QUANTISED, _copies, "CompositeExplicitAutograd")
_library.impl(_QUANTISED, _without_gradients, "Autograd")
torch.library.register_fake(_QUANTISED, _traced, lib=_library)
