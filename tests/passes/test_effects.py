"""No read moves across a write, and what aliased before still does."""

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from tests.support import STRICT, Block, assert_same, check, observe

N = 8
WEIGHTS = {"a": (N, N), "b": (N, N)}


def input_written_between_siblings(m, x, y):
    first = F.linear(x, m.a)
    x.mul_(2)
    return first, F.linear(x, m.b)


def view_written_between_siblings(m, x, y):
    x = x + 1
    first = F.linear(x, m.a)
    x[0].zero_()
    return first, F.linear(x, m.b)


def result_written_before_epilogue(m, x, y):
    out = F.linear(x, m.a)
    before = out.relu()
    out[:, 0] = 5
    return before, out * 2


def both_written_before_residual(m, x, y):
    out = F.linear(x, m.a)
    x.zero_()
    y.add_(x + 1)
    return out + y


def old_view_sees_the_write(m, x, y):
    out = F.linear(x, m.a)
    view = out.view(-1)
    out += y
    return view * 2


def write_through_eval_dropout(m, x, y):
    out = F.linear(x, m.a)
    F.dropout(out, 0.5, training=False).add_(y)
    return out


def constant_written(m, x, y):
    total = torch.zeros(N, N)
    total[0] = y[0]
    return F.linear(x, m.a) + total


def transposed_in_place(m, x, y):
    out = F.linear(x, m.a)
    view = out.view(N, N)
    view.t_()
    return out + y, view + y


def folded_copy_written(m, x, y):
    x = x.view(2, 4, N)
    out = F.linear(x.reshape(-1, N), m.a)
    x.zero_()
    return out.view(2, 4, N) + 1


def other_write_between_siblings(m, x, y):
    own = y * 2
    first = F.linear(x, m.a)
    own[0] = first[0]
    return own, F.linear(x, m.b)


def written_through_data(m, x, y):
    out = F.linear(x, m.a.data)
    out.data.add_(y)
    x.data.mul_(2)
    return out, F.linear(x, m.b)


def siblings_that_wait_for_each_other(m, x, y):
    first, second = F.linear(x, m.a), F.linear(y, m.a)
    return F.linear(x, m.b) + second.flip(0), F.linear(y, m.b) + first.flip(0)


@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (input_written_between_siblings, 2),
        (view_written_between_siblings, 2),
        (result_written_before_epilogue, 1),
        (both_written_before_residual, 1),
        (old_view_sees_the_write, 1),
        (write_through_eval_dropout, 1),
        (constant_written, 1),
        (transposed_in_place, 1),
        (folded_copy_written, 1),
        (other_write_between_siblings, 1),
        (written_through_data, 2),
        (siblings_that_wait_for_each_other, 3),
    ],
)
def test_order_is_kept(function, launches):
    ran = check(Block(function, **WEIGHTS), torch.randn(N, N), torch.randn(N, N))
    assert (ran.kernels, ran.heavy) == ({"matmul": launches}, {})


def test_inputs_that_overlap_only_in_a_later_call():
    def block(m, x, y):
        first = F.linear(x, m.a)
        y.mul_(2)
        return first, F.linear(x, m.b)

    model, x = Block(block, **WEIGHTS), torch.randn(N, N)
    copy = x.clone()
    expected = observe(model, copy, copy.view(N, N)).output
    observe(fxfuse.optimize(model, **STRICT), torch.randn(N, N), torch.randn(N, N))
    ran = observe(model, x, x.view(N, N))
    assert_same(ran.output, expected)
    assert ran.kernels == {"matmul": 2}


def test_random_draws_keep_their_order():
    def block(m, x):
        first = F.dropout(F.linear(x, m.a), 0.5)
        torch.rand(3)
        return first, F.linear(x, m.b) + torch.rand(N, N)

    model, x = Block(block, **WEIGHTS), torch.randn(N, N)
    torch.manual_seed(1)
    expected = observe(model, x).output
    fxfuse.optimize(model, **STRICT)
    torch.manual_seed(1)
    ran = observe(model, x)
    assert_same(ran.output, expected)
    assert ran.kernels == {"matmul": 1}


def test_a_copy_that_is_written_does_not_become_a_view():
    def block(m, q):
        heads = ((q @ q.mT).softmax(-1) @ q).transpose(1, 2)
        merged = heads.contiguous()
        merged[0] = 0
        return merged, heads.contiguous()

    assert check(Block(block), torch.randn(N, N, N, N)).kernels == {"attention": 1}
