"""Lends a model's static cache to one call at a time, and remembers how its trials ended."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any

import torch

from fxfuse.integrations.generation import trials
from fxfuse.integrations.generation.arguments import Arguments
from fxfuse.integrations.generation.caches import Example, ReusableCache, sliding_windows
from fxfuse.integrations.generation.request import Declined, decoder_part


class CachePool:
    """Keeps one idle cache for a model. A call that finds none makes its own."""

    def __init__(self) -> None:
        self.idle: ReusableCache | None = None
        self._layout: Hashable = None
        self._trials: dict[Hashable, list[Example] | str] = {}  # a string is the reason why one failed
        self._lock = threading.Lock()

    def acquire(self, model: Any, step: Arguments, stock: Any, limit: int) -> ReusableCache:
        """Returns a cache to stand in for `stock` in at most `limit` tokens, if a trial of `step` allows that."""
        device, layers = step.tokens.device, decoder_part(stock).layers
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        layout = (device, autocast, *((parameter.shape, parameter.dtype) for parameter in model.parameters()))
        windows = {index: size for index, size in sliding_windows(stock).items() if size < limit}
        key = (model.config._attn_implementation, len(layers), tuple(step.values), *windows.items())
        with self._lock:
            if layout != self._layout:
                self._layout, self._trials, self.idle = layout, {}, None
            if key not in self._trials:
                try:
                    self._trials[key] = trials.try_step(model, step, windows)
                except Declined as reason:
                    self._trials[key] = str(reason)
            if isinstance(examples := self._trials[key], str):
                raise Declined(examples)
            # A step may still be running when its cache goes idle, and only its own stream waits for that.
            stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
            signature = (layout, stream, *((example.kind, example.stored is None) for example in examples))
            kv_cache, self.idle = self.idle, None
        return (
            kv_cache if kv_cache is not None and kv_cache.signature == signature else ReusableCache(examples, signature)
        )

    def release(self, kv_cache: ReusableCache) -> None:
        with self._lock:
            self.idle = kv_cache
