"""A quantised copy follows its weight, however that is changed."""

import copy
import pickle
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fxfuse
from fxfuse.weights import extra_inputs
from tests.precision.support import BY_HAND, Stack, one_rank, with_linear
from tests.support import STRICT, Block, assert_same, swept

X = torch.linspace(-1, 1, 96).view(3, 32)
OPTIONS = STRICT | {"kernels": "torch", "precision": "int8"}


def noise():
    return torch.randn(48, 32)


def add_to_data(model):
    model.up.weight.data += noise()


def fused_step(model):
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    model.up.weight.grad = noise()
    optimiser.step()
    optimiser.zero_grad()


def collective(model):
    with one_rank():
        torch.distributed.all_gather([model.up.weight.data], noise())


def free_and_refill(model):
    """As FSDP does around each call."""
    storage = model.up.weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(model.up.weight.nbytes)
    model.up.weight.data.copy_(noise())


def swap_data(model):
    model.up.weight.data, model.gate.weight.data = model.gate.weight.data, model.up.weight.data


CHANGES = {
    "in place": lambda model: model.up.weight.mul_(-2),
    "load_state_dict": lambda model: model.load_state_dict(Stack().state_dict()),
    "a new parameter": lambda model: setattr(model.up, "weight", torch.nn.Parameter(noise())),
    "new data, twice": lambda model: [setattr(model.up.weight, "data", noise()) for _ in range(2)],
    "swapped data": swap_data,
    "data +=": add_to_data,
    "data.copy_": lambda model: model.up.weight.data.copy_(noise()),
    "one element": lambda model: model.up.weight.data[7, 3].add_(5),
    "state_dict": lambda model: model.state_dict()["up.weight"].data.copy_(noise()),
    "foreach": lambda model: torch._foreach_mul_([p.data for p in model.parameters()], -1.5),
    "numpy": lambda model: model.down.weight.detach().numpy().__imul__(2),
    "a fused step and zero_grad": fused_step,
    "a collective": collective,
    "a resized storage": free_and_refill,
    "vector_to_parameters": lambda model: vector_to_parameters(
        -parameters_to_vector(model.parameters()), model.parameters()
    ),
}


def check(model, precision="int8"):
    """The expected values come from a copy, and making one does not count as a write."""
    with torch.no_grad():
        assert_same(model(X), with_linear(fxfuse.restore(copy.deepcopy(model)), BY_HAND[precision])(X))


def assert_not_quantised_again(model, precision="int8"):
    with mock.patch.object(extra_inputs, "quantise", None):
        check(model, precision)


@pytest.mark.oldest
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_sees_a_change(change):
    check(model := fxfuse.optimize(Stack(), **OPTIONS))
    for _ in range(2):
        with torch.no_grad():
            CHANGES[change](model)
        check(model)
    assert_not_quantised_again(model)
    assert fxfuse.report(model).graphs == 1


@pytest.mark.parametrize(
    "options", [{"precision": "fp8"}, {"kernels": "triton"}, swept({"kernels": "triton", "compiler": "inductor"})]
)
def test_an_unchanged_weight_is_not_read_and_a_changed_one_is(options):
    model, precision = Stack(), (OPTIONS | options)["precision"]
    check(fxfuse.optimize(model, **OPTIONS | options), precision)
    add_to_data(model)
    check(model, precision)
    with mock.patch.object(extra_inputs, "quantise", None), mock.patch("zlib.crc32", None):
        check(model, precision)


def from_an_array(weight):
    weight.data = torch.from_numpy(array := weight.detach().numpy().copy())
    return array


ALIASES = {
    "data": lambda weight: weight.data,
    "numpy": lambda weight: weight.detach().numpy(),
    "dlpack": lambda weight: torch.from_dlpack(weight.detach()),
    "from_numpy": from_an_array,
}


@pytest.mark.oldest
@pytest.mark.parametrize("kind", ALIASES)
def test_a_later_write_through_an_alias_is_seen(kind):
    model = fxfuse.optimize(Stack(), **OPTIONS)
    aliases = [ALIASES[kind](model.up.weight)]
    check(model)
    aliases.append(ALIASES[kind](model.down.weight))
    check(model)
    for alias in aliases:
        assert_not_quantised_again(model)
        alias *= -2
        check(model)


@pytest.mark.oldest
def test_weights_from_inference_mode_and_from_a_mapped_file_are_followed(tmp_path):
    safetensors.torch.save_file(Stack().state_dict(), tmp_path / "weights")
    with torch.inference_mode():
        model = fxfuse.optimize(Stack(), **OPTIONS)
        for _ in range(2):
            check(model)
            model.up.weight.mul_(-2)
            check(model)
            assert_not_quantised_again(model)
            model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)


def test_weights_that_a_training_call_has_packed_are_followed():
    model = fxfuse.optimize(Stack(), **OPTIONS, pack_weights=True)
    model(X)
    assert model.up.weight.untyped_storage() is model.gate.weight.untyped_storage()
    check(model)
    add_to_data(model)
    check(model)
    assert_not_quantised_again(model)


def test_two_copies_of_one_weight_both_follow_it():
    """A tied weight is also read as it is, and the first copy to notice a write must not hide it from the second."""
    model = Block(lambda m, x: (x @ m.a, x @ m.b, x @ m.b.T, m.b[0] + x, x @ m.c), a=(32, 4), b=(32, 32), c=(32, 4))
    fxfuse.optimize(model, **OPTIONS)
    with torch.no_grad():
        before = model(X)[1:3]
        model.b.data.neg_()
        assert_same(model(X)[1:3], tuple(-each for each in before))
    assert not torch.equal(before[0], -X @ model.b)


def test_merging_and_unmerging_an_adapter():
    config = peft.LoraConfig(r=4, target_modules=["up", "down"], init_lora_weights=False)
    model = fxfuse.optimize(peft.get_peft_model(Stack(), config).eval(), **OPTIONS)
    with torch.no_grad():
        unmerged = model(X)
        for _ in range(2):
            model.merge_adapter()
            assert_same(model(X), fxfuse.optimize(copy.deepcopy(model), **OPTIONS)(X))
            model.unmerge_adapter()
            assert_same(model(X), unmerged)


def test_the_weights_stay_plain_parameters_where_they_were():
    model = Stack()
    weight, address = model.up.weight, model.up.weight.data_ptr()
    check(fxfuse.optimize(model, **OPTIONS))
    assert (model.up.weight is weight, type(weight)) == (True, torch.nn.Parameter)
    assert b"fxfuse" not in pickle.dumps(weight)
    assert torch.equal(safetensors.torch.load(safetensors.torch.save(model.state_dict()))["up.weight"], weight)
    assert weight.data_ptr() == address
