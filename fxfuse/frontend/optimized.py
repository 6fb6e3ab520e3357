"""The attributes that `optimize` sets on a module. They are on the instance, so its class and `state_dict` stay."""

from __future__ import annotations

import contextlib
import types
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from fxfuse.compat import PICKLE_VERSION, picklable, stored
from fxfuse.frontend import abilities
from fxfuse.frontend.compile_log import CompileLog
from fxfuse.frontend.compiler import Compiler
from fxfuse.frontend.dispatch import Dispatcher, call, graph_remark
from fxfuse.frontend.dispatch import new_entry as new_entry
from fxfuse.frontend.wrappers import INSIDE_HOOK, reaches, slot_of
from fxfuse.options import Options
from fxfuse.private import REPLICATION, frames
from fxfuse.private.descriptions import PROCESS_LOCAL
from fxfuse.weights.freeing import free
from fxfuse.weights.quantised import FORMATS
from fxfuse.weights.state import WeightState

_MARK = "_fxfuse"
_unfused = ContextVar("fxfuse_unfused", default=False)
# Each is called with the module and its arguments, outside any graph. Sharding adds its check of the inputs here.
before_each_call: list[Callable[[Module, Any, Any], object]] = []
_by_key: weakref.WeakValueDictionary[str, Optimization] = weakref.WeakValueDictionary()


@picklable
class Optimization:
    """The state of one call of `optimize`. A model shares it with its submodules that are also called directly."""

    def __init__(self, options: Options) -> None:
        usable, self.remarks = abilities.usable(options)
        self.asked, self.options = options, usable or options
        self.key = f"{self.options.key()}{PROCESS_LOCAL}{uuid.uuid4().hex}"  # a graph that inlines the model guards it
        self.can_run = usable is not None
        self.recompiling: set[int] = set()
        self.log: CompileLog | None = None
        self.freeable: set[str] = set()  # the weights that `keep_weights=False` may free
        _by_key[self.key] = self
        if self.can_run:
            frames.prepare_for_threads()

    def log_of(self, model: Module) -> CompileLog:
        """Returns the shared log. Its module paths start at the first `model` passed, which is the outermost."""
        self.log = self.log or CompileLog(model, known=self.remarks)
        return self.log

    def free(self, weights: WeightState) -> None:
        """Frees the weights that a trace has shown to be read only by quantised linears."""
        with frames.compile_lock:
            axes, weights.unfreed = {name: axis for name, axis in weights.unfreed.items() if name in self.freeable}, {}
            if (model := weights.model) is not None:
                free(model, axes, FORMATS[str(self.options.precision)])

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the log, so that a deep copy or an unpickled model compiles afresh."""
        return type(self), (self.asked,), {"freeable": self.freeable}


def optimization_of(module: Module) -> Optimization | None:
    """Returns the module's `Optimization`, or None if it has none or was unpickled where nothing can be fused."""
    found = module.__dict__.get(_MARK)
    return found if found is not None and found.can_run else None


def attach(module: Module, optimization: Optimization, methods: Iterable[str]) -> None:
    own = vars(module)
    optimization.log_of(module)
    own[_MARK] = optimization
    for name in methods:
        slot = slot_of(module, name)
        own[slot] = OptimizedForward(module, name, own.get(slot))
    for name, kind in (("__reduce_ex__", _Copier), (REPLICATION, _Replicator)):
        own.setdefault(name, kind(module, name))


def detach(module: Module) -> None:
    """Undoes `attach`. An attribute that someone else has since wrapped stays, but only passes its calls on."""
    own = vars(module)
    own.pop(_MARK, None)
    for name, attribute in list(own.items()):
        if isinstance(attribute, Attribute) and attribute.name == name:
            if attribute.replaced is None:
                del own[name]
            else:
                own[name] = attribute.replaced
        elif isinstance(attribute, OptimizedForward) and name == INSIDE_HOOK:
            own[name] = attribute.__wrapped__


def is_bypassed(module: Module) -> bool:
    """Returns whether the `forward` that `attach` set has since been replaced by one that does not call it."""

    def is_ours(thing: object) -> bool:
        return isinstance(thing, OptimizedForward) and thing.model is module and thing.name == "forward"

    # DDP's own `forward` is never compiled.
    is_compiled = optimization_of(module) is not None and not isinstance(module, DistributedDataParallel)
    return is_compiled and not reaches(module, is_ours)


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Makes this thread run and trace optimised models with their original code."""
    token = _unfused.set(True)
    try:
        yield
    finally:
        _unfused.reset(token)


class Attribute:
    """Overrides the method `name` on one module. `replaced` is the instance attribute that it displaced, if any."""

    def __init__(self, model: Any, name: str, replaced: Callable[..., Any] | None = None) -> None:
        self.model, self.name, self.replaced = model, name, replaced
        self.__doc__ = getattr(type(model), name, None).__doc__

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original method. `inspect.signature` follows this attribute, and `generate` reads the signature."""
        if self.replaced is not None:
            return self.replaced
        method = getattr(type(self.model), self.name)
        return types.MethodType(method, self.model) if hasattr(method, "__get__") else method

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__self__", "__annotations__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.name, self.replaced)


@picklable
class OptimizedForward(Attribute):
    """Overrides `forward`, or another method of a module, and runs it compiled."""

    __slots__ = ("_dispatchers",)  # not in `__dict__`, or `functools.wraps` would share the graphs with a wrapper

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._dispatchers: dict[Optimization, Dispatcher] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        optimization = optimization_of(self.model)
        if optimization is None or (torch.compiler.is_dynamo_compiling() and _is_inlined(optimization.key)):
            if self.replaced is None:
                return getattr(type(self.model), self.name)(self.model, *args, **kwargs)
            return self.replaced(*args, **kwargs)
        return self._run(optimization, args, kwargs)

    @torch.compiler.disable  # an outer trace must call this method, and not inline it
    def _run(self, optimization: Optimization, args: Any, kwargs: Any) -> Any:
        model, method = self.model, self.replaced if self.name == "forward" else self.__wrapped__
        for check in before_each_call:
            check(model, args, kwargs)
        if _unfused.get():
            return call(model, method, args, kwargs)
        if frames.is_switched_off():
            reason = "torch.jit is tracing it, or the compiler's stance is force_eager"
            optimization.log_of(model).note([graph_remark("declined", reason)])
            return call(model, method, args, kwargs)
        if (dispatcher := self._dispatchers.get(optimization)) is None:
            with frames.compile_lock:
                log = optimization.log_of(model)
                fresh = Dispatcher(model, optimization.options, log, optimization.recompiling)
                dispatcher = self._dispatchers.get(optimization, fresh)
                self._dispatchers = {optimization: dispatcher}
        output = dispatcher(model, method, args, kwargs)
        if optimization.freeable and (weights := optimization.log_of(model).weights).unfreed:
            optimization.free(weights)
        return output


# Dynamo may trace through these, but must not compile them as frames, which all models would share.
frames.skip_code(OptimizedForward.__call__.__code__)
frames.skip_code(optimization_of.__code__)


@torch.compiler.assume_constant_result
def _is_inlined(key: str) -> bool:
    """Returns whether the current trace should inline a module of the optimisation `key`, or else break there."""
    optimization, backend = _by_key[key], frames.tracing_backend()
    if _unfused.get() or (isinstance(backend, Compiler) and backend.options == optimization.options):
        return True
    if (is_whole := frames.forbids_graph_breaks()) and optimization.log is not None:
        optimization.log.note([graph_remark("declined", "fullgraph=True or torch.export takes it into its own graph")])
    return is_whole


@picklable
class _Copier(Attribute):
    """Overrides `__reduce_ex__`, so that the overrides of a `copy.copy` call the copy and not the original model."""

    def __call__(self, protocol: int) -> Any:
        reduced = self.__wrapped__(protocol)
        if isinstance(reduced, str) or len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        make, args, state, *rest = reduced
        kinds = {
            name: stored(PICKLE_VERSION, type(value).__name__)
            for name, value in state.items()
            if isinstance(value, Attribute) and value.name == name and value.replaced is None
        }
        state = {name: value for name, value in state.items() if name not in kinds}
        return _remake, (make, args, state.get(_MARK), kinds), state, *rest


@picklable
def _remake(
    make: Any, args: Any, optimization: Optimization | None, kinds: dict[str, Callable[..., Attribute]]
) -> Module:
    model = make(*args)
    vars(model).update({name: kind(model, name) for name, kind in kinds.items()})
    if optimization is not None:
        optimization.log_of(model)
    return model


@picklable
class _Replicator(Attribute):
    def __call__(self) -> Module:
        replica = self.__wrapped__()
        if (optimization := optimization_of(self.model)) is not None:
            reason = "DataParallel makes new replicas for each call; DistributedDataParallel does not"
            optimization.log_of(self.model).note([graph_remark("declined", reason)])
        detach(replica)
        return replica
