"""Re-traces a graph to pre-dispatch ATen. Calls whose meaning that would lose stay in it as opaque nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxfuse.private import (
    FakeTensor,
    FakeTensorMode,
    enable_python_dispatcher,
    enter_autocast,
    exit_autocast,
    no_saved_tensor_hooks,
    subclasses,
    tree_flatten,
    tree_unflatten,
    user_kernels,
)
from fxfuse.private.dynamo import is_from_dynamo, needs_gradients, trains_dtensors
from fxfuse.private.layer_retraces import LayerRetracer
from fxfuse.private.names import find
from fxfuse.private.opaque_calls import SubclassRecorder, recorded

TracingContext = find("torch._guards.TracingContext")
detect_fake_mode = find("torch._guards.detect_fake_mode")
HigherOrderOperator = find("torch._ops.HigherOrderOperator")
proxy_tensor = find("torch.fx.experimental.proxy_tensor")
ShapeEnv = find("torch.fx.experimental.symbolic_shapes.ShapeEnv")
guard_float = find("torch.fx.experimental.symbolic_shapes.guard_float")

_EXPORT_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
# These higher-order ops write to none of their inputs, so the passes can work around them.
_KNOWN_OPS = (*_EXPORT_REGIONS, "cond", "associative_scan", "scan", "map_impl")
# A user's `autograd.Function` and gradient hook. A trace through them would keep only the forward pass.
_OPAQUE_OPS = ("autograd_function_apply", "register_hook")
CHECKPOINT = find("torch._higher_order_ops.wrap.tag_activation_checkpoint")
_VMAP_LEVELS = {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}
_VMAP_STEPS = (*_VMAP_LEVELS, "lazy_load_decompositions", "_add_batch_dim", "_remove_batch_dim")
_UNTRACEABLE_MODULES = (
    "torch._functorch",
    "torch._C._functorch",
    "torch._dynamo.variables.streams",
    "torch.autograd.forward_ad",
)


def why_untraceable(gm: GraphModule, inputs: Sequence[Any], *, guarded: bool = False) -> str | None:
    """Returns why a trace to ATen would silently change the meaning of `gm`, or None if it would not.

    The caller of a `guarded` graph keeps each `__torch_function__` that Dynamo has inlined from running again. Only
    such a graph may launch a user's kernel, which it knows by a number that means nothing in another process.
    """
    if trains_dtensors(gm):
        return "the graph needs gradients through a DTensor"
    for value in inputs:
        if subclasses.hides_its_tensors(value):
            return f"an input is a {type(value).__qualname__}, a tensor subclass with no __tensor_flatten__"
        if subclasses.overrides_functions(value) and not guarded:
            return (
                f"an input is a {type(value).__qualname__}, whose __torch_function__ only optimize and the backend see"
            )
        if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested):
            return "an input is a sparse or nested tensor"
    for node in gm.graph.nodes:
        if node.target is CHECKPOINT:
            if reason := why_untraceable(getattr(gm, str(node.all_input_nodes[0].target)), (), guarded=guarded):
                return reason
        elif user_kernels.is_launch(node) and guarded:
            continue
        elif isinstance(node.target, HigherOrderOperator) and node.target.name() not in (*_KNOWN_OPS, *_OPAQUE_OPS):
            return f"the graph holds the higher-order op {node.target.name()}"
        if getattr(node.target, "__name__", None) == _EXPORT_REGIONS[0] and node.args[0]:
            return "the graph turns gradients on"
        is_transform = node.op == "call_function" and (node.target.__module__ or "").startswith(_UNTRACEABLE_MODULES)
        if is_transform and _vmap_step(node.target) is None and not _is_no_op_marking(node):
            return f"the graph holds a function transform or a stream switch ({node.name})"
    return None


def _is_no_op_marking(node: Node) -> bool:
    """Returns whether `node` is part of a no-op `x.requires_grad_()`: x stays in a graph that needs no gradients."""
    name = getattr(node.target, "__name__", node.target)
    if name not in ("set_inplace_requires_grad_allowed", "requires_grad_") or node.op == "placeholder":
        return False
    gm = node.graph.owning_module
    return gm is not None and is_from_dynamo(gm) and not needs_gradients(gm)


def inside_vmap(graph: torch.fx.Graph) -> Iterator[Node]:
    """Yields the calls inside a `vmap`, except those that unbatch its results."""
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
    """Marks the start of an activation checkpoint in a re-traced graph. `leave_checkpoint` marks its end."""


def leave_checkpoint() -> None: ...


def with_attributes_of(gm: GraphModule, graph: torch.fx.Graph) -> GraphModule:
    return _without_buffers(GraphModule(gm, graph))


def _without_buffers(gm: GraphModule) -> GraphModule:
    for name in list(gm._buffers):  # AOTAutograd rejects traced constants that are held as buffers
        gm.__dict__[name] = gm._buffers.pop(name)
    return gm


class _Replay(torch.fx.Interpreter):
    def __init__(self, gm: GraphModule, recorder: SubclassRecorder | None = None) -> None:
        super().__init__(gm)
        self.extra_traceback = False
        self.regions: list[Any] = []
        self.recorder = recorder or SubclassRecorder()
        self.layers: LayerRetracer | None = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run(*args, **kwargs)
        except BaseException:
            with torch._C.DisableTorchFunction():
                while self.regions:
                    exit_autocast(self.regions.pop())
            raise

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch._C._autograd._get_data_attr:  # type: ignore[attr-defined]
            target = torch.Tensor.detach  # it is `x.data`, which the tracer would take for a constant
        if _vmap_step(target) is not None:
            return recorded(target, args, kwargs)
        if isinstance(target, HigherOrderOperator) and target.name() in _OPAQUE_OPS:
            return recorded(target, args, kwargs)
        if target is CHECKPOINT:
            body, tracer = args[0], proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
            border = tracer.create_node("call_function", enter_checkpoint, (), {})
            border.meta["checkpoint"] = {
                key: each for key, each in body.meta.items() if key == "_checkpoint_context_fn"
            }
            result = _Replay(body, self.recorder).run(*args[1:])
            tracer.create_node("call_function", leave_checkpoint, (), {})
            return result
        result = super().call_function(target, args, kwargs)
        if target is user_kernels.LAUNCH:
            graph = proxy_tensor.get_proxy_mode().tracer.graph  # type: ignore[union-attr]
            user_kernels.note_writes(next(filter(user_kernels.is_launch, reversed(graph.nodes))), kwargs)
        # The tracer records an autocast region without entering it, which would leave wrong dtypes inside.
        with torch._C.DisableTorchFunction():
            if target is enter_autocast:
                self.regions.append(enter_autocast(*args))
            elif target is exit_autocast and self.regions:
                exit_autocast(self.regions.pop())
        return result

    def run_node(self, node: Node) -> Any:
        self.layers = self.layers or LayerRetracer(node.graph, self.env)
        return self.layers.run(node, self._run_node)

    def _run_node(self, node: Node) -> Any:
        # Under dynamic=True a float such as eps arrives as a tensor input. A guard makes it a literal again.
        value = node.meta.get("example_value")
        is_item = node.op == "call_method" and node.target == "item" and node.all_input_nodes[0].op == "placeholder"
        if is_item and isinstance(value, torch.SymFloat) and value.node.has_hint():
            return guard_float(value)
        values = [self.env[source] for source in node.all_input_nodes]
        if _is_no_op_marking(node):
            return next(iter(values), None)
        if node.target is not CHECKPOINT and self.recorder.takes(node, values):
            with self._set_current_node(node):
                result = self.recorder.record(node, values)
        else:
            result = super().run_node(node)
        is_hooked = any(
            getattr(user.target, "__name__", "") == "register_hook" and user.args[0] is node for user in node.users
        )
        if is_hooked and not any(result is self.env[source] for source in node.all_input_nodes):
            return recorded(hookable, (result,), {})
        return result


def hookable(tensor: Tensor) -> Tensor:
    """Returns a view of `tensor` that no pattern looks through, so that a gradient hook on it sees every use."""
    return tensor.view_as(tensor)


def _trace(function: Callable[..., Any], inputs: Sequence[Any], mode: Any) -> GraphModule:
    """Traces `function` to pre-dispatch ATen, which keeps `linear`, `layer_norm`, `softmax` and SDPA as single ops."""
    grad = torch.set_grad_enabled(torch.is_grad_enabled())  # undoes any change of grad mode by the graph
    with grad, mode, no_saved_tensor_hooks(), enable_python_dispatcher(), torch.fx.traceback.preserve_node_meta():
        traced = _without_buffers(proxy_tensor.make_fx(function, pre_dispatch=True)(*inputs))
    if any(isinstance(vars(traced).get(str(n.target)), FakeTensor) for n in traced.graph.find_nodes(op="get_attr")):
        raise RuntimeError("the trace lost track of where a tensor came from")
    for node, given in zip(_placeholders(traced), inputs, strict=True):
        if subclasses.is_wrapper(given):  # torch has noted its `detach()`, which may be plain
            node.meta["val"] = given
    return traced


def retrace_dynamo(gm: GraphModule, example_inputs: Sequence[Any], as_plain: Callable[[Any], bool]) -> GraphModule:
    """Re-traces a Dynamo graph to ATen, and keeps the metadata by which Inductor recognises a Dynamo graph.

    `as_plain` picks the wrapper subclasses to trace as plain tensors.
    """
    context = TracingContext.try_get()

    def fake(node: Node, value: Any) -> Any:
        if as_plain(value):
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
    """Re-traces a graph that is not Dynamo's to a flat ATen function of the tensors in `inputs`, then of `state`.

    Also returns the structure of the output, and a function that checks the graph's guards on other input tensors.
    """
    shapes = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    leaves, structure = tree_flatten(list(inputs))
    # Detached, so that one tensor passed twice becomes two inputs.
    given = (leaf for leaf in leaves if isinstance(leaf, Tensor))
    fakes = [mode.from_tensor(_detached(each), static_shapes=isinstance(each, torch.nn.Parameter)) for each in given]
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
    weights = [mode.from_tensor(_detached(tensor), static_shapes=True) for tensor in state.values()]
    with torch.enable_grad():  # see `leaves_no_grad`
        return _trace(flat, [*fakes, *weights], mode), output_structure[0], admits


def _detached(tensor: Tensor) -> Tensor:
    detached = tensor.detach()
    if subclasses.is_wrapper(tensor) and type(detached) is not type(tensor):
        raise RuntimeError(f"detach() turns a {type(tensor).__name__} into another kind of tensor")
    return detached


def leaves_no_grad(node: Node) -> bool:
    """Returns whether `node` ends a `no_grad` region of a `retrace_module` graph, so must restore the caller's mode."""
    return node.target is torch._C._set_grad_enabled and bool(node.args[0])


def flattens_inputs(gm: GraphModule) -> bool:
    """Returns whether the graph has a placeholder for each leaf of its inputs, as an exported one does."""
    return isinstance(gm.graph._codegen, torch.fx.graph._PyTreeCodeGen)


def adopt(new: GraphModule, old: GraphModule) -> None:
    """Gives `new` the calling convention of `old`, and makes both share their submodules, parameters and buffers."""
    new.graph.set_codegen(old.graph._codegen)
    for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        new.__dict__[table] = old.__dict__[table]
    new.training = old.training
    new.recompile()


def _placeholders(gm: GraphModule) -> list[Node]:
    return list(gm.graph.find_nodes(op="placeholder"))
