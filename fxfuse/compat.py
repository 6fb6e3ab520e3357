"""The version, and what keeps pickles and programs working when code moves.

A pickle of an optimised or sharded model names only `stored`, with a version and a key of `_DEFINED_IN`. Pickles and
examples of version 0.1.0 name modules that have since moved, and `_OldModules` makes those importable. An exported
graph names ops, which `_SavedOps` defines when torch first looks one up.
"""

from __future__ import annotations

import copyreg
import functools
import importlib
import importlib.machinery
import pickle
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T", bound=Callable[..., Any])

__version__ = "0.1.0"
PICKLE_VERSION = 1
# Pickles hold these names, so a name may move to another module, but it must never change.
_DEFINED_IN = {
    "options": ("Options",),
    "ir.recipe": ("FP8Recipe",),
    "reports.remarks": ("Remark",),
    "frontend.optimized": ("Optimization", "OptimizedForward", "_Copier", "_Replicator", "_remake"),
    "frontend.rewritten": ("_Example", "_load_rewritten"),
    "integrations.expert_loops": ("GroupedWhenTraced",),
    "integrations.llm_int8": ("OneOpWhenTraced",),
    "integrations.quantised.fp8_experts": ("RoutedWhenTraced",),
    "integrations.quantised.linears": ("DequantisedWhenTraced",),
    "integrations.generation.entry": ("AlreadyCompiled", "OptimizedGenerate"),
    "integrations.generation.time_limit": ("TimedCriteria",),
    "weights.freeing": ("_convert", "_save_dequantised"),
    "weights.meta_device": ("_guard",),
    "weights.quantised": ("_unpickled",),
    "sharding.adapters": ("_AddsSplit",),
    "sharding.forwards": ("Overlay", "Scope", "SplitLinear", "Surrounded"),
    "sharding.head": ("SplitHead",),
    "sharding.install": ("_SamplesAlike", "_take_parts"),
    "sharding.call_checks": ("CallChecks", "_after_call", "_before_call", "_before_inner_call"),
    "sharding.plan": ("Cut", "Form", "Projection", "Sizes", "Split"),
    "sharding.state": ("Ranks", "Shard"),
}
# Maps each module of version 0.1.0 to the modules that now define its names.
_MOVED = {
    "accuracy": ("runtime.accuracy",),
    "optimized": ("frontend.optimized",),
    "precision": (),
    "precision.freeing": ("weights.freeing",),
    "precision.quantised": ("weights.quantised",),
    "recipe": ("ir.recipe",),
    "remarks": ("reports.remarks", "reports.report", "reports.text"),
    "timing": ("inspection.timing",),
    "unloaded": ("weights.meta_device",),
}
# Exported graphs hold the names of these ops, so a name may move to another module, but it must never change.
SAVED_OPS = {
    "runtime.saved.ops": (
        *("row_fused", "matmul_fused", "low_rank_fused", "attention_fused", "heads_fused", "joined_heads_fused"),
        *("router_fused", "experts_fused", "indexer_fused", "convolution_fused"),
        *("attention_fused_writing", "heads_fused_writing", "opaque_fused", "opaque_fused_writing"),
        *("spans", "renumbered"),
    ),
    "runtime.spans": ("search_sorted",),
    "codegen.snapshot": ("snapshot", "opaque_snapshot"),
    "ir.routed": ("routed", "routed_product", "routed_gradient"),
    "weights.exported": ("quantised",),
}
_registered: dict[str, _Stored] = {}


def own_module(name: str) -> ModuleType:
    """Imports a module of fxfuse."""
    state = random.getstate()  # importing rich draws random numbers, which would shift a seeded program's
    try:
        return importlib.import_module(f"fxfuse.{name}")
    finally:
        random.setstate(state)


def stored(version: int, name: str) -> Callable[..., Any]:
    """Returns the function `name`, or one that makes an instance of the class `name`. Pickles call this."""
    module = next((module for module, names in _DEFINED_IN.items() if name in names), None)
    if version != PICKLE_VERSION or module is None:
        raise pickle.UnpicklingError(
            f"a newer fxfuse wrote this pickle, which needs {name} of format {version}; upgrade fxfuse to open it"
        )
    own_module(module)
    return _registered[name]


def picklable(thing: T) -> T:
    """Registers a class or function that a model's pickle may hold, so that it is pickled by name and not by path."""
    name = thing.__name__
    assert name in _DEFINED_IN[thing.__module__.removeprefix("fxfuse.")]
    if not isinstance(thing, type):
        _registered[name] = _Stored(name, thing)
        return functools.update_wrapper(_registered[name], thing)  # type: ignore[return-value]
    # As in any pickle, an instance gets its state without `__init__`, unless its `__reduce__` gives arguments for that.
    takes_arguments = thing.__reduce__ is not object.__reduce__
    _registered[name] = _Stored(name, thing if takes_arguments else functools.partial(object.__new__, thing))

    def reduce(instance: Any) -> Any:
        _, arguments, *state = instance.__reduce_ex__(2)
        return _registered[name], arguments if takes_arguments else (), *state

    copyreg.pickle(thing, reduce)
    return thing  # type: ignore[return-value]


class _Stored:
    """A function that is pickled as a call of `stored`, and not by its path."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return stored, (PICKLE_VERSION, self.name)


class _OldModules:
    """An import hook that serves the module paths of version 0.1.0. It imports the new module on first use."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        is_old = name.startswith("fxfuse.") and name.removeprefix("fxfuse.") in _MOVED
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def find(name: str) -> Any:
            for path in () if name.startswith("__") else _MOVED[module.__name__.removeprefix("fxfuse.")]:
                if hasattr(new := importlib.import_module(f"fxfuse.{path}"), name):
                    return getattr(new, name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = find


class _SavedOps:
    """Makes `torch.ops.fxfuse` define an op on first use. As an import hook, it only waits for `torch.ops` to exist."""

    is_waiting = True

    def find_spec(self, *_: Any) -> None:
        if self.is_waiting and (ops := getattr(sys.modules.get("torch"), "__dict__", {}).get("ops")) is not None:
            self.is_waiting = False
            vars(ops.fxfuse)["__getattr__"] = self.define  # a namespace is a module, so Python tries this first

    @staticmethod
    def define(name: str) -> None:
        for module, names in SAVED_OPS.items():
            if name in names:
                own_module(module)
        raise AttributeError(name)  # torch's own lookup runs next


sys.meta_path.append(_OldModules())
_saved_ops = _SavedOps()
_saved_ops.find_spec()
if _saved_ops.is_waiting:
    sys.meta_path.insert(0, _saved_ops)
