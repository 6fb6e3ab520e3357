"""A float in a module's dict, such as a LoRA scale, changes without a new graph."""

import peft
import pytest
import torch
from peft.helpers import rescale_adapter_scale

from testbed.models import build, padded_batch
from tests.support import Block, assert_same, observe, swept
from tests.usage.pairs import Pair

X = torch.linspace(-2, 3, 24).sin().view(3, 8)


def logits(model):
    return model(**padded_batch(model), use_cache=False).logits


@pytest.mark.oldest
@pytest.mark.parametrize("compiler", ["eager", swept("inductor")])
def test_a_new_lora_scale_meets_no_new_graph(layer_calls, compiler):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    pair = Pair(peft.inject_adapter_in_model(config, build("llama", layers=3)).eval(), compiler=compiler)
    seen = []
    for scale in (1.0, 0.5, 0.0, -3.25):
        with rescale_adapter_scale(pair.ours, scale), rescale_adapter_scale(pair.theirs, scale):
            pair.check(logits)
        seen.append(pair.actual)
    pair.change(lambda model: model.model.layers[1].self_attn.q_proj.set_scale("default", 7.0))
    pair.check(logits)
    assert not any(torch.allclose(pair.actual, other, atol=1e-2) for other in seen)
    assert (pair.graphs, layer_calls["traced"], observe(logits, pair.ours).heavy) == (1, 1, {})


def scaled(function, dtype=torch.float32, **options):
    block = Block(function, w=(8, 8)).to(dtype)
    block.scales = {"a": 0.5}
    return Pair(block, **options)


@pytest.mark.parametrize(
    ("function", "graphs"),
    [
        (lambda m, x: m.scales["a"] * (x @ m.w), 1),
        (lambda m, x: (x @ m.w) * m.scales["a"] if m.scales["a"] > 1 else x @ m.w, 3),
        (lambda m, x: (x @ m.w) * m.scales["a"] + m.scales["a"], 3),
        (lambda m, x: (x @ m.w, (x > 0) * m.scales["a"], x.sum().half() * m.scales["a"]), 3),
    ],
)
def test_any_other_use_still_depends_on_the_value(function, graphs):
    pair = scaled(function)
    for value in (0.5, 2.0, 3.0):
        pair.change(lambda model, value=value: model.scales.update(a=value))
        pair.check(lambda model: model(X))
    assert pair.graphs == graphs


@pytest.mark.parametrize("value", [2, torch.tensor([[1.0], [2.0], [3.0]]), float("inf")])
def test_a_scale_of_another_type(value):
    pair = scaled(lambda m, x: (x @ m.w) * m.scales["a"])
    pair.check(lambda model: model(X))
    pair.change(lambda model: model.scales.update(a=value))
    pair.check(lambda model: model(X))


@pytest.mark.parametrize("value", [1e5, 1.001])
def test_a_scale_is_not_rounded_to_half_precision(value):
    pair = scaled(lambda m, x: (m.scales["a"] * x.cumsum(0), (x @ m.w) * m.scales["a"]), torch.float16)
    pair.change(lambda model: model.scales.update(a=value))
    x = X.half() / 100
    with torch.no_grad():
        actual, expected = pair.ours(x), pair.theirs(x)
    assert torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], rtol=2e-3, atol=0)
    assert observe(pair.ours, x).kernels == {"matmul": 1}


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_backward_pass_uses_the_scale_of_its_own_forward_pass(compiler):
    pair = scaled(lambda m, x: ((x @ m.w) * m.scales["a"]).tanh(), compiler=compiler)
    for model in (pair.ours, pair.theirs):
        first = model(X)
        model.scales["a"] = 3.0
        (first + model(X)).sum().backward()
    assert_same(pair.ours.w.grad, pair.theirs.w.grad)
    assert pair.graphs == 1
