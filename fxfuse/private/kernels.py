"""Vendor kernels that torch has no public call for. SDPA neither returns the log-sum-exp nor takes it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten

Window = tuple[int | None, int | None]  # how many keys a query sees before and after its own index, or None for all
PLAIN_WINDOWS = ((None, None), (None, 0))


class Mask(NamedTuple):
    """Only FlashAttention takes a window that is not plain, and only the others a bias."""

    window: Window
    bias: Tensor | None = None

    @property
    def is_causal(self) -> bool:
        return self.window == (None, 0)


def forward(name: str, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
    """Runs the vendor's attention `name`, and returns its result and the log-sum-exp as [batch, heads, length, 1]."""
    causal, bias = mask.is_causal, mask.bias
    if name == "cudnn":
        out, log_total, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True, 0.0, causal, scale=scale)
    elif name == "flash" and mask.window in PLAIN_WINDOWS:
        out, log_total, *_ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
    elif name == "flash":
        given = (*_swapped([q, k, v]), None, None, q.shape[-2], k.shape[-2], 0.0, False, False)
        out, log_total, *_ = aten._flash_attention_forward(*given, scale=scale, **_sides(mask.window))
        out = out.transpose(1, 2)
    else:
        op = aten._scaled_dot_product_flash_attention_for_cpu
        out, log_total = op(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
    return out, log_total.reshape(*q.shape[:-1], 1)


def backward(
    name: str, d_out: Tensor, factors: Sequence[Tensor], out: Tensor, log_total: Tensor, mask: Mask, scale: float
) -> Sequence[Tensor]:
    """Returns the gradients of q, k and v, which are the `factors`, from the vendor's attention `name`."""
    given, lengths = (d_out, *factors, out), (None, None, factors[0].shape[-2], factors[1].shape[-2])
    causal, bias = mask.is_causal, mask.bias
    if name == "cudnn":
        unused = out.new_empty((), dtype=torch.int64)  # dropout's seed and offset
        op = aten._scaled_dot_product_cudnn_attention_backward
        return op(*given, log_total, unused, unused, bias, *lengths, 0.0, causal, scale=scale)
    if name == "flash":
        unused = out.new_empty(2, dtype=torch.uint64)
        rest = (log_total.squeeze(-1), *lengths, 0.0, causal, unused, unused)
        if mask.window in PLAIN_WINDOWS:
            return aten._scaled_dot_product_flash_attention_backward(*given, *rest, scale=scale)
        return _swapped(aten._flash_attention_backward(*_swapped(given), *rest, scale=scale, **_sides(mask.window)))
    op = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return op(*given, log_total.squeeze(-1), 0.0, causal, attn_mask=bias, scale=scale)


def _swapped(tensors: Sequence[Tensor]) -> list[Tensor]:
    """FlashAttention's own ops have the tokens before the heads."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def _sides(window: Window) -> dict[str, Any]:
    return dict(zip(("window_size_left", "window_size_right"), window, strict=True))


def scaled_mm(x: Tensor, weight: Tensor) -> Tensor:
    """Returns `x @ weight.T` for FP8 matrices, unscaled, in bf16, which has the range for that."""
    one = x.new_ones((), dtype=torch.float32)
    return torch._scaled_mm(x, weight.mT, one, one, out_dtype=torch.bfloat16)
