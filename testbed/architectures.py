"""Lists the architectures of the installed transformers, and builds each at a tiny size with random weights."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

from fxfuse.integrations.inputs import made_up_inputs
from testbed.models import randomise

TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
_MAX_PARAMETERS = 30_000_000
_VOCABULARY, _BATCH, _LENGTH = 211, 3, 11

# For each size, the names that configs give it. Only a larger default is replaced.
_SIZES = {
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim "
    "input_embedding_size output_embedding_size pooler_hidden_size cross_attention_hidden_size lru_width image_size "
    "attention_hidden_size d_embed",
    96: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim dff d_inner ffn_hidden_size "
    "dim_ff feed_forward_size intermediate_size_mlp dense_intermediate_size mlp_dim",
    48: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size",
    32: "kv_lora_rank q_lora_rank",
    16: "head_dim d_kv d_head dim_head kv_channels attention_head_size v_head_dim qk_nope_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim mamba_d_state state_size mamba_chunk_size chunk_size index_head_dim "
    "hidden_size_per_layer_input patch_size swa_head_dim swa_v_head_dim",
    8: "rotary_dim qk_rope_head_dim sliding_window",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads "
    "num_encoder_attention_heads num_decoder_attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_value_heads linear_num_key_heads index_n_heads swa_num_attention_heads",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_experts_per_tok moe_topk moe_k top_k zero_expert_num "
    "encoder_sparse_step decoder_sparse_step",
    1: "n_group topk_group n_groups first_k_dense_replace num_sparse_encoder_layers num_sparse_decoder_layers",
    _VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size encoder_vocab_size "
    "vocab_size_per_layer_input entity_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len",
}
_LIMITS = {name: size for size, names in _SIZES.items() for name in names.split()}
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "swa_num_key_value_heads")
# What each further attempt leaves at its default, since other sizes of the config depend on it.
_KEPT = (
    (),
    ("embed_dim",),
    ("image_size", "patch_size", "embed_dim"),
    ("head_dim", "rotary_dim", "sliding_window"),
    ("hidden_size",),
    ("depth",),
)
# Sizes that some configs leave unset, and some models then cannot do without.
_UNSET = {"head_dim": 16, "num_key_value_heads": 2, "vocab_size": _VOCABULARY, "pad_token_id": 0, "n_shared_experts": 1}
_UNSET |= {"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2}
# So that one of a hybrid's two layers is an attention.
_HYBRID = {"attn_layer_period": 2, "attn_layer_offset": 1, "attn_layer_indices": [1]}
_HYBRID |= {"block_types": ["recurrent", "attention"]}


class Unbuilt(Exception):
    """transformers itself does not build or run the architecture at a tiny size."""


def names() -> list[str]:
    """Each is `task/model type`."""
    return [f"{task}/{model_type}" for task, mapping in TASKS.items() for model_type in mapping]


def build(name: str) -> tuple[Any, dict[str, torch.Tensor]]:
    """A model in fp32 and eval mode, and a padded batch on which it gives finite logits."""
    task, model_type = name.split("/")
    classes = TASKS[task][model_type]
    errors = []
    for unset, kept in itertools.product(((), tuple(_UNSET)), _KEPT):
        try:
            model_class = getattr(transformers, classes if isinstance(classes, str) else classes[0])
            config_class = model_class.config_class or configuration_auto.CONFIG_MAPPING[model_type]
            settings = _shrunk(config_class(), kept, unset) | _for_task(task, config_class())
            return _tried(model_class, config_class(**settings))
        except Exception as error:
            errors.append(error)
    raise Unbuilt(f"{type(errors[0]).__name__}: {' '.join(str(errors[0]).split())[:120]}") from errors[0]


def _tried(model_class: Any, config: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    with torch.device("meta"):
        if sum(parameter.numel() for parameter in model_class(config).parameters()) > _MAX_PARAMETERS:
            raise ValueError("the shrunk config is still too large")
    torch.manual_seed(0)
    model = randomise(model_class(config).eval(), gain=5.0)
    inputs = made_up_inputs(model, _BATCH, _LENGTH)
    if "pixel_values" in inputs and not hasattr(getattr(config, "vision_config", config), "image_size"):
        inputs["pixel_values"] = inputs["pixel_values"][..., :64, :64].clone()
    with torch.no_grad():
        if not model(**inputs).logits.isfinite().any():
            raise ValueError("its logits are not finite")
    return model, inputs


def _for_task(task: str, default: Any) -> dict[str, Any]:
    """An encoder's config describes a causal model only if it says so."""
    return {"is_decoder": True} if task == "causal" and "is_decoder" in vars(default) else {}


def _shrunk(default: Any, kept: tuple[str, ...], unset: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in _changes(default, kept, unset) if name not in kept}


def _changes(default: Any, kept: tuple[str, ...], unset: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    layers = None
    with contextlib.suppress(Exception):
        layers = default.num_hidden_layers
    for name, value in vars(default).items():
        if isinstance(value, transformers.PreTrainedConfig):
            named = {"model_type": value.model_type} if value.model_type else {}
            yield name, named | _shrunk(value, kept, unset)
        elif type(value) is int and name in _KEY_HEADS:
            yield name, 4 if value == vars(default).get("num_attention_heads") else min(value, 2)
        elif type(value) is int and value > _LIMITS.get(name, value):
            yield name, _LIMITS[name]
        elif value is None and name in unset:
            yield name, _UNSET[name]
        elif name in _HYBRID:
            yield name, _HYBRID[name]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            token = value[0] if isinstance(value, list | tuple) else value
            yield name, token if token < _VOCABULARY else 2 + token % (_VOCABULARY - 2)
        elif name in ("depths", "depth", "block_sizes") and isinstance(value, list | tuple):
            yield name, [min(depth, 2 if place == 0 else 1) for place, depth in enumerate(value)]
        elif isinstance(value, list | tuple) and len(value) == layers and layers > 4:
            yield name, [value[0], next((other for other in value if other != value[0]), value[0])]
