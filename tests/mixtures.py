"""Small mixtures of experts from transformers."""

import torch
import transformers

from testbed.models import randomise

_SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 50}
_SIZES |= {"intermediate_size": 48, "num_experts_per_tok": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SHARED = {"moe_intermediate_size": 48, "shared_expert_intermediate_size": 16}
_GROUPS = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 0, "num_experts_per_tok": 3}
_SETTINGS = {
    "mixtral": {"num_local_experts": 5},
    "qwen2_moe": {"num_experts": 6, **_SHARED},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 48, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 5, "sliding_window": 64},
    "glm4_moe": {"moe_intermediate_size": 48, **_GROUPS},
    "llama4_text": {"num_local_experts": 5, "intermediate_size_mlp": 16},
    "granitemoe": {"num_local_experts": 5, "num_experts_per_tok": 1},
}
NAMES = tuple(name for name in _SETTINGS if name != "llama4_text")  # which has only a spelling of its own


def mixture(name, spelling="grouped_mm", layers=1, **changed):
    settings = _SIZES | _SETTINGS[name] | changed
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=layers, **settings)
    model = randomise(transformers.AutoModelForCausalLM.from_config(config, experts_implementation=spelling), gain=10.0)
    with torch.no_grad():
        for label, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.dim() == 3 or "correction" in label:
                tensor.normal_(std=0.2)
    return model.eval()


def block_of(name, spelling="grouped_mm", **changed):
    """The router and the experts alone."""
    layer = mixture(name, spelling, **changed).model.layers[0]
    return getattr(layer, {"granitemoe": "block_sparse_moe", "llama4_text": "feed_forward"}.get(name, "mlp"))
