"""Runs each call of one method on its compiled graphs. On a cache miss, it compiles or falls back to eager."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import types
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch.fx import GraphModule

from fxfuse.frontend import abilities, fragments, graph_cache, images
from fxfuse.frontend.breaks import BreakRecorder, own_weights, uncaptured
from fxfuse.frontend.compile_log import CompileLog
from fxfuse.frontend.compiler import Built, Compiler
from fxfuse.frontend.hooks import HookSnapshot
from fxfuse.options import Options
from fxfuse.private import ddp, dynamo, factors, frames, subclasses, unguarded
from fxfuse.private.frames import SKIP_FRAME, SKIP_WITH_CALLEES, Frame, Verdict
from fxfuse.reports.remarks import Kind, Remark
from fxfuse.reports.text import summary
from fxfuse.runtime.garbage_collector import collection_paused
from fxfuse.runtime.tuning.progress import compile_time
from fxfuse.weights.meta_device import check_loaded

RECOMPILE_LIMIT = 64  # for each function of each model
# A hook that appends to a list recompiles on every call, since Dynamo guards the length. We give up after this many.
MAX_HOOK_RECOMPILES = 4
# The first graphs fix an image's size: tracing a windowed model for any size takes minutes, and most see only one.
FIXED_IMAGE_GRAPHS = 8
# Inductor must draw the same random numbers as eager mode does for the same seed.
_INDUCTOR_SETTINGS = {"fallback_random": True}


def call(model: torch.nn.Module, method: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
    return type(model).forward(model, *args, **kwargs) if method is None else method(*args, **kwargs)


def new_entry() -> types.FunctionType:
    """Returns a copy of `call` with a code object of its own, since Dynamo caches graphs per code object."""
    return types.FunctionType(call.__code__.replace(), call.__globals__, call.__name__)


def graph_remark(kind: Kind, reason: str) -> Remark:
    return Remark(kind, "graph", "", "", reason)


class _Retry(Exception):
    """Restarts a call that waited for another thread's compilation, which may have made the graph that it needs."""


class _RunEagerly(Exception):
    """Ends a call that a stored graph cannot serve. The frame has done nothing but fetch the graph's inputs."""


def _run_eagerly(*_: Any) -> None:
    raise _RunEagerly


class _AttendsPieceByPiece(BaseException):
    """Aborts the trace of a loop that is unrolled for one number of windows."""


class _NotAnImage(BaseException):
    """Aborts a trace that fixed the sizes of a non-image. Dynamo would take an `Exception` for a failure."""


@dataclass
class _PendingCall:
    """What one call has compiled or skipped. It is kept only if the call succeeds, so bad input slows no later call."""

    graphs_before: int
    # The thread's compile time, less the clock. The whole call counts, since its kernels compile as they first run.
    compile_time_offset: float = field(default_factory=lambda: compile_time.seconds - time.monotonic())
    graphs: list[frames.Graph] = field(default_factory=list)
    skipped: list[types.CodeType] = field(default_factory=list)
    failed: dict[types.CodeType, Exception] = field(default_factory=dict)
    breaks: BreakRecorder = field(default_factory=BreakRecorder)
    images: list[torch.Tensor] = field(default_factory=list)  # the inputs whose sizes the current trace fixes
    pieces: int = 0  # how many a tensor was cut into at the graph break from which the current frame resumes
    fused_ops: int | None = None  # in the current frame's graph, once it has one
    # By id: the weights of each module whose `forward` Dynamo met as a frame, and the inputs of the graphs that ran.
    weights: dict[int, dict[int, int]] = field(default_factory=dict)
    captured: set[int] = field(default_factory=set)
    built: Built | None = None  # the last graph, if it covers the whole call and another process can use it
    unsaved: list[Callable[[], None]] = field(default_factory=list)


@dataclass(eq=False)
class _Compiler(Compiler):
    """A `Compiler` that also checks the guess of which inputs are images, and records the inputs of partial graphs."""

    pending: dict[int, _PendingCall] = field(default_factory=dict)  # by thread id

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        ddp.take_over_buckets()  # so that `gm` is the whole graph
        pending = self.pending
        own = pending[threading.get_ident()]
        if len(confirmed := images.confirmed(own.images, gm, example_inputs)) < len(own.images):
            own.images = confirmed
            raise _NotAnImage
        if own.pieces and fragments.attends_piece_by_piece(gm, own.pieces):
            raise _AttendsPieceByPiece
        compiled = super().__call__(gm, example_inputs)

        def run(*inputs: Any) -> Any:
            if pending and (own := pending.get(threading.get_ident())):
                own.captured.update(map(id, inputs))
            return compiled(*inputs)

        return compiled if self.entry and dynamo.is_whole_frame(gm, self.entry) else run

    def build(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Built:
        built = super().build(gm, example_inputs)
        is_whole = self.entry is not None and dynamo.is_whole_frame(gm, self.entry)
        own = self.pending[threading.get_ident()]
        own.built = built if is_whole and graph_cache.takes(gm, built) else None
        own.fused_ops = len(built.outcome.uses)
        return built


class Dispatcher:
    """Runs one method of a model under Dynamo, and keeps its graphs and recompile counts.

    A model's dispatchers share `recompiling`, the ids of the modules whose hooks recompile on every call.
    """

    def __init__(self, model: torch.nn.Module, options: Options, log: CompileLog, recompiling: set[int]) -> None:
        self._model, self._log, self._recompiling = weakref.ref(model), log, recompiling
        self._strict, self._entry = options.strict, new_entry()
        self._compiler = _Compiler(options, log, _INDUCTOR_SETTINGS, self._entry.__code__)
        self._converters: dict[Hashable, frames.Converter] = {}
        self._current = self._snapshot_hooks(model)
        self._compiled: Counter[types.CodeType] = Counter()
        self._verdicts: dict[types.CodeType, Verdict] = {}
        self._idle = fragments.IdleFrames()
        self._pending = self._compiler.pending
        self._recompiles = 0  # the calls in a row whose new graph failed its own guards straight afterwards
        self._guards: list[Any] = []
        self._ended = object()  # replaced whenever a call that has compiled something ends
        self._began = threading.local()  # `after` is what `_ended` was when this thread's call began
        weakref.finalize(self, frames.forget, self._entry.__code__, self._guards).atexit = False

    def __call__(self, model: torch.nn.Module, method: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
        while True:
            hooks, converter = self._current
            if not hooks.are_unchanged():
                hooks, converter = self._current = self._snapshot_hooks(model)
                self._recompiles = 0
            self._began.after = self._ended
            try:
                output = converter.run(self._entry, model, method, args, kwargs)
            except _Retry:
                continue
            except _RunEagerly:
                output = call(model, method, args, kwargs)
            except BaseException:
                if pending := self._take_pending():
                    self._roll_back(pending)
                raise
            if self._pending and (pending := self._take_pending()):
                self._commit(pending, model)
            else:
                self._recompiles = 0
            return output

    def _take_pending(self) -> _PendingCall | None:
        if threading.get_ident() in self._pending:
            self._ended = object()
        return self._pending.pop(threading.get_ident(), None)

    def _snapshot_hooks(self, model: torch.nn.Module) -> tuple[HookSnapshot, frames.Converter]:
        """Returns the model's current hooks and their graph cache. Hooks that come and go thus compile only once."""
        hooks = HookSnapshot(model)
        if hooks.places not in self._converters:
            # Dynamo's caches keep the converter alive, so it must refer to this object weakly.
            on_frame = functools.partial(Dispatcher._on_frame, cast(Dispatcher, weakref.proxy(self)))
            self._converters.setdefault(hooks.places, frames.Converter(self._compiler, on_frame))
        return hooks, self._converters[hooks.places]

    def _on_frame(self, frame: Frame) -> Verdict:
        code, is_entry = frame.code, frame.code is self._entry.__code__
        if (verdict := self._verdicts.get(code)) is not None:
            return verdict
        if is_entry and (model := self._model()) is not None:
            check_loaded(model, frame.arguments)
        if pending := self._pending.get(threading.get_ident()):
            if code.co_name == "forward" and isinstance(module := next(iter(frame.arguments), None), torch.nn.Module):
                pending.weights[id(module)] = own_weights(module)
            if code in (*pending.skipped, *pending.failed):
                return SKIP_WITH_CALLEES if code in pending.failed else SKIP_FRAME
        if subclasses.is_inside_dispatch() and not is_entry:
            return SKIP_WITH_CALLEES
        if self._has_recompiling_hook(frame):
            return SKIP_FRAME
        if not frames.compile_lock.acquire(blocking=not is_entry):
            with frames.compile_lock:
                raise _Retry
        try:
            if is_entry and self._may_hit_now(frame):
                raise _Retry
            return self._compile(frame, is_entry)
        finally:
            frames.compile_lock.release()

    def _may_hit_now(self, frame: Frame) -> bool:
        """Dynamo looks a frame up before we take its lock, and caches a graph only after we have released it."""
        others = (own for thread, own in self._pending.copy().items() if thread != threading.get_ident())
        is_made = any(frame.suits(graph) for own in others for graph in own.graphs)
        return is_made or self._began.after is not self._ended

    def _has_recompiling_hook(self, frame: Frame) -> bool:
        affected = self._current[0].affected
        if affected and self._recompiles >= MAX_HOOK_RECOMPILES:
            self._recompiling |= affected
            reason = "a hook makes every call compile anew, so only the submodules that are free of hooks are fused"
            self._log.note([graph_remark("declined", reason)])
        if affected.isdisjoint(self._recompiling):
            return False
        modules = {id(each) for each in frame.arguments if isinstance(each, torch.nn.Module)}
        return not modules or not affected.isdisjoint(modules)  # a frame with no module may be the hook's

    def _compile(self, frame: Frame, is_entry: bool) -> Verdict:
        code = frame.code
        if frame in self._idle:
            return SKIP_FRAME
        if (reason := frames.why_cannot_compile()) is None and self._compiled[code] >= RECOMPILE_LIMIT:
            where = "the model" if is_entry else code.co_qualname
            reason = f"{where} has reached its recompile limit of {RECOMPILE_LIMIT}; TORCH_LOGS=recompiles shows how"
        if reason:
            self._log.note([graph_remark("declined", reason)])
            return SKIP_WITH_CALLEES
        pending = self._pending.setdefault(threading.get_ident(), _PendingCall(self._log.graphs))
        pending.pieces, pending.fused_ops = fragments.count_pieces(frame), None
        try:
            with collection_paused():  # collections over a trace's objects would take a tenth of its time
                graph = self._restore_or_trace(frame, pending) if is_entry else self._trace(frame, False, pending)
        except _AttendsPieceByPiece:
            self._log.note([Remark("declined", "attention", "", "", fragments.PIECE_BY_PIECE)])
            graph = None
        except Exception as error:
            if self._strict and frames.is_backend_failure(error):
                raise
            pending.failed[code] = error  # the frame now runs eagerly, and raises any error of the user's
            return SKIP_WITH_CALLEES
        if graph is None:
            pending.skipped.append(code)
            return SKIP_WITH_CALLEES if is_entry else SKIP_FRAME  # Dynamo skips an entry that raises or is empty
        if pending.fused_ops is not None and not is_entry:
            self._idle.record(frame, fuses=pending.fused_ops > 0)
        self._compiled[code] += 1
        pending.graphs.append(graph)
        self._guards.append(graph.guards)
        return graph.verdict

    def _restore_or_trace(self, frame: Frame, pending: _PendingCall) -> frames.Graph | None:
        compiler, places = self._compiler, sorted(self._current[0].places)
        path = self._log.weights.module_paths().get(id(self._model()))
        with self._log.phase("reading its cache"):
            key = abilities.starts_quickly() and graph_cache.key_for(compiler.options, frame.arguments, path, places)
            if key and (graph := graph_cache.restore(key, frame, lambda built: compiler.finish(built, _run_eagerly))):
                return graph
        if not key:
            return self._trace(frame, True, pending)
        pending.built = None
        with unguarded.logged() as reads:
            graph = self._trace(frame, True, pending)
        if graph and pending.built and not graph.breaks:
            with self._log.phase("writing its cache"):
                pending.unsaved.append(graph_cache.prepare(key, lambda: frame.record(graph, reads), pending.built))
        return graph

    def _trace(self, frame: Frame, is_entry: bool, pending: _PendingCall) -> frames.Graph | None:
        """Compiles `frame` with the sizes of likely images fixed, which is quick, and retries if one is no image."""
        pending.images = images.candidates(frame.arguments) if self._compiled[frame.code] < FIXED_IMAGE_GRAPHS else []
        # A frame after a graph break keeps its hook guards, because the call may have added a hook by then.
        watched, is_quick = self._current[0].empty if is_entry else (), abilities.starts_quickly()
        with self._log.phase("tracing"), factors.as_inputs() if is_quick else contextlib.nullcontext():
            while True:
                with contextlib.suppress(_NotAnImage), pending.breaks.recording():
                    return frame.compile(watched, fixed=pending.images, copies_layers=is_quick)

    def _commit(self, pending: _PendingCall, model: torch.nn.Module) -> None:
        for save in pending.unsaved:
            save()
        compile_time.seconds = pending.compile_time_offset + time.monotonic()
        is_single_use = self._current[0].affected and not all(graph.guards_pass() for graph in pending.graphs)
        self._recompiles = self._recompiles + 1 if is_single_use else 0
        self._verdicts |= dict.fromkeys(pending.skipped, SKIP_FRAME)
        for code, error in pending.failed.items():
            if self._strict:
                raise error
            self._verdicts[code] = SKIP_WITH_CALLEES
            self._log.note([graph_remark("failed", f"Dynamo could not trace {code.co_qualname}: {summary(error)}")])
        pending.breaks.write_to(self._log)
        if pending.weights:
            paths = self._log.weights.module_paths()
            weights = {paths[module]: own for module, own in pending.weights.items() if module in paths}
            self._log.note(uncaptured(weights, pending.captured))
        has_no_graph = self._log.graphs == pending.graphs_before and not pending.failed
        if pending.skipped and has_no_graph and next(model.parameters(), None) is not None:
            self._log.note([graph_remark("declined", "Dynamo captured none of it; fxfuse.explain shows why")])

    def _roll_back(self, pending: _PendingCall) -> None:
        self._recompiles = 0
        for graph in pending.graphs:
            if graph.breaks or graph.code is not self._entry.__code__:
                frames.evict(graph.guards)
                self._compiled[graph.code] -= 1
