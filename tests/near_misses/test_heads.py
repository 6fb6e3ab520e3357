"""Gates, joined streams, filled slices and rotations with no attention, each with one thing changed."""

import pytest
import torch
import torch.nn.functional as F
from torch import cat
from torch.nn.functional import linear
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fxfuse.ir.limits import MAX_HEAD_SIZE
from tests.near_misses.tables import N, Outcome, assert_outcome, cases, last, poked, repeated


def heads(x):
    return x.expand(N, N, N, N)


def attended(q, k, v):
    return sdpa(heads(q), heads(k), heads(v))


def merged(q, k, v, order=(0, 2, 1, 3)):
    return attended(q, k, v).permute(order).flatten(2)


def wide(x):
    return x.repeat(1, 1, N)


def normed(x):
    return F.rms_norm(heads(x), (N,))


def filled(like, *assignments):
    out = torch.zeros_like(like)
    for columns, source in assignments:
        out[..., columns].copy_(source)
    return out


def read_between(m, q, k, v):
    out = torch.zeros_like(q)
    out[..., EVEN] = k[..., :2]
    early = out + 1
    out[..., ODD] = v[..., :2]
    return out, early


def read_after_the_views(m, q, k, v):
    out = torch.zeros_like(q)
    even, odd = out[..., EVEN], out[..., ODD]
    even.copy_(k[..., :2])
    early = out + 1
    odd.copy_(v[..., :2])
    return out, early


def around_the_writes(first=lambda out: None, second=lambda view, x: last(view.copy_(x), None)):
    def function(m, q, k, v):
        out = torch.zeros_like(q)
        early = first(out)
        out[..., EVEN] = k[..., :2]
        return out, early, second(out[..., ODD], v[..., :2])

    return function


def switch_between(m, q, k, v):
    out = torch.zeros_like(q)
    out[..., EVEN] = k[..., :2]
    with torch.autocast("cpu", torch.bfloat16):
        out[..., ODD] = v[..., :2]
    return out


def along_rows(m, q, k, v):
    out = torch.zeros_like(q)
    out[:, EVEN], out[:, ODD] = k[:, :2], v[:, :2]
    return out


def rotated(x, cos, sin):
    return x * cos + cat([-x[..., 2:], x[..., :2]], -1) * sin


def batch_norm(m, x):
    return F.batch_norm(x, m.b.detach() * 2, m.b.detach().abs(), m.w[0], m.b)


def halves(m, q):
    return linear(q, m.packed).view(N, N, 2, N)


def attention_to(keys, q):
    return sdpa(q.repeat(N, 1, 1, 1), keys, keys.sin())


def turned(keys):
    return keys * keys.transpose(1, 2)


def half(x):
    return F.rms_norm(heads(x)[:, :, :2], (N,))


EVEN, ODD = slice(0, None, 2), slice(1, None, 2)
TABLE = {
    Outcome(attention=1, left={"mul": 0, "sigmoid": 0}): {
        "control, a gate": lambda m, q, k, v: merged(q, k, v) * wide(k).sigmoid(),
        "a gate for each column": lambda m, q, k, v: merged(q, k, v) * m.w.flatten(),
        "a gate for each sample": lambda m, q, k, v: attended(q, k, v).transpose(1, 2) * m.b[:, None, None, None],
    },
    Outcome(attention=1, left={"mul": 0, "sigmoid": 1}): {
        "a gate that is returned too": lambda m, q, k, v: (merged(q, k, v) * (gate := wide(k).sigmoid()), gate),
        "a gate whose input is written": lambda m, q, k, v: last(
            gate := (own := wide(k)).sigmoid(), poked(own), merged(q, k, v) * gate
        ),
    },
    Outcome(attention=1, left={"mul": 1}): {
        "heads merged in another order": lambda m, q, k, v: merged(q, k, v, (0, 2, 3, 1)) * wide(k),
        "tokens merged with the heads": lambda m, q, k, v: attended(q, k, v).transpose(1, 2).flatten(1, 2) * m.b,
        "a result that is returned too": lambda m, q, k, v: ((y := attended(q, k, v)) * k, y),
        "a gate that is written": lambda m, q, k, v: poked(k) * attended(q, k, v),
        "a gate that broadcasts the result": lambda m, q, k, v: attended(q, k, v) * k.expand(2, N, N, N, N),
        "a result with three axes": lambda m, q, k, v: sdpa(q, k, v) * k,
    },
    Outcome(attention=1, left={"unflatten": 0, "permute": 1}): {
        "a merged result that is returned too": lambda m, q, k, v: ((y := merged(q, k, v)) * wide(k), y),
        "a sum along the merged heads": lambda m, q, k, v: merged(q, k, v).cumsum(-1),
        "a gate on other heads": lambda m, q, k, v: (attended(q, k, v), heads(k).transpose(1, 2).flatten(2) * wide(v)),
        "a gate whose copy is written": lambda m, q, k, v: (
            merged(q, k, v) * poked(k[..., None].expand(N, N, N, N).flatten(2))
        ),
    },
    Outcome("the head size is over"): {
        "a head that is too wide": lambda m, q, k, v: sdpa(q, k, v.repeat(1, 1, MAX_HEAD_SIZE)),
    },
    Outcome(attention=1, left={"mul": 0, "to": 1}): {
        "a gate and a narrower dtype": lambda m, q, k, v: (attended(q, k, v) * k).half(),
    },
    Outcome(attention=1, left={"tanh": 3}): {
        "a very long gate": lambda m, q, k, v: repeated(torch.tanh, 14, attended(q, k, v)),
    },
    Outcome(left={"copy_": 0}): {
        "control, interleaved": lambda m, q, k, v: filled(q, (ODD, k[..., :2]), (EVEN, v[..., :2].half())),
        "control, runs": lambda m, q, k, v: filled(q.mT, (slice(3, 4), k[..., :1]), (slice(0, 3), v[..., :3])),
    },
    Outcome(left={"copy_": 2}): {
        "a column is left out": lambda m, q, k, v: filled(q, (EVEN, k[..., :2]), (slice(1, 2), v[..., :1])),
        "columns overlap": lambda m, q, k, v: filled(q, (slice(0, 3), k[..., :3]), (slice(2, 4), v[..., :2])),
        "an odd width": lambda m, q, k, v: filled(q[..., :3], (EVEN, k[..., :2]), (ODD, v[..., :1])),
        "a source is broadcast": lambda m, q, k, v: filled(q, (EVEN, k[..., :1]), (ODD, v[..., :2])),
        "a source is written": lambda m, q, k, v: filled(q, (EVEN, poked(k)[..., :2]), (ODD, v[..., :2])),
        "a read comes between": read_between,
        "a read comes after the views": read_after_the_views,
        "a read comes first": around_the_writes(first=torch.cos),
        "a slice is read": around_the_writes(second=lambda view, x: last(x.copy_(view), None)),
        "a slice is returned": around_the_writes(second=lambda view, x: view.copy_(x)),
        "a source is a number": lambda m, q, k, v: filled(q, (EVEN, 3.0), (ODD, v[..., :2])),
        "a switch of modes comes between": switch_between,
        "slices of rows": along_rows,
    },
    Outcome(left={"copy_": 3}): {
        "columns written twice": lambda m, q, k, v: filled(q, *((EVEN, x[..., :2]) for x in (q, k)), (ODD, v[..., :2])),
    },
    Outcome(matmul=1, heads=1, left={"cat": 0}): {
        "control, a rotation is returned": lambda m, q, k, v: rotated(linear(q, m.w)[:2], k[0], v[0]).transpose(0, 1),
    },
    Outcome(left={"flatten": 1}): {
        "a flatten whose undoing is returned": lambda m, q, k, v: q.flatten(0, 1).view(N, N, N),
        "a flatten and another view": lambda m, q, k, v: q.flatten(0, 1).view(2, 2 * N, N).sin(),
    },
    Outcome(left={"view": 2}): {
        "windows with no mask": lambda m, q, k, v: wide(q).unflatten(2, (N, N)).view(2, 2, N, N, N).view(N, N, N, N),
    },
    Outcome(attention=1, left={"cat": 1}): {
        "a rotation that is written": lambda m, q, k, v: sdpa(poked(rotated(q, k, v)), k, v),
    },
    Outcome(left={"cat": 1}): {
        "a rotation of an input": lambda m, q, k, v: rotated(q, k, v),
    },
    Outcome(matmul=1, left={"cat": 1}): {
        "a shuffle with one product": lambda m, q, k, v: cat([(x := linear(q, m.w))[..., 2:], x[..., :2]], -1) * m.w,
    },
    Outcome(matmul=1, row=1): {
        "two products and no shuffle": lambda m, q, k, v: F.rms_norm(linear(q, m.w)[:2], (N,)) * k[0] * v[0],
    },
    Outcome(matmul=1, left={"batch_norm": 0, "rsqrt": 0, "add": 0}): {
        "control, stored statistics": lambda m, q, k, v: batch_norm(m, linear(q, m.w).flatten(0, 1)).view_as(k) + k,
    },
    Outcome(matmul=1, left={"batch_norm": 1}): {
        "the batch's statistics": lambda m, q, k, v: F.batch_norm(linear(q[0], m.w), None, None, training=True),
        "statistics of a result that is written": lambda m, q, k, v: batch_norm(m, poked(linear(q[0], m.w))),
        "statistics of other bits": lambda m, q, k, v: batch_norm(
            m, linear(q[0].sign().half(), m.w.sign().half()).view(torch.bfloat16)
        ),
        "statistics of the tokens": lambda m, q, k, v: batch_norm(m, linear(q, m.w)),
        "statistics of half rows": lambda m, q, k, v: batch_norm(m, linear(q, m.packed).view(-1, N)),
        "statistics of an activation": lambda m, q, k, v: batch_norm(m, linear(q[0], m.w).relu()),
    },
    Outcome("kernels take float32", left={"batch_norm": 1}): {
        "statistics in float64": lambda m, q, k, v: F.batch_norm(linear(x := q[0].double(), x), x[0], x[1].abs()),
    },
    Outcome(matmul=1, left={"mul": 0}): {
        "control, selected halves": lambda m, q, k, v: (h := halves(m, q))[..., 1, :].relu() * h[..., -2, :],
    },
    Outcome(matmul=1, left={"mul": 1}): {
        "selected tokens": lambda m, q, k, v: (h := halves(m, q[:, :1].expand(N, N, N)))[:, 0] * h[:, 1],
        "selected pairs": lambda m, q, k, v: (h := linear(q, m.packed).view(N, N, N, 2))[..., 0] * h[..., 1],
        "one selected half": lambda m, q, k, v: halves(m, q)[..., 1, :] * k,
        "selected quarters": lambda m, q, k, v: (h := linear(q, m.packed).view(N, N, N, 2))[:, :, 0] * h[:, :, 3],
        "a selected half and a softmax": lambda m, q, k, v: (h := halves(m, q))[..., 1, :] * h.softmax(-2)[..., 0, :],
        "a selected number": lambda m, q, k, v: linear(q, m.w).view(-1)[1] * k,
    },
    Outcome(attention=1, joined_heads=1, left={"cat": 0}): {
        "control, two streams": lambda m, q, k, v: attention_to(cat([normed(k), normed(v)], 2), q),
        "streams joined by head": lambda m, q, k, v: attention_to(
            cat([F.rms_norm(heads(x)[:, :2], (N,)) for x in (k, v)], 1), q
        ),
        "a table after the join": lambda m, q, k, v: attention_to(cat([normed(k), normed(v)], 2) * m.packed, q),
        "three streams": lambda m, q, k, v: attention_to(cat([normed(x) for x in (k, v, q)], 2) * k[:, :1], q),
    },
    Outcome(attention=1, row=1, left={"cat": 1}): {
        "a stream with no norm": lambda m, q, k, v: attention_to(cat([normed(k), heads(v)], 2), q),
    },
    Outcome(attention=1, row=2, left={"cat": 1}): {
        "streams of two dtypes": lambda m, q, k, v: attention_to(cat([normed(k), normed(v).half()], 2), q),
        "a stream that is returned too": lambda m, q, k, v: (attention_to(cat([x := normed(k), normed(v)], 2), q), x),
        "streams with three axes": lambda m, q, k, v: sdpa(
            q, cat([F.rms_norm(x, (N,)) for x in (k, v)], 1), v.repeat(1, 2, 1)
        ),
        "a stream broadcast over the batch": lambda m, q, k, v: attention_to(
            cat([normed(k), F.rms_norm(v[None], (N,)) * m.b.view(N, 1, 1, 1)], 2), q
        ),
        "a join read in two orders": lambda m, q, k, v: attention_to(turned(cat([half(k), half(v)], 2)), q),
        "a join broadcast over the batch": lambda m, q, k, v: attention_to(
            cat([F.rms_norm(x[None], (N,)) for x in (k, v)], 2) * m.b.view(N, 1, 1, 1), q
        ),
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(TABLE))
def test_it_keeps_its_meaning(outcome, function):
    assert_outcome(outcome, function)


def filled_in_fp16(m, q, k, v):
    with torch.autocast("cpu", torch.bfloat16):
        y, filled = F.linear(q, m.w), torch.empty(q.shape, dtype=torch.float16)
        filled[..., 0::2], filled[..., 1::2] = y[..., 1::2], y[..., 0::2]
    return filled.float().sign()


def test_slices_that_autocast_would_not_join():
    assert_outcome(Outcome(matmul=1, left={"copy_": 2}), filled_in_fp16)


def test_a_gate_that_ignores_the_attentions_values():
    def function(m, q, k, v):
        return torch.ones_like(F.scaled_dot_product_attention(q[None], k[None], v[None])) * q[..., :1]

    assert_outcome(Outcome(attention=1, left={"ones_like": 1}), function)
