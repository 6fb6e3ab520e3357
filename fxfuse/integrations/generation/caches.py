"""Static KV caches in bucketed lengths. Their memory is reused across calls, so that CUDA graphs stay valid."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, StaticCache
from transformers.cache_utils import DynamicLayer

from fxfuse import private
from fxfuse.integrations.generation.request import Declined, cached_tokens, decoder_part
from fxfuse.integrations.generation.states import States
from fxfuse.integrations.generation.token_graphs import TokenGraphs

# A cache grows by this many tokens at a time, however large max_length is.
HEADROOM = 1024
# A cache is reallocated when a call needs less than this share of its memory, unless it has only a few slots.
_SHRINK_BELOW, _FEW_SLOTS = 1 / 4, 4096


@dataclass(frozen=True)
class Example:
    """One layer of a static cache: its class, and keys and values like those that a step stores in it, if any."""

    kind: Any
    stored: tuple[Tensor, Tensor] | None


def bucket(length: int) -> int:
    """Rounds `length` up to a multiple of 16. From 512 on, the step grows but adds at most 1/32."""
    step = max(16, 1 << max(length.bit_length() - 6, 0))
    return -(-length // step) * step


class ReusableCache:
    """A `StaticCache` whose batch size and length change while its addresses stay, as long as the memory suffices.

    The length depends on the call alone, never on earlier ones, so that results repeat bitwise. A layer with a sliding
    window has the full length too, and the model's mask hides the older slots.
    """

    def __init__(self, examples: Sequence[Example], signature: Hashable = None) -> None:
        self.signature, self.batch, self.length = signature, 0, 0
        self.token_graphs = TokenGraphs()  # they write to this cache, so one call at a time has them too
        self.cache: Any = StaticCache.__new__(StaticCache)  # its constructor would read the layers from a config
        self.layers: dict[int, Any] = {}  # those that a step writes
        self._encoded: dict[Hashable, Tensor] = {}  # the keys and values of the cross-attentions
        with torch.inference_mode(False):  # an inference tensor could not be reused outside that mode
            Cache.__init__(self.cache, layers=[example.kind(max_cache_len=0) for example in examples])
            for index, (layer, example) in enumerate(zip(self.cache.layers, examples, strict=True)):
                if example.stored is not None:
                    layer.lazy_initialization(*example.stored)
                    layer.values = layer.values.to(example.stored[1].dtype)  # 5.17 gives them the keys' dtype
                    self.layers[index] = layer
        self._states = States(self.cache.layers)

    def start(self, batch: int, filled: int, limit: int) -> None:
        """Empties the cache, for a prompt of `filled` tokens in a sequence of at most `limit`."""
        self._resize(batch, _length(filled, limit), keep=0)
        # Stale values are masked, but a stale NaN times a weight of zero would spread.
        private.zero_all([tensor for layer in self.layers.values() for tensor in (layer.keys, layer.values)])
        private.zero_all(self._counters)
        self._states.zero()

    def grow(self, filled: int, limit: int) -> None:
        """Lengthens the cache beyond `filled` slots, and keeps its contents."""
        self._resize(self.batch, _length(filled, limit), keep=self.length)
        self._states.resize(self.length)

    def load(self, stock: Any) -> Any:
        """Copies a dynamic cache into this empty one, and returns the object to pass to the model in its place."""
        source = decoder_part(stock)
        if filled := cached_tokens(source):
            for index, layer in self.layers.items():
                _load_layer(layer, source.layers[index], filled)
        unwritten = (layer for index, layer in enumerate(source.layers) if index not in self.layers)
        if any(isinstance(layer, DynamicLayer) and layer.get_seq_length() for layer in unwritten):
            raise Declined("the cache has a layer that the steps read but do not write")
        self._states.load(source.layers, self.length)
        if source is stock:
            return self.cache
        both = copy.copy(stock)
        both.self_attention_cache, both.is_updated = self.cache, dict(stock.is_updated)
        both.cross_attention_cache = self._load_encoded(stock.cross_attention_cache)
        return both

    def store(self, stock: Any, filled: int) -> None:
        """Appends to the dynamic cache that was loaded, until it has seen `filled` tokens."""
        target = decoder_part(stock)
        first, windows = cached_tokens(target), sliding_windows(stock)
        for index, layer in self.layers.items():
            # A sliding layer keeps a view of all that it was last given, so it gets the last token by itself.
            middle = max(first, filled - 1) if index in windows else first
            for slots in (slice(first, middle), slice(middle, filled)):
                if slots.start < slots.stop:
                    target.update(layer.keys[:, :, slots], layer.values[:, :, slots], index)
        self._states.store(target.layers, filled)

    def rewind(self, count: int) -> None:
        """Forgets the last `count` tokens."""
        for counter in self._counters:
            counter.sub_(count)

    def reorder(self, rows: Tensor, filled: int) -> None:
        for layer in self.layers.values():
            for tensor in (layer.keys[:, :, :filled], layer.values[:, :, :filled]):
                tensor.copy_(tensor.index_select(0, rows))

    @property
    def _counters(self) -> list[Tensor]:
        return [layer.cumulative_length for layer in self.layers.values()]

    def _load_encoded(self, stock: Any) -> Any:
        """Returns a copy of a cross-attention cache at lasting addresses, which a replay reads in place."""
        cache = shallow_copy(stock)
        for index, layer in enumerate(cache.layers):
            for name in ("keys", "values") if layer.is_initialized else ():
                new = getattr(layer, name)
                key = (index, name, new.shape[1::2], new.dtype)
                with torch.inference_mode(False):
                    old = self._encoded.get(key, new.new_empty((0, *new.shape[1:])))
                    self._encoded[key] = kept = _resized(old, len(new), new.shape[2], keep=0)
                private.mark_address_static(kept)
                setattr(layer, name, kept.copy_(new))
        return cache

    def _resize(self, batch: int, length: int, keep: int) -> None:
        if (batch, length) == (self.batch, self.length):
            return
        with torch.inference_mode(False):
            for layer in self.layers.values():  # one at a time, so that two whole caches never exist
                layer.keys, layer.values = (_resized(t, batch, length, keep) for t in (layer.keys, layer.values))
                layer.batch_size, layer.max_cache_len = batch, length
        self.batch, self.length = batch, length


def sliding_windows(stock: Any) -> dict[int, int]:
    """Maps the index of each sliding layer of a dynamic cache to the size of its window."""
    layers = enumerate(decoder_part(stock).layers)
    return {index: layer.sliding_window for index, layer in layers if hasattr(layer, "sliding_window")}


def shallow_copy(cache: Any) -> Any:
    """Returns a copy of a dynamic cache that shares only its keys and values, which no step changes in place."""
    twin = copy.copy(cache)
    if decoder_part(cache) is cache:
        twin.layers = [copy.copy(layer) for layer in cache.layers]
        for layer in twin.layers:
            others = {name: value for name, value in vars(layer).items() if name not in ("keys", "values")}
            vars(layer).update(private.tree_map(_own_copy, others))
    else:
        twin.self_attention_cache = shallow_copy(cache.self_attention_cache)
        twin.cross_attention_cache, twin.is_updated = shallow_copy(cache.cross_attention_cache), dict(cache.is_updated)
    return twin


def _own_copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _load_layer(layer: Any, source: Any, filled: int) -> None:
    if source.get_seq_length() != filled:
        raise Declined("the layers of the cache differ in length")
    held = source.keys.shape[2]  # a sliding layer holds only the last tokens
    if held < min(filled, getattr(source, "sliding_window", math.inf) - 1):
        raise Declined("a sliding layer has been cropped to less than its window")
    for new, old in ((layer.keys, source.keys), (layer.values, source.values)):
        slots = new[:, :, filled - held : filled]
        # Under autocast, transformers 5.17 widens the values to the keys' dtype.
        if (old.shape, old.device) != (slots.shape, slots.device) or old.dtype not in (new.dtype, layer.keys.dtype):
            raise Declined("the cache holds other shapes or dtypes than a step stores")
        slots.copy_(old)
    layer.cumulative_length.fill_(filled)


def _length(filled: int, limit: int) -> int:
    """Returns the cache length for `filled` tokens and some headroom. The last token of all needs no slot."""
    return bucket(max(filled, min(limit - 1, filled + HEADROOM)))


def _resized(old: Tensor, batch: int, length: int, keep: int) -> Tensor:
    shape = (batch, old.shape[1], length, old.shape[3])
    strides = [math.prod(shape[axis + 1 :]) for axis in range(4)]
    needed, held = batch * length, old.untyped_storage().nbytes() // max(shape[1] * shape[3] * old.itemsize, 1)
    in_place = needed <= held <= max(needed / _SHRINK_BELOW, _FEW_SLOTS)
    # We avoid a view, because Dynamo would guard on its base too.
    new = old.new_empty(0).set_(old.untyped_storage(), 0, shape, strides) if in_place else old.new_empty(shape)
    if keep:
        new[:, :, :keep] = old.clone() if in_place else old
        new[:, :, keep:] = 0
    private.mark_sizes_static(new, (1, 3))  # each symbolic size costs a guard on every step
    return new
