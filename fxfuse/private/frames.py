"""Runs Dynamo through its frame callback, instead of through `torch.compile`.

`torch.compile` patches Dynamo's settings for the length of each call, which on torch 2.11 every thread sees. It also
turns off the checks of `torch.distributions` for good, and does not say whether a frame was compiled.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any
from unittest import mock

import torch

from fxfuse.private import ddp, frame_records, messages, sources, subclasses, tree_leaves
from fxfuse.private.layers import LayerCopier, find_layers
from fxfuse.private.names import find, is_missing
from fxfuse.private.threads import RandomDraws, compiling_here_only
from fxfuse.private.unguarded import Read

c_frames = find("torch._C._dynamo.eval_frame")
convert_frame = find("torch._dynamo.convert_frame")
decorators = find("torch._dynamo.decorators")
eval_frame = find("torch._dynamo.eval_frame")
trace_rules = find("torch._dynamo.trace_rules")
shapes_config = find("torch.fx.experimental._config")
DeletedGuardManagerWrapper = find("torch._dynamo.guards.DeletedGuardManagerWrapper")
_get_closure_vars = find("torch._dynamo.guards._get_closure_vars")
CheckFunctionManager = find("torch._dynamo.convert_frame.CheckFunctionManager")
Hooks = find("torch._dynamo.hooks.Hooks")
InstructionTranslator = find("torch._dynamo.symbolic_convert.InstructionTranslator")
SubgraphTracer = find("torch._dynamo.output_graph.SubgraphTracer")
_break_graph = find("torch._dynamo.exc.unimplemented")
Verdict: Any = find("torch._dynamo.types.ConvertFrameReturn")
compile_lock = find("torch._dynamo.convert_frame.compile_lock")
version_of = find("torch._C._dynamo.guards.dict_version")  # changes with each write to a dict


def _skip(callees: Any) -> Any:
    """Returns a verdict that skips a frame once. Dynamo's own skip would mark the code for all later callers."""
    strategy, skip = find("torch._dynamo.types.FrameExecStrategy"), find("torch._dynamo.types.FrameAction.SKIP")
    if is_missing(Verdict, strategy, skip, callees):
        return None
    return Verdict(strategy(skip, callees), apply_to_code=False)


def skip_code(code: CodeType) -> None:
    if not is_missing(stock := find("torch._dynamo.eval_frame.skip_code")):
        stock(code)


SKIP_FRAME = _skip(find("torch._dynamo.types.FrameAction.DEFAULT"))
SKIP_WITH_CALLEES = _skip(find("torch._dynamo.types.FrameAction.SKIP"))

_RESUMES = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+$")
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# torch 2.11 has no regions. There our graphs count towards the limit of a `torch.compile` of the same function.
_set_region = getattr(c_frames, "set_eval_frame_isolate_recompiles_id", lambda region: -1)
_REGION = next(getattr(eval_frame, "_next_isolate_recompiles_id", iter([-1])))


@dataclass(frozen=True)
class Graph:
    """A compiled frame, as Dynamo caches it."""

    verdict: Verdict
    code: CodeType
    arguments: dict[str, Any]

    def guards_pass(self) -> bool:
        """Returns whether the graph's guards still pass on the arguments for which it was compiled."""
        return bool(self.guards.check(self.arguments))

    @property
    def breaks(self) -> bool:
        compiled: Any = self.verdict.guarded_code
        return any(name.startswith("__resume_at") for name in compiled.code.co_names)

    @property
    def guards(self) -> Any:
        compiled: Any = self.verdict.guarded_code
        return compiled.guard_manager


def evict(guards: Any) -> None:
    """Evicts the graph with these `guards` from Dynamo's cache, and leaves the function's other graphs there."""
    if guards.cache_entry is not None and guards.extra_state is not None:
        guards.extra_state.invalidate(guards.cache_entry, DeletedGuardManagerWrapper("fxfuse dropped this graph"))


class Frame:
    """A function call that has missed Dynamo's cache, and has not started to run."""

    def __init__(self, converter: Converter, callback_args: tuple[Any, ...]) -> None:
        self._converter, self._callback_args = converter, callback_args
        self.code: CodeType = callback_args[0].f_code

    @property
    def arguments(self) -> list[Any]:
        return list(self._callback_args[0].f_locals.values())

    @property
    def resumed_with(self) -> Any:
        """The result of the call that broke the graph, if this frame resumes a function after it, or else None."""
        stack = [value for name, value in self._callback_args[0].f_locals.items() if name.lstrip("_")[:5] == "stack"]
        return stack[-1] if stack and _RESUMES.search(self.code.co_name) else None

    @property
    def function(self) -> tuple[str, str]:
        """The file and the name of the frame's function, which are the same before and after a graph break."""
        return self.code.co_filename, _RESUMES.sub(r"\1", self.code.co_qualname)

    def suits(self, graph: Graph) -> bool:
        return graph.code is self.code and bool(graph.guards.check(dict(self._callback_args[0].f_locals)))

    def compile(
        self,
        watched: Sequence[dict[Any, Any]] = (),
        *,
        dynamic: bool = True,
        fixed: Sequence[torch.Tensor] = (),
        copies_layers: bool = False,
    ) -> Graph | None:
        """Compiles the frame, or returns None if Dynamo skips it.

        The hook tables in `watched` get no guard, so the caller must check them. Only axis 0 of `fixed` is dynamic.
        """

        def build_guards(code: CodeType, output: Any, *args: Any, **kwargs: Any) -> Any:
            _drop_hook_guards(output, set(map(id, watched)))
            self._output = frame_records.Traced.of(output)
            return CheckFunctionManager(code, output, *args, **kwargs)

        copier = LayerCopier(find_layers(self.arguments) if copies_layers else {})
        with contextlib.ExitStack() as stack:
            for context in (_settings(dynamic), _sizes_fixed(fixed), _encoder_layer_traceable(), compiling_here_only()):
                stack.enter_context(context)
            stack.enter_context(copier.installed())
            stack.enter_context(_breaks_at_new_leaves())
            stack.enter_context(_breaks_at_skipped_overrides())
            stack.enter_context(mock.patch.object(convert_frame, "CheckFunctionManager", build_guards))
            (draws := self._converter.draws).start()
            verdict = self._converter.stock(*self._callback_args)
            draws.warn_if_undone()
        if verdict.guarded_code is None:
            return None
        graph = Graph(verdict, self.code, dict(self._callback_args[0].f_locals))
        _drop_temporaries(graph.guards.closure_vars or {})
        return graph

    def record(self, graph: Graph, reads: list[Read]) -> frame_records.FrameRecord:
        """Returns a record of the graph that `compile` has just returned, for another process to `restore`."""
        return frame_records.record(self._output, graph.verdict.guarded_code.code, reads)

    def restore(self, stored: frame_records.FrameRecord, load: Callable[[], Callable[..., Any]]) -> Graph:
        """Returns the stored frame with the graph that `load` gives. Raises if it does not serve this call."""
        frame = self._callback_args[0]
        with _settings(dynamic=True):
            guards = frame_records.guards_for(stored, frame)
        _drop_temporaries(guards.closure_vars or {})
        return Graph(frame_records.verdict_for(stored, frame, guards, load()), self.code, dict(frame.f_locals))


def _breaks_at_new_leaves() -> contextlib.AbstractContextManager[Any]:
    """Breaks the graph at once where a call with gradients marks a tensor with `requires_grad_()`, as torch 2.11 does.

    Later releases trace to the end before they give up, and then do so again for each enclosing frame. transformers'
    gradient checkpointing marks the embeddings, so every layer would be traced a dozen times.
    """
    stock = convert_frame.SpeculationLog

    def new_log() -> Any:
        log = stock()
        log.graph_break_on_requires_grad_ = torch.is_grad_enabled()
        return log

    return mock.patch.object(convert_frame, "SpeculationLog", new_log)


def _breaks_at_skipped_overrides() -> contextlib.AbstractContextManager[Any]:
    """Breaks the graph at a call on a wrapper whose `__torch_function__` is switched off, which no node would show."""
    stock = SubgraphTracer.create_proxy

    def create_proxy(tracer: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any) -> Any:
        state = tracer.output_graph.current_tx.symbolic_torch_function_state if kind.startswith("call_") else None
        if state is not None and not state.torch_function_subclass_enabled:
            nodes = (each.node for each in tree_leaves((args, kwargs)) if isinstance(each, torch.fx.Proxy))
            if any(subclasses.is_overriding_wrapper(node.meta.get("example_value")) for node in nodes):
                reason = "a call on a tensor subclass whose __torch_function__ is switched off"
                _break_graph(gb_type=reason, context=str(target), explanation=reason, hints=[])
        return stock(tracer, kind, target, args, kwargs, *rest, **named)

    return mock.patch.object(SubgraphTracer, "create_proxy", create_proxy)


def _drop_hook_guards(output: Any, watched: set[int]) -> None:
    scope = sources.Scope(output.local_scope, output.global_scope)
    on_hooks = (guard for guard in output.guards if guard.create_fn_name() == "EMPTY_NN_MODULE_HOOKS_DICT")
    dropped = {guard.name for guard in on_hooks if watched and id(scope[guard.originating_source]) in watched}
    # `_forward_hooks_with_kwargs` and its like only describe another table's hooks, so their guards go with it.
    for guard in [guard for guard in output.guards if guard.name.removesuffix("_with_kwargs") in dropped]:
        output.guards.inner.discard(guard)


@dataclass(eq=False)
class _Backend:
    """Wraps a backend in a unique object, since Dynamo runs a cached graph only for the backend that made it."""

    compile: Callable[..., Any]
    draws: RandomDraws
    __name__ = "fxfuse"

    def __call__(self, gm: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        compiled = self.compile(gm, example_inputs)
        self.draws.check()
        return compiled


class Converter:
    """Runs functions under Dynamo with a graph cache of its own. `on_frame` handles each cache miss."""

    def __init__(self, backend: Callable[..., Any], on_frame: Callable[[Frame], Verdict]) -> None:
        self._on_frame = on_frame
        self.draws = RandomDraws()
        hooks = Hooks()
        converter = convert_frame.convert_frame(_Backend(backend, self.draws), hooks)
        self.stock = convert_frame.catch_errors_wrapper(converter, hooks)
        self._torchdynamo_orig_backend = self.stock

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        region, depth = _set_region(_REGION), torch._C._functorch.get_dynamic_layer_stack_depth()
        before = c_frames.set_eval_frame(self)  # type: ignore[arg-type]
        try:
            return function(*args)
        finally:
            c_frames.set_eval_frame(before)
            _set_region(region)
            torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)  # after an error inside a `vmap`

    def __call__(self, *callback_args: Any) -> Verdict:
        code = callback_args[0].f_code
        if sys._getframe(1).f_code is decorators._nonrecursive_disable_wrapper_code:
            return SKIP_FRAME
        if code.co_name != "forward" and trace_rules.check(code):  # code of torch or of Python itself
            return Verdict()
        return self._on_frame(Frame(self, callback_args))


def run_once(backend: Callable[..., Any], function: FunctionType, *args: Any, **settings: Any) -> Any:
    """Works like `torch.compile(function, backend=backend)(*args)`, but caches no graph. See `Frame.compile`."""
    guards: list[Any] = []
    skipped: set[CodeType] = set()

    def on_frame(frame: Frame) -> Verdict:
        if frame.code in skipped or (graph := frame.compile(**settings)) is None:
            skipped.add(frame.code)
            return SKIP_FRAME
        guards.append(graph.guards)
        return graph.verdict

    try:
        return Converter(backend, on_frame).run(function, *args)
    finally:
        forget(function.__code__, guards)


def forget(code: CodeType, guards: Sequence[Any]) -> None:
    """Evicts all graphs of `code`, and the graphs of other functions that have these `guards`."""
    for each in guards:
        evict(each)
    eval_frame.remove_from_cache(code)


@contextlib.contextmanager
def _sizes_fixed(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Marks axes 1 to 3 of `tensors` static inside the block, unless the user has put marks of their own on them."""
    unmarked = [vars(t) for t in tensors if not any(name.startswith("_dynamo") for name in vars(t))]
    for attributes in unmarked:
        attributes["_dynamo_static_indices"] = {1, 2, 3}
    try:
        yield
    finally:
        for attributes in unmarked:
            attributes.pop("_dynamo_static_indices", None)


@contextlib.contextmanager
def _encoder_layer_traceable() -> Iterator[None]:
    """Registers the meta kernel that torch 2.11 lacks for the inference op of `nn.TransformerEncoderLayer`."""
    name = "aten::_transformer_encoder_layer_fwd"
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta"):
            library.impl(name, lambda source, *_, **__: source.new_empty(source.shape), "Meta")
        yield


@contextlib.contextmanager
def _settings(dynamic: bool) -> Iterator[None]:
    """Applies our Dynamo settings. torch 2.11 shares them among threads, so this holds Dynamo's lock meanwhile."""
    settings = {
        "assume_static_by_default": not dynamic,
        "automatic_dynamic_shapes": dynamic,
        "suppress_errors": False,
        # Dynamo counts for each function, which many models may share. We count for each model.
        "recompile_limit": sys.maxsize,
        "accumulated_recompile_limit": sys.maxsize,
        "skip_nnmodule_hook_guards": False,
        # Otherwise torch 2.11 misses a change in a parameter's dtype, strides or `requires_grad`.
        "skip_tensor_guards_with_matching_dict_tags": False,
        # Kernels hold floats such as eps as literals. As inputs, each would be made into a tensor in every call.
        "specialize_float": True,
        # Otherwise a checkpoint runs unfused if anything in it changes Python state, as transformers' layers do.
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
        # `module.to` swaps a weight that is a tensor subclass, which it cannot do while a trace refers to it.
        "invalidate_compile_context_weakrefs": True,
    }
    # Sizes that are equal by chance in the first call must not be tied together.
    untied = shapes_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with compile_lock, torch._dynamo.config.patch(settings), untied, messages.sent_while_tracing():
        recursion_limit = sys.getrecursionlimit()
        try:
            yield
        finally:
            sys.setrecursionlimit(recursion_limit)  # Inductor raises it for good
            _drop_temporaries(_get_closure_vars())


def _drop_temporaries(scope: dict[str, Any]) -> None:
    """Deletes the `tmp` variables that building guards leaves in Dynamo's scopes, which would keep the model alive."""
    for name in [name for name in scope if name.rstrip("0123456789") == "tmp"]:
        del scope[name]


def prepare_for_threads() -> None:
    """Sets up torch's fake GPU in the main thread. If another thread does so and then ends, torch 2.11 crashes."""
    if threading.current_thread() is threading.main_thread() and not torch.cuda.device_count():
        torch._C._ensureCUDADeviceGuardSet()


def is_backend_failure(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.ShortenTraceback)


def computes_tangents() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Returns whether a transform of `torch.func` is active."""
    return torch._C._functorch.get_dynamic_layer_stack_depth() > 0


def is_switched_off() -> bool:
    """Returns whether the stance is `force_eager` or torch.jit is tracing. This is cheap enough for every call."""
    return eval_frame._stance.stance == "force_eager" or torch.jit.is_tracing()


def why_each_op_must_run() -> str | None:
    """Returns why this call must run op by op, which no guard checks, or None. This is cheap enough for every call."""
    if torch._C._len_torch_dispatch_stack() or is_transformed():
        return "a dispatch mode or a function transform is active, which must see each op"
    return "forward-mode AD is active, and kernels have no tangents" if computes_tangents() else None


def why_cannot_compile() -> str | None:
    """Returns why this thread cannot compile now, or None. Hold `compile_lock`, or it may detect our own traces."""
    if torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "torch.compile is switched off"
    if reason := why_each_op_must_run():
        return reason
    if torch.compiler.is_exporting() or torch.fx._symbolic_trace.is_fx_symbolic_tracing():
        return "another tracer is recording it"
    return None


def tracing_backend() -> Callable[..., Any] | None:
    """Returns the backend of Dynamo's current trace if a `Converter` started it, or else None."""
    backend = InstructionTranslator.current_tx().output.compiler_fn
    backend = getattr(ddp.optimizer_of(backend), "backend_compile_fn", backend)
    return backend.compile if isinstance(backend, _Backend) else None


def forbids_graph_breaks() -> bool:
    """Returns whether Dynamo's current trace must be one graph, as with `fullgraph=True`."""
    return bool(InstructionTranslator.current_tx().one_graph)


def hook_tables(module: torch.nn.Module) -> dict[str, dict[int, Any]]:
    return {name: vars(module)[name] for name in _HOOK_TABLES}


def global_hook_tables() -> dict[str, dict[int, Any]]:
    return {name: getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOK_TABLES}
