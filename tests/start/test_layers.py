"""Dynamo traces one of each kind of layer. Each near miss is a way for layers that look alike to differ."""

import copy
import functools
from collections import Counter

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import fxfuse
from testbed.models import build, padded_batch, randomise
from tests.support import STRICT, assert_same, observe, swept
from tests.usage.pairs import Pair

pytestmark = pytest.mark.oldest

DEPTH = 5
X = torch.linspace(-2, 3, 24).sin().view(3, 8)
ON_TORCH = STRICT | {"kernels": "torch"}
SPECIAL = []


class Slot:
    def __init__(self, number):
        self.total, self.last = torch.full((8,), number + 1.0), None


class State:
    def __init__(self):
        self.slots, self.count, self.seen = [Slot(number) for number in range(DEPTH)], 0, []
        self.kinds = ["a"] * (DEPTH - 1) + ["b"]
        self.more = Slot(0)
        self.more.chosen = self.slots[0]

    def contents(self):
        return [torch.tensor(self.count), self.seen, [(slot.total, slot.last) for slot in self.slots]]


class Layer(nn.Module):
    def __init__(self, number, step):
        super().__init__()
        self.linear, self.number, self.step, self.factor, self.act = nn.Linear(8, 8), number, step, 0.5, torch.tanh
        self.table = [1.0, 2.0, 3.0, 4.0, 5.0]

    def forward(self, x, state):
        return self.step(self, self.act(self.linear(x)) * self.factor, state)


class Stack(nn.Module):
    def __init__(self, step, between=lambda x, state, number: x):
        super().__init__()
        self.layers, self.between = nn.ModuleList(Layer(number, step) for number in range(DEPTH)), between
        self.offset = nn.Parameter(torch.ones(8))

    def forward(self, x, state=None):
        state = State() if state is None else state
        state.more.last = x = x + self.offset
        for number, layer in enumerate(self.layers):
            x = self.between(layer(x, state), state, number)
        return x, state.contents()


def plain(layer, x, state):
    return x


def own_slot(layer, x, state):
    slot = state.slots[layer.number]
    slot.total.add_(x.detach()[0])
    slot.last = x * slot.total.clone()
    return slot.last.sin()


def counts(layer, x, state):
    state.count += 1
    return x + state.count


def restores(layer, x, state):
    state.count = 7
    x = x + state.count
    state.count = 0
    return x


def appends(layer, x, state):
    state.seen.append(x)
    return x + 1


def remembers(layer, x, state):
    layer.factor = 0.25
    return x


def sums_slots(layer, x, state):
    return x + state.slots[layer.number].total + sum(slot.total for slot in state.slots)


def reads_last_slot(layer, x, state):
    before, state.slots[layer.number].last = state.slots[layer.number - 1].last, x
    return x if before is None else x + before


def switches_gradients_off(layer, x, state):
    torch.set_grad_enabled(False)
    return x


STEPS = {  # and the number of layers that must be traced
    "plain": (plain, 1),
    "own slot": (own_slot, 1),
    "restored attribute": (restores, 1),
    "compares its number": (lambda layer, x, _: x + 1 if layer.number < 3 else x, 2),
    "compares from the right": (lambda layer, x, _: x + 1 if 2 == layer.number else x, 2),  # noqa: SIM300
    "looks up its kind": (lambda layer, x, state: x + 1 if state.kinds[layer.number] == "b" else x, 2),
    "checks the list's length": (lambda m, x, s: x + s.slots[m.number].total if len(s.slots) > m.number else x, 1),
    "multiplies by its number": (lambda layer, x, _: x * (layer.number + 1), DEPTH),
    "tests its parity": (lambda layer, x, _: x + 1 if layer.number % 4 == 3 else x, DEPTH),
    "tests its truth": (lambda layer, x, _: x + 1 if layer.number else x, DEPTH),
    "finds its number in a tuple": (lambda layer, x, _: x + 1 if layer.number in (3, 9) else x, DEPTH),
    "sums its number": (lambda layer, x, _: x + sum((layer.number, 1)), DEPTH),
    "formats its number": (lambda layer, x, _: x + 1 if f"{layer.number}" == "3" else x, DEPTH),
    "indexes a tensor": (lambda layer, x, _: x + x[:, layer.number, None], DEPTH),
    "reads the first slot": (lambda m, x, s: x + s.slots[m.number].total * s.slots[0].total, DEPTH),
    "reads a slot by another name": (lambda m, x, s: x + s.slots[m.number].total * s.more.chosen.total, 2),
    "reads all slots": (sums_slots, DEPTH),
    "reads the slot before": (reads_last_slot, DEPTH),
    "reads the first input": (lambda layer, x, state: x + state.more.last, 2),
    "indexes a tuple of its own": (lambda layer, x, _: (x, -x, x.sin(), x.cos(), x * x)[layer.number], DEPTH),
    "indexes a list that it holds": (lambda layer, x, _: x * layer.table[layer.number], DEPTH),
    "counts": (counts, DEPTH),
    "appends": (appends, DEPTH),
    "writes to itself": (remembers, DEPTH),
    "returns a view": (lambda layer, x, _: x.repeat(1, 2)[:, 8:], None),
}


def both(model, *args):
    ours = fxfuse.optimize(copy.deepcopy(model), **ON_TORCH)
    for _ in range(2):
        assert_same(ours(X, *copy.deepcopy(args)), model(X, *copy.deepcopy(args)))
    assert not fxfuse.report(ours).graph_breaks
    return ours


@pytest.mark.parametrize("given", [(), (State(),)], ids=["made inside", "passed in"])
@pytest.mark.parametrize("name", STEPS)
def test_a_layer_is_copied_only_if_it_would_trace_alike(layer_calls, name, given):
    step, traced = STEPS[name]
    graphs = fxfuse.report(both(randomise(Stack(step)), *given)).graphs
    assert layer_calls.total() == DEPTH * graphs
    assert traced is None or layer_calls["traced"] == traced * graphs


def scaling(factor):
    return lambda x: x * factor


def tie(layers):
    layers[3].linear.weight = layers[1].linear.weight


EDITS = {
    "a float": lambda layers: setattr(layers[3], "factor", 2.0),
    "a float's sign": lambda layers: [setattr(m, "factor", -0.0 if m.number == 3 else 0.0) for m in layers],
    "a function": lambda layers: setattr(layers[3], "act", torch.sin),
    "a closure": lambda layers: [setattr(m, "act", scaling(1.0 + (m.number == 3))) for m in layers],
    "a partial": lambda layers: [
        setattr(m, "act", functools.partial(F.elu, alpha=1.0 + (m.number == 3))) for m in layers
    ],
    "a default": lambda layers: [setattr(m, "act", lambda x, by=1.0 + (m.number == 3): x * by) for m in layers],
    "a step": lambda layers: setattr(layers[3], "step", lambda layer, x, state: -x),
    "a bias": lambda layers: setattr(layers[3].linear, "bias", None),
    "a module": lambda layers: setattr(layers[3], "linear", nn.Sequential(layers[3].linear, nn.ReLU())),
    "a hook": lambda layers: layers[3].linear.register_forward_hook(lambda module, args, output: -output),
    "a layer's hook": lambda layers: layers[3].register_forward_pre_hook(lambda module, args: (-args[0], args[1])),
    "a forward": lambda layers: setattr(layers[3].linear, "forward", torch.cos),
    "strides": lambda layers: setattr(layers[3].linear.weight, "data", layers[3].linear.weight.data.t()),
    "a frozen weight": lambda layers: layers[3].linear.weight.requires_grad_(False),
    "a tied weight": tie,
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", EDITS)
def test_one_layer_that_differs_is_seen_before_and_after_the_first_call(layer_calls, name, when):
    model = randomise(Stack(plain))
    ours = both(model) if when == "after" else fxfuse.optimize(copy.deepcopy(model), **ON_TORCH)
    for each in (model, ours):
        EDITS[name](each.layers)
    layer_calls.clear()
    (actual, _), (expected, _) = ours(X), model(X)
    assert_same([actual, actual.signbit()], [expected, expected.signbit()])
    (actual + expected).sum().backward()
    assert_same(*([p.grad for p in each.parameters() if p.requires_grad] for each in (ours, model)))
    if name != "a tied weight":  # one tensor may well be passed as two inputs
        assert min(layer_calls["traced"], layer_calls["copied"]) >= 2


class Tagged(nn.Parameter):
    pass


@pytest.mark.filterwarnings("ignore:fxfuse runs this call unfused")
@pytest.mark.parametrize(
    "make", [lambda n: 1 / np.sqrt(n + 1), lambda n: np.full(8, n, np.float32), lambda n: Tagged(torch.ones(8) * n)]
)
def test_each_layer_keeps_its_own_numpy_value_or_tensor_subclass(make):
    model = randomise(Stack(lambda layer, x, _: x * torch.as_tensor(layer.own)))
    for layer in model.layers:
        layer.own = make(layer.number)
    with torch.no_grad():
        expected = model(X)
        assert_same(fxfuse.optimize(model, **ON_TORCH)(X), expected)


class Passing(Stack):
    """Gives each layer `argument(shared, number)`, where `shared` is `share(layers)`."""

    def __init__(self, step, share, argument=lambda shared, number: shared):
        super().__init__(step)
        self.share, self.argument = share, argument

    def forward(self, x):
        x, shared = x + self.offset, self.share(self.layers)
        for number, layer in enumerate(self.layers):
            x = layer(x, self.argument(shared, number))
        return x


def holding(value):
    slot = Slot(0)
    slot.last = value
    return slot


PASSED = {
    "the first layer's module": (lambda m, x, given: given(x), lambda layers: layers[0].linear),
    "the first layer's method": (lambda m, x, given: given(x), lambda layers: layers[0].linear.forward),
    "the first layer's weight": (lambda m, x, given: x @ given.last, lambda ms: holding(ms[0].linear.weight)),
    "a dict by module": (
        lambda m, x, given: x * given.last[m.linear],
        lambda layers: holding({layer.linear: 1.0 + place for place, layer in enumerate(layers)}),
    ),
    "a set of modules": (lambda m, x, s: -x if m.linear in s.last else x, lambda ms: holding({ms[3].linear})),
    "a generator": (lambda m, x, given: x * next(given), lambda layers: (1.0 + n for n in range(DEPTH))),
    "a constant tensor": (lambda m, x, given: x + x[:, given, None], lambda _: None, lambda _, n: torch.tensor(n)),
}


@pytest.mark.parametrize("name", PASSED)
def test_what_all_layers_are_given_is_not_taken_for_their_own(name):
    model = randomise(Passing(*PASSED[name]))
    with torch.no_grad():
        expected = model(X)
        assert_same(fxfuse.optimize(model, **ON_TORCH)(X), expected)


def test_a_copied_layers_number_is_guarded():
    model = randomise(Stack(own_slot))
    ours = both(model, State())
    for each in (model, ours):
        each.layers[3].number = 0
    assert_same(ours(X, State()), model(X, State()))


@pytest.mark.parametrize(
    "is_special",
    [
        lambda layer: layer in SPECIAL,
        lambda layer: layer is SPECIAL[0],
        lambda layer: layer.linear is SPECIAL[0].linear,
        lambda layer: layer.linear.weight is SPECIAL[0].linear.weight,
        lambda layer: id(layer) == SPECIAL[1],
    ],
)
@pytest.mark.parametrize("place", [0, 3])
def test_a_layer_that_is_known_by_its_identity(monkeypatch, is_special, place):
    model = randomise(Stack(lambda layer, x, _: x + 1 if is_special(layer) else x))
    monkeypatch.setitem(globals(), "SPECIAL", [model.layers[place], id(model.layers[place])])
    expected = model(X)
    assert_same(fxfuse.optimize(model, **ON_TORCH)(X), expected)


def bumps(x, state, number):
    if number == 2:
        state.count = 5
    return x


def replaces_a_total(x, state, number):
    if number == 1:
        state.slots[3].total = x[:1].detach() * 2
    return x


@pytest.mark.parametrize(
    ("step", "between"),
    [
        (lambda layer, x, state: x + state.count, bumps),
        (own_slot, replaces_a_total),
        (plain, lambda x, state, number: x.t().contiguous().t() if number == 2 else x),
        (plain, lambda x, state, number: x[:2] if number == 2 else x),
    ],
)
@pytest.mark.parametrize("given", [(), (State(),)], ids=["made inside", "passed in"])
def test_what_the_model_does_between_two_layers_is_seen(layer_calls, step, between, given):
    both(randomise(Stack(step, between)), *given)
    assert min(layer_calls["traced"], layer_calls["copied"]) >= 2


def test_a_layer_that_switches_the_grad_mode():
    model = randomise(Stack(switches_gradients_off))
    with torch.enable_grad():
        actual, _ = fxfuse.optimize(copy.deepcopy(model), **ON_TORCH)(X)
        assert not torch.is_grad_enabled()
        assert_same(actual, model(X)[0])
    assert not actual.requires_grad


def generate(model):
    return model.generate(**padded_batch(model), max_new_tokens=3, eos_token_id=None)


def forward(model):
    return model(**padded_batch(model))


@pytest.mark.parametrize(
    ("name", "use", "graphs", "kinds"),
    [
        ("llama", forward, 1, 1),
        swept("llama", generate, 2, 1),
        swept("bert", forward, 1, 1),
        swept("gpt2", generate, 2, 1),
        swept("gptj", generate, 2, 1),
        swept("qwen3", generate, 2, 1),
        swept("clip", forward, 1, 2),
    ],
)
def test_one_layer_of_each_kind_is_traced_at_any_depth(layer_calls, name, use, graphs, kinds):
    for depth in (3, 9):
        layer_calls.clear()
        pair = Pair(build(name, layers=depth))
        assert pair.check(use)["attention"] % (depth * kinds) == 0
        assert layer_calls == Counter(traced=graphs * kinds, copied=(depth - 1) * graphs * kinds)
        fused = {remark.module for remark in fxfuse.report(pair.ours).remarks if remark.rule == "attention"}
        assert len(fused) == depth * kinds


def test_a_checkpointed_layer_is_traced_once(layer_calls):
    pair = Pair(build("llama", layers=4).train(), kernels="torch")
    for model in (pair.ours, pair.theirs):
        model.gradient_checkpointing_enable()
        inputs = padded_batch(model)
        model(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
    assert_same(*([p.grad for p in model.parameters()] for model in (pair.ours, pair.theirs)))
    assert layer_calls == Counter(traced=1, copied=3)
    assert len({remark.module for remark in fxfuse.report(pair.ours).remarks if remark.rule == "attention"}) == 4


def from_config(kind, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"head_dim": 16, "vocab_size": 99, "pad_token_id": 0, "num_hidden_layers": 6}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    return randomise(transformers.AutoModelForCausalLM.from_config(config), gain=5.0).eval()


def with_a_hook():
    model = build("llama", layers=6)
    model.model.layers[2].mlp.register_forward_hook(lambda module, args, output: output * 2)
    return model


def with_an_adapter():
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], layers_to_transform=[2], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, build("llama", layers=6)).eval()


def with_a_wider_first_layer():
    model = build("llama", layers=6)
    config = copy.deepcopy(model.config)
    config.intermediate_size *= 2
    model.model.layers[0].mlp = randomise(type(model.model.layers[0].mlp)(config), gain=5.0)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: from_config("gemma2", sliding_window=4),
        swept(with_a_hook),
        swept(with_an_adapter),
        swept(with_a_wider_first_layer),
    ],
)
def test_layers_that_differ_stay_right_and_fully_fused(layer_calls, make):
    pair = Pair(make())
    assert pair.check(lambda model: model(**padded_batch(model), use_cache=False).logits)["attention"] == 6
    assert layer_calls == Counter(traced=2, copied=4)
    assert observe(pair.ours, **padded_batch(pair.ours), use_cache=False).heavy == {}
    assert {remark.kind for remark in fxfuse.report(pair.ours).remarks} == {"fused"}


@pytest.mark.sweep
def test_a_dense_first_layer_before_experts(layer_calls):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [0]}
    pair = Pair(from_config("qwen3_moe", **experts))
    assert pair.check(lambda model: model(**padded_batch(model), use_cache=False).logits)["attention"] == 6
    assert layer_calls == Counter(traced=2, copied=4)
