"""What looks like a spelling that is rewritten, but would change its value, shape or dtype."""

import pytest
import torch
import torch.nn.functional as F
from torch import arange, cat, einsum

from tests.near_misses.tables import (
    N,
    Outcome,
    assert_outcome,
    autocast,
    cases,
    last,
    poked,
    repeated,
)


def assigned(tensor, index, source):
    tensor = tensor.clone()
    tensor[index] = source
    return tensor


def backwards():
    return arange(N - 1, -1, -1)


def outer(q, k):
    return q[:, :, None] * k[:, None]


def windows(scores):
    return scores.view(2, 2, N, N, N)


def stacked(scores):
    return scores.view(N, N, N, N)


def one_under_autocast(m, q, k, v):
    first = q @ k
    with torch.autocast("cpu", torch.bfloat16):
        second = q @ k
    return first * second


TABLE = {
    Outcome(matmul=1): {
        "control": lambda m, q, k, v: einsum("hqd,de->hqe", q, m.w),
    },
    Outcome(): {
        "an assignment that accumulates": lambda m, q, k, v: k.clone().index_put_((backwards(),), v, accumulate=True),
        "an assignment with two indices": lambda m, q, k, v: assigned(k, (backwards()[:, None], arange(N)), v),
        "an assignment at a table of positions": lambda m, q, k, v: assigned(
            k, backwards().view(2, 2), v.view(2, 2, N, N)
        ),
        "an assignment that broadcasts": lambda m, q, k, v: assigned(k, backwards(), v[0]),
        "a row assigned under a mask": lambda m, q, k, v: assigned(k, k[..., 0] > 0, m.b),
        "a cast that copies": lambda m, q, k, v: (poked(q.to(torch.float32, copy=True)), q + 1),
        "unlike ops on one input": lambda m, q, k, v: q.sin() * q.cos(),
        "one op with unlike arguments": lambda m, q, k, v: torch.add(q, k) * torch.add(q, k, alpha=2),
        "two random draws": lambda m, q, k, v: (torch.rand_like(q) / torch.rand_like(q) == 1).all(),
        "the first twin is written": lambda m, q, k, v: poked(q + 1) * (q + 1),
        "the second twin is written": lambda m, q, k, v: (q + 1) * poked(q + 1),
        "one twin under autocast": one_under_autocast,
        "an inner product with a number first": lambda m, q, k, v: torch.inner(q.sum(), k),
        "an inner product with a number second": lambda m, q, k, v: torch.inner(k, q.sum()),
        "a complex vecdot": lambda m, q, k, v: torch.linalg.vecdot(torch.complex(q, k), torch.complex(k, v)).real,
        "vecdot under autocast": lambda m, q, k, v: autocast(torch.linalg.vecdot, q, k),
        "positions in a product that sums": lambda m, q, k, v: (q * 3).long().float() @ k,
        "a vector of one position": lambda m, q, k, v: arange(2, 3).float() @ k[:, :1],
        "positions under autocast": lambda m, q, k, v: autocast(
            torch.matmul, (q[..., :1] * 9).long().float(), k[:, :1]
        ),
        "an outer sum": lambda m, q, k, v: (q[:, :, None] + k[:, None]).sum(-1),
        "an outer product under autocast": lambda m, q, k, v: autocast(lambda: outer(q, k).sum(-1)),
        "an outer product summed in float64": lambda m, q, k, v: outer(q, k).sum(-1, dtype=torch.float64),
        "an outer product that keeps its axis": lambda m, q, k, v: outer(q, k).sum(-1, True),
        "a factor written before the sum": lambda m, q, k, v: last(product := outer(q, k), poked(q), product.sum(-1)),
        "squares under autocast": lambda m, q, k, v: autocast(einsum, "hqd,hqd->hq", q, q),
        "squares of integers": lambda m, q, k, v: einsum("hqd,hqd->hq", whole := (q * 3).int(), whole),
        "joined to an empty float64": lambda m, q, k, v: cat([torch.empty(0, dtype=torch.float64), q]),
        "an expansion that is joined": lambda m, q, k, v: cat([q[:1].expand(N, N, N), k]),
        "an expansion on its own": lambda m, q, k, v: q[:1].expand(N, N, N).relu(),
        "an expanded number that promotes": lambda m, q, k, v: q.half() + k.sum().expand(N, N, N),
        "a view that is transposed in place": lambda m, q, k, v: (
            (own := q * 2)[None].squeeze(0).transpose_(0, 1) + k,
            own + k,
        ),
        "a literal added to windows": lambda m, q, k, v: stacked(windows(outer(q, k)) + 1),
        "a number added to half windows": lambda m, q, k, v: stacked(windows(outer(q, k).half()) + k.sum()),
        "windows of another shape": lambda m, q, k, v: stacked(windows(outer(q, k).view(2, 8, N, N) * 2) + v),
        "windows that split the heads": lambda m, q, k, v: stacked(outer(q, k).view(2, 2, 2, 8, N) + m.packed),
        "windows in another order": lambda m, q, k, v: (
            outer(q, k).as_strided((2, 2, N, N, N), (64, 128, 16, 4, 1)) + v
        ).reshape(N, N, N, N),
        "a window's mask is written": lambda m, q, k, v: last(
            summed := windows(outer(q, k)) + v, poked(v), stacked(summed)
        ),
        "a literal row": lambda m, q, k, v: q * torch.tensor([1.0, 2.0, 3.0, 4.0]),
        "prelu of a number": lambda m, q, k, v: F.prelu(q.sum(), m.b[:1]),
        "prelu under autocast": lambda m, q, k, v: autocast(F.prelu, q, m.b[:1]),
        "a second axis put back": lambda m, q, k, v: q.mean(-1, True).unsqueeze(2),
        "a softmax before the axis is put back": lambda m, q, k, v: q.mean(-1).softmax(-1).unsqueeze(-1),
        "twice the reciprocal": lambda m, q, k, v: 2 / q,
        "a floored reciprocal": lambda m, q, k, v: torch.div(q.reciprocal(), 1, rounding_mode="floor"),
        "a write through a join": lambda m, q, k, v: cat([q], out=k) + 1,
        "an assignment under a mask of bytes": lambda m, q, k, v: assigned(k, torch.ones(N, dtype=torch.uint8), v),
        "an outer product with a half factor": lambda m, q, k, v: outer(q, k.half()).sum(-1),
        "an expansion whose source is transposed in place": lambda m, q, k, v: last(
            wide := (own := q[:1] * 2).expand(N, N, N), own.transpose_(1, 2), wide + k
        ),
        "a squeeze of nothing, transposed in place": lambda m, q, k, v: (
            (own := q * 2).squeeze(0).transpose_(0, 1) + k,
            own + k,
        ),
        "windows reordered by a table": lambda m, q, k, v: stacked(
            windows(outer(q, k)).index_select(1, arange(1, -1, -1))
        ),
        "the bits of scores as one window": lambda m, q, k, v: stacked(outer(q, k).view(torch.int32) + v[None, None]),
        "a fresh copy of an input": lambda m, q, k, v: torch.ops.aten.lift_fresh_copy(q.sum()),
        "a statistic reshaped": lambda m, q, k, v: q * q.mean(-1).view(1, N, N),
        "a reciprocal into a given tensor": lambda m, q, k, v: torch.reciprocal(q, out=k) * 1,
        "a maximum with a second axis put back": lambda m, q, k, v: q.max(-1, True).values.unsqueeze(2),
        "a maximum with its axis put back elsewhere": lambda m, q, k, v: q.max(-1).values.unsqueeze(1),
    },
    Outcome("tensordot.default does not multiply by one weight matrix"): {
        "tensordot under autocast": lambda m, q, k, v: autocast(torch.tensordot, q, m.w, 1),
    },
    Outcome("einsum.default does not multiply by one weight matrix"): {
        "a diagonal in a product": lambda m, q, k, v: einsum("hii,ij->hj", q, m.w),
        "an einsum that sums nothing": lambda m, q, k, v: einsum("hi,j->hij", q[0], m.b),
        "an einsum that broadcasts its sum": lambda m, q, k, v: einsum("hqd,de->hqe", q[..., :1], m.w),
    },
    Outcome(left={"index_put_": 1}): {
        "an integer assigned under a mask": lambda m, q, k, v: assigned(k, k > 0, arange(3)[2]),
    },
    Outcome(left={"copy_": 1}): {
        "a write that is not pointwise": lambda m, q, k, v: (q * 2).copy_(k),
    },
    Outcome(left={"tanh": 16}): {
        "twins of many steps": lambda m, q, k, v: repeated(torch.tanh, 8, q) * repeated(torch.tanh, 8, q),
    },
    Outcome(left={"linalg_vecdot": 1}): {
        "a vecdot that broadcasts": lambda m, q, k, v: torch.linalg.vecdot(q, m.b),
    },
    Outcome(left={"matmul": 0, "sum": 1}): {
        "an outer product that is returned too": lambda m, q, k, v: ((p := q[..., None, :] * m.w).sum(-1), p),
        "an outer product of integers": lambda m, q, k, v: outer((q * 3).long(), (k * 3).long()).sum(-1),
        "a product in which one factor repeats": lambda m, q, k, v: (q[0] * m.b).sum(-1),
    },
    Outcome(left={"einsum": 1}): {
        "half squares under autocast": lambda m, q, k, v: autocast(einsum, "hqd,hqd->hq", half := q.bfloat16(), half),
    },
    Outcome(left={"expand": 0}): {
        "half windows with a wider mask": lambda m, q, k, v: stacked(windows(outer(q, k).half()) + v),
        "windows that are returned too": lambda m, q, k, v: (stacked(summed := windows(outer(q, k)) + v), summed),
    },
    Outcome(left={"lift_fresh_copy": 1}): {
        "a literal integer": lambda m, q, k, v: q.long() + torch.tensor(2**60 + 1),
    },
    Outcome(left={"var_mean": 1}): {
        "a moment that is written": lambda m, q, k, v: poked(torch.var_mean(q, -1)[1]),
    },
    Outcome(left={"unsqueeze": 1}): {
        "a statistic that is written": lambda m, q, k, v: poked(q.mean(-1).unsqueeze(-1)),
        "many steps before the axis is put back": lambda m, q, k, v: repeated(torch.tanh, 9, q.mean(-1)).unsqueeze(-1),
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(TABLE))
def test_it_keeps_its_meaning(outcome, function):
    assert_outcome(outcome, function)
