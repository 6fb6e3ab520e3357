"""The calls into torch's internals that sharding needs."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fxfuse.private import FakeTensor
from fxfuse.private.names import find

TorchDispatchMode: Any = find("torch.utils._python_dispatch.TorchDispatchMode")
without_modes = find("torch.utils._python_dispatch._disable_current_modes")
_skips_collectives = ContextVar("fxfuse_skips_collectives", default=False)


def below_autograd() -> AbstractContextManager[Any]:
    return torch._C._AutoDispatchBelowAutograd()


@contextmanager
def fake_errors_unlogged() -> Iterator[None]:
    """Stops fake tensors from logging a traceback for each error that they raise."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def run_op(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs `op` without two quirks of fake tensors: an inactive dropout may copy, and `_grouped_mm` needs bfloat16."""
    if op is torch.ops.aten.dropout.default and not (args[1] and args[2]):
        return args[0]
    if op is torch.ops.aten._grouped_mm.default and isinstance(args[0], FakeTensor):
        return op(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    return op(*args, **kwargs)


@contextmanager
def skip_collectives() -> Iterator[None]:
    """Makes an uncompiled sharded model skip its collectives. Its shapes are then right, but its values are not."""
    token = _skips_collectives.set(True)
    try:
        yield
    finally:
        _skips_collectives.reset(token)


def all_reduce(x: Tensor, group: str) -> Tensor:
    """Sums `x` over the ranks, with functional collectives, which Dynamo traces and Inductor keeps in order."""
    if not torch.compiler.is_dynamo_compiling() and _skips_collectives.get():
        return x.clone()
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(x.contiguous(), "sum", group))


def all_gather(x: Tensor, ranks: int, group: str) -> Tensor:
    """Joins the ranks' tensors along the first axis, in the same way."""
    if not torch.compiler.is_dynamo_compiling() and _skips_collectives.get():
        return torch.cat([x] * ranks)
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_gather_into_tensor(x.contiguous(), ranks, group))


def group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def store_of(group: str) -> Any:
    """Returns the key-value store through which the ranks of a process group found each other."""
    return torch.distributed.distributed_c10d._get_process_group_store(group_named(group))


def collective_count(group: str) -> int:
    """Returns how many collectives this rank has started on the group, or 0 if the backend does not count them."""
    try:
        return group_named(group)._get_sequence_number_for_group()
    except RuntimeError:
        return 0


def wrap_total_norm(wrapper: Callable[..., Tensor]) -> None:
    """Makes `get_total_norm`, which `clip_grad_norm_` calls, run `wrapper(stock, ...)`.

    The function is replaced inside its `no_grad` decorator, so a name that was imported earlier gets it too.
    """
    (cell,) = torch.nn.utils.clip_grad._get_total_norm.__closure__  # type: ignore[misc]
    cell.cell_contents = functools.partial(wrapper, cell.cell_contents)


def wrap_inf_check(wrapper: Callable[..., Any]) -> None:
    """Makes GradScaler run `wrapper(stock, scaler, optimizer, ...)`, which returns the inf flag of each device."""
    stock = torch.amp.GradScaler._unscale_grads_
    torch.amp.GradScaler._unscale_grads_ = lambda *args, **kwargs: wrapper(stock, *args, **kwargs)  # type: ignore[method-assign]


def temporarily(change: Callable[..., None], *args: Any) -> None:
    """Calls `change(*args)` without the graph break that Dynamo makes inside a checkpoint. The caller must undo it."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(change, *args)


def parameter_table(module: Module) -> dict[str, Any]:
    """Returns the module's dict of parameters. Unlike `setattr`, it accepts a tensor computed from a parameter."""
    return module._parameters


def buffer_table(module: Module) -> dict[str, Any]:
    return module._buffers


def is_persistent(module: Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def has_forward_hooks(module: Module) -> bool:
    return len(module._forward_hooks) + len(module._forward_pre_hooks) > 0


def remove_pre_hook(module: Module, hook: Callable[..., Any]) -> None:
    """Removes a forward pre-hook by identity. A `RemovableHandle` would not work on a copy of the module."""
    for key in [key for key, each in module._forward_pre_hooks.items() if each is hook]:
        del module._forward_pre_hooks[key]
