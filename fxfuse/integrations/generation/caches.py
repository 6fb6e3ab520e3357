"""Static KV caches in bucketed lengths. Their memory is reused across calls, so that CUDA graphs stay valid."""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache
from transformers.cache_utils import StaticLayer

from fxfuse import private
from fxfuse.frontend.optimized import unfused
from fxfuse.integrations.generation.request import Request
from fxfuse.integrations.generation.token_graphs import TokenGraphs
from fxfuse.private.distributed import skip_collectives

# A cache grows by this many tokens at a time, however large max_length is.
HEADROOM = 1024
# A cache is reallocated when a call needs less than this share of its memory, unless it has only a few slots.
_SHRINK_BELOW, _FEW_SLOTS = 1 / 4, 4096


def bucket(length: int) -> int:
    """Rounds `length` up to a multiple of 16. From 512 on, the step grows but adds at most 1/32."""
    step = max(16, 1 << max(length.bit_length() - 6, 0))
    return -(-length // step) * step


class ReusableCache:
    """A `StaticCache` whose batch size and length change while its addresses stay, as long as the memory suffices.

    The length depends on the call alone, never on earlier ones, so that results repeat bitwise.
    """

    def __init__(self, config: Any, examples: Sequence[tuple[Tensor, Tensor]], signature: Hashable) -> None:
        self.signature, self.batch, self.length, self.reserved = signature, 0, 0, 0
        self.token_graphs = TokenGraphs()  # they write to this cache, so one call at a time has them too
        with torch.inference_mode(False):  # an inference tensor could not be reused outside that mode
            self.cache = _plain_cache(config, len(examples), length=0)
            for layer, (keys, values) in zip(self.cache.layers, examples, strict=True):
                layer.lazy_initialization(keys, values)

    def start(self, batch: int, filled: int, limit: int) -> None:
        """Empties the cache, for a prompt of `filled` tokens in a sequence of at most `limit`."""
        self._resize(batch, _length(filled, limit), keep=0)
        # Stale values are masked, but a stale NaN times a weight of zero would spread.
        private.zero_all([tensor for layer in self.cache.layers for tensor in (layer.keys, layer.values)])
        private.zero_all([layer.cumulative_length for layer in self.cache.layers])

    def grow(self, limit: int) -> None:
        """Lengthens a full cache, and keeps its contents."""
        self._resize(self.batch, _length(self.length, limit), keep=self.length)

    def _resize(self, batch: int, length: int, keep: int) -> None:
        if (batch, length) == (self.batch, self.length):
            return
        needed = batch * length
        fits = needed <= self.reserved <= max(needed / _SHRINK_BELOW, _FEW_SLOTS)
        with torch.inference_mode(False):
            for layer in self.cache.layers:  # one at a time, so that two whole caches never exist
                layer.keys, layer.values = (_resized(t, batch, length, keep, fits) for t in (layer.keys, layer.values))
                layer.batch_size, layer.max_cache_len = batch, length
        self.batch, self.length, self.reserved = batch, length, self.reserved if fits else needed


def _length(filled: int, limit: int) -> int:
    """Returns the cache length for `filled` tokens and some headroom. The last token of all needs no slot."""
    return bucket(max(filled, min(limit - 1, filled + HEADROOM)))


def _resized(old: Tensor, batch: int, length: int, keep: int, in_place: bool) -> Tensor:
    shape = (batch, old.shape[1], length, old.shape[3])
    strides = [math.prod(shape[axis + 1 :]) for axis in range(4)]
    # We avoid a view, because Dynamo would guard on its base too.
    new = old.new_empty(0).set_(old.untyped_storage(), 0, shape, strides) if in_place else old.new_empty(shape)
    if keep:
        new[:, :, :keep] = old.clone() if in_place else old
        new[:, :, keep:] = 0
    private.mark_sizes_static(new, (1, 3))  # each symbolic size costs a guard on every step
    return new


class CachePool:
    """Keeps one idle cache for a model. A call that finds none makes its own."""

    def __init__(self) -> None:
        self.idle: ReusableCache | None = None
        self._examples: dict[Hashable, list[tuple[Tensor, Tensor]] | None] = {}
        self._lock = threading.Lock()

    def acquire(self, model: Any, request: Request) -> ReusableCache | None:
        """Returns an empty cache, or None if the model does not put plain keys and values into every layer of one."""
        device = request.input_ids.device
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        layout = (device, autocast, len(request.stock_cache.layers), *((p.shape, p.dtype) for p in model.parameters()))
        # A step may still be running when its cache goes idle, and only its own stream waits for that.
        signature = (layout, torch.cuda.current_stream(device) if device.type == "cuda" else None)
        with self._lock:
            kv_cache, self.idle = self.idle, None
            if kv_cache is None or kv_cache.signature != signature:
                del kv_cache
                if layout not in self._examples:
                    self._examples = {layout: _probe(model, request)}
                if (examples := self._examples[layout]) is None:
                    return None
                kv_cache = ReusableCache(model.config, examples, signature)
        batch, filled = request.input_ids.shape
        assert request.max_length is not None
        kv_cache.start(batch, filled, request.max_length)
        return kv_cache

    def release(self, kv_cache: ReusableCache) -> None:
        with self._lock:
            self.idle = kv_cache


def _probe(model: Any, request: Request) -> list[tuple[Tensor, Tensor]] | None:
    """Runs the uncompiled model on one token, and returns each layer's keys and values, or None if that fails."""
    # No config field gives their shapes for all models, and a cache that allocates itself costs one more compilation.
    cache, token = _plain_cache(model.config, len(request.stock_cache.layers), length=2), request.input_ids[:1, -1:]
    mask = torch.arange(2, device=token.device)[None] == 0
    inputs = {"attention_mask": mask, "position_ids": torch.zeros_like(token), request.cache_name: cache}
    try:
        with unfused(), skip_collectives():  # the other ranks may not make this call
            type(model).forward(model, input_ids=token, use_cache=True, **inputs)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the stock loop may well work, or else raises the error that the caller should see
        return None
    if not all(type(layer.keys) is Tensor and layer.cumulative_length == 1 for layer in cache.layers):
        return None
    return [(layer.keys, layer.values) for layer in cache.layers]


def _plain_cache(config: Any, layers: int, length: int) -> Any:
    """Returns a `StaticCache` with no sliding-window layers. The fast loop runs only sequences that fit the window."""
    cache = StaticCache(config=config, max_cache_len=length)
    cache.layers = [StaticLayer(max_cache_len=length) for _ in range(layers)]
    return cache
