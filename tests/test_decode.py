"""What one further layer costs: a decoder's in a step with a static cache, and an encoder's."""

from collections import Counter

import pytest
import torch
import transformers

import fxfuse
from testbed.models import DECODERS, build, padded_batch
from tests.support import STRICT, assert_same, check, observe, swept
from tests.watched import times_touched

LAUNCHES = {name: {"matmul": 4, "attention": 1} for name in DECODERS} | {
    "gptj": {"matmul": 2, "attention": 1},
    "neox": {"matmul": 3, "attention": 1},
}
LOOKUP = {"index", "gather", "repeat", "to"}  # in some releases, each of GPT-J's layers has its own rotary table


def prefilled(model, slots, length=9):
    """The arguments of the step after a left-padded prompt, as `generate` would pass them but for the 2-D mask."""
    prompt, cache = padded_batch(model, length=length), transformers.StaticCache(model.config, max_cache_len=slots)
    with torch.no_grad():
        tokens = model(**prompt, past_key_values=cache).logits[:, -1:].argmax(-1)
    mask = torch.nn.functional.pad(prompt["attention_mask"], (0, 1), value=1)
    positions = mask.sum(1, keepdim=True) - 1
    return {"input_ids": tokens, "attention_mask": mask, "position_ids": positions, "past_key_values": cache}


def decode_step(name, layers, slots=300, attention=None, **options):
    model = build(name, layers=layers, attention=attention)
    theirs, first, ours = (prefilled(model, slots) for _ in range(3))
    with torch.no_grad():
        expected = model(**theirs).logits
        fxfuse.optimize(model, **STRICT | options)(**first)
    ran = observe(model, **ours)
    assert_same(ran.output.logits, expected)
    assert_same(*([(each.keys, each.values) for each in step["past_key_values"].layers] for step in (ours, theirs)))
    assert {remark.kind for remark in fxfuse.report(model).remarks} == {"fused"}
    return ran


@pytest.mark.parametrize(
    ("name", "attention"),
    [*((name, None) if name == "qwen3" else swept(name, None) for name in DECODERS), swept("llama", "eager")],
)
def test_a_further_decoder_layer_adds_at_most_five_launches(name, attention):
    two, three = (decode_step(name, layers, attention=attention) for layers in (2, 3))
    assert three.kernels - two.kernels == LAUNCHES[name]
    added = Counter(three.work) - Counter(two.work)
    assert set(added) <= (LOOKUP if name == "gptj" else set())
    assert added.total() <= 5


def test_a_further_bert_layer_adds_seven_launches_and_nothing_else():
    one, two = (check(model, **padded_batch(model)) for model in (build("bert", layers=n) for n in (1, 2)))
    assert two.kernels - one.kernels == {"matmul": 4, "attention": 1, "row": 2}
    assert two.work == one.work


@pytest.mark.oldest
def test_inductor_lets_the_kernel_write_the_cache_itself(watched):
    model = build("llama", layers=1)
    theirs, ours = prefilled(model, 300), prefilled(model, 300)
    with torch.no_grad():
        assert_same(model(**theirs).logits, fxfuse.optimize(model, **STRICT | {"compiler": "inductor"})(**ours).logits)
    layer = ours["past_key_values"].layers[0]
    assert [t.data_ptr() for t in watched.last("attention")[0].tensors[1:3]] == [
        layer.keys.data_ptr(),
        layer.values.data_ptr(),
    ]
    assert_same(layer.keys, theirs["past_key_values"].layers[0].keys)


@pytest.mark.parametrize("attention", ["sdpa", swept("eager")])
def test_a_step_reads_each_live_slot_once_for_a_group_of_heads_and_no_other(watched, attention):
    model = build("llama", layers=1, attention=attention)
    step = prefilled(model, slots=600, length=150)
    layer = step["past_key_values"].layers[0]
    with torch.no_grad():
        fxfuse.optimize(model, **STRICT)(**step)
    _, tile, touched = watched.last("attention")
    assert tile.splits > 2
    expected = torch.nn.functional.pad(step["attention_mask"], (0, 600 - 151))
    assert expected.sum(1).gt(128).tolist() == [True, False, False]
    expected[:, 150] += torch.tensor([2, 1, 1])  # each split of 128 keys that is used stores the new slot
    assert expected[2, :75].sum() == 0
    for cache in (layer.keys, layer.values):
        assert cache.shape[1] * 2 == model.config.num_attention_heads
        assert torch.equal(times_touched(cache, touched), expected[:, None, :, None].expand_as(cache))
