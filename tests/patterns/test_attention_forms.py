"""Attention in other orders of axes, with other softmaxes, and with steps after the softmax."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import einsum

from fxfuse.runtime.schedules import launches
from tests.patterns.test_attention import N, additive, inputs, sdpa
from tests.support import Block, check


def hidden(q, k, mask, fill=-math.inf):
    return (q @ k.mT).masked_fill(~mask, fill)


def groups(q, k, v):
    return q.unflatten(1, (2, 2)), k[:, :2, None], v[:, :2, None]


def grouped_matmul(m, q, k, v, mask):
    q, k, v = groups(q, k, v)
    return (q @ k.mT + m.bias[0]).masked_fill(~mask[:, None], -9.0).softmax(-1) @ v


def grouped_einsum(m, q, k, v, mask):
    scores = einsum("bqgrd,bkgd->bgrqk", q.unflatten(2, (2, 2)), k[:, :, :2]) + m.bias[0]
    return einsum("bgrqk,bkgd->bqgrd", scores.softmax(-1), v[:, :, :2])


def assigned(m, q, k, v, mask):
    scores = q @ k.mT
    scores[:, :, mask[0, 0]] = -9.0
    return scores.softmax(-1) @ v


def all_in_place(m, q, k, v, mask):
    scores = hidden(q, k, mask)
    scores -= scores.max(dim=-1)[0].unsqueeze(-1)
    scores.exp_()
    return scores.div_(scores.sum(-1)[..., None]) @ v


def divided_last(m, q, k, v, mask):
    scores = hidden(q, k, mask)
    weights = torch.exp(scores - scores.amax(-1, True))
    return weights @ v / weights.sum(-1, keepdim=True)


def exponentials_twice(m, q, k, v, mask):
    scores = hidden(q, k, mask)
    peak = scores.amax(-1, True)
    return torch.exp(scores - peak) / torch.exp(scores - peak).sum(-1, True) @ v


def sink(fill, first=False):
    def attention(m, q, k, v, mask):
        parts = [hidden(q, k, mask, fill), m.bias[:, :1, :1].expand(N, -1, N, -1)]
        joined = torch.cat(parts[:: -1 if first else 1], -1)
        probabilities = (joined - joined.max(-1, True).values).softmax(-1)
        return (probabilities[..., 1:] if first else probabilities[..., :-1]) @ v

    return attention


def sink_as_a_factor(m, q, k, v, mask):
    scores = hidden(q, k, mask)
    return scores.softmax(-1) @ v * (scores.logsumexp(-1) - m.bias[:, :1, 0]).sigmoid().unsqueeze(-1)


def lowest(x):
    return torch.finfo(x.dtype).min


ORDERS = {
    "scores transposed afterwards": lambda m, q, k, v, mask: (k @ q.mT + m.bias).mT.softmax(-1) @ v,
    "keys first": lambda m, q, k, v, mask: (k @ q.mT).masked_fill(~mask, -9.0).softmax(-2).mT @ v,
    "channels first": lambda m, q, k, v, mask: v @ (k.mT @ q * 0.5 + m.bias).softmax(2),
    "channels first, einsum": lambda m, q, k, v, mask: einsum(
        "bhqk,bhdk->bhdq", einsum("bhdq,bhdk->bhqk", q, k).softmax(-1), v
    ),
    "heads last": lambda m, q, k, v, mask: einsum(
        "bijh,bjhd->bihd", (einsum("bihd,bjhd->bijh", q, k) + m.bias).softmax(2), v
    ),
    "length first": lambda m, q, k, v, mask: einsum(
        "ijbh,jbhd->ibhd", einsum("ibhd,jbhd->ijbh", q, k).masked_fill(~mask, -9.0).softmax(1), v
    ),
    "values first": lambda m, q, k, v, mask: einsum("bhkd,bhqk->bhqd", v, einsum("bhkd,bhqd->bhqk", k, q).softmax(3)),
    "one query": lambda m, q, k, v, mask: einsum(
        "bhk,bhkd->bhd", (einsum("bhd,bhkd->bhk", q[0], k) + m.bias).softmax(-1), v
    ),
    "by hand along the keys": lambda m, q, k, v, mask: (
        ((e := ((s := k @ q.mT) - s.amax(2, True)).exp()) / e.sum(2, True)).mT @ v
    ),
    "broadcast and summed": lambda m, q, k, v, mask: (
        (q[:, :, :, None] * k[:, :, None]).sum(-1).softmax(-1)[..., None] * v[:, :, None]
    ).sum(-2),
    "groups as an axis": grouped_matmul,
    "groups as an axis, einsum": grouped_einsum,
    "groups as an axis, SDPA": lambda m, q, k, v, mask: sdpa(*groups(q, k, v), mask[:, None]),
    "windows, unfolded for their mask": lambda m, q, k, v, mask: (
        ((q @ k.mT).view(2, 2, N, N, N) + m.bias[:2, None]).view(-1, N, N, N).softmax(-1) @ v
    ),
    "windows": lambda m, q, k, v, mask: (
        ((q.view(2, 2, N, N, N) @ k.view(2, 2, N, N, N).mT) + m.bias[:2, None]).softmax(-1) @ v.view(2, 2, N, N, N)
    ),
}
SOFTMAXES = {
    "assigned mask": assigned,
    "all in place": all_in_place,
    "divided last": divided_last,
    "exponentials twice": exponentials_twice,
    "unshifted": lambda m, q, k, v, mask: (e := hidden(q, k, mask).exp()) * (1 / e.sum(-1, keepdim=True)) @ v,
    "log_softmax": lambda m, q, k, v, mask: F.log_softmax(hidden(q, k, mask, lowest(q)), -1).exp() @ v,
    "logsumexp": lambda m, q, k, v, mask: ((s := hidden(q, k, mask, lowest(q))) - s.logsumexp(-1, True)).exp() @ v,
}
AFTERWARDS = {
    "sink": sink(-math.inf),
    "sink first, finite mask": sink(-1e4, first=True),
    "sink as a factor": sink_as_a_factor,
    "masked again": lambda m, q, k, v, mask: hidden(q, k, mask).softmax(-1).masked_fill(~mask, 0.0) @ v,
    "another mask": lambda m, q, k, v, mask: torch.where(mask.mT, hidden(q, k, mask).softmax(-1), 0.0) @ v,
    "NaN cleared": lambda m, q, k, v, mask: hidden(q, k, mask).softmax(-1).nan_to_num() @ v,
    "head mask": lambda m, q, k, v, mask: (hidden(q, k, mask).softmax(-1) * m.bias[:, :1, :1]) @ v,
    "weighted": lambda m, q, k, v, mask: (
        (q @ k.mT + additive(mask, q, lowest(q))).softmax(-1) * mask / (m.bias.abs() + 1) @ v
    ),
}
FORMS = ORDERS | SOFTMAXES | AFTERWARDS


def block(name):
    return Block(FORMS[name], bias=(N, N, N))


@pytest.mark.parametrize("name", FORMS)
def test_it_is_one_kernel(name):
    ran = check(block(name), *inputs())
    assert (ran.kernels, ran.heavy) == ({"attention": 1}, {})
    assert [(remark.kind, remark.rule) for remark in ran.remarks] == [("fused", "attention")]


@pytest.mark.parametrize("name", ["groups as an axis", "groups as an axis, einsum"])
def test_groups_are_not_copied(name):
    assert "grouped heads" in check(block(name), *inputs()).reasons("fused")


@pytest.mark.parametrize("name", ["sink", "logsumexp", "masked again", "weighted"])
def test_the_reference_means_the_same(name):
    ran = check(block(name), *inputs(), options={"kernels": "torch"})
    assert [remark.kind for remark in ran.remarks] == ["fused"]


@pytest.mark.parametrize("name", ["sink", "divided last", "heads last"])
def test_half_precision(name):
    assert check(block(name).bfloat16(), *inputs(torch.bfloat16)).kernels == {"attention": 1}


def test_a_logsumexp_in_fp16_sums_the_values_of_a_fully_masked_row():
    model, given = block("logsumexp").half(), inputs(torch.float16)
    torch.testing.assert_close(check(model, *given).output[1, :, 2], given[2][1].sum(1), atol=1e-2, rtol=1e-2)


def test_an_unshifted_softmax_overflows_and_underflows_where_it_did():
    q, k, v = torch.tensor([1.0, 88.0, 89.0, -110.0])[:, None], torch.ones(N, 1), torch.randn(N, N)
    ran = check(Block(lambda m, q, k, v: (e := (q @ k.T).exp()) / e.sum(-1, True) @ v), q, k, v)
    assert ran.kernels == {"attention": 1}
    assert ran.output.isnan().all(1).tolist() == [False, False, True, True]
    assert ran.output[1].tolist() == [0.0] * N  # where only the sum overflows


@pytest.mark.oldest
def test_a_sink_is_counted_once_when_the_keys_are_split():
    def attention(m, q, k, v):
        return torch.cat([q @ k.mT, m.sinks.expand(2, -1, -1, -1) + 5], -1).softmax(-1)[..., :-1] @ v

    with launches() as seen:
        ran = check(Block(attention, sinks=(N, 1, 1)), torch.randn(2, N, 1, N), *torch.randn(2, 2, N, 300, N))
    assert (ran.kernels, ran.heavy, seen[0].tile.splits) == ({"attention": 1}, {}, 2)
