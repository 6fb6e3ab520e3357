"""Drives Dynamo frame by frame.

`torch.compile` patches Dynamo's settings for the length of each call, which on torch 2.11 every thread sees. It also
turns off the checks of `torch.distributions` for good, and tells no caller what became of a frame.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import torch

from fxfuse.private import ddp
from fxfuse.private.names import find, is_missing
from fxfuse.private.threads import RandomDraws, compiling_here_only

c_frames = find("torch._C._dynamo.eval_frame")
convert_frame = find("torch._dynamo.convert_frame")
decorators = find("torch._dynamo.decorators")
eval_frame = find("torch._dynamo.eval_frame")
trace_rules = find("torch._dynamo.trace_rules")
shapes_config = find("torch.fx.experimental._config")
DeletedGuardManagerWrapper = find("torch._dynamo.guards.DeletedGuardManagerWrapper")
_get_closure_vars = find("torch._dynamo.guards._get_closure_vars")
Hooks = find("torch._dynamo.hooks.Hooks")
InstructionTranslator = find("torch._dynamo.symbolic_convert.InstructionTranslator")
Verdict: Any = find("torch._dynamo.types.ConvertFrameReturn")
compile_lock = find("torch._dynamo.convert_frame.compile_lock")
version_of = find("torch._C._dynamo.guards.dict_version")  # changes with each write to a dict


def _skip(callees: Any) -> Any:
    """It holds for one call. Dynamo's own would mark the code, for every model and for `torch.compile`."""
    strategy, skip = find("torch._dynamo.types.FrameExecStrategy"), find("torch._dynamo.types.FrameAction.SKIP")
    if is_missing(Verdict, strategy, skip, callees):
        return None
    return Verdict(strategy(skip, callees), apply_to_code=False)


def skip_code(code: CodeType) -> None:
    if not is_missing(stock := find("torch._dynamo.eval_frame.skip_code")):
        stock(code)


SKIP_FRAME = _skip(find("torch._dynamo.types.FrameAction.DEFAULT"))
SKIP_WITH_CALLEES = _skip(find("torch._dynamo.types.FrameAction.SKIP"))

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

    def still_holds(self) -> bool:
        """Whether the call for which it was compiled would find it again."""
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
    """Takes one graph out of the cache of a function that others may have compiled too."""
    if guards.cache_entry is not None and guards.extra_state is not None:
        guards.extra_state.invalidate(guards.cache_entry, DeletedGuardManagerWrapper("fxfuse dropped this graph"))


class Frame:
    """A call for which no cached graph holds. None of it has run yet."""

    def __init__(self, converter: Converter, offer: tuple[Any, ...]) -> None:
        self._converter, self._offer = converter, offer
        self.code: CodeType = offer[0].f_code

    @property
    def arguments(self) -> list[Any]:
        return list(self._offer[0].f_locals.values())

    def compile(
        self, watched: Sequence[dict[Any, Any]] = (), *, dynamic: bool = True, fixed: Sequence[torch.Tensor] = ()
    ) -> Graph | None:
        """None if Dynamo skips the frame. The caller vouches for the hook tables in `watched`, which get no guard.

        Of the tensors in `fixed`, only the first size is dynamic.
        """
        self._converter.watched = set(map(id, watched))
        with _settings(dynamic), _sizes_fixed(fixed), _encoder_layer_traceable(), compiling_here_only():
            (draws := self._converter.draws).start()
            verdict = self._converter.stock(*self._offer)
            draws.warn_if_undone()
        if verdict.guarded_code is None:
            return None
        graph = Graph(verdict, self.code, dict(self._offer[0].f_locals))
        _drop_temporaries(graph.guards.closure_vars or {})
        return graph


@dataclass(eq=False)
class _Backend:
    """Dynamo runs a cached graph only for the very backend that made it."""

    compile: Callable[..., Any]
    draws: RandomDraws
    __name__ = "fxfuse"

    def __call__(self, gm: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        compiled = self.compile(gm, example_inputs)
        self.draws.look()
        return compiled


class Converter:
    """Runs functions on graphs that are its own. `on_frame` decides on each frame that has none yet."""

    def __init__(self, backend: Callable[..., Any], on_frame: Callable[[Frame], Verdict]) -> None:
        self._on_frame = on_frame
        self.watched: set[int] = set()
        self.draws = RandomDraws()
        hooks = Hooks(guard_filter_fn=self._kept)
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

    def __call__(self, *offer: Any) -> Verdict:
        code = offer[0].f_code
        if sys._getframe(1).f_code is decorators._nonrecursive_disable_wrapper_code:
            return SKIP_FRAME
        if code.co_name != "forward" and trace_rules.check(code):  # torch's and Python's own, which nobody compiles
            return Verdict()
        return self._on_frame(Frame(self, offer))

    def _kept(self, guards: Sequence[Any]) -> list[bool]:
        dropped = {
            g.name for g in guards if g.guard_type == "EMPTY_NN_MODULE_HOOKS_DICT" and id(g.value) in self.watched
        }
        # A table such as `_forward_hooks_with_kwargs` only says more about the hooks in another.
        return [guard.name.removesuffix("_with_kwargs") not in dropped for guard in guards]


def run_once(backend: Callable[..., Any], function: FunctionType, *args: Any, dynamic: bool = True) -> Any:
    """As `torch.compile(function, backend=backend, dynamic=dynamic)(*args)`, but it leaves nothing behind."""
    guards: list[Any] = []
    skipped: set[CodeType] = set()

    def on_frame(frame: Frame) -> Verdict:
        if frame.code in skipped or (graph := frame.compile(dynamic=dynamic)) is None:
            skipped.add(frame.code)
            return SKIP_FRAME
        guards.append(graph.guards)
        return graph.verdict

    try:
        return Converter(backend, on_frame).run(function, *args)
    finally:
        forget(function.__code__, guards)


def forget(code: CodeType, guards: Sequence[Any]) -> None:
    """Drops all graphs of `code`, and of other functions those with these `guards`."""
    for each in guards:
        evict(each)
    eval_frame.remove_from_cache(code)


@contextlib.contextmanager
def _sizes_fixed(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """As `mark_static`, but it leaves no mark on the user's tensors, and yields to theirs."""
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
    """torch 2.11 cannot trace the one op that `nn.TransformerEncoderLayer` runs at inference."""
    name = "aten::_transformer_encoder_layer_fwd"
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta"):
            library.impl(name, lambda source, *_, **__: source.new_empty(source.shape), "Meta")
        yield


@contextlib.contextmanager
def _settings(dynamic: bool) -> Iterator[None]:
    """torch 2.11 shares these among threads. Under Dynamo's lock, no other compilation sees them."""
    settings = {
        "assume_static_by_default": not dynamic,
        "automatic_dynamic_shapes": dynamic,
        "suppress_errors": False,
        # Dynamo counts for each function, which many models may share. We count for each model.
        "recompile_limit": sys.maxsize,
        "accumulated_recompile_limit": sys.maxsize,
        "skip_nnmodule_hook_guards": False,
        # Or torch 2.11 misses a parameter's new dtype, strides or need of gradients.
        "skip_tensor_guards_with_matching_dict_tags": False,
        # Kernels hold floats such as eps as literals. As inputs, each would be made into a tensor in every call.
        "specialize_float": True,
        # Or a checkpoint runs unfused as soon as anything in it changes Python state, as transformers' layers do.
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    }
    # Sizes that are equal by chance in the first call must not be tied together.
    untied = shapes_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with compile_lock, torch._dynamo.config.patch(settings), untied:
        recursion_limit = sys.getrecursionlimit()
        try:
            yield
        finally:
            sys.setrecursionlimit(recursion_limit)  # Inductor raises it for good
            _drop_temporaries(_get_closure_vars())


def _drop_temporaries(scope: dict[str, Any]) -> None:
    """A guard whose value cannot be read for our filter leaves a part of the model in a global, and in its copies."""
    for name in [name for name in scope if name.rstrip("0123456789") == "tmp"]:
        del scope[name]


def prepare_for_threads() -> None:
    """With no GPU, the first thread to trace sets up a fake one. torch 2.11 crashes once that thread has ended."""
    if threading.current_thread() is threading.main_thread() and not torch.cuda.device_count():
        torch._C._ensureCUDADeviceGuardSet()


def is_backend_failure(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.ShortenTraceback)


def computes_tangents() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_switched_off() -> bool:
    """Cheap enough for every call."""
    return eval_frame._stance.stance == "force_eager" or torch.jit.is_tracing()


def why_each_op_must_run() -> str | None:
    """What rules out a compiled graph, though no guard sees it. Cheap enough for every call."""
    if torch._C._len_torch_dispatch_stack() or torch._C._functorch.get_dynamic_layer_stack_depth():
        return "a dispatch mode or a function transform is active, which must see each op"
    return "forward-mode AD is active, and kernels have no tangents" if computes_tangents() else None


def why_not_now() -> str | None:
    """What keeps this thread from compiling for the moment. Ask under `compile_lock`, or our own traces may show."""
    if torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "torch.compile is switched off"
    if reason := why_each_op_must_run():
        return reason
    if torch.compiler.is_exporting() or torch.fx._symbolic_trace.is_fx_symbolic_tracing():
        return "another tracer is recording it"
    return None


def tracing_backend() -> Callable[..., Any] | None:
    """While Dynamo traces: the backend, if it is a `Converter`'s."""
    backend = InstructionTranslator.current_tx().output.compiler_fn
    backend = getattr(ddp.optimizer_of(backend), "backend_compile_fn", backend)
    return backend.compile if isinstance(backend, _Backend) else None


def forbids_graph_breaks() -> bool:
    """While Dynamo traces."""
    return bool(InstructionTranslator.current_tx().one_graph)


def hook_tables(module: torch.nn.Module) -> dict[str, dict[int, Any]]:
    return {name: vars(module)[name] for name in _HOOK_TABLES}


def global_hook_tables() -> dict[str, dict[int, Any]]:
    return {name: getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOK_TABLES}


def children_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules
