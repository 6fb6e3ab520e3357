"""CPU versions of the ops that torch has only for CUDA. Each returns the leading outputs of its op."""

import math

import torch


def _attention(q, k, v, bias, causal, scale):
    k, v = (t.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    scores = q.float() @ k.mT * (scale or q.shape[-1] ** -0.5) + (0 if bias is None else bias)
    if causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool, device="cpu").tril(), -math.inf)
    return scores.softmax(-1).nan_to_num(0) @ v


def _flash(q, k, v, dropout=0.0, causal=False, *_, scale=None):
    return _attention(q, k, v, None, causal, scale)


def _efficient(q, k, v, bias, _, dropout=0.0, causal=False, *, scale=None):
    return _attention(q, k, v, bias, causal, scale)


def _product(left, right, _):
    return left.float() @ right.float()


ON_CPU = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_efficient_attention": _efficient,
    "mm.dtype": _product,
    "bmm.dtype": _product,
    "histc": lambda x, *args: x.float().histc(*args),
}
