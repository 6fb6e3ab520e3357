"""Finds the reasons why a call of `generate` cannot use the fast loop without a visible change in behaviour.

Take only the first reason, from the call and then from the model: each check relies on those before it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from fxfuse import private
from fxfuse.integrations.generation.request import Request
from fxfuse.integrations.parts import is_custom, is_stock

_SETTINGS = (
    *("cache_implementation", "prefill_chunk_size", "compile_config", "is_assistant"),
    *("return_dict_in_generate", "output_attentions", "output_hidden_states"),
)
_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep"}
# The fast loop reimplements these methods of `GenerationMixin`, so a model must not override them.
_STEPS = ("_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def obstacles_in_call(model: Any, request: Request) -> Iterator[str]:
    yield from (f"{name} is set" for name in _SETTINGS if getattr(request.config, name, None))
    if request.synced_gpus:
        yield "synced_gpus is set"
    if request.stock_cache is None or getattr(request.stock_cache, "_is_user_defined", False):
        yield "the cache is the caller's, or there is none"
    if request.max_length is None:
        yield "the length has no plain limit"
    yield from (f"{name} is passed" for name in request.model_kwargs.keys() - _INPUTS)
    batch, length = request.input_ids.shape
    for name in ("attention_mask", "position_ids"):
        tensor = request.model_kwargs.get(name, request.input_ids)
        shapes = [(batch, length), *[(1, length)] * (name == "position_ids")]
        if tensor.shape not in shapes or tensor.device != request.input_ids.device or not tensor.numel():
            yield f"{name} does not match input_ids"
    mask = request.model_kwargs.get("attention_mask")
    # Under eager attention, a fully masked row is the mean over all cache slots, including the empty ones.
    if mask is not None and model.config._attn_implementation == "eager" and not mask.any(1).all():
        yield "a row is all padding"


def obstacles_in_model(model: Any, request: Request) -> Iterator[str]:
    if model.config.is_encoder_decoder or getattr(model.config, "add_cross_attention", False):
        yield "the model has an encoder"
    if type(request.stock_cache) is not DynamicCache or not request.stock_cache.layers:
        yield "the model has its own kind of cache"
    for layer in request.stock_cache.layers:
        never_slides = type(layer) is DynamicSlidingWindowLayer and request.max_length <= layer.sliding_window
        if type(layer) is not DynamicLayer and not never_slides:
            yield f"the cache has a {type(layer).__name__} that holds less than the whole sequence"
    if "position_ids" not in request.model_kwargs:
        yield "the model takes no position_ids"
    if not getattr(model, "_can_compile_fullgraph", False):
        yield "the model does not declare that it supports a static cache"
    if model.config._attn_implementation not in ("sdpa", "eager"):
        yield f"the attention is {model.config._attn_implementation}"
    is_wrapped = _own_forward(model) is not None or type(model).__call__ is not torch.nn.Module.__call__
    if is_wrapped or not is_stock(type(model).forward):
        yield "forward is not transformers' own"
    for name in _STEPS:
        if name in vars(model) or getattr(type(model), name) is not getattr(GenerationMixin, name):
            yield f"the model has its own {name}"
    if hasattr(model, "create_masks_for_generate"):
        yield "the model has its own create_masks_for_generate"
    modules = list(model.modules())
    if not all(is_stock(hook) or _is_ours(hook) for hook in private.forward_hooks(modules)):
        yield "a forward hook could see the cache"
    for module in modules:
        attributes = vars(module)
        if attributes["training"]:
            yield "the model is in training mode"
        if module is not model and (_own_forward(module) or (is_custom(module) and not _is_ours(type(module).forward))):
            yield f"a {type(module).__name__} has its own forward, which could see the cache or count the steps"
        # A dynamic rotary embedding remembers the longest position, and the fast loop makes extra calls.
        if "dynamic" in str(attributes.get("rope_type", "")):
            yield "the rotary embedding is dynamic"
    if any(parameter.device != request.input_ids.device for parameter in model.parameters()):
        yield "the model is not wholly on the device of input_ids"


def _own_forward(module: torch.nn.Module) -> Any:
    """Returns the `forward` that someone other than fxfuse has set on the instance, or None."""
    forward = vars(module).get("forward")
    while _is_ours(type(forward)):
        forward = getattr(forward, "replaced", None)
    return forward


def _is_ours(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("fxfuse.")
