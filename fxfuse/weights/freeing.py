"""`keep_weights=False`: puts quantised weights in the place of a model's own, and takes them out again."""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fxfuse import private
from fxfuse.compat import picklable
from fxfuse.private.storages import with_aliases
from fxfuse.weights.quantised import Quantised, is_freed, quantise, stored_as

_LOST = "keep_weights=False freed the original weights, so {} gives back their quantised values, in the original dtype"


def freeable(model: Module) -> set[str]:
    """Returns the names of the weights that may be freed: not tied ones, nor trained ones in a partly frozen model."""
    named = dict(model.named_parameters(remove_duplicate=False))
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    partly_frozen = not all(p.requires_grad for p in named.values() if p.is_floating_point())
    named = {name: p for name, p in named.items() if type(p) is Parameter or is_freed(p)}  # a subclass keeps its class
    return {name for name, p in named.items() if owners[id(p)] == 1 and not (partly_frozen and p.requires_grad)}


def free(model: Module, axes: Mapping[str, int], quant_dtype: torch.dtype) -> None:
    """Replaces weights with quantised ones, one at a time. `axes` maps each name to its axis of output channels."""
    axes = {name: axis for name, axis in axes.items() if not is_freed(model.get_parameter(name))}
    aliased = with_aliases(model.parameters())
    if shared := next((name for name in axes if id(model.get_parameter(name)) in aliased), None):
        warnings.warn(
            f"keep_weights=False replaces {shared}, whose memory another tensor shares, such as one in a kept "
            "state_dict; that memory is not freed, and a write to that tensor no longer reaches the model",
            stacklevel=3,
        )
    for name, axis in axes.items():
        put_quantised(model, name, model.get_parameter(name), axis, quant_dtype)


def put_quantised(model: Module, name: str, weight: Tensor, axis: int, quant_dtype: torch.dtype) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    with torch.inference_mode(False):
        freed = Quantised(*quantise(weight, quant_dtype, axis), axis, weight.dtype)
        module.register_parameter(attribute, Parameter(freed, requires_grad=False))
    if _save_dequantised not in (hooks := private.state_dict_hooks(module)).values():
        hooks[torch.utils.hooks.RemovableHandle(hooks).id] = _save_dequantised
    vars(module)[private.CONVERSION] = functools.partial(_convert, module)


def unfree(model: Module, unless: torch.dtype | None = None) -> None:
    """Dequantises the freed weights, `unless` all have that dtype. They need gradients if all the others do."""
    freed = [p for p in model.parameters() if isinstance(p, Quantised)]
    if all(unless and p.codes.dtype == stored_as(unless, p.dim()) for p in freed):
        return
    needs_gradients = all(p.requires_grad for p in model.parameters() if not isinstance(p, Quantised))
    warnings.warn(_LOST.format("restoring them"), stacklevel=3)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if isinstance(parameter, Quantised):
                with torch.inference_mode(False):
                    module.register_parameter(name, Parameter(parameter.dequantised(), needs_gradients))
        hooks = private.state_dict_hooks(module)
        for key in [key for key, hook in hooks.items() if hook is _save_dequantised]:
            del hooks[key], vars(module)[private.CONVERSION]


@picklable
def _convert(module: Module, *args: Any, **kwargs: Any) -> Any:
    """Overrides `_apply` to re-wrap freed weights first, as `.to()` cannot swap a tensor that Dynamo refers to."""
    for name in [name for name, parameter in module.named_parameters(recurse=False) if is_freed(parameter)]:
        module.register_parameter(name, Parameter(module.get_parameter(name), requires_grad=False))
    return getattr(type(module), private.CONVERSION)(module, *args, **kwargs)


@picklable
def _save_dequantised(module: Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A `state_dict` hook that dequantises freed weights. They go to the CPU, since the GPU may have no room."""
    for name, parameter in module.named_parameters(recurse=False):
        if isinstance(parameter, Quantised):
            warnings.warn(_LOST.format("saving"), stacklevel=1)
            state[prefix + name] = parameter.dequantised().to("meta" if parameter.is_meta else "cpu")
