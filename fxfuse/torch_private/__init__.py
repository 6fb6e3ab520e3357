"""Every call into torch's internals. Those that drive Dynamo are in `frames`."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode
from torch._higher_order_ops import wrap
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import GraphModule, Node
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv, guard_float
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fxfuse.torch_private import dtensors

tree_flatten, tree_leaves, tree_unflatten = pytree.tree_flatten, pytree.tree_leaves, pytree.tree_unflatten
tree_map = pytree.tree_map
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
CONVERSION = "_apply"  # the method of a module behind `.to()`, `.cuda()` and `.half()`
OpOverload = torch._ops.OpOverload

_EXPORT_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
# These higher-order ops write to none of their inputs, so the passes can work around them.
_KNOWN_OPS = (*_EXPORT_REGIONS, "cond", "associative_scan", "scan", "map_impl")
# A user's `autograd.Function` and gradient hook. A trace through them would keep only the forward pass.
_OPAQUE_OPS = ("autograd_function_apply", "register_hook")
CHECKPOINT = wrap.tag_activation_checkpoint
_VMAP_LEVELS = {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}
_VMAP_STEPS = (*_VMAP_LEVELS, "lazy_load_decompositions", "_add_batch_dim", "_remove_batch_dim")
_UNTRACEABLE_MODULES = (
    "torch._functorch",
    "torch._C._functorch",
    "torch._dynamo.variables.streams",
    "torch.autograd.forward_ad",
)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Inside, no dispatch mode and no hook on saved tensors sees what runs."""
    with torch.utils._python_dispatch._disable_current_modes(), _unsaved():
        yield


def _unsaved() -> contextlib.AbstractContextManager[Any]:
    """A checkpoint around the caller would count the tensors that a trace saves, and miss them when it recomputes."""
    return torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing()


def schema(op: Any) -> Any:
    return op._schema


def storage_of(tensor: Tensor) -> Hashable:
    return tensor.untyped_storage()._cdata


def version_of(tensor: Tensor) -> int:
    """Grows with each write that autograd sees. A tensor from inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def wrapper_tensor(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def state_dict_hooks(module: torch.nn.Module) -> Any:
    return module._state_dict_hooks


def count_storages(tensors: Iterable[Tensor]) -> int:
    return len(set(map(torch._C._storage_address, tensors)))  # type: ignore[attr-defined]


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
        if node.target is _enter_autocast:
            states.append(all(node.args[2:3]) if node.args[0] == device_type else states[-1])
        elif node.target is _exit_autocast and len(states) > 1:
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
    return any("grapharg" in node.meta or hasattr(node, "_dynamo_source") for node in _placeholders(gm)) and all(
        "example_value" in node.meta for node in _placeholders(gm)
    )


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

    return compile_fx(gm, list(example_inputs), config_patches=dict(settings))  # type: ignore[return-value]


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


def is_compiled_wrapper(model: torch.nn.Module) -> bool:
    return isinstance(model, torch._dynamo.OptimizedModule)


# Re-tracing


def why_untraceable(gm: GraphModule, inputs: Sequence[Any]) -> str | None:
    """What a trace to ATen would lose without a word."""
    if any(map(dtensors.meets_dtensor, gm.graph.nodes)):
        if needs_gradients(gm) or dtensors.writes_to_one(gm.graph):
            return "the graph needs gradients through a DTensor, or writes to one"
        inputs = [value for value in inputs if not dtensors.is_dtensor(value)]
    for value in inputs:
        if isinstance(value, Tensor) and type(value) not in (Tensor, torch.nn.Parameter, FakeTensor):
            return f"an input is a {type(value).__qualname__}, a tensor subclass with rules of its own"
        if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested):
            return "an input is a sparse or nested tensor"
    for node in gm.graph.nodes:
        if node.target is CHECKPOINT:
            if reason := why_untraceable(getattr(gm, str(node.all_input_nodes[0].target)), ()):
                return reason
        elif isinstance(node.target, HigherOrderOperator) and node.target.name() not in (*_KNOWN_OPS, *_OPAQUE_OPS):
            return f"the graph holds the higher-order op {node.target.name()}"
        if getattr(node.target, "__name__", None) == _EXPORT_REGIONS[0] and node.args[0]:
            return "the graph turns gradients on"
        is_transform = node.op == "call_function" and (node.target.__module__ or "").startswith(_UNTRACEABLE_MODULES)
        if is_transform and _vmap_step(node.target) is None:
            return f"the graph holds a function transform or a stream switch ({node.name})"
    return None


def inside_vmap(graph: torch.fx.Graph) -> Iterator[Node]:
    """The calls on batched tensors, but for those that make plain ones of them again."""
    depth = 0
    for node in graph.nodes:
        step = _vmap_step(node.target)
        depth += _VMAP_LEVELS.get(step or "", 0)
        if depth > (step == "_remove_batch_dim") and node.op == "call_function":
            yield node


def _vmap_step(target: Any) -> str | None:
    name = getattr(target, "__name__", None)
    return name if name in _VMAP_STEPS and target.__module__ == "torch._functorch.predispatch" else None


def enter_checkpoint() -> None:
    """In a re-traced graph, the steps of an activation checkpoint stand between this and `leave_checkpoint`."""


def leave_checkpoint() -> None: ...


def with_attributes_of(gm: GraphModule, graph: torch.fx.Graph) -> GraphModule:
    return _without_buffers(GraphModule(gm, graph))


def _without_buffers(gm: GraphModule) -> GraphModule:
    for name in list(gm._buffers):  # AOTAutograd rejects traced constants that are held as buffers
        gm.__dict__[name] = gm._buffers.pop(name)
    return gm


class _Replay(torch.fx.Interpreter):
    def __init__(self, gm: GraphModule) -> None:
        super().__init__(gm)
        self.extra_traceback = False
        self.regions: list[Any] = []
        self.early = dtensors.local_weights(gm.graph)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run(*args, **kwargs)
        except BaseException:
            with torch._C.DisableTorchFunction():
                while self.regions:
                    _exit_autocast(self.regions.pop())
            raise

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch._C._autograd._get_data_attr:  # type: ignore[attr-defined]
            target = torch.Tensor.detach  # it is `x.data`, which the tracer would take for a constant
        if _vmap_step(target) is not None:
            return _recorded(target, args, kwargs)
        if isinstance(target, HigherOrderOperator) and target.name() in _OPAQUE_OPS:
            return _recorded(target, args, kwargs)
        if target is CHECKPOINT:
            body, tracer = args[0], proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
            border = tracer.create_node("call_function", enter_checkpoint, (), {})
            border.meta["checkpoint"] = {
                key: each for key, each in body.meta.items() if key == "_checkpoint_context_fn"
            }
            result = _Replay(body).run(*args[1:])
            tracer.create_node("call_function", leave_checkpoint, (), {})
            return result
        result = super().call_function(target, args, kwargs)
        # The tracer records an autocast region without entering it, which would leave wrong dtypes inside.
        with torch._C.DisableTorchFunction():
            if target is _enter_autocast:
                self.regions.append(_enter_autocast(*args))
            elif target is _exit_autocast and self.regions:
                _exit_autocast(self.regions.pop())
        return result

    def _whole(self, node: Node) -> Any:
        return dtensors.recorded(node, [self.env[source] for source in node.all_input_nodes])

    def run_node(self, node: Node) -> Any:
        # Under dynamic=True a float such as eps arrives as a tensor input. A guard makes it a literal again.
        value = node.meta.get("example_value")
        is_item = node.op == "call_method" and node.target == "item" and node.all_input_nodes[0].op == "placeholder"
        if is_item and isinstance(value, torch.SymFloat) and value.node.has_hint():
            return guard_float(value)
        while self.early and node.op != "placeholder":
            early = self.early.pop(0)
            self.env[early] = self._whole(early)
        if dtensors.meets_dtensor(node):
            return self.env[node] if node in self.env else self._whole(node)
        result = super().run_node(node)
        is_hooked = any(
            getattr(user.target, "__name__", "") == "register_hook" and user.args[0] is node for user in node.users
        )
        if is_hooked and not any(result is self.env[source] for source in node.all_input_nodes):
            return _recorded(hookable, (result,), {})
        return result


def hookable(tensor: Tensor) -> Tensor:
    """No pattern looks through this call, so a gradient hook on its result sees every use."""
    return tensor.view_as(tensor)


def _recorded(target: Any, args: Any, kwargs: Any) -> Any:
    """Runs a call and puts it into the trace, whole. Newer releases do that for a step of `vmap` only under export."""
    tracer = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    _, proxies, _ = proxy_tensor._fetch_proxies_and_all_constant_flag(args, tracer)
    for body in (arg for arg in args if isinstance(arg, GraphModule)):
        tracer.root.register_module(tracer.get_fresh_qualname("body"), body)  # type: ignore[union-attr]
    with torch._C.DisableTorchFunction(), proxy_tensor.disable_proxy_modes_tracing():
        versions = [version_of(arg) for arg in args if isinstance(arg, Tensor)]
        result = target(*args, **kwargs)
        if versions != [version_of(arg) for arg in args if isinstance(arg, Tensor)]:
            raise RuntimeError("an autograd.Function writes to one of its inputs")
        return proxy_tensor.track_tensor_tree(
            result, tracer.create_proxy("call_function", target, tuple(proxies), kwargs), constant=None, tracer=tracer
        )


def _trace(function: Callable[..., Any], inputs: Sequence[Any], mode: Any) -> GraphModule:
    """Pre-dispatch ATen keeps `linear`, `layer_norm`, `softmax` and SDPA whole, on every device."""
    grad = torch.set_grad_enabled(torch.is_grad_enabled())  # undoes a switch that the graph leaves open
    with grad, mode, _unsaved(), enable_python_dispatcher(), torch.fx.traceback.preserve_node_meta():
        traced = _without_buffers(proxy_tensor.make_fx(function, pre_dispatch=True)(*inputs))
    if any(isinstance(vars(traced).get(str(n.target)), FakeTensor) for n in traced.graph.find_nodes(op="get_attr")):
        raise RuntimeError("the trace lost track of where a tensor came from")
    return traced


def retrace_dynamo(gm: GraphModule, example_inputs: Sequence[Any]) -> GraphModule:
    """A Dynamo graph as ATen, which Inductor still takes for a Dynamo graph."""
    context = TracingContext.try_get()

    def fake(node: Node, value: Any) -> Any:
        if is_traceable_wrapper_subclass(value):  # the caller has let it through, and knows what it holds
            with detect_fake_mode([node.meta["example_value"]]), torch.inference_mode(False):  # type: ignore[union-attr]
                return torch.empty(value.shape, dtype=value.dtype, device=value.device)  # type: ignore[attr-defined]
        if context is None or not isinstance(value, Tensor):
            return node.meta["example_value"]
        symbolic = context.tensor_to_context.get(value)
        source = getattr(symbolic, "tensor_source", None)
        return context.fake_mode.from_tensor(value, symbolic_context=symbolic, source=source)  # type: ignore[union-attr]

    inputs = [fake(node, value) for node, value in zip(_placeholders(gm), example_inputs, strict=True)]
    traced = _trace(lambda *args: _Replay(gm).run(*args), inputs, detect_fake_mode(inputs))
    # Without these, parameters stop being static inputs, and CUDA graphs copy them on every call.
    for ours, theirs in zip(_placeholders(traced), _placeholders(gm), strict=True):
        ours._dynamo_source = getattr(theirs, "_dynamo_source", None)  # type: ignore[attr-defined]
        if "tensor_dict" in theirs.meta:
            ours.meta["tensor_dict"] = theirs.meta["tensor_dict"]
    traced.meta.update(gm.meta)
    traced._param_name_to_source = getattr(gm, "_param_name_to_source", {})  # type: ignore[assignment]
    return traced


def retrace_module(
    gm: GraphModule, inputs: Sequence[Any], state: Mapping[str, Tensor]
) -> tuple[GraphModule, Any, Callable[[Sequence[Tensor]], bool]]:
    """Any other GraphModule as a flat ATen function of the tensors in `inputs`, then of `state`.

    Also returns the structure of the output, and a test of whether other input tensors may take the same graph.
    """
    shapes = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    leaves, structure = tree_flatten(list(inputs))
    # Detached, so that one tensor passed twice becomes two inputs.
    fakes = [mode.from_tensor(leaf.detach()) for leaf in leaves if isinstance(leaf, Tensor)]
    output_structure = []

    def flat(*tensors: Tensor) -> list[Any]:
        rest = iter(tensors)
        args = tree_unflatten([next(rest) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)
        with torch.nn.utils.stateless._reparametrize_module(gm, dict(zip(state, rest, strict=True))):
            outputs, spec = tree_flatten(_Replay(gm).run(*args, enable_io_processing=False))
        output_structure.append(spec)
        return outputs

    def admits(tensors: Sequence[Tensor]) -> bool:
        if len(shapes.guards) != cache.get("count"):  # passes add guards after the trace
            cache.update(count=len(shapes.guards), code=shapes.produce_guards_expression(fakes, ignore_static=False))
        return cache["code"] is None or shapes.evaluate_guards_expression(cache["code"], tensors)

    cache: dict[str, Any] = {}
    weights = [mode.from_tensor(tensor.detach(), static_shapes=True) for tensor in state.values()]
    with torch.enable_grad():  # see `leaves_no_grad`
        return _trace(flat, [*fakes, *weights], mode), output_structure[0], admits


def leaves_no_grad(node: Node) -> bool:
    """In a graph from `retrace_module`: the end of a `no_grad` region, which must restore the caller's mode."""
    return node.target is torch._C._set_grad_enabled and bool(node.args[0])


def flattens_inputs(gm: GraphModule) -> bool:
    """Whether the graph has a placeholder for each leaf of its inputs, as an exported one does."""
    return isinstance(gm.graph._codegen, torch.fx.graph._PyTreeCodeGen)


def adopt(new: GraphModule, old: GraphModule) -> None:
    """Gives `new` the calling convention of `old`, and its very submodules, parameters and buffers."""
    new.graph.set_codegen(old.graph._codegen)
    for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        new.__dict__[table] = old.__dict__[table]
    new.training = old.training
    new.recompile()


# CUDA graphs


def has_static_address(placeholder: Node) -> bool:
    """Dynamo marks what it reads from a module, and a user may mark more with `mark_static_address`."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def switches_mode(node: Node) -> bool:
    return node.target in (torch._C._set_grad_enabled, _enter_autocast, _exit_autocast)


def restores_modes(graph: torch.fx.Graph) -> bool:
    """In a backend: whether the graph ends in the grad mode and the autocast region in which it began."""
    targets = [node.target for node in graph.nodes]
    switches = [node.args[0] for node in graph.nodes if node.target is torch._C._set_grad_enabled]
    balanced = targets.count(_enter_autocast) == targets.count(_exit_autocast)
    return balanced and switches[-1:] in ([], [torch.is_grad_enabled()])


def abandon_capture(device: torch.device, pool: Any) -> None:
    """After `capture_end` has raised, torch 2.11's allocator still waits for it, and gives no memory back meanwhile."""
    with contextlib.suppress(RuntimeError):  # a later torch has seen to it
        torch._C._cuda_endAllocateToPool(device.index, pool)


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


def _placeholders(gm: GraphModule) -> list[Node]:
    return list(gm.graph.find_nodes(op="placeholder"))
