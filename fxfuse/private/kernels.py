"""Vendor kernels that torch has no public call for. SDPA neither returns the log-sum-exp nor takes it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

aten = torch.ops.aten


def forward(name: str, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Runs the vendor's attention `name`, and returns its result and the log-sum-exp as [batch, heads, length, 1]."""
    if name == "cudnn":
        out, log_total, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)
    elif name == "flash":
        out, log_total, *_ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
    else:
        out, log_total = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, scale=scale)
    return out, log_total.reshape(*q.shape[:-1], 1)


def backward(
    name: str, d_out: Tensor, factors: Sequence[Tensor], out: Tensor, log_total: Tensor, causal: bool, scale: float
) -> Sequence[Tensor]:
    """Returns the gradients of q, k and v, which are the `factors`, from the vendor's attention `name`."""
    given, lengths = (d_out, *factors, out), (None, None, factors[0].shape[-2], factors[1].shape[-2])
    if name == "cudnn":
        unused = out.new_empty((), dtype=torch.int64)  # dropout's seed and offset
        op = aten._scaled_dot_product_cudnn_attention_backward
        return op(*given, log_total, unused, unused, None, *lengths, 0.0, causal, scale=scale)
    if name == "flash":
        unused = out.new_empty(2, dtype=torch.uint64)
        op = aten._scaled_dot_product_flash_attention_backward
        return op(*given, log_total.squeeze(-1), *lengths, 0.0, causal, unused, unused, scale=scale)
    op = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return op(*given, log_total.squeeze(-1), 0.0, causal, scale=scale)


def scaled_mm(x: Tensor, weight: Tensor) -> Tensor:
    """Returns `x @ weight.T` for FP8 matrices, unscaled, in bf16, which has the range for that."""
    one = x.new_ones((), dtype=torch.float32)
    return torch._scaled_mm(x, weight.mT, one, one, out_dtype=torch.bfloat16)
