"""The op that copies one of the caller's tensors for a backward pass. Inductor would remove a `clone`."""

from __future__ import annotations

import torch
from torch import Tensor

from fxfuse.runtime.fingerprint import fingerprint


def snapshot(tensor: Tensor) -> Tensor:
    """Returns a copy of `tensor`, in which broadcast axes stay broadcast."""
    distinct = tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]
    return distinct.clone(memory_format=torch.contiguous_format).expand(tensor.shape)


_NAME = f"snapshot_{fingerprint()}"
_library = torch.library.Library("fxfuse", "FRAGMENT")
_library.define(f"{_NAME}(Tensor tensor) -> Tensor")
_library.impl(_NAME, snapshot, "CompositeExplicitAutograd")
SNAPSHOT = getattr(torch.ops.fxfuse, _NAME).default
torch.library.register_autograd(SNAPSHOT, lambda _, gradient: gradient, lib=_library)
