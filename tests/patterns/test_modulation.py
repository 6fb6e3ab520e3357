"""What diffusion transformers add: operands that vary by sample, joined streams and rotations written into slices."""

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from testbed import models
from tests.support import Block, assert_same, check, observe, swept
from tests.training.support import check_step, leaves

WIDTH = 20


def modulated(m, x, gate, scale, shift):
    normed = F.layer_norm(x, (WIDTH,), m.norm) * (1 + scale[:, None]) + shift[:, None]
    return x + gate[:, None] * F.linear(normed, m.w, m.b)


def block():
    return Block(modulated, norm=(WIDTH,), w=(WIDTH, WIDTH), b=(WIDTH,))


def inputs(batch, length, dtype=torch.float32):
    return leaves((batch, length, WIDTH), *[(batch, WIDTH)] * 3, dtype=dtype)


@pytest.mark.oldest
@pytest.mark.parametrize("dtype", [torch.float32, swept(torch.bfloat16)], ids=str)
def test_a_modulated_linear_is_one_op_at_any_batch(dtype):
    ran = check(model := block().to(dtype), *inputs(2, 7, dtype))
    assert (ran.kernels, ran.work) == ({"matmul": 1}, {})
    if dtype == torch.float32:
        ran = observe(model, *(given := inputs(5, 37)))
        assert_same(ran.output, observe(modulated, model, *given).output)
        assert (ran.kernels, ran.work, fxfuse.report(model).graphs) == ({"row": 1, "matmul": 1}, {}, 1)


@pytest.mark.parametrize("compiler", ["eager", swept("inductor")])
def test_a_modulated_linear_trains(compiler):
    step = check_step(block(), *inputs(3, 7), options={"compiler": compiler})
    assert (step.forward, step.backward, step.heavy) == ({"row": 1, "matmul": 1}, {"row": 2, "matmul": 2}, {})


@pytest.mark.sweep
@pytest.mark.parametrize("sizes", [(3, 1, 1), (1, 4, 1), (1, 1, 5), (3, 4, 1), (4, 5), (5,)], ids=str)
@pytest.mark.parametrize("width", [1, WIDTH])
def test_an_operand_may_vary_along_any_adjacent_axes(sizes, width):
    model = Block(lambda m, x, y: F.linear(x, m.w) * y, w=(WIDTH, WIDTH))
    ran = check(model, torch.randn(3, 4, 5, WIDTH), torch.randn(*sizes, width))
    assert (ran.kernels, ran.work) == ({"matmul": 1}, {})


@pytest.mark.oldest
@pytest.mark.parametrize("dtype", [torch.float32, swept(torch.bfloat16)], ids=str)
def test_two_streams_are_normed_joined_and_rotated_in_one_launch(dtype):
    ran = check(model := models.build("flux", layers=1).to(dtype), models.padded_batch(model, 3, 9)["input_ids"])
    assert (ran.kernels["joined_heads"], ran.kernels["attention"], ran.heavy, ran.work["cat"]) == (2, 1, {}, 1)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"kernels": "torch"}, {"compiler": "inductor"}], ids=str)
def test_two_streams_train(options):
    model = models.build("flux", layers=1)
    step = check_step(model, models.padded_batch(model, 3, 9)["input_ids"], options=options)
    assert "join of streams + rotary embedding" in step.reasons("fused")
    assert "kernels" in options or (step.forward["heads"], step.heavy) == (4, {})


def rotated_in_slices(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    out = torch.empty_like(x)
    out[..., 0::2] = even * cos[..., 0::2] - odd * sin[..., 1::2]
    out[..., 1::2] = even * sin[..., 1::2] + odd * cos[..., 0::2]
    return out


def attention_with_slices(m, x, cos, sin):
    q, k, v = (F.linear(x, w).unflatten(-1, (2, -1)) for w in (m.q, m.k, m.v))
    q, k = (rotated_in_slices(each, cos, sin) for each in (q, k))
    return F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)))


@pytest.mark.oldest
@pytest.mark.parametrize("trains", [False, swept(True)])
def test_a_rotation_may_be_written_through_strided_slices(trains):
    model = Block(attention_with_slices, **dict.fromkeys("qkv", (WIDTH, WIDTH)))
    given = torch.randn(3, 7, WIDTH), torch.randn(7, 1, WIDTH // 2), torch.randn(7, 1, WIDTH // 2)
    if trains:
        assert check_step(model, *given).forward == {"matmul": 1, "heads": 2, "attention": 1}
    else:
        ran = check(model, *given)
        assert (ran.kernels, ran.work) == ({"matmul": 1, "heads": 1, "attention": 1}, {})
