"""Every use of a private name of torch or Triton. `frames` drives Dynamo, and `tracing` re-traces its graphs.

At import time, get a private name from `names.find` and do not call it. A release that has moved the name then still
imports, and `frontend/abilities.py` falls back.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxfuse.private.names import find

tree_flatten, tree_unflatten = find("torch.utils._pytree.tree_flatten"), find("torch.utils._pytree.tree_unflatten")
tree_leaves, tree_map = find("torch.utils._pytree.tree_leaves"), find("torch.utils._pytree.tree_map")
enable_python_dispatcher = find("torch._dispatch.python.enable_python_dispatcher")
FakeTensor: Any = find("torch._subclasses.fake_tensor.FakeTensor")
FakeTensorMode: Any = find("torch._subclasses.fake_tensor.FakeTensorMode")
OpOverload: Any = find("torch._ops.OpOverload")
enter_autocast = find("torch.amp.autocast_mode._enter_autocast")
exit_autocast = find("torch.amp.autocast_mode._exit_autocast")

FOREACH_ADD, FOREACH_ADD_ = find("torch.ops.aten._foreach_add.List"), find("torch.ops.aten._foreach_add_.Scalar")
FOREACH_MUL = find("torch.ops.aten._foreach_mul.Scalar")
TO_COPY, UNSAFE_VIEW = find("torch.ops.aten._to_copy"), find("torch.ops.aten._unsafe_view")
SOFTMAX, GROUPED_MM = find("torch.ops.aten._softmax"), find("torch.ops.aten._grouped_mm")
ASSERT_ASYNC = find("torch.ops.aten._assert_async.msg")
ASSERT_METADATA = find("torch.ops.aten._assert_tensor_metadata")
ENCODER_LAYER = find("torch.ops.aten._transformer_encoder_layer_fwd")
NATIVE_ATTENTION = find("torch.ops.aten._native_multi_head_attention")

CONVERSION = "_apply"  # the method of a module behind `.to()`, `.cuda()` and `.half()`
REPLICATION = "_replicate_for_data_parallel"  # the method through which `DataParallel` copies a module
# Private attributes that we read from instances. They are listed so that `names.used_in` finds and checks them.
_ATTRIBUTES = (
    *(find("torch.Tensor._version"), find("torch.Tensor._base"), find("torch.ops.aten.add.Tensor._schema")),
    *(find("torch.nn.Module._apply"), find("torch.nn.Module()._modules")),
    *(find("torch.nn.Module()._forward_hooks"), find("torch.nn.Module()._forward_pre_hooks")),
    *(find("torch.nn.Module()._backward_hooks"), find("torch.nn.Module()._backward_pre_hooks")),
    *(
        find("torch.nn.modules.module._global_backward_hooks"),
        find("torch.nn.modules.module._global_backward_pre_hooks"),
    ),
)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Hides the ops inside from all dispatch modes and saved-tensor hooks."""
    with torch.utils._python_dispatch._disable_current_modes(), no_saved_tensor_hooks():
        yield


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Hides the ops inside from torch function modes too, through which export records them."""
    with untraced(), torch._C.DisableTorchFunction():
        yield


def no_saved_tensor_hooks() -> contextlib.AbstractContextManager[Any]:
    """Turns off saved-tensor hooks, or an outer checkpoint would count a trace's tensors and miss them on recompute."""
    return torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing()


def schema(op: Any) -> Any:
    return op._schema


def storage_of(tensor: Tensor) -> Hashable:
    """Returns an id of the tensor's storage. A storage keeps one Python object for as long as it lives."""
    return id(tensor.untyped_storage())


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    """Returns autograd's count of the writes to `tensor`, or 0 for an inference tensor, which keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def wrapper_tensor(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, **layout: Any) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, **layout)


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def state_dict_hooks(module: torch.nn.Module) -> Any:
    return module._state_dict_hooks


def count_storages(tensors: Iterable[Tensor]) -> int:
    return len(set(map(Tensor.untyped_storage, tensors)))


def hint(size: Any) -> Any:
    """Returns a symbolic number's value in the traced call, without adding a guard."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def formula(size: Any) -> Any:
    """Returns a symbolic number as a sympy expression, or as a plain number once guards have fixed it."""
    if not isinstance(size, torch.SymInt | torch.SymFloat):
        return size
    expr = size.node.expr
    return size.node.pytype(expr) if expr.is_number else expr


@contextlib.contextmanager
def faking(values: Any) -> Iterator[None]:
    """Enters the fake mode of the tensors among `values`, in which ops compute only sizes and strides."""
    mode = next(leaf.fake_mode for leaf in tree_leaves(values) if isinstance(leaf, FakeTensor))
    with mode, enable_python_dispatcher(), torch.no_grad():
        yield


def is_any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def under_autocast(graph: torch.fx.Graph, device_type: str) -> Iterator[Node]:
    """Yields the nodes that ran under autocast, whether the caller or the graph turned it on."""
    states = [torch.is_autocast_enabled(device_type)]
    for node in list(graph.nodes):
        if node.target is enter_autocast:
            states.append(all(node.args[2:3]) if node.args[0] == device_type else states[-1])
        elif node.target is exit_autocast and len(states) > 1:
            states.pop()
        elif states[-1]:
            yield node


def without_gradients(graph: torch.fx.Graph, enabled: bool) -> Iterator[Node]:
    """Yields the calls that run under `no_grad`. `enabled` is the grad mode in which the graph starts."""
    for node in graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            enabled = bool(node.args[0])
        elif not enabled and node.op == "call_function":
            yield node


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True)


# CUDA graphs


def has_static_address(placeholder: Node) -> bool:
    """Returns whether Dynamo read this input from a module, or the user marked it with `mark_static_address`."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def switches_grad_mode(node: Node) -> bool:
    return node.target is torch._C._set_grad_enabled


def switches_mode(node: Node) -> bool:
    return node.target in (torch._C._set_grad_enabled, enter_autocast, exit_autocast)


def restores_modes(graph: torch.fx.Graph) -> bool:
    """Returns whether `graph` ends in the grad mode and autocast region in which it began. Call it from a backend."""
    targets = [node.target for node in graph.nodes]
    switches = [node.args[0] for node in graph.nodes if node.target is torch._C._set_grad_enabled]
    balanced = targets.count(enter_autocast) == targets.count(exit_autocast)
    return balanced and switches[-1:] in ([], [torch.is_grad_enabled()])


def abandon_capture(device: torch.device, pool: Any) -> None:
    """Tells the allocator that a failed capture has ended. Until then, torch 2.11 gives no memory back."""
    with contextlib.suppress(RuntimeError, KeyError):  # a later torch has already done so
        vars(torch._C)["_cuda_endAllocateToPool"](device.index, pool)  # a build without CUDA lacks this name


# Generation


def forward_hooks(modules: Sequence[torch.nn.Module]) -> Iterator[Callable[..., Any]]:
    """Yields the forward hooks and pre-hooks of `modules`, including the global ones."""
    yield from torch.nn.modules.module._global_forward_pre_hooks.values()
    yield from torch.nn.modules.module._global_forward_hooks.values()
    for module in modules:
        yield from module._forward_pre_hooks.values()
        yield from module._forward_hooks.values()


def zero_all(tensors: list[Tensor]) -> None:
    """Zeroes all `tensors` with a few kernel launches, instead of one for each."""
    torch._foreach_zero_(tensors)


def mark_sizes_static(tensor: Tensor, axes: Sequence[int]) -> None:
    """Replaces `torch._dynamo.mark_static`, which acts as if it were being traced while another thread compiles."""
    vars(tensor).update(_dynamo_static_indices=set(axes), _has_dynamo_dim_marking=True)


def mark_address_static(tensor: Tensor) -> None:
    """Replaces `torch._dynamo.mark_static_address`, for the same reason."""
    vars(tensor).update(_dynamo_static_input_type="unguarded")
