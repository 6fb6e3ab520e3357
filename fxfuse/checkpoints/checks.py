"""Refuses a checkpoint whose numbers would change if `load` dropped or cast its tensors, such as a quantised one."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fxfuse.checkpoints.files import Files
from fxfuse.integrations.quantised_tensors import with_hidden_scales

DEQUANTISE = "fxfuse.load does not dequantise, so open it with from_pretrained, or save a dequantised copy"
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def check_scales_are_tensors(model: Module, remedy: str) -> None:
    """Raises if a library keeps a weight's scales outside the model's tensors, where they would be left behind."""
    for name, library in with_hidden_scales(model):
        raise ValueError(f"{name} is quantised by {library}, whose checkpoints fxfuse does not handle; {remedy}")


def check_unused(files: Files, targets: Mapping[str, Tensor], unused: Sequence[str]) -> None:
    """Raises if an unused key, such as a scale, a bias or an adapter, belongs to a weight that is being loaded.

    Dropping it would change what the layer computes. `targets` maps each key that is read to the model's tensor.
    """
    owners: dict[str, str] = {}  # from a key prefix to the weight that such keys belong to
    for key, target in targets.items():
        if isinstance(target, Parameter):
            starts = [key.removesuffix("weight")] if key.endswith(".weight") else [f"{key}.", f"{key}_"]
            owners |= dict.fromkeys(starts, key)
    for key in unused:
        if owner := next((owners[key[:end]] for end in range(len(key)) if key[:end] in owners), None):
            raise ValueError(
                f"the checkpoint {files.path} has {key} with {owner}, and the model has no place for it. "
                f"Either the model's config differs, or the checkpoint is quantised: {DEQUANTISE}"
            )


def check_casts(files: Files, targets: Mapping[str, Tensor], unused: Sequence[str]) -> None:
    """Raises if loading would cast quantised codes or lose values. Rounding one float format to another is allowed."""
    for key, target in targets.items():
        stored, is_float = files.dtypes[key], target.dtype in _FLOATS.values()
        if is_float and stored in _FLOATS:
            continue
        found = f"the checkpoint {files.path} has {key} as {stored} where the model has {target.dtype}"
        if is_float and stored.startswith("F8"):
            if unused:
                raise ValueError(f"{found}, and may be quantised with scales in {some(unused)}; {DEQUANTISE}")
        elif is_float and isinstance(target, Parameter):
            raise ValueError(f"{found}, so it is quantised; {DEQUANTISE}")
        elif not are_equal(values := files.read(key), values.to(target.dtype).to(values.dtype)):
            raise ValueError(f"{found}, which cannot hold its values")


def warn_unused(files: Files, unused: Sequence[str]) -> None:
    if unused:
        warnings.warn(f"the model has no place for {some(unused)} of the checkpoint {files.path}", stacklevel=1)


def are_equal(a: Tensor, b: Tensor) -> bool:
    """Like `torch.equal`, but identical bytes always count as equal, so that a NaN equals its copy."""
    return torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8)) or torch.equal(a, b)


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
