"""Rotary embeddings and per-head norms, however they are spelled."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import Block, check

SIZE = 8  # of every axis, so that a move along the wrong one still runs
HALF = SIZE // 2


def twice(table):
    return torch.cat([table, table], -1)


def by_chunks(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def by_strided_slices(x, cos, sin):
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos.repeat_interleave(2, -1) + turned * sin.repeat_interleave(2, -1)


def by_pairs(x, cos, sin):
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    a, b = pairs[..., 0], pairs[..., 1]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(3).type_as(x)


def by_unbinding(x, cos, sin):
    a, b = x.unflatten(-1, (2, HALF)).unbind(-2)
    return x * twice(cos) + torch.cat([-b, a], -1) * twice(sin)


def partial(x, cos, sin):
    turning, still = x.split([HALF, HALF], -1)
    return torch.cat([by_chunks(turning, cos[..., :2], sin[..., :2]), still], -1)


def partial_at_the_end(x, cos, sin):
    return torch.cat([x[..., :HALF], by_strided_slices(x[..., HALF:], cos[..., :2], sin[..., :2])], -1)


SPELLINGS = {
    "rotate half": lambda x, c, s: x * twice(c) + torch.cat([-x[..., HALF:], x[..., :HALF]], -1) * twice(s),
    "chunks": by_chunks,
    "interleaved": by_strided_slices,
    "pairs": by_pairs,
    "unbind": by_unbinding,
    "roll": lambda x, c, s: x * twice(c) + x.roll(HALF, -1) * torch.cat([-s, s], -1),
    "flip": lambda x, c, s: x * twice(c) + x.unflatten(-1, (HALF, 2)).flip(-1).flatten(-2) * twice(s),
    "partial": partial,
    "partial at the end": partial_at_the_end,
    # These mean something else, and keep that meaning.
    "the other way round": lambda x, c, s: x * twice(c) + torch.cat([x[..., HALF:], -x[..., :HALF]], -1) * twice(s),
    "an uneven split": lambda x, c, s: x * twice(c) + torch.cat([-x[..., 3:], x[..., :3]], -1) * twice(s),
    "interleaved, with half-split tables": lambda x, c, s: (
        x * twice(c) + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * twice(s)
    ),
}


def inputs(dtype=torch.float32, tables=(SIZE, HALF)):
    return [torch.randn(shape).to(dtype) for shape in (*[(2, SIZE, SIZE, SIZE)] * 3, tables, tables)]


def attends(rotate):
    return lambda self, q, k, v, c, s: F.scaled_dot_product_attention(rotate(q, c, s), rotate(k, c, s), v)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_leaves_nothing_to_torch(name):
    ran = check(Block(attends(SPELLINGS[name])), *inputs())
    assert ran.kernels == {"heads": 1, "attention": 1}
    assert ran.work == {}
    assert [remark.reason for remark in ran.remarks if remark.rule == "rotary"] == [
        "rotary embedding",
        "rotary embedding, inside the attention",
    ]


@pytest.mark.parametrize("name", ["rotate half", "pairs"])
def test_half_precision(name):
    ran = check(Block(attends(SPELLINGS[name])), *inputs(torch.bfloat16), half=True)
    assert ran.kernels == {"heads": 1, "attention": 1}


def test_before_the_heads_are_transposed():
    ran = check(Block(attends(lambda *args: by_pairs(*args).transpose(1, 2))), *inputs(tables=(2, SIZE, 1, HALF)))
    assert (ran.kernels, ran.work) == ({"heads": 1, "attention": 1}, {})


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: F.layer_norm(x, (SIZE,), w),
        lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + w),
    ],
    ids=["builtin", "written out"],
)
@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_a_norm_of_each_head_joins(norm, first):
    def forward(self, *tensors):
        def steps(x, cos, sin):
            return by_chunks(norm(x, self.w), cos, sin) if first else norm(by_chunks(x, cos, sin), self.w)

        return attends(steps)(self, *tensors)

    ran = check(Block(forward, w=(SIZE,)), *inputs())
    assert (ran.kernels, ran.work) == ({"heads": 1, "attention": 1}, {})


@pytest.mark.parametrize(
    ("rotate", "left"),
    [
        (lambda x, c, s: x * twice(c) + torch.cat([-x[:, :, HALF:], x[:, :, :HALF]], 2) * twice(s), "cat"),
        (lambda x, c, s: x * twice(c) + x.roll(1, 1) * twice(s), "roll"),
        (lambda x, c, s: x * twice(c) + x.roll(1) * twice(s), "roll"),
        (lambda x, c, s: by_chunks(x.softmax(-1), c, s), "softmax"),
        (lambda x, c, s: by_chunks(x / x.square().mean(-2, keepdim=True).sqrt(), c, s), "mean"),
    ],
    ids=["along the tokens", "along the heads", "flattened", "a softmax first", "a norm over the tokens"],
)
def test_a_step_across_heads_or_tokens_stays_with_torch(rotate, left):
    assert left in check(Block(attends(rotate)), *inputs()).work


def test_a_transpose_of_tokens_and_columns_keeps_its_meaning():
    assert check(Block(attends(lambda x, c, s: by_chunks(x.mT, c, s).mT * 2)), *inputs()).kernels["attention"] == 1


def test_a_query_that_is_also_returned_is_stored():
    def forward(self, q, k, v, cos, sin):
        q = by_chunks(q, cos, sin)
        return F.scaled_dot_product_attention(q, k, v), q

    assert check(Block(forward), *inputs()).kernels == {"heads": 1, "attention": 1}


def test_a_table_that_is_written_meanwhile_is_read_in_time():
    def forward(self, q, k, v, cos, sin):
        q = by_chunks(q, cos, sin)
        cos.mul_(2.0)
        v.add_(1.0)
        return F.scaled_dot_product_attention(q, by_chunks(k, cos, sin), v)

    assert check(Block(forward), *inputs()).kernels["attention"] == 1


def test_the_rule_can_be_disabled():
    ran = check(Block(attends(by_chunks)), *inputs(), options={"disable": ["rotary"]})
    assert (ran.kernels, ran.work["cat"]) == ({"attention": 1}, 2)
    assert "'rotary' is disabled" in ran.reasons("declined")
