"""Every way to call `generate`, on generated kernels."""

import pytest
import torch
import transformers

import fxfuse
from testbed.models import build, padded_batch, randomise
from tests.support import observe
from tests.usage.pairs import Pair

STEPS = 3
EXACTLY = {"max_new_tokens": STEPS, "eos_token_id": None}
# Random weights repeat their greedy token whatever the cache holds, so the scores are compared too.
WITH_SCORES = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(scope="module")
def llama():
    return Pair(build("llama", layers=1))


def generate(model, batch=3, **settings):
    scores = []
    processors = [lambda ids, logits: scores.append(logits.clone()) or logits]
    return model.generate(**padded_batch(model, batch) | EXACTLY | settings, logits_processor=processors), scores


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="greedy"),
        pytest.param({"do_sample": True, "top_k": 20}, id="sampled"),
        pytest.param({"num_beams": 2}, id="beams"),
        pytest.param({"cache_implementation": "dynamic"} | WITH_SCORES, id="dynamic"),
        pytest.param({"cache_implementation": "static"} | WITH_SCORES, id="static", marks=pytest.mark.sweep),
    ],
)
def test_a_left_padded_batch(llama, settings):
    assert llama.check(lambda model: generate(model, **settings))["attention"] >= STEPS


def test_a_returned_cache_goes_back_in(llama):
    def converse(model):
        first, _ = generate(model, **WITH_SCORES)
        name = next(key for key, value in first.items() if isinstance(value, transformers.Cache))
        ids = torch.cat([first.sequences, first.sequences[:, :2]], dim=1)
        mask = torch.nn.functional.pad(padded_batch(model)["attention_mask"], (0, STEPS + 2), value=1)
        return generate(model, input_ids=ids, attention_mask=mask, **{name: first[name]}, **WITH_SCORES)

    assert llama.check(converse)["attention"] >= 2 * STEPS


def test_inputs_embeds(llama):
    embeds = torch.randn(3, 9, 64)
    assert llama.check(lambda model: generate(model, input_ids=None, inputs_embeds=embeds))["attention"] >= STEPS


def test_a_streamer_and_a_stopping_criterion(llama):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.tensor(-1))

    def streamed(model):
        streamer, stop = Streamer(), lambda ids, scores: torch.full((len(ids),), ids.shape[1] == 11)
        return generate(model, streamer=streamer, stopping_criteria=[stop], max_new_tokens=30), list(streamer)

    llama.check(streamed)
    (tokens, _), pieces = llama.actual
    assert (tokens.shape, len(pieces)) == ((3, 11), 4)


def test_assisted_decoding(llama):
    assistant = randomise(build("llama", layers=1), gain=4.0)
    llama.check(lambda model: generate(model, 1, assistant_model=assistant, max_new_tokens=4))


@pytest.mark.sweep
def test_an_optimised_assistant_and_prompt_lookup(llama):
    assistant = Pair(randomise(build("llama", layers=1), gain=4.0))
    assistant.check(lambda model: generate(llama.theirs, 1, assistant_model=model, max_new_tokens=4))
    llama.check(lambda model: generate(model, 1, prompt_lookup_num_tokens=2, max_new_tokens=6))


def seq2seq(model_type):
    sizes = {"vocab_size": 99, "d_model": 32, "decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1}
    if model_type == "t5":
        sizes |= {"d_kv": 16, "d_ff": 48, "num_heads": 2, "num_layers": 1}
    else:
        each = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
        sizes |= {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in each.items()}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    return randomise(transformers.AutoModelForSeq2SeqLM.from_config(config), gain=5.0).eval()


@pytest.mark.parametrize(
    ("model_type", "beams"),
    [("bart", 1), *(pytest.param(*case, marks=pytest.mark.sweep) for case in (("t5", 1), ("t5", 2), ("bart", 2)))],
)
def test_an_encoder_decoder_has_its_encoder_fused_too(model_type, beams):
    pair, settings = Pair(seq2seq(model_type)), {"num_beams": beams, "max_new_tokens": 2, "forced_eos_token_id": None}
    assert pair.check(lambda model: generate(model, **settings))["attention"] == 1 + 2 * 2
    assert observe(generate, pair.ours, **settings).heavy == {}
    assert any(remark.kind == "fused" and "encoder." in remark.module for remark in fxfuse.report(pair.ours).remarks)
