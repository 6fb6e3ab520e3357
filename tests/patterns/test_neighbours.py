"""What fxfuse does not know stays, and what is around it still fuses."""

import torch
import torch.nn.functional as F

from tests.support import Block, check

N = 8


@torch.library.custom_op("fxfuse_tests::quantised", mutates_args=())
def quantised(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.round().T


quantised.register_fake(lambda x, weight: x.new_empty(*x.shape[:-1], len(weight)))


@torch.library.custom_op("fxfuse_tests::rotate", mutates_args=("x",))
def rotate(x: torch.Tensor) -> None:
    x.copy_(x.roll(1, -1))


def test_another_librarys_op_stays_with_a_remark():
    def block(m, x):
        return x + F.linear(quantised(F.layer_norm(x, (N,)), m.a), m.b).relu()

    ran = check(Block(block, a=(N, N), b=(N, N)), torch.randn(N, N))
    assert (ran.kernels, ran.reasons("declined")) == (
        {"row": 1, "matmul": 1},
        "fxfuse_tests.quantised.default is another library's op",
    )


def test_its_writes_keep_their_place():
    def block(m, x):
        h = F.linear(x, m.a)
        before = F.linear(h, m.b)
        rotate(h)
        return before, F.linear(h, m.a), h.relu()

    assert check(Block(block, a=(N, N), b=(N, N)), torch.randn(N, N)).kernels == {"matmul": 3}


def test_a_stack_that_every_token_uses_stays_with_a_remark():
    def block(m, x):
        weights = F.linear(F.rms_norm(x, (N,)), m.router).softmax(-1)
        return (x @ m.experts * weights.T[..., None]).sum(0)

    ran = check(Block(block, router=(N, N), experts=(N, N, N)), torch.randn(N, N))
    assert ran.kernels == {"matmul": 1}
    assert ran.reasons("missed") == "the weight is a vector or a stack of matrices"


def test_a_graph_break_costs_only_the_fusion_that_crosses_it():
    def block(m, x):
        h = F.linear(F.layer_norm(x, (N,)), m.a)
        torch._dynamo.graph_break()
        return x + F.linear(h.relu(), m.b).tanh()

    ran = check(Block(block, a=(N, N), b=(N, N)), torch.randn(N, N))
    assert (ran.kernels, ran.work) == ({"matmul": 2}, {"relu": 1})
