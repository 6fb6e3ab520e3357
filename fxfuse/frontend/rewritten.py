"""`rewrite`, and the pickles of its result, which hold the original graph and rewrite it again on loading."""

from __future__ import annotations

import contextlib
import copy
import pickle
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fxfuse import private
from fxfuse.compat import picklable
from fxfuse.frontend import abilities
from fxfuse.frontend.compile_log import CompileLog
from fxfuse.frontend.compiler import check_precision
from fxfuse.ir.recipe import FP8Recipe
from fxfuse.options import Options
from fxfuse.passes.capture import rewrite_graph
from fxfuse.private import dynamo, graph_pickles, subclasses
from fxfuse.reports.remarks import UnfusedWarning
from fxfuse.reports.text import summary

_ORIGIN = "_fxfuse_origin"


def rewrite(gm: GraphModule, inputs: Sequence[Any], options: Options, asked: Options) -> GraphModule:
    """`inputs` has one example for each placeholder, and `options` are as much of `asked` as this torch can do."""
    check_precision(options, [*inputs, *gm.parameters()], has_model=False)
    log = CompileLog()
    fused, outcome = rewrite_graph(gm, inputs, options, log.weights, guarded=False)
    log.note(outcome.remarks)
    if fused is not gm:
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
        chosen = {name: own for name, own in vars(asked).items() if own != getattr(Options, name)}
        examples = private.tree_map(_Example.of, list(inputs))
        _adopt(fused, _Origin(gm, examples, chosen, autocast, fused.code, frozenset(vars(fused))))
    return fused


@picklable
@dataclass(frozen=True)
class _Example:
    """An example tensor without its values. `like` is empty, and `map_location` moves it with the weights."""

    like: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_parameter: bool
    requires_grad: bool

    @staticmethod
    def of(value: Any) -> Any:
        if not isinstance(value, Tensor) or subclasses.is_wrapper(value):  # only its own library can make a wrapper
            return private.hint(value)
        shape, strides = (tuple(map(private.hint, each)) for each in (value.shape, value.stride()))
        with private.unrecorded():
            like = torch.empty(0, dtype=value.dtype, device=value.device)
        is_parameter = isinstance(value, torch.nn.Parameter)
        return _Example(like, shape, strides, private.hint(value.storage_offset()), is_parameter, value.requires_grad)

    @staticmethod
    def made(value: Any) -> Any:
        if not isinstance(value, _Example):
            return value
        last = sum((size - 1) * stride for size, stride in zip(value.shape, value.strides, strict=True))
        memory = value.like.new_empty(value.offset + max(last, 0) + 1)
        tensor = memory.as_strided(value.shape, value.strides, value.offset).detach()
        return torch.nn.Parameter(tensor, value.requires_grad) if value.is_parameter else tensor


@dataclass(frozen=True)
class _Origin:
    """What a module was rewritten from, and its `code` and `attributes` at that time."""

    gm: GraphModule
    examples: list[Any]
    options: dict[str, Any]
    autocast: dict[str, torch.dtype]
    code: str
    attributes: frozenset[str]


def _adopt(fused: GraphModule, origin: _Origin) -> None:
    # Each GraphModule has a class of its own. torch's caches call `__reduce__` for the source, so that stays as it is.
    own_class: Any = type(fused)
    own_class.__reduce_ex__, own_class.__deepcopy__ = _reduce, _deep_copy
    setattr(own_class, _ORIGIN, origin)


def _own_state(fused: GraphModule, origin: _Origin) -> dict[str, Any]:
    """Returns the hooks and attributes that the user has given the module."""
    hooks = {name for name in vars(torch.nn.Module()) if "hook" in name and getattr(fused, name)}
    state = torch.nn.Module.__getstate__(fused)
    return {name: own for name, own in state.items() if name in hooks or name not in origin.attributes}


def _reduce(fused: GraphModule, protocol: int) -> tuple[Any, ...]:
    origin: _Origin = getattr(fused, _ORIGIN)
    if fused.code != origin.code:
        raise pickle.PicklingError(
            "this graph was edited after fxfuse.rewrite, and its pickle would lose the edit; edit the original graph "
            "and rewrite that, or save this one with torch.export"
        )
    if isinstance(recipe := origin.options.get("precision"), FP8Recipe) and recipe.scaling == "delayed":
        warnings.warn("the pickle of a rewritten graph holds no amax histories, so they will start again", stacklevel=1)
    state = graph_pickles.as_state(origin.gm, private.tree_map(_Example.made, origin.examples))
    arguments = state, origin.examples, origin.options, origin.autocast
    return _load_rewritten, arguments, _own_state(fused, origin) | {"training": fused.training}


@picklable
def _load_rewritten(
    state: dict[str, Any], examples: list[Any], options: dict[str, Any], autocast: dict[str, torch.dtype]
) -> GraphModule:
    if not graph_pickles.is_whole(state):
        raise pickle.UnpicklingError("this saved fxfuse graph is damaged: its nodes do not match their checksum")
    try:
        Options.parse(options)
    except (TypeError, ValueError) as error:
        raise pickle.UnpicklingError(f"a newer fxfuse wrote this pickle, or it is damaged: {error}") from error
    return _again(graph_pickles.from_state(state), examples, options, autocast)


def _again(
    gm: GraphModule, examples: list[Any], given: dict[str, Any], autocast: dict[str, torch.dtype]
) -> GraphModule:
    """Rewrites `gm` in the modes of its first rewrite. If that fails, the caller must still get the weights."""
    if (options := abilities.usable(asked := Options.parse(given))[0]) is None:
        return gm
    with contextlib.ExitStack() as modes:
        modes.enter_context(torch.inference_mode(False))
        for kind in ("cpu", "cuda"):
            if kind in autocast or torch.is_autocast_enabled(kind):
                modes.enter_context(torch.autocast(kind, autocast.get(kind), enabled=kind in autocast))
        try:
            fused, reason = rewrite(gm, private.tree_map(_Example.made, examples), options, asked), "nothing fuses"
        except Exception as error:
            fused, reason = gm, summary(error)
    if fused is gm:
        warnings.warn(f"fxfuse could not fuse this graph again ({reason})", UnfusedWarning, stacklevel=1)
    return fused


def _deep_copy(fused: GraphModule, memo: dict[int, Any]) -> GraphModule:
    origin: _Origin = getattr(fused, _ORIGIN)
    if dynamo.is_from_dynamo(origin.gm) or fused.code != origin.code:  # Dynamo's graphs have no weights and no guard
        _adopt(copied := GraphModule.__deepcopy__(fused, memo), origin)
        return copied
    original = copy.deepcopy(origin.gm, memo)
    memo[id(fused)] = copied = _again(original, origin.examples, origin.options, origin.autocast)
    vars(copied).update(copy.deepcopy(_own_state(fused, origin), memo), training=fused.training)
    return copied
