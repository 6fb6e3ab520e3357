import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import Block, check

N = 4  # every axis, so that no wrong match is saved by a shape
sdpa = F.scaled_dot_product_attention


def inputs(dtype=torch.float32):
    """The mask hides every key from one query."""
    mask = torch.rand(N, 1, N, N) > 0.4
    mask[..., 0], mask[1, 0, 2] = True, False
    return *(torch.randn(N, N, N, N).to(dtype) for _ in range(3)), mask


def additive(mask, like, fill):
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(~mask, fill)


def repeated(x):
    return x[:, :2, None].expand(N, 2, 2, N, N).reshape(N, N, N, N)


def in_place(m, q, k, v, mask):
    scores = q @ k.mT
    scores /= 2
    scores += m.bias
    scores.masked_fill_(~mask, -1e4)
    return scores.softmax(-1) @ v


def same_tensor_twice(m, q, k, v, mask):
    x = q * 0.5
    return (x @ x.mT).softmax(-1) @ x


def folded(m, q, k, v, mask):
    q, k, v = (t.reshape(N * N, N, N) for t in (q, k, v))
    scores = torch.bmm(q, k.mT).view(N, N, N, N).masked_fill(~mask, -9.0) + m.bias
    return torch.bmm(scores.view(-1, N, N).softmax(-1), v)


def folded_bias(m, q, k, v, mask):
    scores = torch.baddbmm(m.bias.repeat(N, 1, 1)[:, :1], q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.5, beta=2)
    return scores.view(N, N, N, N).masked_fill(~mask, -9.0).softmax(-1) @ v


def softmax_by_hand(m, q, k, v, mask):
    scores = (q @ k.mT).masked_fill(~mask, -math.inf)
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def folded_from_the_start(m, q, k, v, mask):
    batch, heads, length, _ = q.shape
    q, k, v = (t.flatten(0, 1) + 1 for t in (q, k, v))
    scores = torch.bmm(q, k.mT).view(batch, heads, length, length).tanh()
    return torch.bmm(scores.view(batch * heads, length, length).softmax(-1), v)


SPELLINGS = {
    "folded from the start": folded_from_the_start,
    "folded, with one head in all": lambda m, q, k, v, mask: folded_from_the_start(
        m, q[:1, :1], k[:1, :1], v[:1, :1], mask
    ),
    "shifted before the softmax": lambda m, q, k, v, mask: (
        ((s := q @ k.mT) - s.amax(-1, True).detach()).softmax(-1) @ v
    ),
    "einsum, one key head": lambda m, q, k, v, mask: torch.einsum(
        "bhij,bjd->bhid", torch.einsum("bhid,bjd->bhij", q, k[:, 0]).softmax(-1), v[:, 0]
    ),
    "the minimum as it prints": lambda m, q, k, v, mask: (
        (q @ k.mT + (1 - mask.float()) * -3.4028235e38).softmax(-1) @ v
    ),
    "an expanded mask": lambda m, q, k, v, mask: (s := q @ k.mT).masked_fill(mask.expand_as(s), -9.0).softmax(-1) @ v,
    "values without heads": lambda m, q, k, v, mask: (q @ k[:1, :1].mT).softmax(-1) @ v[0, 0],
    "a fill that fp16 does not hold": lambda m, q, k, v, mask: (
        torch.where(mask, q @ k.mT, torch.tensor(-1e9)).softmax(-1) @ v
    ),
    "batch and heads folded": folded,
    "baddbmm": folded_bias,
    "baddbmm, addend unread": lambda m, q, k, v, mask: (
        torch.baddbmm(m.bias * math.nan, q[0], k[0].mT, beta=0).softmax(-1) @ v[0]
    ),
    "softmax by hand": softmax_by_hand,
    "sdpa": lambda m, q, k, v, mask: sdpa(q, k, v),
    "sdpa, causal": lambda m, q, k, v, mask: sdpa(q, k, v, is_causal=True, scale=0.7),
    "sdpa, causal, fewer queries": lambda m, q, k, v, mask: sdpa(q[:, :, :2], k, v, is_causal=True),
    "sdpa, causal, fewer keys": lambda m, q, k, v, mask: sdpa(q, k[:, :, :2], v[:, :, :2], is_causal=True),
    "sdpa, boolean mask": lambda m, q, k, v, mask: sdpa(q, k, v, mask),
    "sdpa, infinite mask": lambda m, q, k, v, mask: sdpa(q, k, v, additive(mask, q, -math.inf)),
    "sdpa, bias": lambda m, q, k, v, mask: sdpa(q, k, v, m.bias),
    "sdpa, grouped": lambda m, q, k, v, mask: sdpa(q, k[:, :2], v[:, :2], mask, enable_gqa=True),
    "sdpa, narrower values": lambda m, q, k, v, mask: sdpa(q, k, v[..., :3]),
    "plain": lambda m, q, k, v, mask: torch.softmax(q @ k.transpose(-1, -2) / math.sqrt(q.size(-1)), -1) @ v,
    "keys not transposed": lambda m, q, k, v, mask: (q @ k).softmax(-1) @ v,
    "values transposed": lambda m, q, k, v, mask: (q @ k.mT).softmax(-1) @ v.mT,
    "scaled factors": lambda m, q, k, v, mask: ((q * 0.5) @ (k / 3).mT).softmax(3) @ v,
    "infinite fill": lambda m, q, k, v, mask: (q @ k.mT).masked_fill(mask == 0, -math.inf).softmax(-1) @ v,
    "minimum added": lambda m, q, k, v, mask: (
        F.softmax(q @ k.mT + additive(mask, q, torch.finfo(q.dtype).min), -1, dtype=torch.float32).to(q.dtype) @ v
    ),
    "where": lambda m, q, k, v, mask: torch.where(mask, q @ k.mT, torch.tensor(-5.0, dtype=q.dtype)).softmax(-1) @ v,
    "mask, then scale": lambda m, q, k, v, mask: ((q @ k.mT + m.bias) * 0.3).softmax(-1) @ v,
    "soft cap": lambda m, q, k, v, mask: (torch.tanh(q @ k.mT / 2) * 2 + m.bias[:, :1]).softmax(-1) @ v,
    "scores in fp32": lambda m, q, k, v, mask: (q.float() @ k.float().mT).softmax(-1).type_as(v) @ v,
    "scale from the length": lambda m, q, k, v, mask: (q @ k.mT * k.shape[2] ** -0.5).softmax(-1) @ v,
    "repeated heads": lambda m, q, k, v, mask: (q @ repeated(k).mT + m.bias).softmax(-1) @ repeated(v),
    "only keys repeated": lambda m, q, k, v, mask: (q @ repeated(k).mT).softmax(-1) @ v,
    "interleaved heads": lambda m, q, k, v, mask: sdpa(q, *(t[:, :2].repeat_interleave(2, 1) for t in (k, v))),
    "tiled heads": lambda m, q, k, v, mask: sdpa(
        q, *(t[:, None, :2].expand(N, 2, 2, N, N).flatten(1, 2) for t in (k, v))
    ),
    "one key head": lambda m, q, k, v, mask: (q @ k[:, :1].mT).softmax(-1) @ v[:, :1],
    "keys shared by the batch": lambda m, q, k, v, mask: (q @ k[0].mT).softmax(-1) @ v[0],
    "bmm": lambda m, q, k, v, mask: torch.bmm(torch.bmm(q[0], k[0].transpose(1, 2)).softmax(-1), v[0]),
    "matrices": lambda m, q, k, v, mask: (q[0, 0] @ k[0, 0].T).softmax(-1) @ v[0, 0],
    "einsum": lambda m, q, k, v, mask: torch.einsum(
        "bhqk,bkhd->bqhd", torch.einsum("bqhd,bkhd->bhqk", q, k).softmax(-1), v
    ),
    "heads merged": lambda m, q, k, v, mask: ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).reshape(N, N, -1),
    "heads transposed": lambda m, q, k, v, mask: ((q @ k.mT).softmax(-1) @ v).transpose(1, 2),
    "in place": in_place,
    "same tensor twice": same_tensor_twice,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_is_one_kernel(name):
    ran = check(Block(SPELLINGS[name], bias=(N, N, N)), *inputs())
    assert (ran.kernels, ran.heavy) == ({"attention": 1}, {})
    assert [(remark.kind, remark.rule) for remark in ran.remarks] == [("fused", "attention")]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["sdpa, boolean mask", "infinite fill", "minimum added", "scores in fp32"])
def test_half_precision_and_fully_masked_rows(name, dtype):
    model, given = Block(SPELLINGS[name], bias=(N, N, N)).to(dtype), inputs(dtype)
    untouched = model(*given)
    ran = check(model, *given)
    assert (ran.kernels, ran.heavy) == ({"attention": 1}, {})
    torch.testing.assert_close(ran.output[1, :, 2], untouched[1, :, 2], atol=2e-2, rtol=2e-2, equal_nan=True)


@pytest.mark.parametrize(
    "name", ["sdpa, causal", "sdpa, grouped", "sdpa, bias", "infinite fill", "repeated heads", "values without heads"]
)
def test_the_reference_means_the_same(name):
    ran = check(Block(SPELLINGS[name], bias=(N, N, N)), *inputs(), options={"kernels": "torch"})
    assert not ran.kernels
    assert [remark.kind for remark in ran.remarks] == ["fused"]


@pytest.mark.parametrize("name", ["repeated heads", "interleaved heads"])
def test_grouped_heads_are_not_copied(name):
    assert check(Block(SPELLINGS[name], bias=(N, N, N)), *inputs()).work == {}


def test_a_constant_tensor_is_rounded_as_torch_rounds_it():
    model, given = Block(SPELLINGS["a fill that fp16 does not hold"]), inputs(torch.float16)
    assert check(model, *given, half=True).output[1, :, 2].isnan().all()


@pytest.mark.oldest
@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize("autocast", [False, True])
def test_an_fp32_mask_on_half_precision_is_rounded_only_under_autocast(kernels, autocast):
    q, k, v, mask = inputs(torch.bfloat16)
    bias = additive(mask, q.float(), torch.finfo(torch.float32).min) + 500 + torch.randn(N, N)
    model = Block(lambda m, *given: sdpa(*given))
    with torch.autocast("cpu", enabled=autocast):
        ran = check(model, q, k, v, bias, half=True, options={"kernels": kernels})
    assert [remark.kind for remark in ran.remarks] == ["fused"]
    assert bool(ran.output[1, :, 2].any()) != autocast


def probabilities_returned(m, q, k, v):
    probabilities = (q @ k.mT).softmax(-1)
    return probabilities @ v, probabilities


def scores_returned(m, q, k, v):
    scores = q @ k.mT
    return scores.softmax(-1) @ v, scores


def keys_written(m, q, k, v):
    scores = q @ k.mT
    k.zero_()
    v.copy_(k + 1)
    return scores.softmax(-1) @ v


NEAR_MISSES = {
    "writes into an existing": lambda m, q, k, v: torch.matmul((q @ k.mT).softmax(-1), v, out=q).mul_(2),
    "does not subtract": lambda m, q, k, v: (e := (q @ k.mT).exp()) @ v / e.sum(-1, keepdim=True),
    "in different ways": lambda m, q, k, v: (
        (q @ k.mT).view(-1, N, N).view(2, 8, N, N).tanh().view(-1, N, N).softmax(-1) @ v.flatten(0, 1)
    ),
    "axis 2": lambda m, q, k, v: (q @ k.mT).softmax(-2) @ v,
    "not elementwise": lambda m, q, k, v: (q @ k.mT).tril().softmax(-1) @ v,
    "not to the left": lambda m, q, k, v: v @ (q @ k.mT).softmax(-1),
    "aten.add": lambda m, q, k, v: ((q @ k.mT).softmax(-1) + q) @ v,
    "rounded to another dtype": lambda m, q, k, v: (q @ k.mT).softmax(-1).bfloat16().float() @ v,
    "probabilities are also": probabilities_returned,
    "scores are also": scores_returned,
    "a write": keys_written,
    "float64": lambda m, q, k, v: sdpa(q.double(), k.double(), v.double()),
    "head size is over 512": lambda m, q, k, v: sdpa(q.repeat(1, 1, 1, 129), k.repeat(1, 1, 1, 129), v),
    "2 to 4 axes": lambda m, q, k, v: sdpa(q[None], k[None, :, :2], v[None, :, :2], enable_gqa=True),
    "queries are broadcast": lambda m, q, k, v: (q[:1] @ k.mT).softmax(-1) @ v,
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_stays_and_says_why(reason):
    ran = check(Block(NEAR_MISSES[reason]), *inputs()[:3])
    assert not ran.kernels
    assert reason in ran.reasons("missed", "declined")


@pytest.mark.parametrize(
    "function", [lambda m, q: sdpa(q, q, q, dropout_p=1.0), lambda m, q: F.dropout((q @ q.mT).softmax(-1), 1.0) @ q]
)
def test_dropout_of_everything_is_declined(function):
    ran = check(Block(function), inputs()[0])
    assert not ran.kernels
    assert "dropout" in ran.reasons("declined")
