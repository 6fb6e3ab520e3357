"""Tables of formulas that differ from a pattern in one respect, grouped by what becomes of them."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import Block, check

N = 4  # every axis, so that no wrong match is saved by a shape


class Outcome:
    """The launches by skeleton, and a part of each reason for what stays with torch. There is no other reason."""

    def __init__(self, *reasons, **kernels):
        self.reasons, self.kernels = reasons, kernels


def cases(table):
    return [pytest.param(outcome, row, id=name) for outcome, rows in table.items() for name, row in rows.items()]


def run(function, *, static):
    """`function(m, q, k, v)`, beside a linear that always fuses: a graph with no kernel is run as it came."""

    def forward(m, *inputs):
        if static:  # or the symbols would tell the axes apart
            assert all(tensor.shape == (N, N, N) for tensor in inputs)
        return F.linear(m.bystander, m.bystander), function(m, *inputs)

    model = Block(forward, w=(N, N), b=(N,), packed=(2 * N, N), bystander=(N, N))
    ran = check(model, *(torch.randn(N, N, N) for _ in range(3)))
    assert ran.kernels["matmul"]
    ran.kernels["matmul"] -= 1
    return +ran.kernels, {remark.reason for remark in ran.remarks if remark.kind != "fused"}


def assert_outcome(outcome, function, *, static=True):
    kernels, reasons = run(function, static=static)
    assert kernels == outcome.kernels
    assert [part for part in outcome.reasons if not any(part in reason for reason in reasons)] == []
    assert [reason for reason in reasons if not any(part in reason for part in outcome.reasons)] == []


def poked(tensor):
    """A write that no pass can make functional."""
    tensor[0].fill_(3)
    return tensor


def last(*steps):
    return steps[-1]


def autocast(function, *args):
    with torch.autocast("cpu", torch.bfloat16):
        return function(*args).float()


def mixed(scores, v):
    return scores.softmax(-1) @ v


def peak(s):
    return s.amax(-1, True)


def total(e):
    return e.sum(-1, True)


def beside(s, m):
    return torch.cat([s, m.w[:, :1].expand(N, N, 1)], -1)


def rescaled(q, k, v, factor):
    return mixed(s := q @ k.mT, v) * factor(s)
