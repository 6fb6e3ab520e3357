"""Makes up inputs for a transformers model, from its config and the signature of its `forward`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, StaticCache
from transformers.cache_utils import StaticLayer

from fxfuse.integrations.errors import BadInput
from fxfuse.private import tree_leaves

DEFAULT_BATCH = 2
DEFAULT_LENGTH = 16
MAX_ELEMENTS = 2**28  # in one input
_DEFAULT_IMAGE_SIZE = 224


def made_up_inputs(model: Any, batch: int | None = None, length: int | None = None) -> dict[str, Tensor]:
    """Returns reproducible keyword inputs on the CPU. `length` counts tokens, or frames of audio."""
    config, main, batch = model.config, model.main_input_name, batch or DEFAULT_BATCH
    takes = inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(0)
    # A model that generates from text and images needs placeholder tokens for them, so it gets text alone.
    two_towers = hasattr(model, "get_text_features") and hasattr(model, "get_image_features")
    inputs: dict[str, Tensor] = {}

    def noise(*shape: int) -> Tensor:
        return torch.randn(within_limit(batch, *shape), generator=generator).to(model.dtype)

    def tokens(text: Any) -> Tensor:
        shape = within_limit(batch, _checked_length(model, text, length))
        ids = torch.randint(text.vocab_size, shape, generator=generator)
        # Pooling heads look for the end token.
        end = getattr(text, "eos_token_id", None)
        if isinstance(end, int) and 0 <= end < text.vocab_size:
            ids[ids == end] = (end + 1) % text.vocab_size
            ids[:, -1] = end
        return ids

    if "input_ids" in takes and (main == "input_ids" or two_towers):
        text = getattr(config, "encoder", None) if config.is_encoder_decoder else None
        inputs["input_ids"] = tokens(text or getattr(config, "text_config", config))
        if "attention_mask" in takes:
            on_left = model.can_generate() and not config.is_encoder_decoder
            inputs["attention_mask"] = _padding_mask(batch, inputs["input_ids"].shape[1], on_left=on_left)
    sensor = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    if "pixel_values" in takes and (main == "pixel_values" or two_towers):
        inputs["pixel_values"] = noise(*_image_shape(sensor))
    if main in ("input_features", "input_values") and (shape := _audio_shape(sensor, length or DEFAULT_LENGTH)):
        inputs[main] = noise(*shape)
    if not inputs:
        raise BadInput(
            f"cannot make up the input {main!r} of {type(model).__name__}",
            "Pass file.py:factory, where the factory returns the model and its inputs.",
        )
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = tokens(getattr(config, "decoder", config))
    return inputs


@torch.no_grad()
def decode_inputs(model: Any, prompt: Mapping[str, Tensor]) -> dict[str, Any]:
    """Fills a cache with all but the prompt's last token, and returns that token's inputs as `generate` passes them."""
    takes = inspect.signature(model.forward).parameters
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    cache_name = next((each for each in ("past_key_values", "cache") if each in takes), None)
    if not model.can_generate() or cache_name is None or name not in prompt:
        raise BadInput(f"{type(model).__name__} does not decode on a cache of keys and values", "Leave out --decode.")
    tokens = prompt[name]
    if tokens.shape[1] < 2:
        raise BadInput("--decode needs a token in the cache before the new one", "Pass --length 2 or more.")
    earlier, last = tokens[:, :-1], tokens[:, -1:].clone(memory_format=torch.contiguous_format)
    if model.config.is_encoder_decoder:
        filled = model(**{**prompt, name: earlier}, use_cache=True)
        mask = {key: value for key, value in prompt.items() if key == "attention_mask"}
        encoded = (filled.encoder_last_hidden_state,)
        cache = next(each for each in filled.values() if isinstance(each, Cache))
        return {name: last, **mask, "encoder_outputs": encoded, cache_name: cache}

    slots = (tokens.shape[1] // 16 + 1) * 16  # some stay empty, as they do while generating
    cache = StaticCache(config=model.config, max_cache_len=slots)
    cache.layers = [StaticLayer(slots) if getattr(each, "is_sliding", False) else each for each in cache.layers]
    live = prompt.get("attention_mask", torch.ones_like(tokens))
    model(input_ids=earlier, attention_mask=live[:, :-1], use_cache=True, **{cache_name: cache})
    step = {name: last, "attention_mask": F.pad(live, (0, slots - tokens.shape[1])).bool(), cache_name: cache}
    return step | ({"position_ids": live.sum(1, keepdim=True) - 1} if "position_ids" in takes else {})


def next_step(model: Any, prompt: Mapping[str, Tensor], output: Any) -> dict[str, Any] | None:
    """Returns the inputs for one more token on the cache in the prompt's `output`, or None if there is no cache."""
    model = getattr(model, "get_base_model", lambda: model)()
    takes = inspect.signature(model.forward).parameters
    cache_name = next((each for each in ("past_key_values", "cache") if each in takes), None)
    cache = next((each for each in tree_leaves(output) if isinstance(each, Cache)), None)
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    if cache is None or cache_name is None or name not in prompt:
        return None
    step = {**prompt, name: prompt[name][:, -1:], cache_name: cache}
    if name == "input_ids" and "attention_mask" in prompt:
        step["attention_mask"] = F.pad(prompt["attention_mask"], (0, 1), value=1)
    return step


def within_limit(*shape: int) -> tuple[int, ...]:
    if math.prod(shape) > MAX_ELEMENTS:
        raise BadInput(
            f"an input of shape {list(shape)} is past the limit of {MAX_ELEMENTS:,} elements",
            "Pass a smaller --batch or --length.",
        )
    return shape


def _checked_length(model: Any, text: Any, length: int | None) -> int:
    limit = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None)
    if not isinstance(limit, int) or limit < 1:
        return length or DEFAULT_LENGTH
    # RoBERTa and its kin count positions from just after the padding index.
    tables = [m for name, m in model.named_modules() if name.endswith("position_embeddings")]
    limit -= max((t.padding_idx + 1 for t in tables if getattr(t, "padding_idx", None) is not None), default=0)
    if length is not None and length > limit:
        raise BadInput(f"--length {length} is past the model's {limit} positions", f"Pass --length {limit} or less.")
    return length or min(DEFAULT_LENGTH, limit)


def _padding_mask(batch: int, length: int, *, on_left: bool) -> Tensor:
    """Returns a mask with a full first row and shorter later ones. All ones would hide a kernel that ignores it."""
    lengths = torch.linspace(length, (length + 1) // 2, batch).long()
    mask = (torch.arange(length) < lengths[:, None]).long()
    return mask.flip(1) if on_left else mask


def _image_shape(config: Any) -> tuple[int, ...]:
    size = getattr(config, "image_size", None) or _DEFAULT_IMAGE_SIZE
    frames = (config.num_frames,) if hasattr(config, "num_frames") else ()
    return (*frames, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))


def _audio_shape(config: Any, frames: int) -> tuple[int, ...] | None:
    if hasattr(config, "conv_stride"):  # a waveform, just long enough to leave `frames` after the convolutions
        for kernel, stride in zip(reversed(config.conv_kernel), reversed(config.conv_stride), strict=True):
            frames = (frames - 1) * stride + kernel
        return (frames,)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):  # Whisper's fixed window
        return (config.num_mel_bins, 2 * config.max_source_positions)
    if hasattr(config, "num_mel_bins") and hasattr(config, "time_stride"):  # a spectrogram cut into patches
        return (config.max_length, config.num_mel_bins)
    features = getattr(config, "feature_projection_input_dim", None) or getattr(config, "input_feat_per_channel", None)
    return (frames, features) if features else None
