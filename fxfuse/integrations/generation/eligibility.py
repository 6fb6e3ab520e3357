"""Finds the reasons why a call of `generate` cannot use a static cache without a visible change in behaviour."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin

from fxfuse import private
from fxfuse.integrations.generation.request import Declined, Request, decoder_part
from fxfuse.integrations.generation.states import static_kind
from fxfuse.integrations.parts import is_custom, is_ours, is_stock

_SETTINGS = ("cache_implementation", "compile_config", "output_attentions", "output_hidden_states")
# How many keys a sparse attention keeps. Many of their scores are equal, and `topk` breaks ties by the cache's length.
_KEPT_KEYS = ("keep_window_size", "index_topk", "indexer_budget")
# The fast loop reimplements these methods of `GenerationMixin`, so a model must not override them.
_STEPS = ("_sample", "_prefill", "_update_model_kwargs_for_generation")
# These do not declare that they support a static cache, but take their masks and positions from it as the others do.
# A trial cannot tell that: GPT-Neo, for one, is right on a static cache only while that is shorter than its window.
_ALSO_STATIC = {
    *("aria_text", "bert", "bert-generation", "camembert", "ctrl", "data2vec-text", "electra", "ergo", "ernie"),
    *("jetmoe", "megatron-bert", "mvp", "plbart", "rembert", "roberta", "roberta-prelayernorm", "roc_bert"),
    *("big_bird", "doge", "trocr", "xlm-roberta", "xlm-roberta-xl", "zaya"),
}


def check(model: Any, request: Request) -> None:
    """Raises `Declined` with the first reason. Each check relies on those before it."""
    obstacles = (_in_call(request), _in_cache(request), _in_model(model, request))
    if reason := next(itertools.chain(*obstacles), None):
        raise Declined(reason)


def has_own(model: Any, name: str) -> bool:
    """Returns whether the model or its class overrides, or adds to, the methods of `GenerationMixin`."""
    return name in vars(model) or getattr(type(model), name, None) is not getattr(GenerationMixin, name, None)


def _in_call(request: Request) -> Iterator[str]:
    yield from (f"{name} is set" for name in _SETTINGS if getattr(request.config, name, None))
    if request.synced_gpus:
        yield "synced_gpus is set"
    if request.max_length is None:
        yield "the length has no plain limit"


def _in_cache(request: Request) -> Iterator[str]:
    if request.stock_cache is None or not request.model_kwargs.get("use_cache"):
        yield "the call has no cache"
    cache = decoder_part(request.stock_cache)
    for part in (cache, getattr(request.stock_cache, "cross_attention_cache", cache)):
        if type(part) is not DynamicCache or part.offloading:
            yield f"the cache is a {type(part).__name__}, not a plain DynamicCache"
        yield from (f"the cache has a {type(each).__name__}" for each in part.layers if not static_kind(each))
    if request.has_callers_cache and request.has_callers_rules:
        yield "your own processor or criterion could read your cache, which is filled only at the end"


def _in_model(model: Any, request: Request) -> Iterator[str]:
    if getattr(model.config, "add_cross_attention", False) and not model.config.is_encoder_decoder:
        yield "the model reads an encoder that is not its own"
    # A step runs only the decoder, so an image tower's lack of support does not matter.
    if not any(map(_supports_static_cache, (model, model.get_decoder()))):
        yield "the model does not declare that it supports a static cache"
    config = model.config.get_text_config(decoder=True)
    for attention in (model.config._attn_implementation, config._attn_implementation):
        if attention not in ("sdpa", "eager"):
            yield f"the attention is {attention}"
    embedded = getattr(request.model_kwargs.get("inputs_embeds"), "shape", (0, 0))[1]
    for name in _KEPT_KEYS:
        if (request.max_length or 0) + embedded > (getattr(config, name, None) or math.inf):
            yield f"the sequence may outgrow {name}"
    is_wrapped = _own_forward(model) is not None or type(model).__call__ is not torch.nn.Module.__call__
    if is_wrapped or not is_stock(type(model).forward):
        yield "forward is not transformers' own"
    yield from (f"the model has its own {name}" for name in _STEPS if has_own(model, name))
    if not is_stock(getattr(model.prepare_inputs_for_generation, "__func__", None)):
        yield "prepare_inputs_for_generation is not transformers' own"
    modules = list(model.modules())
    if not all(is_stock(hook) or is_ours(hook) for hook in private.forward_hooks(modules)):
        yield "a forward hook could see the cache"
    for module in modules:
        attributes = vars(module)
        if attributes["training"]:
            yield "the model is in training mode"
        if module is not model and (_own_forward(module) or (is_custom(module) and not is_ours(type(module).forward))):
            yield f"a {type(module).__name__} has its own forward, which could see the cache or count the steps"
        # A dynamic rotary embedding remembers the longest position, and the fast loop makes extra calls.
        if "dynamic" in str(attributes.get("rope_type", "")):
            yield "the rotary embedding is dynamic"
    if any(parameter.device != request.input_ids.device for parameter in model.parameters()):
        yield "the model is not wholly on the device of input_ids"


def _supports_static_cache(model: Any) -> bool:
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    return getattr(model, "_can_compile_fullgraph", False) or model_type in _ALSO_STATIC


def _own_forward(module: torch.nn.Module) -> Any:
    """Returns the `forward` that someone other than fxfuse has set on the instance, or None."""
    forward = vars(module).get("forward")
    while is_ours(type(forward)):
        forward = getattr(forward, "replaced", None)
    return forward
