"""Inductor compiles a repeated layer once, and no run of our kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxfuse
from fxfuse.passes.pieces import _tandem_repeats
from fxfuse.private import dynamo
from fxfuse.runtime.program import with_strides
from testbed.models import build, padded_batch, randomise
from tests.support import assert_same
from tests.usage.pairs import Pair


@pytest.fixture
def compiled(monkeypatch):
    """The number of calls in each graph that goes to Inductor."""
    sizes = []

    def inductor(gm, *args, stock=dynamo.inductor):
        sizes.append(sum(node.op == "call_function" for node in gm.graph.nodes))
        return stock(gm, *args)

    monkeypatch.setattr(dynamo, "inductor", inductor)
    return sizes


class Layer(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.norm, self.up, self.down, self.step = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8), step

    def forward(self, x, *others):
        return self.step(self, x + self.down(F.gelu(self.up(self.norm(x)))), *others)


class Stack(nn.Module):
    def __init__(self, depth, step=lambda layer, x: x):
        super().__init__()
        self.layers = nn.ModuleList(Layer(step) for _ in range(depth))

    def forward(self, x, *others):
        for layer in self.layers:
            x = layer(x, *others)
        return x


def rows(*shape):
    return torch.randn(*shape, 8, generator=torch.Generator().manual_seed(len(shape)))


@pytest.mark.oldest
def test_a_graph_of_our_kernels_and_views_needs_no_compiler(compiled):
    pair = Pair(randomise(Stack(4, lambda layer, x: x.flatten(0, 1).view_as(x))), compiler="inductor")
    for shape in ((2, 3), (5, 7)):
        assert pair.check(lambda model, shape=shape: model(rows(*shape)))["matmul"] == 8
    assert (compiled, pair.graphs) == ([], 1)


def test_a_returned_view_keeps_its_base(compiled):
    model = randomise(Stack(3))
    model.forward = lambda x: (y := Stack.forward(model, x), y[1:, ::2], x.t(), model.layers[0].up.weight.detach())
    with torch.no_grad():
        expected = model(x := rows(4))
        whole, part, given, weight = actual = fxfuse.optimize(model, kernels="triton", strict=True)(x)
    assert_same(actual, expected)
    assert (part._base is whole, given._base is x, weight.requires_grad, compiled) == (True, True, False, [])


@pytest.mark.oldest
@pytest.mark.parametrize("trains", [False, True])
def test_inductor_gets_the_same_graphs_at_any_depth(compiled, trains):
    seen = []
    for depth in (5, 9):
        compiled.clear()
        pair = Pair(randomise(Stack(depth, lambda layer, x: x.cumsum(0) / len(x))), compiler="inductor")
        for count in (3, 6):
            with torch.set_grad_enabled(trains):
                outputs = [model(rows(count)) for model in (pair.ours, pair.theirs)]
            assert_same(*outputs)
            if trains:
                sum(output.square().sum() for output in outputs).backward()
                assert_same(*([p.grad for p in model.parameters()] for model in (pair.ours, pair.theirs)))
        seen.append(list(compiled))
        assert pair.graphs == 1
    assert seen[0] == seen[1]
    assert 1 <= len(seen[0]) <= 3


def test_layers_with_other_constants_get_their_own_piece(compiled):
    model = randomise(Stack(6, lambda layer, x: x.cumsum(0).roll(layer.shift, 0)))
    for number, layer in enumerate(model.layers):
        layer.shift = 2 if number == 3 else 1
    pair = Pair(model, compiler="inductor")
    pair.check(lambda model: model(rows(5)))
    assert 2 <= len(compiled) <= 3


@pytest.mark.sweep
def test_a_frozen_layer_among_trained_ones_passes_its_gradient_on():
    model = randomise(Stack(7))
    for layer in (*model.layers[:2], model.layers[4]):
        layer.requires_grad_(False)
    pair = Pair(model, compiler="inductor", kernels="torch")
    for each in (pair.ours, pair.theirs):
        each(rows(3)).square().sum().backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (pair.ours, pair.theirs)))
    assert all((p.grad is None) != p.requires_grad for p in pair.ours.parameters())


def adds_to_a_total(layer, x, total):
    total.add_(x.sum(0))
    return x + total


@pytest.mark.parametrize("is_input", [True, False])
def test_a_tensor_that_every_layer_writes(is_input):
    model = randomise(Stack(5, adds_to_a_total))
    if not is_input:
        model.forward = lambda x, total: Stack.forward(model, x, total * 2)
    totals = [torch.ones(8) for _ in range(2)]
    with torch.no_grad():
        expected = model(rows(3), totals[0])
        assert_same(fxfuse.optimize(model, kernels="triton", strict=True)(rows(3), totals[1]), expected)
    assert_same(*totals)
    assert bool(totals[1]._version) == is_input


@pytest.mark.sweep
def test_training_that_writes_to_an_input_with_a_gradient():
    model = randomise(Stack(5))
    model.forward = lambda x: Stack.forward(model, x.mul_(2))
    leaves = [rows(3).requires_grad_() for _ in range(2)]
    model(leaves[0].sin()).sum().backward()
    fxfuse.optimize(model, kernels="torch", strict=True)(leaves[1].sin()).sum().backward()
    assert_same(leaves[1].grad, leaves[0].grad)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["llama", "gpt2", "gptj"])
def test_decoding_gives_inductor_only_what_comes_before_the_layers(compiled, name):
    seen = []
    for depth in (3, 5):
        compiled.clear()
        pair = Pair(build(name, layers=depth), compiler="inductor")
        kernels = pair.check(lambda model: model.generate(**padded_batch(model), max_new_tokens=3, eos_token_id=None))
        assert kernels["attention"] == 3 * depth
        seen.append(len(compiled))
    assert seen == [2, 2]


@pytest.mark.sweep
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_deep_llama_trains_in_pieces(compiled, checkpoints):
    pair = Pair(build("llama", layers=6).train(), compiler="inductor")
    for model in (pair.ours, pair.theirs):
        if checkpoints:
            model.gradient_checkpointing_enable()
        for batch, length in ((3, 9), (2, 5)):
            inputs = padded_batch(model, batch, length)
            model(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
    assert_same(*([p.grad for p in model.parameters()] for model in (pair.ours, pair.theirs)))
    assert (len(compiled), pair.graphs) == (3, 1)


@pytest.mark.parametrize(
    ("units", "runs"),
    [
        ("xababab", [(1, 2, 7)]),
        ("xaaabaaabaaab", [(1, 4, 13)]),
        ("xaaaybcbcbcbz", [(1, 1, 4), (5, 2, 12)]),
        ("xabab", []),
    ],
)
def test_the_longest_repeat_wins_over_one_inside_it(units, runs):
    assert list(_tandem_repeats(list(map(ord, units)))) == runs


@pytest.mark.parametrize("strides", [(3, 1), (1, 2), (0, 1), (6, 2)])
def test_a_result_with_other_strides_is_copied_into_the_traced_ones(strides):
    given = torch.arange(3.0).repeat(2, 1)
    laid_out = with_strides(given, strides)
    assert (laid_out.stride(), laid_out is given) == (strides, strides == (3, 1))
    assert torch.equal(laid_out, given)
