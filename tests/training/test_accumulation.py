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
    "three biases, one read twice": lambda m, x, y: F.linear(x, m.a, m.c) + m.d + m.row + (y * m.c).cumsum(1),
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


def assert_accumulates(model, inputs, compiler, kernels="triton", run=lambda model, *inputs: model(*inputs)):
    expected = accumulated(model, copy.deepcopy(inputs), run)
    with launches() as seen:
        actual = accumulated(fxfuse.optimize(model, **STRICT | {"compiler": compiler, "kernels": kernels}), inputs, run)
    assert bool(seen) == (kernels == "triton") and fxfuse.report(model).remarks[0].kind == "fused"
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert len({gradient.untyped_storage().data_ptr() for gradient in actual}) == len(actual)


@pytest.mark.parametrize(
    ("name", "compiler", "kernels"),
    [
        *((name, "eager", "triton") for name in BLOCKS),
        ("two biases", "inductor", "torch"),
        *(swept(name, "inductor", "torch") for name in list(BLOCKS)[1:]),
        *(swept(name, "inductor", "triton") for name in BLOCKS),
    ],
)
def test_two_steps_add_up(name, compiler, kernels):
    assert_accumulates(Block(BLOCKS[name], **WEIGHTS), leaves((2, 3, 32), (2, 3, 32)), compiler, kernels)


@pytest.mark.parametrize(
    ("compiler", "kernels"), [("eager", "triton"), swept("inductor", "triton"), swept("inductor", "torch")]
)
def test_two_steps_of_a_parallel_block_add_up(compiler, kernels):
    model = models.build("neox", layers=1)
    tokens = models.padded_batch(model)["input_ids"]
    assert_accumulates(model, [], compiler, kernels, lambda model: model(tokens, use_cache=False).logits)


@pytest.mark.sweep
@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize("name", ["two biases", "three biases, one read twice"])
def test_two_steps_of_a_rewritten_graph_add_up_under_torch_compile(name, kernels):
    model, inputs = Block(BLOCKS[name], **WEIGHTS), leaves((2, 3, 32), (2, 3, 32))
    expected = accumulated(model, copy.deepcopy(inputs), lambda model, *inputs: model(*inputs))
    graph = fxfuse.rewrite(torch.export.export(model, tuple(inputs)).module(), inputs, kernels=kernels, strict=True)
    actual = accumulated(model, inputs, lambda _, *inputs: torch.compile(graph)(*inputs))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
