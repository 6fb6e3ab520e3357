"""The two-stream block of a diffusion transformer such as Flux, written without diffusers.

It has a config and takes token ids, as the other reference models do, so the benchmarks need no case of its own.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


class TwoStreamConfig(PreTrainedConfig):
    """The defaults are one block of FLUX.1, whose first `text_tokens` tokens are the prompt's."""

    hidden_size: int = 3072
    intermediate_size: int = 12_288
    num_attention_heads: int = 24
    num_hidden_layers: int = 1
    max_position_embeddings: int = 4096 + 512
    text_tokens: int = 512
    vocab_size: int = 99


class Stream(nn.Module):
    def __init__(self, config: TwoStreamConfig) -> None:
        super().__init__()
        width, inner, self.heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        self.modulation = nn.Linear(width, 6 * width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.q_norm, self.k_norm = (nn.RMSNorm(width // self.heads, eps=1e-6) for _ in range(2))
        self.mlp = nn.Sequential(nn.Linear(width, inner), nn.GELU("tanh"), nn.Linear(inner, width))

    def before(self, x: Tensor, step: Tensor) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Returns q, k and v, and the rest of the modulation."""
        shift, scale, *rest = self.modulation(F.silu(step))[:, None].chunk(6, -1)
        x = _modulated(x, shift, scale)
        q, k, v = (linear(x).unflatten(-1, (self.heads, -1)) for linear in (self.q, self.k, self.v))
        return (self.q_norm(q), self.k_norm(k), v), tuple(rest)

    def after(self, x: Tensor, attended: Tensor, modulation: tuple[Tensor, ...]) -> Any:
        gate, shift, scale, mlp_gate = modulation
        x = x + gate * self.out(attended.contiguous())
        return x + mlp_gate * self.mlp(_modulated(x, shift, scale))


class TwoStreamBlock(nn.Module):
    is_causal = False

    def __init__(self, config: TwoStreamConfig) -> None:
        super().__init__()
        self.config, self.text, self.image = config, Stream(config), Stream(config)

    def forward(self, text: Tensor, image: Tensor, step: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        (of_text, text_rest), (of_image, image_rest) = self.text.before(text, step), self.image.before(image, step)
        q, k, v = (torch.cat(pair, 1) for pair in zip(of_text, of_image, strict=True))
        q, k, v = (each.transpose(1, 2) for each in (_rotated(q, cos, sin), _rotated(k, cos, sin), v))
        attended, _ = ALL_ATTENTION_FUNCTIONS[str(self.config._attn_implementation)](self, q, k, v, None)
        to_text, to_image = attended.flatten(2).split([text.shape[1], image.shape[1]], 1)
        return self.text.after(text, to_text, text_rest), self.image.after(image, to_image, image_rest)


class TwoStreamModel(PreTrainedModel):  # type: ignore[no-untyped-call]
    config: TwoStreamConfig
    angles: Tensor
    _supports_sdpa = True

    def __init__(self, config: TwoStreamConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(TwoStreamBlock(config) for _ in range(config.num_hidden_layers))
        pairs = config.hidden_size // config.num_attention_heads // 2
        angles = 6 * torch.rand(config.max_position_embeddings, 1, pairs, dtype=torch.float32)
        self.register_buffer("angles", angles.repeat_interleave(2, -1))

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Ignores the mask, as Flux attends to a prompt's padding. A row's first token stands for its time step."""
        count, angles = self.config.text_tokens, self.angles[: input_ids.shape[1]]
        text, image, step = map(self.embedding, (input_ids[:, :count], input_ids[:, count:], input_ids[:, 0]))
        cos, sin = angles.cos(), angles.sin()
        for block in self.blocks:
            text, image = block(text, image, step, cos, sin)
        return text, image


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (x.float() * cos + torch.stack([-odd, even], -1).flatten(3).float() * sin).to(x.dtype)
