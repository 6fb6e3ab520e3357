"""The backward pass of linears and their epilogues, on an H100's tiles."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import Block
from tests.training.support import check_step, leaves

SHAPES = {"a": (24, 24), "b": (24, 24), "c": (24, 24), "bias": (24,), "gain": (1,)}
# The function, and the backward pass's matmul and row launches.
BLOCKS = {
    "plain": (lambda m, x: F.linear(x, m.a), 2, 0),
    "input-major, with a residual": (lambda m, x: x @ m.a + m.bias + x, 2, 1),
    "siblings sum their input's gradient": (lambda m, x: [F.linear(x, w) for w in (m.a, m.b, m.c)], 4, 0),
    "gated": (lambda m, x: F.silu(F.linear(x, m.a)) * F.linear(x, m.b, m.bias), 3, 1),
    "an activation of the user's": (lambda m, x: (y := F.linear(x, m.a)) * torch.sin(y * m.gain).exp(), 2, 1),
    "two inputs": (lambda m, x: F.linear(x, m.a) + F.linear(x.flip(-1), m.b, m.bias), 4, 1),
    "one weight twice": (lambda m, x: F.linear(F.relu(F.linear(x, m.a)), m.a), 4, 2),  # one recomputes the activation
    "an unused sibling": (lambda m, x: (F.linear(x, m.a), F.linear(x, m.b).detach()), 2, 0),
    "a narrowing cast": (lambda m, x: F.linear(x, m.a).bfloat16().float() * m.bias, 2, 1),
    "a step in place": (lambda m, x: F.linear(x, m.a).mul_(m.bias).relu_(), 2, 1),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block(name, watched):
    function, matmuls, rows = BLOCKS[name]
    ran = check_step(Block(function, **SHAPES), *leaves((3, 7, 24)))
    assert (ran.backward["matmul"], ran.backward["row"], ran.heavy) == (matmuls, rows, {})


@pytest.mark.parametrize("rows", [(), (1,), (0, 3), (130,)])
def test_any_number_of_rows(rows, watched):
    ran = check_step(Block(BLOCKS["gated"][0], **SHAPES), *leaves((*rows, 24)))
    assert ran.backward["matmul"] == (0 if 0 in rows else 3)


@pytest.mark.parametrize(("frozen", "matmuls"), [("a b", 1), ("x", 2), ("x a", 1), ("x a b", 0)])
def test_what_is_frozen_costs_no_launch(frozen, matmuls):
    model, (x,) = Block(BLOCKS["gated"][0], **SHAPES), leaves((5, 24))
    for name in frozen.split():
        getattr(model, name, x).requires_grad_(False)
    assert check_step(model, x).backward["matmul"] == matmuls


def test_a_weights_gradient_has_one_kernel_for_every_number_of_tokens(watched):
    check_step(Block(BLOCKS["input-major, with a residual"][0], **SHAPES), *leaves((5, 24)))
    call, _, _ = watched.last("matmul")
    (group,) = call.arguments["groups"]
    assert (group.inputs[0].depth, type(group.inputs[0].depth)) == (5, int)  # a `Constant` would specialise the kernel


@pytest.mark.parametrize(("width", "padded"), [(131, 144), (144, 144), (99, 99)])
def test_a_wide_gradient_is_padded_so_that_its_rows_are_aligned(width, padded, watched):
    block = Block(lambda m, x: (F.linear(x, m.a), x @ m.b), a=(width, 16), b=(16, width))
    assert check_step(block, *leaves((2, 5, 16))).backward == {"matmul": 3}
    assert {max(tensor.shape) for call, _, _ in watched.launched[-3:] for tensor in call.tensors} - {16} == {padded}
    assert (block.a.grad.stride(), block.b.grad.stride()) == (block.a.stride(), block.b.stride())


def test_autocast_keeps_fp32_gradients():
    block = Block(lambda m, x: F.gelu(F.linear(F.layer_norm(x, (24,), m.bias), m.a, m.bias)) @ m.b + x, **SHAPES)
    ran = check_step(block, *leaves((9, 24)), autocast=torch.bfloat16)
    assert (ran.backward["matmul"], ran.heavy) == (4, {})
