"""Every use of a private name of torch or Triton. `frames` drives Dynamo, and `tracing` re-traces its graphs.

At import time, get a private name from `names.find` and do not call it. A release that has moved the name then still
imports, and `frontend/abilities.py` falls back.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxfuse.private import batching, dtensors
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
ASSERT_METADATA = find("torch.ops.aten._assert_tensor_metadata")
ENCODER_LAYER = find("torch.ops.aten._transformer_encoder_layer_fwd")
NATIVE_ATTENTION = find("torch.ops.aten._native_multi_head_attention")

CONVERSION = "_apply"  # the method of a module behind `.to()`, `.cuda()` and `.half()`
REPLICATION = "_replicate_for_data_parallel"  # the one through which `DataParallel` copies it
# What every call reads from instances, where the source does not show whose attribute it is.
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
    """Inside, no dispatch mode and no hook on saved tensors sees what runs."""
    with torch.utils._python_dispatch._disable_current_modes(), unsaved():
        yield


def unsaved() -> contextlib.AbstractContextManager[Any]:
    """A checkpoint around the caller would count the tensors that a trace saves, and miss them when it recomputes."""
    return torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing()


def schema(op: Any) -> Any:
    return op._schema


def storage_of(tensor: Tensor) -> Hashable:
    """A storage keeps one Python object for as long as it lives."""
    return id(tensor.untyped_storage())


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    """Grows with each write that autograd sees. A tensor from inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def wrapper_tensor(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, **layout: Any) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, **layout)


def state_dict_hooks(module: torch.nn.Module) -> Any:
    return module._state_dict_hooks


def count_storages(tensors: Iterable[Tensor]) -> int:
    return len(set(map(Tensor.untyped_storage, tensors)))


def hint(size: Any) -> Any:
    """A symbolic number's value in the traced call. It adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def formula(size: Any) -> Any:
    """A symbolic number as a sympy expression, or as a plain number once guards have fixed it."""
    if not isinstance(size, torch.SymInt | torch.SymFloat):
        return size
    expr = size.node.expr
    return size.node.pytype(expr) if expr.is_number else expr


@contextlib.contextmanager
def faking(values: Any) -> Iterator[None]:
    """Inside, ops on the fake tensors among `values` compute sizes and strides alone."""
    mode = next(leaf.fake_mode for leaf in tree_leaves(values) if isinstance(leaf, FakeTensor))
    with mode, enable_python_dispatcher(), torch.no_grad():
        yield


def under_autocast(graph: torch.fx.Graph, device_type: str) -> Iterator[Node]:
    """The nodes that ran under autocast, whether the caller or the graph turned it on."""
    states = [torch.is_autocast_enabled(device_type)]
    for node in list(graph.nodes):
        if node.target is enter_autocast:
            states.append(all(node.args[2:3]) if node.args[0] == device_type else states[-1])
        elif node.target is exit_autocast and len(states) > 1:
            states.pop()
        elif states[-1]:
            yield node


def without_gradients(graph: torch.fx.Graph, enabled: bool) -> Iterator[Node]:
    """The calls that run under `no_grad`, in a graph that starts with gradients `enabled` or not."""
    for node in graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            enabled = bool(node.args[0])
        elif not enabled and node.op == "call_function":
            yield node


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True)


# Dynamo


def is_from_dynamo(gm: GraphModule) -> bool:
    return any(
        "grapharg" in node.meta or hasattr(node, "_dynamo_source") for node in gm.graph.find_nodes(op="placeholder")
    ) and all("example_value" in node.meta for node in gm.graph.find_nodes(op="placeholder"))


def is_whole_frame(gm: GraphModule, code: types.CodeType) -> bool:
    """In a backend: whether `gm` covers the function with this code from start to end."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    reason: Any = gm.compile_subgraph_reason
    return InstructionTranslator.current_tx().f_code is code and not reason.graph_break


@contextlib.contextmanager
def graph_breaks() -> Iterator[list[tuple[str, Sequence[Any]]]]:
    """Afterwards, the list holds Dynamo's reason for each graph break inside, with the frames that led to it."""
    found: list[tuple[str, Sequence[Any]]] = []
    recorded = torch._dynamo.utils.graph_break_reasons
    start = len(recorded)
    try:
        yield found
    finally:
        found.extend((each.reason, each.user_stack) for each in recorded[start:])


def needs_gradients(gm: GraphModule) -> bool:
    enables = any(node.target is torch._C._set_grad_enabled and node.args[0] for node in gm.graph.nodes)
    values = tree_leaves([node.meta.get("example_value") for node in gm.graph.nodes if node.op != "placeholder"])
    return (torch.is_grad_enabled() or enables) and any(isinstance(v, Tensor) and v.requires_grad for v in values)


def trains_dtensors(gm: GraphModule) -> bool:
    """With dynamic sizes, AOTAutograd fails on the backward pass of such a graph."""
    return any(map(dtensors.meets_dtensor, gm.graph.nodes)) and needs_gradients(gm)


def inductor_settings(mode: str | None) -> dict[str, Any]:
    return dict(torch._inductor.list_mode_options(mode or "default"))


def inductor(gm: GraphModule, example_inputs: Sequence[Any], settings: Mapping[str, Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(gm, list(example_inputs), batching.compile_graph, dict(settings))  # type: ignore[return-value]


@torch.fx.has_side_effect
def bypass_autograd_cache() -> None:
    """AOTAutograd traces a graph that calls this anew in each process. Inductor's own cache still serves it."""


def is_dynamo_signal(error: BaseException) -> bool:
    """Dynamo steers itself with these exceptions, so they must reach it."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis | torch._dynamo.exc.SkipFrame)


def is_under_fsdp(placeholder: Node) -> bool:
    """FSDP frees and refills such a parameter's storage around each call."""
    source = getattr(placeholder, "_dynamo_source", None)
    return source is not None and bool(source.guard_source.is_fsdp_module())


def mark_added_input(placeholder: Node) -> None:
    """Of a Dynamo graph, which Dynamo itself knows nothing of. Inductor's CUDA graphs leave a parameter where it is."""
    placeholder._dynamo_source = None  # type: ignore[attr-defined]
    if placeholder.meta["is_parameter"]:
        placeholder.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}


def guard_identity(placeholder: Node) -> None:
    """In a backend: the graph then holds only for this very tensor."""
    from torch._dynamo.guards import GuardBuilder, install_guard

    install_guard(placeholder._dynamo_source.make_guard(GuardBuilder.ID_MATCH))  # type: ignore[attr-defined]


def add_skipped_guards(gm: GraphModule, example_inputs: Sequence[Any]) -> None:
    """In a backend of `torch.compile`, whose own guards miss a new hook, and in torch 2.11 a parameter's new dtype."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    if (context := torch._guards.TracingContext.try_get()) is None:
        return
    for guard in list(context.guards_context.dynamo_guards):
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    for node, given in zip(gm.graph.find_nodes(op="placeholder"), example_inputs, strict=True):
        source = getattr(node, "_dynamo_source", None)
        if source is not None and isinstance(given, torch.nn.Parameter) and torch.__version__ < "2.14":
            # Dynamo skips a tensor's guard while its dict is unchanged, unless one of its attributes has a guard too.
            install_guard(AttrSource(source, "requires_grad").make_guard(GuardBuilder.CONSTANT_MATCH))


def is_compiled_wrapper(model: torch.nn.Module) -> bool:
    return isinstance(model, find("torch._dynamo.OptimizedModule"))


# CUDA graphs


def has_static_address(placeholder: Node) -> bool:
    """Dynamo marks what it reads from a module, and a user may mark more with `mark_static_address`."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def switches_mode(node: Node) -> bool:
    return node.target in (torch._C._set_grad_enabled, enter_autocast, exit_autocast)


def restores_modes(graph: torch.fx.Graph) -> bool:
    """In a backend: whether the graph ends in the grad mode and the autocast region in which it began."""
    targets = [node.target for node in graph.nodes]
    switches = [node.args[0] for node in graph.nodes if node.target is torch._C._set_grad_enabled]
    balanced = targets.count(enter_autocast) == targets.count(exit_autocast)
    return balanced and switches[-1:] in ([], [torch.is_grad_enabled()])


def abandon_capture(device: torch.device, pool: Any) -> None:
    """After `capture_end` has raised, torch 2.11's allocator still waits for it, and gives no memory back meanwhile."""
    with contextlib.suppress(RuntimeError, KeyError):  # a later torch has seen to it
        vars(torch._C)["_cuda_endAllocateToPool"](device.index, pool)  # which a build without CUDA lacks


# Generation


def forward_hooks(modules: Sequence[torch.nn.Module]) -> Iterator[Callable[..., Any]]:
    """Those that run before or after a call of one of `modules`."""
    yield from torch.nn.modules.module._global_forward_pre_hooks.values()
    yield from torch.nn.modules.module._global_forward_hooks.values()
    for module in modules:
        yield from module._forward_pre_hooks.values()
        yield from module._forward_hooks.values()


def zero_all(tensors: list[Tensor]) -> None:
    """In a few launches."""
    torch._foreach_zero_(tensors)


def mark_sizes_static(tensor: Tensor, axes: Sequence[int]) -> None:
    """What `torch._dynamo.mark_static` does. While another thread compiles, that takes itself to be traced."""
    vars(tensor).update(_dynamo_static_indices=set(axes), _has_dynamo_dim_marking=True)
