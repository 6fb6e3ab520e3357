"""The reference models, built from configs with random weights, so that nothing is downloaded."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import Tensor

from testbed import two_streams

NAMES = ("gpt2", "gptj", "clip", "bert", "llama")
DECODERS = ("gpt2", "gptj", "llama", "qwen3", "neox")  # the last two add a norm for each head, and partial rotary
MIXTURES = ("qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3")  # of experts; only the first is also tiny

_CLASSES = {
    "gpt2": ("GPT2Config", "GPT2LMHeadModel"),
    "gptj": ("GPTJConfig", "GPTJForCausalLM"),
    "clip": ("CLIPConfig", "CLIPModel"),
    "bert": ("BertConfig", "BertForMaskedLM"),
    "llama": ("LlamaConfig", "LlamaForCausalLM"),
    "llama8b": ("LlamaConfig", "LlamaForCausalLM"),
    "wide": ("LlamaConfig", "LlamaForCausalLM"),
    "qwen3": ("Qwen3Config", "Qwen3ForCausalLM"),
    "flux": ("TwoStreamConfig", "TwoStreamModel"),
    "neox": ("GPTNeoXConfig", "GPTNeoXForCausalLM"),
    "gemma3": ("Gemma3TextConfig", "Gemma3ForCausalLM"),
    "whisper": ("WhisperConfig", "WhisperForConditionalGeneration"),
    "qwen3_moe": ("Qwen3MoeConfig", "Qwen3MoeForCausalLM"),
    "mixtral": ("MixtralConfig", "MixtralForCausalLM"),
    "gpt_oss": ("GptOssConfig", "GptOssForCausalLM"),
    "deepseek_v3": ("DeepseekV3Config", "DeepseekV3ForCausalLM"),
}
_TOKENS = {"vocab_size": 99, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
_TOWER = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96}
_TINY: dict[str, dict[str, Any]] = {
    "gpt2": {"n_embd": 64, "n_head": 4, **_TOKENS},
    "gptj": {"n_embd": 64, "n_head": 4, "rotary_dim": 8, **_TOKENS},
    "clip": {
        "text_config": _TOWER | _TOKENS,
        "vision_config": _TOWER | {"image_size": 16, "patch_size": 8},
        "projection_dim": 32,
    },
    "bert": _TOWER | _TOKENS,
    "llama": _TOWER | _TOKENS | {"num_key_value_heads": 2},
    "llama8b": _TOWER | _TOKENS | {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 128},  # whole groups
    "wide": _TOWER | _TOKENS,
    "flux": _TOWER | {"text_tokens": 2},
    "qwen3": _TOWER | _TOKENS | {"num_key_value_heads": 2, "head_dim": 32},
    "neox": _TOWER | _TOKENS,
    "qwen3_moe": _TOWER | _TOKENS | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma3": _TOWER | _TOKENS | {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 4},
    "whisper": {"d_model": 96, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "decoder_layers": 1, **_TOKENS}
    | {"max_source_positions": 10, "decoder_start_token_id": 0, "begin_suppress_tokens": [5]},
}
# The configs' defaults are GPT-2 small, GPT-J-6B, CLIP ViT-B/32 and BERT-base.
# These are the widths of Llama-3.2-1B and Llama-3.1-8B, the layers of Llama-3-8B, Qwen3-0.6B and Pythia-1.4B.
_REAL: dict[str, dict[str, Any]] = {
    "clip": {"text_config": {}, "vision_config": {}},
    "llama": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    "llama8b": {"intermediate_size": 14_336, "num_key_value_heads": 8, "vocab_size": 128_256},
    "wide": {"intermediate_size": 14_336, "num_hidden_layers": 8, "num_key_value_heads": 8},
    "qwen3": {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8},
    "neox": {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16},
    # Gemma-3-1B and Whisper-large-v3-turbo.
    "gemma3": {"hidden_size": 1152, "intermediate_size": 6912, "num_attention_heads": 4, "num_key_value_heads": 1}
    | {"vocab_size": 262_144, "sliding_window": 512},
    "whisper": {"d_model": 1280, "encoder_layers": 32, "decoder_layers": 4, "num_mel_bins": 128, "vocab_size": 51_866}
    | {f"{part}_attention_heads": 20 for part in ("encoder", "decoder")}
    | {f"{part}_ffn_dim": 5120 for part in ("encoder", "decoder")},
    # A sixth of Qwen3-30B-A3B's layers and vocabulary, so that a copy for each contender fits on one GPU.
    "qwen3_moe": {"num_hidden_layers": 8, "vocab_size": 25_344, "head_dim": 128, "norm_topk_prob": True},
    # The other mixtures' defaults are Mixtral-8x7B, gpt-oss-120b and DeepSeek-V3.
    "deepseek_v3": {"first_k_dense_replace": 0},
}


def build(
    name: str, *, tiny: bool = True, layers: int | None = None, attention: str | None = None, vocabularies: int = 1
) -> Any:
    """In fp32 and eval mode, on the default device. A tiny model has two `layers` unless told otherwise.

    `vocabularies` multiplies the size of the vocabulary.
    Raises ValueError if the model lacks the `attention` implementation ("eager" or "sdpa").
    """
    config_class, model_class = (
        getattr(two_streams if name == "flux" else transformers, part) for part in _CLASSES[name]
    )
    settings = dict((_TINY if tiny else _REAL).get(name, {}))
    if vocabularies != 1:
        settings["vocab_size"] *= vocabularies
    if tiny or layers:
        depth = {"num_hidden_layers": layers or 2}
        towers: dict[str, Any] = {k: settings[k] | depth for k in ("text_config", "vision_config") if k in settings}
        settings |= towers or depth
    torch.manual_seed(0)
    model = model_class(config_class(**settings, attn_implementation=attention)).eval()
    return randomise(model, gain=5.0 if tiny else 1.0)


def randomise(model: torch.nn.Module, gain: float = 1.0) -> Any:
    """Zero biases and unit norm weights would hide a wrong match, and tiny weights a wrong score."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            elif parameter.dim() == 2 and gain != 1.0:
                parameter.normal_(std=0.02 * gain)
    return model


def padded_batch(model: Any, batch: int = 3, length: int = 9) -> dict[str, torch.Tensor]:
    """The first row is full and the others ragged: padded on the left if the model generates, else on the right."""
    config, generator = model.config, torch.Generator("cpu").manual_seed(batch * 1000 + length)
    vocabulary = getattr(config, "text_config", config).vocab_size
    lengths = torch.linspace(length, (length + 1) // 2, batch, device="cpu").long()
    mask = (torch.arange(length, device="cpu") < lengths[:, None]).long()
    inputs = {
        "input_ids": torch.randint(2, vocabulary, (batch, length), generator=generator, device="cpu"),
        "attention_mask": mask.flip(1) if model.can_generate() else mask,
    }
    if vision := getattr(config, "vision_config", None):
        size = (batch, 3, vision.image_size, vision.image_size)
        inputs["pixel_values"] = torch.randn(size, generator=generator, device="cpu").to(model.dtype)
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def static_cache(model: Any, batch: int, slots: int, filled: int = 0) -> Any:
    """It holds random keys and values, in its empty slots too, so that reading a wrong slot shows."""
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    cache = transformers.StaticCache(config, max_cache_len=slots)
    cache.early_initialization(batch, heads, size, model.dtype, model.device)
    for layer in cache.layers:
        for tensor in (layer.keys, layer.values):  # drawn in fp32, so that one seed serves every dtype
            tensor.copy_(torch.randn_like(tensor, dtype=torch.float32))
        layer.cumulative_length.fill_(filled)
    return cache


def step_inputs(model: Any, seen: Tensor, slots: int) -> dict[str, Any]:
    """One decode step on a static cache of `slots`, after tokens with the attention mask `seen`."""
    batch, filled = seen.shape
    mask = torch.cat([seen, seen.new_ones(batch, 1), seen.new_zeros(batch, slots - filled - 1)], 1)
    return {
        "input_ids": torch.randint(2, model.config.vocab_size, (batch, 1), device=model.device),
        "attention_mask": mask.bool(),
        "position_ids": seen.sum(1, keepdim=True),
        "past_key_values": static_cache(model, batch, slots, filled),
    }
