"""One-layer configs, one for each kind of input."""

import transformers

_TOWER = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "num_hidden_layers": 1}
_TOKENS = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 3, "pad_token_id": 1}
_IMAGE = {"image_size": 16, "patch_size": 8}
_TWO_STACKS = {"d_model": 32, **_TOKENS, "decoder_start_token_id": 0} | {
    f"{stack}_{field}": value
    for stack in ("encoder", "decoder")
    for field, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}
SETTINGS = {
    "gpt2": {"n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 24, **_TOKENS},
    "llama": _TOWER | _TOKENS | {"num_key_value_heads": 1},
    "bert": _TOWER | _TOKENS,
    "roberta": _TOWER | _TOKENS | {"max_position_embeddings": 12},
    "vit": _TOWER | _IMAGE,
    "clip": {"text_config": _TOWER | _TOKENS, "vision_config": _TOWER | _IMAGE, "projection_dim": 16},
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2, **_TOKENS},
    "bart": _TWO_STACKS,
    "whisper": _TWO_STACKS | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 20},
    "wav2vec2": _TOWER | {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2), "vocab_size": 50},
    "audio-spectrogram-transformer": _TOWER | {"num_mel_bins": 16, "max_length": 26},
}
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}


def config_folder(folder, model_type, **changes):
    """A folder that holds a config.json and nothing else."""
    transformers.AutoConfig.for_model(model_type, **SETTINGS[model_type] | changes).save_pretrained(folder)
    return str(folder)
