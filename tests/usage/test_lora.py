"""LoRA through PEFT, attached before or after `optimize`."""

from unittest import mock

import peft
import pytest
import torch

import fxfuse
from fxfuse.runtime.devices import Interpreter
from testbed.models import build, padded_batch
from tests.support import assert_same, observe
from tests.usage.pairs import Pair


def lora(targets):
    return peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")


def adapted(model, targets):
    torch.manual_seed(2)
    return peft.get_peft_model(model, lora(targets)).eval()


def logits(model):
    return model(**padded_batch(model), use_cache=False).logits


def attached(when, targets, name="llama"):
    if when == "before":
        return Pair(adapted(build(name, layers=1), targets))
    pair = Pair(build(name, layers=1))
    pair.check(logits)
    pair.ours, pair.theirs = pair.change(lambda model: adapted(model, targets))
    return pair


def assert_qkv_share_a_launch(pair, use):
    attention = pair.ours.get_base_model().model.layers[0].self_attn
    weights = {getattr(attention, f"{name}_proj").weight.data_ptr() for name in "qkv"}
    with mock.patch.object(Interpreter, "launch", autospec=True, side_effect=Interpreter.launch) as launch:
        pair.check(use)
    read = [weights & {tensor.data_ptr() for tensor in call.args[2].tensors} for call in launch.call_args_list]
    assert {len(each) for each in read} == {0, 3}


@pytest.mark.parametrize(
    ("when", "targets"),
    [
        ("after", ["q_proj", "v_proj"]),
        pytest.param("before", "all-linear", marks=pytest.mark.sweep),
        pytest.param("after", ["k_proj", "o_proj", "gate_proj", "down_proj"], marks=pytest.mark.sweep),
    ],
)
def test_active_disabled_switched_merged_and_unmerged(when, targets):
    pair, seen = attached(when, targets), []

    def step(use=logits):
        assert pair.check(use)["attention"] == 1
        seen.append(pair.actual)

    def disabled(model):
        with model.disable_adapter():
            return logits(model)

    step()
    assert_qkv_share_a_launch(pair, logits)
    step(disabled)
    pair.change(lambda model: (model.add_adapter("other", lora(targets)), model.set_adapter("other"), model.eval()))
    step()
    pair.change(lambda model: model.merge_adapter())
    step()
    pair.change(lambda model: model.unmerge_adapter())
    step()
    first, base, other, merged, unmerged = seen
    assert not any(torch.allclose(a, b, atol=1e-2) for a, b in ((first, base), (first, other), (base, other)))
    torch.testing.assert_close((merged, unmerged), (other, other), atol=1e-4, rtol=1e-4)


@pytest.mark.sweep
def test_a_wrapper_that_was_optimised_generates_fused_and_unloads_to_an_optimised_model():
    pair = attached("before", "all-linear")
    settings = {"max_new_tokens": 2, "eos_token_id": None, "do_sample": True, **padded_batch(pair.ours)}
    assert_qkv_share_a_launch(pair, lambda model: model.generate(**settings))
    assert (
        observe(pair.ours.generate, **settings).torch_ops.keys().isdisjoint({"linear", "scaled_dot_product_attention"})
    )
    assert pair.ours.get_base_model().generate.caches.idle is not None

    pair.ours, pair.theirs = pair.change(lambda model: model.merge_and_unload())
    assert pair.check(logits)["attention"] == 1
    assert vars(fxfuse.restore(pair.ours)).keys() == vars(pair.theirs).keys()


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("when", ["before", "after"])
def test_gpt2s_packed_projection(when):
    pair = attached(when, ["c_attn", "c_proj", "c_fc"], "gpt2")
    assert pair.check(logits)["attention"] == 1
    assert observe(logits, pair.ours).heavy == {}


@pytest.mark.sweep
def test_an_adapter_for_each_row():
    pair = attached("after", ["q_proj"])
    pair.change(lambda model: (model.add_adapter("other", lora(["q_proj"])), model.eval()))
    for names in (["default", "other", "__base__"], ["other", "other", "default"]):
        pair.check(lambda model, names=names: model(**padded_batch(model), adapter_names=names).logits)
    pair.check(logits)


@pytest.mark.sweep
def test_an_adapter_trains_as_before_and_the_next_call_sees_it():
    theirs = adapted(build("llama", layers=1), ["q_proj", "v_proj"])
    pair = Pair(theirs)

    def train(model):
        logits(model).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=1.0).step()

    pair.check(logits)
    pair.change(train)
    assert_same(list(pair.ours.parameters()), list(pair.theirs.parameters()))
    pair.check(logits)
    assert pair.graphs == 2
