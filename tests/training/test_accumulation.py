"""A second backward pass adds to each `.grad` in place, so no two gradients may share memory."""

import copy

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.runtime.schedules import launches
from testbed import models
from tests.support import STRICT, Block, swept
from tests.training.support import leaves

WEIGHTS = {"a": (32, 32), "b": (32, 32), "c": (32,), "d": (32,), "row": (1, 32), "whole": (2, 3, 32)}
BLOCKS = {
    "two biases": lambda m, x, y: F.linear(x, m.a, m.c) + F.linear(x, m.b, m.d) + y,
    "a bias and a row": lambda m, x, y: F.linear(x, m.a, m.c) + m.row,
    "two residuals": lambda m, x, y: F.linear(x, m.a) + y + m.whole,
    "a sum before a norm": lambda m, x, y: F.layer_norm(x + y, (32,), m.c, m.d),
    "a transposed sum": lambda m, x, y: F.layer_norm(x.transpose(0, 1) + y.transpose(0, 1), (32,)),
}


def accumulated(model, inputs, run):
    """The gradients after two steps, and then the one that was passed to both."""
    model.zero_grad()
    given = None
    for _ in range(2):
        output = run(model, *inputs)
        given = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)) if given is None else given
        output.backward(given)
    return [*(tensor.grad for tensor in (*model.parameters(), *inputs) if tensor.grad is not None), given]


def assert_accumulates(model, inputs, compiler, run=lambda model, *inputs: model(*inputs)):
    expected = accumulated(model, copy.deepcopy(inputs), run)
    with launches() as seen:
        actual = accumulated(fxfuse.optimize(model, **STRICT | {"compiler": compiler}), inputs, run)
    assert seen
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert len({gradient.untyped_storage().data_ptr() for gradient in actual}) == len(actual)


@pytest.mark.parametrize(
    ("name", "compiler"),
    [
        *((name, "eager") for name in BLOCKS),
        ("two biases", "inductor"),
        *(swept(name, "inductor") for name in list(BLOCKS)[1:]),
    ],
)
def test_two_steps_add_up(name, compiler):
    assert_accumulates(Block(BLOCKS[name], **WEIGHTS), leaves((2, 3, 32), (2, 3, 32)), compiler)


@pytest.mark.parametrize("compiler", ["eager", swept("inductor")])
def test_two_steps_of_a_parallel_block_add_up(compiler):
    model = models.build("neox", layers=1)
    tokens = models.padded_batch(model)["input_ids"]
    assert_accumulates(model, [], compiler, lambda model: model(tokens, use_cache=False).logits)
