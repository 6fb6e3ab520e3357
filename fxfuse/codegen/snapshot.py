"""The op for copies that training needs, such as of a mask that the caller may refill. Inductor removes a `clone`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxfuse.private import OpOverload, frames


def snapshot(tensor: Tensor) -> Tensor:
    """Returns a copy of `tensor`, in which broadcast axes stay broadcast."""
    distinct = tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]
    copy = distinct.clone(memory_format=torch.contiguous_format)
    return copy.expand(tensor.shape) if 0 in tensor.stride() else copy  # autograd refuses a write to an op's view


def _keep_none(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.set_materialize_grads(False)


def _define(name: str, function: Callable[[Tensor], Tensor], dispatch_key: str) -> OpOverload:
    _library.define(f"{name}(Tensor tensor) -> Tensor")
    _library.impl(name, function, dispatch_key)
    return getattr(torch.ops.fxfuse, name).default


_library = torch.library.Library("fxfuse", "FRAGMENT")
_OPAQUE = _define("opaque_snapshot", snapshot, "CompositeExplicitAutograd")
torch.library.register_autograd(_OPAQUE, lambda _, gradient: gradient, setup_context=_keep_none, lib=_library)
# The opaque op would drop a tangent.
SNAPSHOT = _define(
    "snapshot", lambda t: t.clone() if frames.computes_tangents() else _OPAQUE(t), "CompositeImplicitAutograd"
)
