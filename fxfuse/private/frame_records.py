"""Records a compiled frame, so that another process can run it without tracing: its guards and its bytecode.

torch's own serialisation has to drop each guard on a function, a class or a module. Here the other process compares
descriptions of those, and then builds all guards anew on its own objects.
"""

from __future__ import annotations

import builtins
import functools
import hashlib
import importlib
import marshal
import types
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fxfuse.private import sources, subclasses, user_kernels
from fxfuse.private.descriptions import Describer, UndescribableError
from fxfuse.private.names import find
from fxfuse.private.unguarded import Read

_Guard, _GuardsSet = find("torch._guards.Guard"), find("torch._guards.GuardsSet")
_Manager = find("torch._dynamo.guards.CheckFunctionManager")
_GuardBuilder: Any = find("torch._dynamo.guards.GuardBuilder")
_ShapeCode = find("torch._dynamo.guards.ShapeCodeParts")
_ShapeLines = find("torch.fx.experimental.symbolic_shapes._ShapeGuardsHelper")
_GlobalState = find("torch._C._dynamo.guards.GlobalStateGuard")
_State = find("torch._dynamo.output_graph.OutputGraphGuardsState")
_Output = find("torch._dynamo.output_graph.OutputGraphCommon")
_Guarded, _verdict_for = find("torch._dynamo.types.GuardedCode"), find("torch._dynamo.types.wrap_guarded_code")
_originals = find("torch._dynamo.utils.orig_code_map")
_input_codes = find("torch._dynamo.convert_frame.input_codes")
_output_codes = find("torch._dynamo.convert_frame.output_codes")
_CompileId = find("torch._guards.CompileId")

# These read the state of torch, which `global_state` describes.
_GLOBAL_GUARDS = {"SHAPE_ENV", "DETERMINISTIC_ALGORITHMS", "GRAD_MODE", "DEFAULT_DEVICE", "GLOBAL_STATE"}
_GLOBAL_GUARDS |= {"TORCH_FUNCTION_STATE", "AUTOGRAD_SAVED_TENSORS_HOOKS"}
_TORCHS_MODULES = ("torch", "_operator", "operator", "math", "builtins")
_GRAPH, _BUILTINS = "the graph", "the builtins"  # what a global of the bytecode holds, if it is no module


@dataclass(frozen=True)
class FrameRecord:
    guards: list[tuple[str, Any, dict[str, Any]]]  # the kind, source and arguments of each
    descriptions: list[str]
    ordered: list[Any]  # the sources of the dicts whose order of keys is guarded
    layouts: dict[Any, dict[str, list[int | None]]]  # each tensor's sizes and strides, with None for a dynamic one
    shape_guards: list[str]
    reads: list[Read]
    files: dict[str, str]  # the hash of each traced source file
    code: bytes
    constants: tuple[Any, ...]
    names: dict[str, str]  # the globals that Dynamo added, each with the name of its module
    builtins_name: str


class Traced(types.SimpleNamespace):
    """What `record` reads of Dynamo's `OutputGraph`, which Dynamo empties once the guards are built."""

    @classmethod
    def of(cls, output: Any) -> Traced:
        names = ["dual_level", "global_scope", "name_of_builtins_dict_key_in_fglobals"]
        copied = ["local_scope", "import_sources", "installed_globals", "input_source_to_sizes_strides"]
        copied += ["aotautograd_guards", "functorch_layers", "guard_on_key_order"]
        kept = {name: getattr(output, name) for name in names} | {name: getattr(output, name).copy() for name in copied}
        return cls(**kept, guards=list(output.guards), traced_code=list(output.tracing_context.traced_code))


def global_state() -> str | None:
    """Describes the settings that a trace may have read, or returns None if another process cannot compare them."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()  # a rank is a constant
    if is_distributed or torch._C._len_torch_function_stack() or torch.compiler.config.force_disable_caches:
        return None
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    attention = (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled())
    backends = (cuda.cudnn_sdp_enabled(), cudnn.enabled, cudnn.benchmark, torch.backends.mkldnn.enabled)
    fast_path = torch.backends.mha.get_fastpath_enabled()
    configs = (
        sorted(each.save_config_portable().items()) for each in (torch._inductor.config, torch._functorch.config)
    )
    modes = (_GlobalState().__getstate__(), torch.is_inference_mode_enabled(), torch.get_default_device())
    return repr((torch.version.git_version, modes, attention, backends, fast_path, *configs))


def record(output: Traced, code: types.CodeType, reads: list[Read]) -> FrameRecord:
    """Records the frame that Dynamo compiled from `output` to `code`, or raises `UndescribableError`."""
    scope, guards, shape_guards = sources.Scope(output.local_scope, output.global_scope), [], list[str]()
    for guard in output.guards:
        kind, keywords = guard.create_fn_name(), dict(getattr(guard.create_fn, "keywords", {}))
        if getattr(guard.create_fn, "args", ()) or not (guard.name or kind in _GLOBAL_GUARDS):
            raise UndescribableError(f"it has the guard {kind}")
        keywords.pop("value", None)  # the tensor itself
        guards.append((kind, guard.originating_source, keywords))
        shape_guards += (guard.code_list or []) if kind == "SHAPE_ENV" else []
    if not any(kind == "SHAPE_ENV" for kind, _, _ in guards):  # every frame has one
        raise UndescribableError("Dynamo has discarded its guards")
    if output.aotautograd_guards or output.functorch_layers or output.dual_level >= 0:
        raise UndescribableError("its inputs share memory, or it runs under a transform")
    if not all(isinstance(result, bool | int | str | None) for *_, result in reads):
        raise UndescribableError("it holds the result of a function that it did not trace")

    names = dict(output.import_sources) | {(builtins_name := output.name_of_builtins_dict_key_in_fglobals): _BUILTINS}
    for name in output.installed_globals - {builtins_name}:
        held = output.global_scope[name]
        if not isinstance(held, types.ModuleType) and not name.startswith("__compiled_fn"):
            raise UndescribableError(f"its code refers to {name}")
        names[name] = held.__name__ if isinstance(held, types.ModuleType) else _GRAPH
    layouts = {
        source: {name: list(map(_static, layout[name])) for name in ("size", "stride")}
        for source, layout in output.input_source_to_sizes_strides.items()
    }
    ordered = sorted(output.guard_on_key_order, key=lambda source: source.name)
    return FrameRecord(
        guards,
        list(_describe(scope, guards, ordered)),
        ordered,
        layouts,
        shape_guards,
        list({repr(read): read for read in reads}.values()),
        {name: _hash_of(name) for name in {each.co_filename for each in output.traced_code}},
        marshal.dumps(code.replace(co_consts=())),
        tuple(_Code(marshal.dumps(each)) if isinstance(each, types.CodeType) else each for each in code.co_consts),
        names,
        builtins_name,
    )


def _static(size: Any) -> int | None:
    return size if type(size) is int else size.node.maybe_as_int()


@dataclass(frozen=True)
class _Code:
    marshalled: bytes


def calls_only_torch(gm: torch.fx.GraphModule) -> bool:
    """Returns whether no call in a Dynamo graph has code that a later trace runs, and that no guard sees."""
    graphs = (module.graph for module in gm.modules() if isinstance(module, torch.fx.GraphModule))
    targets = {node.target for graph in graphs for node in graph.nodes if node.op == "call_function"}
    is_aten = all(getattr(target, "namespace", "aten") in ("aten", "prims", "higher_order") for target in targets)
    modules = (getattr(target, "__module__", None) or "torch" for target in targets)
    is_torchs = all(name.partition(".")[0] in _TORCHS_MODULES for name in modules)
    packets = (getattr(target, "_qualified_op_name", "aten::") for target in targets)
    if user_kernels.LAUNCH in targets or any(map(subclasses.is_wrapper, subclasses.example_values(gm))):
        return False
    return is_aten and is_torchs and all(name.startswith("aten::") for name in packets)


def _describe(scope: sources.Scope, guards: Iterable[Any], ordered: Iterable[Any]) -> Iterator[str]:
    describer = Describer(scope)
    yield from (describer.guard(*guard) for guard in guards if guard[1].name)
    yield from (describer.guard("DICT_KEYS_MATCH", source, {}) for source in ordered)


def _hash_of(file: str) -> str:
    try:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    except OSError:  # such as a notebook's cell, whose functions are still described by their code
        return ""


def guards_for(stored: FrameRecord, frame: Any) -> Any:
    """Returns the record's guards, built on this frame's objects. Raises `UndescribableError` if anything differs."""
    if changed := next((name for name, digest in stored.files.items() if _hash_of(name) != digest), None):
        raise UndescribableError(f"{changed} has changed")
    local_scope = dict(frame.f_locals)
    global_scope = frame.f_globals | {name: _global(held) for name, held in stored.names.items() if held != _GRAPH}
    described = _describe(sources.Scope(local_scope, global_scope), stored.guards, stored.ordered)
    for found, expected in zip(described, stored.descriptions, strict=True):
        if found != expected:
            raise UndescribableError(f"it has {found} in place of {expected}")
    for function, args, kwargs, result in stored.reads:
        if function(*args, **kwargs) != result:
            raise UndescribableError(f"{function.__qualname__}{args} has another result")

    guards = _GuardsSet()
    for kind, source, keywords in stored.guards:
        create = getattr(_GuardBuilder, kind)
        guards.inner.add(_Guard(source, functools.partial(create, **keywords) if keywords else create))
    state = _State(
        *(local_scope, global_scope, [], set(stored.ordered), stored.layouts, -1, [], None, _GlobalState(), guards, []),
        skip_guards_check=True,
        name_of_builtins_dict_key_in_fglobals=stored.builtins_name,
    )
    shapes = _ShapeCode(_ShapeLines(stored.shape_guards), _ShapeLines(stored.shape_guards), None, True, [])
    manager = _Manager(frame.f_code, _Output(state), shape_code_parts=shapes).guard_manager
    if not manager.check(local_scope):
        raise UndescribableError("a guard fails")
    return manager


def verdict_for(stored: FrameRecord, frame: Any, guards: Any, graph: Callable[..., Any]) -> Any:
    """Returns what Dynamo would have returned for this frame, had it compiled its one graph to `graph`."""
    code, scope, own = marshal.loads(stored.code), frame.f_globals, f"__fxfuse_{uuid.uuid4().hex}"
    added = {name: f"{own}_{number}" for number, name in enumerate(stored.names) if name in code.co_names}
    constants = tuple(marshal.loads(each.marshalled) if type(each) is _Code else each for each in stored.constants)
    code = code.replace(co_consts=constants, co_names=tuple(added.get(name, name) for name in code.co_names))
    for name, new in added.items():
        scope[new] = torch.compiler.disable(graph) if stored.names[name] == _GRAPH else _global(stored.names[name])
        weakref.finalize(code, scope.pop, new, None).atexit = False
    _originals[code] = frame.f_code
    _input_codes.add(frame.f_code)  # which `torch.compiler.reset` clears
    _output_codes.add(code)
    return _verdict_for(_Guarded(code, guards, _CompileId(frame_id=0, frame_compile_id=0), "fxfuse's stored graph"))


def _global(held: str) -> Any:
    return vars(builtins) if held == _BUILTINS else importlib.import_module(held)


def inductor_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())
