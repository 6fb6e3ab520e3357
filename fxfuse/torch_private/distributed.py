"""The calls into torch's internals that sharding needs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


def below_autograd() -> AbstractContextManager[Any]:
    return torch._C._AutoDispatchBelowAutograd()


def all_reduce(x: Tensor, group: str) -> Tensor:
    """The sum over the ranks, as two ops that Dynamo traces and whose order Inductor keeps."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(x.contiguous(), "sum", group))


def group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def parameter_table(module: Module) -> dict[str, Any]:
    """Unlike `setattr`, it takes a tensor that is computed from a parameter."""
    return module._parameters


def buffer_table(module: Module) -> dict[str, Any]:
    return module._buffers


def child_table(module: Module) -> dict[str, Any]:
    return module._modules


def has_forward_hooks(module: Module) -> bool:
    return len(module._forward_hooks) + len(module._forward_pre_hooks) > 0


def remove_pre_hook(module: Module, hook: Callable[..., Any]) -> None:
    """A handle would not follow the module into a copy."""
    for key in [key for key, each in module._forward_pre_hooks.items() if each is hook]:
        del module._forward_pre_hooks[key]
