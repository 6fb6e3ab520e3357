"""What looks like a step that a kernel can take, or like a part of an MLP or a norm."""

import pytest
import torch
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import dropout, linear

from fxfuse.patterns.indices import as_arange_lookup, proven_constant
from fxfuse.patterns.nodes import is_cast
from fxfuse.patterns.pointwise import is_pointwise, is_row_reduction
from tests.near_misses.tables import N, Outcome, assert_outcome, cases, repeated


def normed(x):
    return x * x.square().mean(-1, True).rsqrt()


def gated(h, half):
    return h[..., :half] * h[..., half:]


TABLE = {
    Outcome(matmul=1, left={"relu": 0}): {
        "a dropout that is off": lambda m, q, k, v: dropout(linear(q, m.w), training=False).relu(),
    },
    Outcome(matmul=1, left={"cumsum": 1}): {
        "a running sum after a linear": lambda m, q, k, v: linear(q, m.w).cumsum(-1),
    },
    Outcome(matmul=1): {
        "a constant between siblings": lambda m, q, k, v: (
            linear(q, m.w),
            k + torch.tensor([1.0]),
            linear(q, m.packed),
        ),
        "steps that fork and join": lambda m, q, k, v: linear(repeated(lambda x: x.cos() * x.tanh(), 19, q), m.w),
    },
    Outcome(matmul=1, row=1, said="linear"): {
        "a norm after a linear": lambda m, q, k, v: normed(linear(q, m.w)),
    },
    Outcome(left={"mul": 1}): {
        "an input times one": lambda m, q, k, v: k * 1,
    },
    Outcome("not torch.float64"): {
        "a norm in fp64": lambda m, q, k, v: normed(q.double()),
    },
    Outcome("mul.Tensor is not a step"): {
        "a factor that widens its row": lambda m, q, k, v: (
            k * (q[..., :1] * torch.full((N, N, N), 2.0)).square().mean(-1, True).rsqrt()
        ),
    },
}
DYNAMIC = {
    Outcome(row=1): {
        "a sum divided by the width": lambda m, q, k, v: q * (q.square().sum(-1, True) / q.shape[-1]).rsqrt(),
    },
    Outcome(): {
        "a computed weight": lambda m, q, k, v: q @ (k[0] * 2),
    },
    Outcome(matmul=1, said="linear"): {
        "chunks of a linear": lambda m, q, k, v: torch.mul(*linear(q, torch.cat([k[0], v[0]])).chunk(2, -1)),
        "slices of a linear": lambda m, q, k, v: gated(h := linear(q, torch.cat([k[0], k[1]] * 2)), h.shape[-1] // 2),
        "selected halves of a linear": lambda m, q, k, v: (
            (h := linear(q, k[0].repeat(2, 1)).unflatten(-1, (2, -1)))[..., 0, :] * h[..., 1, :]
        ),
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(TABLE))
def test_it_keeps_its_meaning(outcome, function):
    assert_outcome(outcome, function)


@pytest.mark.parametrize(("outcome", "function"), cases(DYNAMIC))
def test_it_keeps_its_meaning_with_dynamic_sizes(outcome, function):
    assert_outcome(outcome, function, static=False)


def test_linears_around_a_norm_are_no_mlp():
    assert_outcome(Outcome(matmul=2), lambda m, q, k, v: linear(normed(linear(q, m.w)).relu(), m.w), disable=["mlp"])


def result_of(function):
    gm = make_fx(lambda x: function(x), pre_dispatch=True, tracing_mode="fake")(torch.randn(N, N))
    return gm.graph.output_node().all_input_nodes[0]


def table():
    return torch.arange(N).expand(N, N)


# Each question with a function whose result it accepts, and those that differ from that in one respect.
QUESTIONS = {
    is_cast: {
        "control": lambda x: x.to(torch.half),
        "another device": lambda x: x.to("meta", torch.half),
        "another layout": lambda x: x.mT.to(torch.half, memory_format=torch.contiguous_format),
    },
    is_pointwise: {
        "control": torch.ones_like,
        "a constant of its own shape": lambda x: torch.ones(N, N),
        "a constant of integers": lambda x: torch.ones_like(x, dtype=torch.int64),
        "the bits of an integer": lambda x: (x > 0) & 3,
        "the truth of floats": lambda x: torch.logical_and(x, x),
    },
    is_row_reduction: {
        "control": lambda x: x.sum(-1, True),
        "a product": lambda x: x.prod(-1, True),
        "a sum of columns": lambda x: x.sum(0, True),
        "a sum that drops its axis": lambda x: x.sum(-1),
    },
    proven_constant: {
        "control": lambda x: torch.arange(N) >= 0,
        "indices": lambda x: torch.arange(1, N),
        "a higher bound": lambda x: torch.arange(N) >= 1,
        "a fractional bound": lambda x: torch.arange(1, N) >= 0.5,
        "another comparison": lambda x: torch.arange(N) != 0,
        "narrow integers": lambda x: torch.arange(N, dtype=torch.int8) + 126 >= 0,
        "narrow indices": lambda x: torch.arange(126, 130, dtype=torch.int8) >= 0,
        "a start that is a float": lambda x: torch.arange(0.0, N, dtype=torch.int64) >= 0,
        "a slice that starts later": lambda x: torch.arange(N)[2:3] == 0,
        "a running sum": lambda x: torch.arange(N).cumsum(0) >= 0,
        "the difference of booleans": lambda x: (torch.arange(N) >= 0).diff() == 0,
        "a sum of booleans": lambda x: torch.add(flags := torch.arange(N) >= 0, flags),
        "more steps than the proof follows": lambda x: repeated(lambda k: k + 1, 20, torch.arange(N)) >= 0,
    },
    as_arange_lookup: {
        "control": lambda x: table()[torch.arange(N), torch.arange(N)],
        "one axis indexed": lambda x: table()[torch.arange(N)],
        "one axis skipped": lambda x: table()[:, torch.arange(N)],
        "indices from the data": lambda x: table()[torch.arange(N), x.argmax(0)],
    },
}


@pytest.mark.parametrize(("question", "name"), [(each, name) for each, rows in QUESTIONS.items() for name in rows])
def test_only_the_control_is_accepted(question, name):
    assert bool(question(result_of(QUESTIONS[question][name]))) == (name == "control")


def test_a_sum_of_numbers_is_not_pointwise():
    node = Graph().call_function(torch.ops.aten.add.int, (1, 2))
    node.meta["val"] = 3
    assert not is_pointwise(node)
