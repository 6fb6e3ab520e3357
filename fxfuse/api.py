"""The public functions."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule
from torch.nn.parallel import DistributedDataParallel

from fxfuse import private
from fxfuse.checkpoints import loading, saving
from fxfuse.frontend import abilities, rewritten
from fxfuse.frontend.analysis import analyse
from fxfuse.frontend.compiler import check_precision
from fxfuse.frontend.optimized import Optimization, attach, detach, is_bypassed, optimization_of, unfused
from fxfuse.integrations import generation, parts, substitutes
from fxfuse.integrations.freeing import weights_to_free
from fxfuse.integrations.quantised import linears as quantised_linears
from fxfuse.ir.recipe import FP8Recipe
from fxfuse.options import Options
from fxfuse.passes.precision import excluded_by
from fxfuse.private import dynamo, tracing
from fxfuse.reports.remarks import Remark
from fxfuse.reports.report import Report
from fxfuse.sharding import apply, state
from fxfuse.weights import freeing, scaling
from fxfuse.weights.packing import unpack
from fxfuse.weights.quantised import FORMATS

Model = TypeVar("Model", bound=torch.nn.Module)
_BYPASSED = "its forward has been replaced since optimize, and no longer runs fused; call fxfuse.optimize again"


def optimize(model: Model, **options: Any) -> Model:
    """Makes `model` run fused, in place, and returns it. It compiles on its first call.

    Options: `kernels` ("auto", "triton" or "torch"), `compiler` ("inductor" or "eager"), `cuda_graphs`, `tune`,
    `precision` ("int8", "int4", "fp8" or an `FP8Recipe`), `exclude` (module globs), `keep_weights`, `pack_weights`,
    `disable` (rule names) and `strict`. A second call replaces the options of the first.
    """
    _check_model(model)
    optimization = Optimization(Options.parse(options))
    if not optimization.can_run:
        return model
    parsed = optimization.options
    check_precision(parsed, model.parameters(), has_model=True)
    quantised_linears.check(model)
    matched = {
        glob for name, _ in model.named_parameters(remove_duplicate=False) for glob in excluded_by(parsed.exclude, name)
    }
    for glob in (glob for glob in parsed.exclude if glob not in matched):
        warnings.warn(f"exclude={glob!r} names no module with weights, so it excludes nothing", stacklevel=2)
    quant_dtype = None if parsed.keep_weights else FORMATS[str(parsed.precision)]
    freeing.unfree(model, unless=quant_dtype)
    entries = {module: ["forward"] for module in (*_outermost(model), *filter(optimization_of, model.modules()))}
    entries |= parts.called_directly(model)
    entries |= {module: [] for module in entries if isinstance(module, DistributedDataParallel)}
    _detach_all(model, keeps_packed=parsed.pack_weights and quant_dtype is None)
    substitutes.install(model, parsed)
    for module, methods in entries.items():
        attach(module, optimization, methods)
        generation.install(module)
    if quant_dtype is not None:
        optimization.freeable = freeing.freeable(model)
        if not any(parameter.is_meta for parameter in model.parameters()):  # `load` quantises those as they arrive
            freeing.free(model, weights_to_free(model), quant_dtype)
    return model


def restore(model: Model) -> Model:
    """Undoes `optimize`, on the submodules too, and returns the model. One that is not optimised stays as it is.

    Weights that `keep_weights=False` has freed come back with their quantised values, and a warning.
    """
    _check_model(model)
    freeing.unfree(model)
    _detach_all(model, keeps_packed=False)
    return model


def is_optimized(model: torch.nn.Module) -> bool:
    """Returns whether `model` is optimised, and its `forward` has not since been replaced by one that bypasses ours."""
    _check_module(model)
    return optimization_of(model) is not None and not any(map(is_bypassed, _outermost(model)))


def report(model: torch.nn.Module) -> Report:
    """Returns a report of what has been compiled for an optimised model so far."""
    _check_module(model)
    if abilities.why_not(abilities.FUSING):
        return Report(abilities.usable(Options())[1])
    if (optimization := optimization_of(model)) is None and not any(map(state.shard_of, model.modules())):
        raise ValueError("the model is not optimised; call fxfuse.optimize(model) first, or use fxfuse.explain")
    found = optimization.log_of(model).report() if optimization else Report()
    bypassed = [Remark("declined", "graph", path, "", _BYPASSED) for path, m in model.named_modules() if is_bypassed(m)]
    return _with_remarks_on(replace(found, remarks=[*found.remarks, *bypassed], _is_running=True), model)


def explain(
    model: torch.nn.Module, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Report:
    """Reports what `optimize` would fuse in `model(*args, **kwargs)` at inference. Runs no kernel and needs no GPU."""
    _check_model(model)
    parsed, remarks = abilities.usable(Options.parse(options, to_run=False), to_run=False)
    if parsed is None:
        return Report(remarks)
    quantised_linears.check(model)
    with unfused(), substitutes.installed(model, parsed):
        found = analyse(model, _inputs("args", args), _keywords(kwargs), parsed)
    return _with_remarks_on(found.report(), model)


def rewrite(gm: GraphModule, example_inputs: Sequence[Any], **options: Any) -> GraphModule:
    """Fuses a graph from Dynamo, `torch.export` or `symbolic_trace`, and returns it without compiling it.

    `gm` is not changed, and the result reads its weights. If nothing fuses, the result is `gm` itself.
    """
    if not isinstance(gm, GraphModule):
        remedy = "; pass its .module()" if isinstance(gm, torch.export.ExportedProgram) else ""
        raise TypeError(f"expected a torch.fx.GraphModule, not {type(gm).__name__}{remedy}")
    asked, inputs = Options.parse(options), list(_inputs("example_inputs", example_inputs))
    parsed = abilities.usable(asked)[0]
    if parsed is None:
        return gm
    placeholders = gm.graph.find_nodes(op="placeholder")
    if tracing.flattens_inputs(gm):
        inputs = private.tree_leaves(inputs)
    inputs += [node.args[0] for node in placeholders[len(inputs) :] if node.args]
    if len(inputs) != len(placeholders):
        names = ", ".join(str(node.target) for node in placeholders)
        raise ValueError(f"the graph takes {len(placeholders)} inputs ({names}), but {len(inputs)} were given")
    return rewritten.rewrite(gm, inputs, parsed, asked)


def scaling_state(model: torch.nn.Module) -> dict[str, Any]:
    """Returns a copy of the amax histories of a model optimised with an `FP8Recipe`. `torch.save` can write it."""
    return scaling.as_state(*_histories_and_shapes(model))


def load_scaling_state(model: torch.nn.Module, state: Mapping[str, Any]) -> None:
    """Replaces the model's amax histories with those from `scaling_state`, so that training resumes exactly."""
    histories, shapes = _histories_and_shapes(model)
    scaling.load_state(histories, state, shapes)


def shard(model: Model, mesh: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Model:
    """Splits the attentions and MLPs of `model` among the ranks of a 1-D `DeviceMesh`, in place, and returns it.

    Every rank calls it. The plan comes from a trace of `model(*args, **kwargs)`; a transformers model needs no inputs.
    """
    _check_model(model)
    abilities.require(abilities.FUSING, abilities.SHARDING)
    apply.shard(model, mesh, _inputs("args", args), _keywords(kwargs))
    return model


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Fills `model` from a safetensors file, a folder or a Hub id, and returns it. It may be on the meta device.

    Every rank of a sharded model calls it, and reads its own parts.
    """
    _check_model(model)
    loading.load(model, path)
    return model


def save(model: torch.nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes `model` to the folder `path` as an ordinary checkpoint. Every rank of a sharded model calls it."""
    _check_model(model)
    saving.save(model, path)


def _histories_and_shapes(model: torch.nn.Module) -> tuple[scaling.Histories, scaling.Shapes]:
    """Returns the amax histories and the unsharded parameter shapes, by name in the outermost optimised model."""
    _check_module(model)
    optimization = optimization_of(model)
    if optimization is None or not isinstance(recipe := optimization.options.precision, FP8Recipe):
        raise ValueError("the model has no scaling state; call fxfuse.optimize(model, precision=FP8Recipe()) first")
    weights = optimization.log_of(model).weights
    root = model if weights.model is None else weights.model
    shapes = {name: (state.split_of(root, name) or parameter).shape for name, parameter in root.named_parameters()}
    return weights.histories_for(recipe), shapes


def _with_remarks_on(found: Report, model: torch.nn.Module) -> Report:
    layouts = quantised_linears.remarks_on(model)
    explained = {(each.rule, each.module) for each in layouts}  # these say more than the graph's remark on the call
    remarks = [each for each in found.remarks if (each.rule, each.module) not in explained]
    return replace(found, remarks=[*remarks, *state.remarks_on(model), *layouts])


def _keywords(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"kwargs must be a mapping of the model's keyword inputs, not {type(given).__name__}")
    return dict(given or {})


def _outermost(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yields `model`, and looks inside DDP and containers such as `ModuleList`, whose children are what runs."""
    yield model
    if type(model).forward is torch.nn.Module.forward or isinstance(model, DistributedDataParallel):
        for child in model.children():
            yield from _outermost(child)


def _detach_all(model: torch.nn.Module, *, keeps_packed: bool) -> None:
    optimized = {module: found for module in model.modules() if (found := optimization_of(module))}
    for module, optimization in optimized.items():  # unpack first, because it may run out of memory
        if optimization.options.pack_weights and not keeps_packed:
            unpack(module)
    for module in optimized:
        detach(module)
    substitutes.remove(model)


def _check_module(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        what = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"expected an instance of torch.nn.Module, not {what}")


def _check_model(model: torch.nn.Module) -> None:
    _check_module(model)
    if isinstance(model, torch.jit.ScriptModule) or dynamo.is_compiled_wrapper(model):
        raise TypeError("expected a plain torch.nn.Module; pass the model as it was before torch.compile or torch.jit")


def _inputs(name: str, given: Any) -> tuple[Any, ...]:
    if isinstance(given, torch.Tensor):
        return (given,)
    if not isinstance(given, tuple | list):
        raise TypeError(f"{name} must be a tuple or list of the positional inputs, not {type(given).__name__}")
    return tuple(given)
