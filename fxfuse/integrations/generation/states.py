"""What a cache holds beside keys and values: the states of a convolution or a scan, and a sparse attention's index."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import LinearAttentionLayer

from fxfuse import private
from fxfuse.integrations.generation.request import Declined, decoder_part

# These are names, because transformers 5.17 lacks some of the classes.
_STATIC_KINDS = {
    "DummyLayer": "DummyLayer",
    "DynamicLayer": "StaticLayer",
    "DynamicSlidingWindowLayer": "StaticLayer",
    "DynamicCompressedLayer": "StaticCompressedLayer",
    "LinearAttentionLayer": "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer": "LinearAttentionAndStaticFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer": "LinearAttentionAndStaticFullAttentionLayer",
}
_RECURRENT = tuple(vars(LinearAttentionLayer()))
_INDEX = "compressed_states"  # tensors of [batch, length, size], which grow with the keys


def static_kind(layer: Any) -> Any:
    """Returns the class that stands in for a layer of a dynamic cache, or None if there is none."""
    name = type(layer).__name__
    is_known = name in _STATIC_KINDS and type(layer) is getattr(cache_utils, name, None)
    return getattr(cache_utils, _STATIC_KINDS[name], None) if is_known else None


def has_states(stock: Any) -> bool:
    return any(map(_fields, decoder_part(stock).layers))


class States:
    """The states of a static cache's `layers`, at addresses that last while their shapes do."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self._buffers: dict[Hashable, Tensor] = {}

    def zero(self) -> None:
        for buffer in self._buffers.values():
            buffer.zero_()

    def load(self, sources: Sequence[Any], length: int) -> None:
        """Copies the states of a dynamic cache's layers, for a static cache of `length` slots."""
        for layer, source in zip(self._layers, sources, strict=False):  # an empty cache may have no layers yet
            if _fields(source) and (source.record_past or getattr(source, "compression_tails", None)):
                raise Declined("the cache has states that record their past, or that pool several tokens")
            for field in _fields(source):
                value = getattr(source, field)
                setattr(layer, field, dict(value) if isinstance(value, dict) else value)
        self.resize(length)

    def resize(self, length: int) -> None:
        """Moves each state into its buffer. An index gets room for `length` tokens."""
        for index, layer in enumerate(self._layers):
            for field, holder, name in _tensors(layer):
                state = holder[name]
                shape = (len(state), length, state.shape[2]) if field == _INDEX else state.shape
                buffer = self._buffers.get(key := (index, field, name))
                if buffer is None or (buffer.shape, buffer.dtype) != (shape, state.dtype):
                    with torch.inference_mode(False):
                        buffer = self._buffers[key] = state.new_zeros(shape)
                    private.mark_address_static(buffer)
                    private.mark_sizes_static(buffer, range(1 + (field == _INDEX), len(shape)))
                (buffer[:, : state.shape[1]] if field == _INDEX else buffer).copy_(state)
                holder[name] = buffer

    def store(self, targets: Sequence[Any], filled: int) -> None:
        """Copies the states into the layers that were loaded, which have now seen `filled` tokens."""
        for layer, target in zip(self._layers, targets, strict=False):
            for (field, own, name), (_, holder, _) in zip(_tensors(layer), _tensors(target), strict=True):
                if field == _INDEX:
                    holder[name] = own[name][:, :filled].clone(memory_format=torch.contiguous_format)
                else:
                    holder[name].copy_(own[name])


def _fields(layer: Any) -> tuple[str, ...]:
    return _RECURRENT if isinstance(layer, LinearAttentionLayer) else (_INDEX,) * hasattr(layer, _INDEX)


def _tensors(layer: Any) -> Iterator[tuple[str, dict[Any, Any], Any]]:
    """Yields each state's attribute, with the dict that holds its tensor and the key there."""
    for field in _fields(layer):
        value = getattr(layer, field)
        holder, names = (value, list(value)) if isinstance(value, dict) else (vars(layer), [field])
        yield from ((field, holder, name) for name in names if isinstance(holder[name], Tensor))
