"""Heads, methods and outputs other than a plain call's logits."""

import pytest
import torch
import transformers

import fxfuse
from testbed.models import build, padded_batch, randomise
from tests.support import observe
from tests.usage.pairs import Pair


def test_gpt2_classification_pools_the_last_real_token():
    config = build("gpt2", layers=1).config
    pair = Pair(randomise(transformers.GPT2ForSequenceClassification(config), gain=5.0).eval())
    inputs = padded_batch(pair.ours)
    inputs["input_ids"] *= inputs["attention_mask"]
    assert pair.check(lambda model: model(**inputs))["attention"] == 1
    with torch.no_grad():
        alone = pair.theirs(inputs["input_ids"][2:, :5]).logits
    torch.testing.assert_close(pair.actual.logits[2:], alone)


@pytest.mark.oldest
def test_clips_feature_methods_are_fused_to_their_projections():
    pair = Pair(build("clip", layers=1))
    inputs = padded_batch(pair.ours)
    pixels = inputs.pop("pixel_values")
    for use in (lambda model: model.get_text_features(**inputs), lambda model: model.get_image_features(pixels)):
        assert pair.check(use)["attention"] == 1
        assert observe(use, pair.ours).heavy == {}
    fused = {remark.module for remark in fxfuse.report(pair.ours).remarks if remark.kind == "fused"}
    assert {"text_projection", "visual_projection"} <= fused


@pytest.mark.parametrize("name", ["gpt2", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("bert", "llama"))])
def test_attentions_and_hidden_states_after_a_plain_call(name):
    pair = Pair(build(name, layers=1, attention="eager"))
    inputs = padded_batch(pair.ours)
    pair.check(lambda model: model(**inputs))
    for _ in range(2):  # transformers adds its hooks in the middle of the first
        before = pair.graphs
        pair.check(lambda model: model(**inputs, output_attentions=True, output_hidden_states=True))
        assert (len(pair.actual.attentions), len(pair.actual.hidden_states)) == (1, 2)
    assert pair.graphs == before + 1
    assert pair.check(lambda model: model(**inputs))["attention"] == 1
    assert pair.graphs == before + 2
