"""Runs the steps of transformers' beam search and assisted decoding on a static cache, so that they are replayed."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxfuse.integrations.generation.arguments import Arguments
from fxfuse.integrations.generation.pool import CachePool
from fxfuse.integrations.generation.proxy import Proxy
from fxfuse.integrations.generation.request import Declined, Request, cached_tokens, decoder_part
from fxfuse.integrations.generation.states import has_states

BEAM_SEARCH, ASSISTED_DECODING = "_beam_search", "_assisted_decoding"

Attempt = Callable[[Callable[[], Any]], Any]  # returns a function's result, or reports why it raised and returns None


class _BorrowedCache:
    """What the loop holds in place of its dynamic cache. It seems dynamic, so the loop builds no causal masks."""

    def __init__(self, model: Any, request: Request, pool: CachePool, step: Arguments) -> None:
        assert request.max_length is not None
        self._stock, self._pool, self.filled = request.stock_cache, pool, cached_tokens(request.stock_cache)
        step.check_sizes(self.filled)
        if any(value is True for name, value in step.values.items() if name.startswith("output_")):
            raise Declined("the assistant reads the model's states")
        if has_states(self._stock):
            raise Declined("the cache holds more than keys and values")
        if hasattr(model, "_reorder_cache"):
            raise Declined("the model has its own _reorder_cache")
        # The cache may hold embeddings, which the sequences leave out.
        self._limit = request.max_length + max(self.filled - request.input_ids.shape[1], 0)
        self._kv_cache = pool.acquire(model, step, self._stock, self._limit)
        self._kv_cache.start(len(step.tokens), self.filled, self._limit)
        self._cache = self._kv_cache.load(self._stock)
        self._rows: Tensor | None = None  # the row of the stock cache from which each beam descends

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def __len__(self) -> int:
        return len(self._stock)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.filled

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Leaves a cross-attention's keys alone, which are the same for all beams of an input."""
        self._kv_cache.reorder(beam_idx, self.filled)
        self._rows = beam_idx if self._rows is None else self._rows[beam_idx]

    def crop(self, tokens_to_remove: int | Tensor) -> None:
        if count := -int(tokens_to_remove):
            self._kv_cache.rewind(count)
            self.filled -= count

    def inputs_for(self, step: Arguments) -> dict[str, Any]:
        self.filled += step.tokens.shape[1]
        if self.filled > self._kv_cache.length:
            self._kv_cache.grow(self.filled, self._limit)
        return step.on_static_cache(self._cache, self._kv_cache.length, self.filled).values

    def give_back(self, fills_stock: bool) -> None:
        if fills_stock:
            if self._rows is not None:
                self._stock.reorder_cache(self._rows)
            self._kv_cache.store(self._stock, self.filled)
            if self._rows is not None:  # beam search ends on a reorder, which leaves a sliding layer dense
                self._stock.reorder_cache(torch.arange(len(self._rows), device=self._rows.device))
            for layer in decoder_part(self._stock).layers:
                if getattr(layer, "record_past", False):  # such a layer drops old tokens only when it is cropped
                    layer.crop(0)
        self._pool.release(self._kv_cache)


class OnStaticCache(Proxy):
    """A proxy for the model that moves the loop's cache into a static one at the first step after the prompt."""

    def __init__(self, model: Any, request: Request, pool: CachePool, attempt: Attempt) -> None:
        super().__init__(model)
        self._request, self._pool, self._attempt = request, pool, attempt
        self._borrowed: _BorrowedCache | None = None
        self._calls_until_step = 0

    def run(self, mode: str, input_ids: Tensor, kwargs: dict[str, Any]) -> Any:
        self._calls_until_step = 2 if mode == ASSISTED_DECODING else 1  # beam search leaves its prompt to `_prefill`
        if (streamer := kwargs.get("streamer")) is not None:  # its reader may go on to use the cache once it has ended
            kwargs = kwargs | {"streamer": types.SimpleNamespace(put=streamer.put, end=lambda: None)}
        result = getattr(type(self._model), mode)(self, input_ids, **kwargs)
        if self._borrowed is not None:
            self._borrowed.give_back(self._request.returns_cache)
            if not torch.is_tensor(result) and result[self._request.names.cache] is self._borrowed:
                result[self._request.names.cache] = self._request.stock_cache
        if streamer is not None:
            streamer.end()
        return result

    def __call__(self, **inputs: Any) -> Any:
        model, request, step = self._model, self._request, Arguments.of(inputs, self._request.names)
        self._calls_until_step -= 1
        if self._calls_until_step == 0 and step.cache is request.stock_cache:
            self._borrowed = self._attempt(lambda: _BorrowedCache(model, request, self._pool, step))
            step = step if self._borrowed is None else step.replace(cache=self._borrowed)
        if self._borrowed is None or step.cache is not self._borrowed:  # a model may drop its cache and start again
            return model(**inputs)
        outputs = model(**self._borrowed.inputs_for(step))
        outputs[request.names.cache] = self._borrowed
        return outputs
