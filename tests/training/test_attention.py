"""The backward pass of attention and of rotary embeddings, on an H100's tiles."""

import math

import pytest
import torch
import torch.nn.functional as F

from fxfuse.codegen.arguments import tensors_in
from tests.support import Block
from tests.training.support import check_step, leaves

sdpa = F.scaled_dot_product_attention
LENGTH = 37  # more than one fp32 tile each way
LOWEST = torch.finfo(torch.float32).min


def window():
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    return (distance >= 0) & (distance < 3)


def hidden_rows():
    return window() & (torch.arange(LENGTH) > 4)


def with_sink(m, q, k, v):
    sinks = m.sink.reshape(1, -1, 1, 1).expand(len(q), -1, LENGTH, 1)
    return torch.cat([(q @ k.mT).masked_fill(~hidden_rows(), -math.inf), sinks], -1).softmax(-1)[..., :-1] @ v


FORMS = {
    "causal, grouped": lambda m, q, k, v: sdpa(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True),
    "fewer queries, narrower values": lambda m, q, k, v: sdpa(q[:, :, :5], k, v[..., :3], is_causal=True),
    "window, with rows that see nothing": lambda m, q, k, v: sdpa(q, k, v, hidden_rows()),
    "a finite mask that hides whole rows": lambda m, q, k, v: (
        (q @ k.mT + torch.where(hidden_rows(), 0.0, LOWEST)).softmax(-1) @ v
    ),
    "a learnt bias under a mask": lambda m, q, k, v: sdpa(q, k, v, m.bias.masked_fill(~window(), -math.inf)),
    "soft cap and a learnt scale": lambda m, q, k, v: (
        (torch.tanh(q @ k.mT / 3) * m.sink[:, None, None]).softmax(-1) @ v
    ),
    "a learnt factor after the softmax": lambda m, q, k, v: ((q @ k.mT).softmax(-1) * m.bias) @ v,
    "a sink, with rows that see nothing else": with_sink,
    "a sum of exponentials that overflows": lambda m, q, k, v: (
        ((e := (q @ k.mT * 0.01 + 88).exp()) / e.sum(-1, keepdim=True)) @ v
    ),
    "two axes": lambda m, q, k, v: (q[0, 0] @ k[0, 0].T).softmax(-1) @ v[0, 0],
    "keys that the batch shares": lambda m, q, k, v: (q @ k[:1].mT).softmax(-1) @ v[:1],
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_of_attention(name, watched):
    batch = 2 if "batch" in name else 1
    ran = check_step(Block(FORMS[name], bias=(2, LENGTH, LENGTH), sink=(2,)), *leaves(*[(batch, 2, LENGTH, 8)] * 3))
    assert (ran.forward["attention"], ran.backward["attention_grad"], ran.heavy) == (1, 1, {})


@pytest.mark.parametrize("name", ["causal, grouped", "a sink, with rows that see nothing else"])
def test_the_references_have_the_same_gradients(name):
    ran = check_step(Block(FORMS[name], sink=(2,)), *leaves(*[(1, 2, LENGTH, 8)] * 3), options={"kernels": "torch"})
    assert (ran.forward + ran.backward, [remark.kind for remark in ran.remarks]) == ({}, ["fused"])


def test_no_tensor_as_large_as_the_scores_is_kept_or_made(watched):
    check_step(Block(FORMS["causal, grouped"]), *leaves(*[(1, 2, LENGTH, 8)] * 3))
    tensors = [t for call, _, _ in watched.launched for t in tensors_in(call.arguments)]
    assert max(t.numel() for t in tensors) == 2 * LENGTH * 8


def halves(x, cos, sin):
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def pairs(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def parted(x, cos, sin):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos[..., :4], sin[..., :4]
    return torch.cat([even * cos - odd * sin, odd * cos + even * sin], -1)


def partial(x, cos, sin):
    turned = x[..., :4] * cos[..., :4] + torch.cat([-x[..., 2:4], x[..., :2]], -1) * sin[..., :4]
    return torch.cat([turned, x[..., 4:]], -1)


@pytest.mark.parametrize(
    ("rotate", "normed", "launches"), [(halves, False, 2), (pairs, False, 2), (partial, True, 4), (parted, True, None)]
)
def test_a_rotary_embedding(rotate, normed, launches, watched):
    def attend(m, q, k, v, cos, sin):
        q, k = (rotate(F.rms_norm(x, (8,), m.w) if normed else x, cos, sin) for x in (q, k))
        return sdpa(q, k, v)

    tables = leaves((8, 8), (8, 8)) if launches is None else torch.randn(2, 8, 8)
    ran = check_step(Block(attend, w=(8,)), *leaves(*[(2, 2, 8, 8)] * 3), *tables)
    assert (ran.forward, ran.heavy) == ({"heads": 2, "attention": 1}, {})
    assert ran.backward["heads"] == launches or (launches is None and ran.backward["heads"] > 4)
