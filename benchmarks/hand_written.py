"""A Llama decoder written for torch.compile, in the manner of gpt-fast.

Its whole step, the choice of the token included, is one CUDA graph, and its loop never waits for the GPU. So beside
it, fxfuse gains only what its kernels gain.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class _Layer(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, layer: Any, slots: int) -> None:
        super().__init__()
        attention = layer.self_attn
        self.norms = nn.ModuleList([layer.input_layernorm, layer.post_attention_layernorm])
        self.mlp, self.output, self.size = layer.mlp, attention.o_proj, attention.head_dim
        weights = [linear.weight for linear in (attention.q_proj, attention.k_proj, attention.v_proj)]
        self.heads = [len(weight) // self.size for weight in weights]
        self.qkv = nn.Linear(weights[0].shape[1], sum(map(len, weights)), bias=False, device="meta")
        self.qkv.weight = nn.Parameter(torch.cat(weights))
        for name in ("keys", "values"):
            self.register_buffer(name, weights[0].new_zeros(self.heads[1], slots, self.size))

    def forward(self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, hidden: Tensor) -> Tensor:
        """`x` is [tokens, width]."""
        q, k, v = self.qkv(self.norms[0](x)).unflatten(1, (-1, self.size)).transpose(0, 1).split(self.heads)
        q, k = (t * cos + torch.cat([-t[..., self.size // 2 :], t[..., : self.size // 2]], -1) * sin for t in (q, k))
        self.keys[:, positions], self.values[:, positions] = k, v
        # As sums of products, which Inductor fuses with their neighbours: [key heads, group, tokens, slots, size].
        keys, values = (cache[:, None, None].float() for cache in (self.keys, self.values))
        scores = (q.unflatten(0, (self.heads[1], -1))[..., None, :] * keys).sum(-1) * self.size**-0.5
        mixed = (scores.masked_fill(hidden, -torch.inf).softmax(-1)[..., None] * values).sum(-2)
        x = x + self.output(mixed.to(x.dtype).permute(2, 0, 1, 3).flatten(1))
        return x + self.mlp(self.norms[1](x))  # type: ignore[no-any-return]


class Decoder(nn.Module):
    """For one sequence of at most `slots` tokens, on the weights of transformers' `model`."""

    cos: Tensor
    sin: Tensor

    def __init__(self, model: Any, slots: int, **compiling: Any) -> None:
        super().__init__()
        self.embedding, self.norm, self.head = model.model.embed_tokens, model.model.norm, model.lm_head
        self.layers = nn.ModuleList(_Layer(layer, slots) for layer in model.model.layers)
        tables = model.model.rotary_emb(self.head.weight, torch.arange(slots, device=model.device)[None])
        for name, table in zip(("cos", "sin"), tables, strict=True):
            self.register_buffer(name, table[0])
        self._step = torch.compile(self.forward, **compiling)

    def forward(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The next token, and its logits."""
        hidden = torch.arange(len(self.cos), device=tokens.device) > positions[:, None]
        x, cos, sin = self.embedding(tokens), self.cos[positions], self.sin[positions]
        for layer in self.layers:
            x = layer(x, positions, cos, sin, hidden)
        logits = self.head(self.norm(x[-1:]))
        return logits.argmax(-1), logits

    def generate(
        self, input_ids: Tensor, max_new_tokens: int, logits_processor: Sequence[Callable[..., Tensor]] = (), **_: Any
    ) -> Tensor:
        """Greedy, and with no end token."""
        (prompt,) = input_ids
        positions, tokens = torch.arange(len(prompt), device=prompt.device), [prompt]
        for step in range(max_new_tokens):
            token, logits = (self._step if step else self)(tokens[-1], positions)
            for processor in logits_processor:
                token = processor(None, logits.float()).argmax(-1)
            tokens.append(token.clone())
            positions = positions[-1:] + 1
        return torch.cat(tokens)[None]
