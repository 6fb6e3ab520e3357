"""CPU versions of the ops that torch has only for CUDA, or that take more dtypes there.

Each returns the leading outputs of its op.
"""

import math

import torch


def _scores(q, k, bias, dropout, causal, scale):
    assert not dropout, "the simulator has no dropout in the vendor's attention"
    scores = q.float() @ _for_each_query_head(k, q).mT * (scale or q.shape[-1] ** -0.5) + (0 if bias is None else bias)
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device="cpu")
    return scores.masked_fill(~visible.tril(), -math.inf) if causal else scores


def _for_each_query_head(tensor, q):
    return tensor.float().repeat_interleave(q.shape[1] // tensor.shape[1], 1)


def _weights(scores):
    return scores.softmax(-1).nan_to_num(0)


def _gradients(d_out, q, k, v, scores, scale):
    weights, d_out = _weights(scores), d_out.float()
    d_weights = d_out @ _for_each_query_head(v, q).mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) * (scale or q.shape[-1] ** -0.5)
    d_k, d_v = (t.unflatten(1, (k.shape[1], -1)).sum(2) for t in (d_scores.mT @ q.float(), weights.mT @ d_out))
    return d_scores @ _for_each_query_head(k, q), d_k, d_v


def _flash(q, k, v, dropout=0.0, causal=False, *_, scale=None):
    scores = _scores(q, k, None, dropout, causal, scale)
    return _weights(scores) @ _for_each_query_head(v, q), scores.logsumexp(-1)


def _flash_backward(d_out, q, k, v, *others, scale=None):
    *_, dropout, causal, _seed, _offset = others
    return _gradients(d_out, q, k, v, _scores(q, k, None, dropout, causal, scale), scale)


def _window(q, k, window_size_left=None, window_size_right=None):
    """As a bias. FlashAttention includes both ends, and aligns the last query with the last key."""
    distance = torch.arange(-k.shape[2], 0, device="cpu") - torch.arange(-q.shape[2], 0, device="cpu")[:, None]
    left, right = (math.inf if size is None or size < 0 else size for size in (window_size_left, window_size_right))
    return torch.where((-left <= distance) & (distance <= right), 0.0, -math.inf)


def _windowed(q, k, v, starts, _starts, _queries, _keys, dropout, causal, _debug, *, scale=None, **sizes):
    assert starts is None, "the simulator has no sequences of varying lengths"
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    scores = _scores(q, k, _window(q, k, **sizes), dropout, causal, scale)
    return (_weights(scores) @ _for_each_query_head(v, q)).transpose(1, 2), scores.logsumexp(-1)


def _windowed_backward(d_out, q, k, v, *others, scale=None, **sizes):
    *_, dropout, causal, _seed, _offset = others
    d_out, q, k, v = (tensor.transpose(1, 2) for tensor in (d_out, q, k, v))
    gradients = _gradients(d_out, q, k, v, _scores(q, k, _window(q, k, **sizes), dropout, causal, scale), scale)
    return [gradient.transpose(1, 2) for gradient in gradients]


def _efficient(q, k, v, bias, _, dropout=0.0, causal=False, *, scale=None):
    return _weights(_scores(q, k, bias, dropout, causal, scale)) @ _for_each_query_head(v, q)


def _efficient_backward(d_out, q, k, v, bias, _out, _total, _seed, _offset, dropout, needed, causal=False, scale=None):
    assert not needed[3], "the simulator has no gradient for the bias of the vendor's attention"
    return _gradients(d_out, q, k, v, _scores(q, k, bias, dropout, causal, scale), scale)


def _product(left, right, _):
    return left.float() @ right.float()


def _layer_norm_backward(*args):
    """On CUDA the statistics are in fp32 whatever the weights are in."""
    return torch.ops.aten.native_layer_norm_backward(*(x.float() if torch.is_tensor(x) else x for x in args))


ON_CPU = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_flash_attention_forward": _windowed,
    "_flash_attention_backward": _windowed_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "mm.dtype": _product,
    "bmm.dtype": _product,
    "_softmax": lambda x, dim, widens: (x.float() if widens else x).softmax(dim),
    "_log_softmax": lambda x, dim, widens: (x.float() if widens else x).log_softmax(dim),
    "_softmax_backward_data": lambda *args: torch.ops.aten._softmax_backward_data(*args[:3], args[0].dtype),
    "native_layer_norm_backward": _layer_norm_backward,
    "_conv_depthwise2d": lambda x, weight, _, *args: torch.conv2d(x, weight, *args, groups=x.shape[1]),
    "histc": lambda x, *args: x.float().histc(*args),
}
