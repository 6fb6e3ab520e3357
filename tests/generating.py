"""Tiny models and calls of `generate` beyond a dense decoder's plain one, for the tests with and without a GPU."""

import copy

import torch
import transformers

from testbed.models import randomise
from tests.integrations.configs import SETTINGS
from tests.support import assert_same

CACHE = "cache" if "cache" in transformers.generation.GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
IMAGE, IMAGE_START = 48, 49

_TEXT = SETTINGS["llama"] | {"head_dim": 16}
_WINDOW = _TEXT | {"sliding_window": 5}
_ALTERNATING = _WINDOW | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROTARY_3D = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_SCAN = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_INDEXER = {"index_topk": 64, "index_n_heads": 16, "index_head_dim": 16}
_PATCHES = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32}
_CONFIGS = SETTINGS | {
    "mistral": _WINDOW,
    "gemma2": _ALTERNATING,
    "gemma3_text": _ALTERNATING,
    "gpt_oss": _ALTERNATING | _EXPERTS,
    "mixtral": _TEXT | _EXPERTS,
    "phi3": _TEXT,
    "lfm2": _TEXT | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _TEXT | _SCAN | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "deepseek_v32": SETTINGS["llama"] | _LATENT | _INDEXER | {"num_key_value_heads": 2},
    "t5": SETTINGS["t5"] | {"decoder_start_token_id": 0},
    "whisper": SETTINGS["whisper"] | {"max_target_positions": 64, "begin_suppress_tokens": [5, 7]},
    "llava": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": SETTINGS["vit"] | {"model_type": "clip_vision_model"},
        "image_token_index": IMAGE,
        "vision_feature_layer": -1,
    },
    "gemma3": {
        "text_config": _ALTERNATING,
        "vision_config": SETTINGS["vit"],
        "image_token_index": IMAGE,
        "mm_tokens_per_image": 4,
    },
    "qwen2_5_vl": {
        "text_config": _TEXT | _ROTARY_3D,
        "vision_config": _PATCHES | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [0]},
        "image_token_id": IMAGE,
        "vision_start_token_id": IMAGE_START,
    },
}


def tiny(model_type, **changes):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_CONFIGS[model_type]) | changes)
    kind = {"t5": "Seq2SeqLM", "bart": "Seq2SeqLM", "whisper": "SpeechSeq2Seq"}.get(model_type, "CausalLM")
    kind = "ImageTextToText" if hasattr(config, "vision_config") else kind
    torch.manual_seed(0)
    return randomise(getattr(transformers, f"AutoModelFor{kind}").from_config(config), gain=10.0).eval()


def prompt(model, batch=2, length=9):
    """Every row but the first is padded. A model that takes images gets one of four tokens in each row."""
    config, generator = model.config, torch.Generator().manual_seed(length)
    tokens = torch.randint(4, IMAGE, (batch, length), generator=generator)
    mask = (torch.arange(length) >= 2 * torch.arange(batch)[:, None]).long()
    inputs = {"input_ids": tokens, "attention_mask": mask.flip(1) if config.is_encoder_decoder else mask}
    if config.model_type == "whisper":
        inputs = {"input_features": torch.randn(batch, 8, 20, generator=generator)}
    if hasattr(config, "vision_config"):
        tokens[:, -6], tokens[:, -5:-1] = IMAGE_START, IMAGE
        inputs["pixel_values"] = torch.randn(batch, 3, 16, 16, generator=generator)
    if config.model_type == "gemma3":
        inputs["token_type_ids"] = (tokens == IMAGE).long()
    if config.model_type == "qwen2_5_vl":
        inputs["pixel_values"] = torch.randn(batch * 16, 3 * 2 * 4 * 4, generator=generator)
        inputs |= {"image_grid_thw": torch.tensor([[1, 4, 4]] * batch), "mm_token_type_ids": (tokens == IMAGE).long()}
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def embedded(model, inputs):
    return {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"]).detach()} | {
        name: value for name, value in inputs.items() if name != "input_ids"
    }


def next_turn(inputs, result, added=3):
    """The inputs that continue a chat from the `result` of a call with `inputs`, and a copy of its cache."""
    tokens = torch.cat([result.sequences, inputs["input_ids"][:, -1:].expand(-1, added)], 1)
    grown = (0, tokens.shape[1] - inputs["input_ids"].shape[1])
    turn = {"input_ids": tokens, "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], grown, value=1)}
    kinds = {name: torch.nn.functional.pad(value, grown) for name, value in inputs.items() if "token_type" in name}
    return turn | kinds | {CACHE: copy.deepcopy(result[CACHE])}


def assert_same_results(ours, untouched, **settings):
    """Compares what both models return, a cache that they are given, and the next random numbers. Returns ours."""
    results = []
    for model in (ours, untouched):
        given = settings | {name: copy.deepcopy(value) for name, value in settings.items() if name == CACHE}
        torch.manual_seed(0)
        result = model.generate(**given)
        results.append((result, given.get(CACHE), torch.rand(3, device=model.device)))
        if CACHE in given and not torch.is_tensor(result):
            assert result[CACHE] is given[CACHE]
    assert_same(*results)
    assert _outline(results[0]) == _outline(results[1])
    return results[0][0]


def _outline(value):
    """The types and numbers in a result, such as the lengths that a sliding layer has seen."""
    if isinstance(value, tuple | list):
        return [_outline(each) for each in value]
    if isinstance(value, dict | transformers.Cache) or type(value).__name__.endswith("Layer"):
        fields = value if isinstance(value, dict) else vars(value)
        return type(value), {name: _outline(each) for name, each in fields.items()}
    return None if torch.is_tensor(value) else value
