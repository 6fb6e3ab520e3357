"""Runs each call of one method on its graphs, and decides what happens where there is none yet."""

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

from fxfuse import private
from fxfuse.frontend import images
from fxfuse.frontend.breaks import Breaks, own_weights, uncaptured
from fxfuse.frontend.compiler import Compiler
from fxfuse.frontend.hooks import HookPlaces
from fxfuse.frontend.journal import Journal
from fxfuse.options import Options
from fxfuse.private import ddp, frames
from fxfuse.private.frames import SKIP_FRAME, SKIP_WITH_CALLEES, Frame, Verdict
from fxfuse.reports.remarks import Kind, Remark
from fxfuse.reports.text import summary
from fxfuse.runtime.tuning.progress import waits
from fxfuse.weights.meta_device import check_loaded

RECOMPILE_LIMIT = 64  # for each function of each model
# Dynamo guards the length of a list that a hook appends to, so each graph serves one call. This many give that away.
RESTLESS_CALLS = 4
# A model that cuts images into windows takes minutes to trace for any height and width, and most only ever see one.
FIXED_IMAGE_GRAPHS = 8
# Random numbers must be eager's, for a seed to mean what it meant.
_INDUCTOR_SETTINGS = {"fallback_random": True}


def call(model: torch.nn.Module, method: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
    return type(model).forward(model, *args, **kwargs) if method is None else method(*args, **kwargs)


def own_entry() -> types.FunctionType:
    """`call` with its own code object, on which Dynamo keeps graphs."""
    return types.FunctionType(call.__code__.replace(), call.__globals__, call.__name__)


def whole_call(kind: Kind, reason: str) -> Remark:
    return Remark(kind, "graph", "", "", reason)


class _LookAgain(Exception):
    """Another thread was compiling, perhaps the very graph that this call needs."""


class _NotAnImage(BaseException):
    """Ends a trace that has fixed the sizes of something else. Dynamo would take an `Exception` for a failure."""


@dataclass
class _Lessons:
    """What one call has added. It is kept only if the call succeeds, or one bad input would slow all later ones."""

    graphs_before: int
    # The thread's `waits`, less the clock. The whole call counts as one, since its kernels compile as they first run.
    waits_offset: float = field(default_factory=lambda: waits.seconds - time.monotonic())
    graphs: list[frames.Graph] = field(default_factory=list)
    skipped: list[types.CodeType] = field(default_factory=list)
    failed: dict[types.CodeType, Exception] = field(default_factory=dict)
    breaks: Breaks = field(default_factory=Breaks)
    images: list[torch.Tensor] = field(default_factory=list)  # of the frame that is being traced
    # By id: the weights of each module whose `forward` was a frame of its own, and the inputs of the graphs that ran.
    weights: dict[int, dict[int, int]] = field(default_factory=dict)
    captured: set[int] = field(default_factory=set)


@dataclass(eq=False)
class _Compiler(Compiler):
    """Also adds what each graph shows to the lessons of the call."""

    lessons: dict[int, _Lessons] = field(default_factory=dict)  # by thread

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        ddp.take_over_buckets()  # so that `gm` is the whole graph
        lessons = self.lessons
        own = lessons[threading.get_ident()]
        if len(confirmed := images.confirmed(own.images, gm, example_inputs)) < len(own.images):
            own.images = confirmed
            raise _NotAnImage
        compiled = super().__call__(gm, example_inputs)

        def run(*inputs: Any) -> Any:
            if lessons and (own := lessons.get(threading.get_ident())):
                own.captured.update(map(id, inputs))
            return compiled(*inputs)

        return compiled if self.entry and private.is_whole_frame(gm, self.entry) else run


class Dispatcher:
    """`restless` holds the ids of the modules around hooks that no graph can hold. A model's methods share it."""

    def __init__(self, model: torch.nn.Module, options: Options, journal: Journal, restless: set[int]) -> None:
        self._model, self._journal, self._restless = weakref.ref(model), journal, restless
        self._strict, self._entry = options.strict, own_entry()
        self._compiler = _Compiler(options, journal, _INDUCTOR_SETTINGS, self._entry.__code__)
        self._converters: dict[Hashable, frames.Converter] = {}
        self._current = self._watch(model)
        self._compiled: Counter[types.CodeType] = Counter()
        self._verdicts: dict[types.CodeType, Verdict] = {}
        self._lessons = self._compiler.lessons
        self._streak = 0  # of calls with these hooks that left a new graph of their own unfit for the same call
        self._guards: list[Any] = []
        weakref.finalize(self, frames.forget, self._entry.__code__, self._guards).atexit = False

    def __call__(self, model: torch.nn.Module, method: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
        while True:
            hooks, converter = self._current
            if not hooks.hold():
                hooks, converter = self._current = self._watch(model)
                self._streak = 0
            try:
                output = converter.run(self._entry, model, method, args, kwargs)
            except _LookAgain:
                continue
            except BaseException:
                if lessons := self._lessons.pop(threading.get_ident(), None):
                    self._unlearn(lessons)
                raise
            if self._lessons and (lessons := self._lessons.pop(threading.get_ident(), None)):
                self._learn(lessons, model)
            else:
                self._streak = 0
            return output

    def _watch(self, model: torch.nn.Module) -> tuple[HookPlaces, frames.Converter]:
        """Each arrangement of hooks has its own graphs, so hooks that come and go compile only once."""
        hooks = HookPlaces(model)
        if hooks.places not in self._converters:
            # Dynamo's caches keep the converter, which must not keep this object.
            steer = functools.partial(Dispatcher._steer, cast(Dispatcher, weakref.proxy(self)))
            self._converters.setdefault(hooks.places, frames.Converter(self._compiler, steer))
        return hooks, self._converters[hooks.places]

    def _steer(self, frame: Frame) -> Verdict:
        code, is_entry = frame.code, frame.code is self._entry.__code__
        if (verdict := self._verdicts.get(code)) is not None:
            return verdict
        if is_entry and (model := self._model()) is not None:
            check_loaded(model, frame.arguments)
        if lessons := self._lessons.get(threading.get_ident()):
            if code.co_name == "forward" and isinstance(module := next(iter(frame.arguments), None), torch.nn.Module):
                lessons.weights[id(module)] = own_weights(module)
            if code in (*lessons.skipped, *lessons.failed):
                return SKIP_WITH_CALLEES if code in lessons.failed else SKIP_FRAME
        if self._meets_restless_hook(frame):
            return SKIP_FRAME
        if not frames.compile_lock.acquire(blocking=not is_entry):
            with frames.compile_lock:
                raise _LookAgain
        try:
            return self._compile(frame, is_entry)
        finally:
            frames.compile_lock.release()

    def _meets_restless_hook(self, frame: Frame) -> bool:
        affected = self._current[0].affected
        if affected and self._streak >= RESTLESS_CALLS:
            self._restless |= affected
            reason = "a hook makes every call compile anew, so only the submodules that are free of hooks are fused"
            self._journal.note([whole_call("declined", reason)])
        if affected.isdisjoint(self._restless):
            return False
        modules = {id(each) for each in frame.arguments if isinstance(each, torch.nn.Module)}
        return not modules or not affected.isdisjoint(modules)  # a frame with no module may be the hook's

    def _compile(self, frame: Frame, is_entry: bool) -> Verdict:
        code = frame.code
        if (reason := frames.why_not_now()) is None and self._compiled[code] >= RECOMPILE_LIMIT:
            where = "the model" if is_entry else code.co_qualname
            reason = f"{where} has reached its recompile limit of {RECOMPILE_LIMIT}; TORCH_LOGS=recompiles shows how"
        if reason:
            self._journal.note([whole_call("declined", reason)])
            return SKIP_WITH_CALLEES
        lessons = self._lessons.setdefault(threading.get_ident(), _Lessons(self._journal.graphs))
        try:
            graph = self._trace(frame, is_entry, lessons)
        except Exception as error:
            if self._strict and frames.is_backend_failure(error):
                raise
            lessons.failed[code] = error  # if the fault is the caller's, the frame now raises their own error
            return SKIP_WITH_CALLEES
        if graph is None:
            lessons.skipped.append(code)
            return SKIP_WITH_CALLEES if is_entry else SKIP_FRAME  # the entry is skipped only if it raises, or is empty
        self._compiled[code] += 1
        lessons.graphs.append(graph)
        self._guards.append(graph.guards)
        return graph.verdict

    def _trace(self, frame: Frame, is_entry: bool, lessons: _Lessons) -> frames.Graph | None:
        """What may be an image is first traced at its size, which is quick. The graph then shows whether it is one."""
        lessons.images = images.candidates(frame.arguments) if self._compiled[frame.code] < FIXED_IMAGE_GRAPHS else []
        while True:
            with contextlib.suppress(_NotAnImage), lessons.breaks.recording():
                # A piece after a graph break keeps its guards, because the call itself may have added a hook by then.
                return frame.compile(self._current[0].empty if is_entry else (), fixed=lessons.images)

    def _learn(self, lessons: _Lessons, model: torch.nn.Module) -> None:
        waits.seconds = lessons.waits_offset + time.monotonic()
        is_spent = self._current[0].affected and not all(graph.still_holds() for graph in lessons.graphs)
        self._streak = self._streak + 1 if is_spent else 0
        self._verdicts |= dict.fromkeys(lessons.skipped, SKIP_FRAME)
        for code, error in lessons.failed.items():
            if self._strict:
                raise error
            self._verdicts[code] = SKIP_WITH_CALLEES
            self._journal.note([whole_call("failed", f"Dynamo could not trace {code.co_qualname}: {summary(error)}")])
        lessons.breaks.write_to(self._journal)
        if lessons.weights:
            paths = self._journal.module_paths()
            weights = {paths[module]: own for module, own in lessons.weights.items() if module in paths}
            self._journal.note(uncaptured(weights, lessons.captured))
        is_bare = self._journal.graphs == lessons.graphs_before and not lessons.failed
        if lessons.skipped and is_bare and next(model.parameters(), None) is not None:
            self._journal.note([whole_call("declined", "Dynamo captured none of it; fxfuse.explain shows why")])

    def _unlearn(self, lessons: _Lessons) -> None:
        self._streak = 0
        for graph in lessons.graphs:
            if graph.breaks or graph.code is not self._entry.__code__:
                frames.evict(graph.guards)
                self._compiled[graph.code] -= 1
