"""Tries a step of the uncompiled model on a static cache, before a call relies on one."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, StaticLayer

from fxfuse.frontend.optimized import unfused
from fxfuse.integrations.generation.arguments import Arguments
from fxfuse.integrations.generation.caches import Example, ReusableCache, shallow_copy
from fxfuse.integrations.generation.request import Declined, cached_tokens, decoder_part
from fxfuse.integrations.generation.states import static_kind
from fxfuse.integrations.quantised.tracing import as_traced
from fxfuse.private.distributed import skip_collectives
from fxfuse.reports.text import summary

# The two caches give the same maths in another order. A wrong mask or position is far beyond these relative errors.
_TOLERANCE, _HALF_TOLERANCE = 1e-2, 1e-1
_DECOY = 100.0  # a value that shows in the logits if its slot is read, and that fp16 can hold with room to spare


def first_token(prompt: Arguments) -> Arguments:
    """Returns the arguments for one token on an empty cache, to try in place of a `plain_prompt`."""
    cache, token = copy.copy(prompt.cache), prompt.positions.new_zeros((1, 1), dtype=torch.long)
    cache.layers = [DynamicLayer() if isinstance(layer, DynamicLayer) else layer for layer in cache.layers]
    return prompt.replace(tokens=token, positions=token, mask=None, inputs_embeds=None, cache=cache)


def try_step(model: Any, step: Arguments, windows: dict[int, int]) -> list[Example]:
    """Returns what the step stores in each layer, or raises `Declined` if a static cache would change its logits.

    `windows` has the size of each layer's sliding window, by its index, where the call may outgrow it.
    """
    with unfused(), as_traced(), skip_collectives():  # the other ranks may not make this call
        expected, examples = _on_dynamic_cache(model, step)
        # Masks and positions follow the counter of the first layer that can hold keys.
        if next((each.stored for each in examples if issubclass(each.kind, StaticLayer)), None) is None:
            raise Declined("the model does not put keys and values into its cache")
        filled, count = cached_tokens(step.cache), step.tokens.shape[1]
        kv_cache = ReusableCache(examples)
        kv_cache.start(len(step.tokens), filled + count + 1, limit=0)
        static = step.on_static_cache(kv_cache.load(step.cache), kv_cache.length, filled + count)
        for layer in kv_cache.layers.values():
            layer.values[:, :, filled + count :] = _DECOY
        is_half = any(tensor.itemsize < 4 for example in examples for tensor in example.stored or ())
        agrees = _agree(_logits(model, static), expected, _HALF_TOLERANCE if is_half else _TOLERANCE)
        if not agrees or any(layer.cumulative_length != filled + count for layer in kv_cache.layers.values()):
            raise Declined("a trial step gives other logits on a static cache")
        if windows and not _hides_old_slots(model, static, kv_cache, windows):
            raise Declined("the cache has a sliding window that the model's mask does not have")
    return examples


def _on_dynamic_cache(model: Any, step: Arguments) -> tuple[Tensor, list[Example]]:
    # No config field gives the shapes for all models, and a cache that allocates itself costs one more compilation.
    def update(keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if keys is not None or values is not None:
            if layer_idx in stored or any(type(each) is not Tensor or each.dim() != 4 for each in (keys, values)):
                raise Declined("the model does not put plain keys and values into each layer of its cache")
            stored[layer_idx] = keys[:1, :, :0].clone(), values[:1, :, :0].clone()
        return type(own).update(own, keys, values, layer_idx, *args, **kwargs)

    stored: dict[int, tuple[Tensor, Tensor]] = {}
    own = decoder_part(cache := shallow_copy(step.cache))
    own.update = update
    try:
        logits = _logits(model, step.replace(cache=cache, return_dict=True))
    finally:
        del own.update  # a cycle would keep the step's keys and values until a collection
    return logits, [Example(static_kind(layer), stored.get(index)) for index, layer in enumerate(own.layers)]


def _hides_old_slots(model: Any, step: Arguments, kv_cache: ReusableCache, windows: dict[int, int]) -> bool:
    """Returns whether the logits ignore the slots that a dynamic cache would have dropped."""
    filled, count = max(windows.values()), step.tokens.shape[1]
    logits = []
    for value in (0.0, _DECOY):
        kv_cache.start(kv_cache.batch, filled + count, limit=0)
        kv_cache.rewind(-filled)
        for index in windows.keys() & kv_cache.layers:
            kv_cache.layers[index].values[:, :, : filled - windows[index] + 1] = value
        logits.append(
            _logits(model, step.replace(mask=None).on_static_cache(step.cache, kv_cache.length, filled + count))
        )
    return _agree(logits[1], logits[0], tolerance=0.0)


def _logits(model: Any, step: Arguments) -> Tensor:
    try:
        return type(model).forward(model, **step.values).logits
    except (Declined, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the stock loop may well work, or else raises the error that the caller should see
        raise Declined(f"a trial step raised {summary(error)}") from None


def _agree(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    counts = expected.abs() < 1e4  # some models ban a token with the lowest float
    error, size = (torch.where(counts, each, 0).float().norm().item() for each in (actual - expected, expected))
    return error <= tolerance * size
