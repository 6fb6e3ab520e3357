"""The attention that a knowledgeable user would give a rival, in place of what transformers does by itself.

With `use_cache=False` transformers builds a dense mask, which rules out causal flash attention. With any mask it copies
K and V for each query head.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from benchmarks.bench import Bench
from benchmarks.workloads import Workload, padding_mask
from fxfuse.reports.text import summary
from testbed.checks import require

FLEX = "flex"
_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def use_fastest(bench: Bench, model: Any, workload: Workload) -> dict[str, Any]:
    """Times each kernel that takes the workload's shapes, and gives the model the fastest."""
    if not bench.gpu or model.config._attn_implementation != "sdpa":
        return {}
    if workload.packed:  # no dense mask comes near a block mask, which transformers derives from the positions
        model.set_attn_implementation("flex_attention")
        return {"attention": FLEX}
    is_masked = bool(workload.new_tokens or workload.shortest)
    names = ["cudnn"] * torch.backends.cuda.cudnn_sdp_enabled() + ["efficient" if is_masked else "flash"]
    milliseconds, refused = {}, {}
    for name in names + [FLEX] * bool(workload.shortest):
        try:
            milliseconds[name] = bench.kernel_ms(_trial(name, model, workload))
        except RuntimeError as error:
            refused[name] = summary(error)
    require(milliseconds, f"no attention kernel ran: {refused}")
    use(fastest := min(milliseconds, key=milliseconds.__getitem__), model, is_masked=is_masked)
    return {"attention": fastest, "attention_ms": milliseconds, "attention_refused": refused}


def use(name: str, model: Any, *, is_masked: bool) -> None:
    key = f"rival_{list(_BACKENDS).index(name) if name != FLEX else ''}{is_masked}"  # transformers reads into "flash"
    AttentionInterface.register(key, _attention(name))
    if is_masked:  # for a name that it does not know, transformers builds no mask
        AttentionMaskInterface.register(key, sdpa_mask)
    model.config._attn_implementation = key
    if name == FLEX:
        model.register_forward_pre_hook(_pass_block_mask, with_kwargs=True)


def require_called(name: str | None, code: str) -> None:
    """`code` is what Inductor generated for the rival."""
    op = "flex_attention" if name == FLEX else f"torch.ops.aten._scaled_dot_product_{name}_attention"
    require(name is None or op in code, f"the rival was given {name} attention, and its code does not call {op}")


def masked_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **settings: Any) -> Tensor:
    """Not every kernel takes a mask with grouped heads. As queries, a group's heads read K and V once."""
    group, queries = q.shape[1] // k.shape[1], q.shape[2]
    mask = mask.repeat(1, 1, group, 1) if group > 1 and mask.shape[2] > 1 else mask
    out = F.scaled_dot_product_attention(q.unflatten(1, (-1, group)).flatten(2, 3), k, v, mask, **settings)
    return out.unflatten(2, (group, queries)).flatten(1, 2)


def _attention(name: str) -> Callable[..., tuple[Tensor, None]]:
    def attend(
        module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float = 0.0, scaling: Any = None, **rest: Any
    ) -> tuple[Tensor, None]:
        is_causal, grouped = bool(rest.get("is_causal", module.is_causal)), q.shape[1] != k.shape[1]
        if isinstance(mask, BlockMask):
            out: Any = flex_attention(q, k, v, block_mask=mask, scale=scaling, enable_gqa=grouped)
        elif 1 < q.shape[2] < k.shape[2] or name == FLEX:  # the prompt of a `generate`, which is not timed
            return sdpa_attention_forward(module, q, k, v, mask, dropout, scaling, **rest)  # type: ignore[no-any-return]
        else:
            with sdpa_kernel(_BACKENDS[name]):
                if mask is None:
                    out = F.scaled_dot_product_attention(
                        q, k, v, None, dropout, is_causal, scale=scaling, enable_gqa=grouped
                    )
                else:
                    out = masked_sdpa(q, k, v, mask, dropout_p=dropout, scale=scaling)
        return out.transpose(1, 2).contiguous(), None

    return attend


def _pass_block_mask(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Once for all layers, from an encoder's padding mask or from that of a decode step."""
    mask, queries = kwargs["attention_mask"], kwargs["input_ids"].shape[1]
    if mask.dim() == 4 and queries > 1:
        return args, kwargs
    return args, kwargs | {"attention_mask": _block_mask(mask.flatten(1).bool(), queries)}


def _block_mask(seen: Tensor, queries: int) -> BlockMask:
    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return seen[batch, key]

    return create_block_mask(sees, len(seen), None, queries, seen.shape[1], device=seen.device)


def _trial(name: str, model: Any, workload: Workload) -> Callable[[], object]:
    """One layer's attention. A decode step is the last of the generation."""
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    queries, keys = 1 if workload.new_tokens else workload.length, workload.length + workload.new_tokens
    shapes = [(queries, heads), *[(keys, getattr(config, "num_key_value_heads", heads))] * 2]
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    q, k, v = (
        torch.randn(workload.batch, count, length, size, dtype=model.dtype, device=model.device)
        for length, count in shapes
    )
    seen = F.pad(padding_mask(model, workload), (0, workload.new_tokens), value=1).bool()
    attend, mask = _attention(name), seen[:, None, None] if workload.new_tokens or workload.shortest else None
    module = types.SimpleNamespace(is_causal=model.can_generate())
    if name == FLEX:
        return functools.partial(torch.compile(attend, dynamic=False), module, q, k, v, _block_mask(seen, queries))
    return functools.partial(attend, module, q, k, v, mask)
