"""`keep_weights=False`."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers

import fxfuse
from fxfuse.weights.quantised import is_freed
from testbed.models import build, padded_batch
from tests.precision.support import BY_HAND, Stack, one_rank, with_linear
from tests.support import STRICT, assert_same, observe

FREEING = STRICT | {"precision": "int8", "keep_weights": False}
X = torch.linspace(-1, 1, 160).view(5, 32)


def freed(model):
    return {name for name, parameter in model.named_parameters() if is_freed(parameter)}


@pytest.mark.oldest
@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_the_first_call_frees_the_originals_and_restore_says_what_it_gives_back(compiler):
    model = Stack()
    expected = with_linear(model, BY_HAND["int8"])(X).detach()
    original = weakref.ref(model.up.weight.untyped_storage())
    fxfuse.optimize(model, **FREEING | {"compiler": compiler})
    for mode in (torch.no_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(model(X), expected)
    gc.collect()
    assert (freed(model), original()) == ({"gate.weight", "up.weight", "down.weight"}, None)
    assert observe(model, X).kernels == {"matmul": 4}
    with torch.compiler.set_stance("force_eager"), torch.inference_mode(), pytest.warns(fxfuse.UnfusedWarning):
        assert_same(model(X), expected)
    with pytest.warns(UserWarning, match="gives back their quantised values"):
        fxfuse.restore(model)
    assert all(type(p) is torch.nn.Parameter and p.requires_grad for p in model.parameters())
    assert_same(model(X).detach(), expected)


def test_a_freed_model_is_copied_converted_loaded_into_and_trained_around():
    model = fxfuse.optimize(Stack(), **FREEING)
    expected = observe(model, X).output
    observe(model, X)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert freed(twin) == freed(model)
        assert torch.equal(observe(twin, X).output, expected)
    other = Stack()
    model.load_state_dict(other.state_dict())
    by_hand = with_linear(other, BY_HAND["int8"])
    for each in (model, by_hand):
        each(X).square().sum().backward()
    assert_same(model.first.weight.grad, by_hand.first.weight.grad)
    with pytest.raises(RuntimeError, match="keep_weights=False has freed"):
        model.up.weight.data.add_(1)
    assert observe(model.to("cpu").bfloat16(), X.bfloat16()).output.dtype == model.up.weight.dtype == torch.bfloat16


WRITES = {
    "an element": lambda weight: weight.__setitem__((0, 0), 1.0),
    "a row of .data": lambda weight: weight.data[0].zero_(),
    "a view of a view": lambda weight: weight.t()[:2].mul_(2),
    "a chunk": lambda weight: weight.chunk(2)[1].copy_(torch.ones(24, 32)),
    "out=": lambda weight: torch.neg(X, out=weight[:5]),
    "new data": lambda weight: setattr(weight, "data", torch.ones(48, 32)),
    "a collective": lambda weight: torch.distributed.broadcast(weight.data, 0),
}


@pytest.fixture(scope="module")
def freed_stack():
    observe(model := fxfuse.optimize(Stack(), **FREEING), X)
    return model


@pytest.mark.oldest
@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_would_be_lost_raises(freed_stack, write):
    weight = freed_stack.up.weight
    before = weight.dequantised()
    for mode in (torch.no_grad, torch.inference_mode):
        with one_rank(), mode(), pytest.raises(RuntimeError, match="keep_weights=False has freed"):
            WRITES[write](weight)
    assert torch.equal(weight.t()[:, 3:5].contiguous(), before.t()[:, 3:5])
    row = weight[0]
    assert row.tolist() == row.numpy().tolist() == copy.deepcopy(row).tolist() == before[0].tolist()


def test_an_op_with_out_may_read_a_freed_weight(freed_stack):
    weight = next(filter(is_freed, freed_stack.parameters()))
    assert torch.equal(torch.mul(weight, 2, out=torch.empty(weight.shape)), weight * 2)
    with pytest.raises(RuntimeError, match="cannot change a weight"):
        torch.mul(weight.dequantised(), 2, out=weight)


def test_a_freed_weight_takes_over_the_data_of_another(freed_stack):
    model = copy.deepcopy(freed_stack)
    model.up.weight.data = model.gate.weight.data
    assert torch.equal(model.up.weight.dequantised(), model.gate.weight.dequantised())


def test_freeing_a_weight_that_has_an_alias_warns():
    model = fxfuse.optimize(Stack(), **FREEING)
    alias = model.up.weight.data
    with pytest.warns(UserWarning, match="replaces up.weight, whose memory another tensor shares"):
        observe(model, X)
    assert is_freed(model.up.weight)
    assert not is_freed(alias)


def test_weights_that_are_tied_or_being_trained_stay():
    model = Stack(hidden=32)
    model.up.weight = model.gate.weight
    model.norm.requires_grad_(False)
    model.gate.requires_grad_(False)
    observe(fxfuse.optimize(model, **FREEING), X)
    assert freed(model) == set()


def test_int8_nearly_halves_a_bf16_model_at_once_and_it_saves_in_its_own_format(tmp_path):
    def layer_bytes():
        held = [(p.codes, p.scales) if is_freed(p) else (p,) for p in model.model.layers.parameters()]
        return sum(tensor.nbytes for tensors in held for tensor in tensors)

    model = build("llama").bfloat16()
    before, inputs = layer_bytes(), padded_batch(model)
    fxfuse.optimize(model, **FREEING)
    assert layer_bytes() < 0.57 * before  # one of 14 linears stays, and at this width the scales are 3%
    _, ran = (observe(model, **inputs) for _ in range(2))  # the first call compiles
    assert (ran.heavy, fxfuse.report(model).graphs) == ({}, 1)
    with pytest.warns(UserWarning, match="saving gives back their quantised values"):
        model.save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(plain.model.layers[1].mlp.up_proj.weight, model.model.layers[1].mlp.up_proj.weight.dequantised())
