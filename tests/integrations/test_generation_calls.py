"""The models and calls beyond a dense decoder's plain one. The model runs uncompiled, as in `test_generation.py`."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import transformers

import fxfuse
from fxfuse.integrations.generation import caches
from testbed import architectures, fast_loop
from testbed.models import randomise
from tests.generating import CACHE, EVERYTHING, assert_same_results, embedded, next_turn, prompt, tiny
from tests.integrations.test_generation import Witness, pair
from tests.support import assert_same

DECODERS = ["llama", "mistral", "gemma2", "gemma3_text", "gpt_oss", "mixtral", "phi3"]
WITH_IMAGES = ["llava", "gemma3", "qwen2_5_vl"]
WITH_ENCODER = ["t5", "bart", "whisper"]
# Random weights repeat their greedy token whatever the cache holds, but sampled tokens show any change.
SAMPLED = {"max_new_tokens": 8, "do_sample": True, "temperature": 1.5, "suppress_tokens": [48, 49]}
HAS_INDEXES = hasattr(transformers.cache_utils, "DynamicCompressedLayer")  # transformers 5.17 has another layout

pytestmark = pytest.mark.usefixtures("calls")


def on_static_cache(calls):
    """Counts the model's calls on a static cache, and forgets them."""
    kinds = [type(getattr(cache, "self_attention_cache", cache)) for cache in calls]
    calls.clear()
    return kinds.count(transformers.StaticCache)


def reasons(model):
    return [remark.reason for remark in fxfuse.report(model).remarks if remark.rule == "generate"]


@pytest.mark.oldest
@pytest.mark.parametrize("name", DECODERS + WITH_IMAGES + WITH_ENCODER)
def test_the_stock_loops_tokens_scores_and_cache(calls, name):
    ours, untouched = pair(tiny(name))
    for batch, length, outputs in ((2, 9, EVERYTHING), (1, 12, {}), (2, 10, EVERYTHING)):
        assert_same_results(ours, untouched, **prompt(ours, batch, length), **SAMPLED, **outputs, min_new_tokens=8)
        assert (on_static_cache(calls) >= 7, reasons(ours)) == (True, [])


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "gemma3", "qwen2_5_vl"])
def test_a_second_turn_continues_the_callers_cache(calls, name):
    ours, untouched = pair(tiny(name))
    inputs, settings = prompt(ours), SAMPLED | {"min_new_tokens": 8}
    first = assert_same_results(ours, untouched, **inputs, **settings, **EVERYTHING)
    calls.clear()
    for outputs in (EVERYTHING, {}):
        assert_same_results(ours, untouched, **next_turn(inputs, first), **settings, **outputs)
        assert (on_static_cache(calls) >= 7, reasons(ours)) == (True, [])


@pytest.mark.oldest
def test_each_way_to_pass_a_cache(calls):
    ours, untouched = pair(tiny("mistral"))
    inputs, settings = prompt(ours), SAMPLED | EVERYTHING | {"min_new_tokens": 8}
    turn = next_turn(inputs, untouched.generate(**inputs, **settings))
    for given in (
        inputs | {CACHE: transformers.DynamicCache()},
        inputs | {CACHE: transformers.DynamicCache(config=ours.config)},
        turn | {"input_ids": turn["input_ids"][:, -4:]},  # without the tokens in the cache
        embedded(untouched, turn),
    ):
        assert_same_results(ours, untouched, **given, **settings)
        assert (on_static_cache(calls), reasons(ours)) == (8, [])


def test_a_cache_that_fits_no_step_is_left_to_the_stock_loop(calls):
    ours, untouched = pair(tiny("llama"))
    inputs = prompt(ours)
    turn = next_turn(inputs, untouched.generate(**inputs, **SAMPLED, **EVERYTHING))
    layer = turn[CACHE].layers[0]
    layer.keys, layer.values = layer.keys.half(), layer.values.half()
    assert_same_results(ours, untouched, **turn, **SAMPLED)
    assert (on_static_cache(calls), ["other shapes or dtypes" in reason for reason in reasons(ours)]) == (0, [True])


@pytest.mark.parametrize("name", ["mistral", "t5"])
def test_a_needless_step_leaves_nothing_in_the_results(calls, flags, name):
    ours, untouched = pair(tiny(name))
    torch.manual_seed(0)
    ends = untouched.generate(**prompt(ours), **SAMPLED, min_new_tokens=8)[:, -4].tolist()
    result = assert_same_results(ours, untouched, **prompt(ours), **SAMPLED, **EVERYTHING, eos_token_id=ends)
    assert len(result.scores) < 8
    assert on_static_cache(calls) == len(result.scores) - (name == "t5") + (flags == "late")


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["gemma2", "phi3", "t5"])
def test_embeddings_in_a_cache_that_grows(calls, monkeypatch, name):
    monkeypatch.setattr(caches, "HEADROOM", 4)
    ours, untouched = pair(tiny(name))
    settings = SAMPLED | EVERYTHING | {"max_new_tokens": 20, "min_new_tokens": 20, "repetition_penalty": 1.5}
    assert_same_results(ours, untouched, **embedded(untouched, prompt(ours)), **settings)
    assert (on_static_cache(calls) >= 19, reasons(ours)) == (True, [])


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5_text", *["deepseek_v32"] * HAS_INDEXES])
def test_a_cache_with_states_grows_ends_early_and_serves_a_second_turn(calls, flags, monkeypatch, name):
    monkeypatch.setattr(caches, "HEADROOM", 4)
    ours, untouched = pair(tiny(name))
    inputs, settings = prompt(ours), SAMPLED | {"max_new_tokens": 12, "eos_token_id": 99}
    ends = assert_same_results(ours, untouched, **inputs, **settings)[:, -3].tolist()
    assert on_static_cache(calls) == 11
    first = assert_same_results(ours, untouched, **inputs, **settings | EVERYTHING | {"eos_token_id": ends})
    assert on_static_cache(calls) == len(first.scores) - 1 < 11  # no step has run ahead
    assert_same_results(ours, untouched, **next_turn(inputs, first), **settings, **EVERYTHING)
    assert (on_static_cache(calls), reasons(ours)) == (11, [])
    assert_same_results(ours, untouched, **inputs, **EVERYTHING, num_beams=2, max_new_tokens=3)
    assert (on_static_cache(calls), "more than keys and values" in reasons(ours)[1]) == (0, True)


def test_processors_and_criteria_are_shown_the_scores(calls):
    witnesses, results = [Witness(), Witness()], []
    for model, witness in zip(pair(tiny("llama")), witnesses, strict=True):
        torch.manual_seed(0)
        results.append(model.generate(**prompt(model), **SAMPLED, **EVERYTHING, **witness.settings()))
    assert_same(*((result, witness.events) for result, witness in zip(results, witnesses, strict=True)))
    assert on_static_cache(calls) >= len(results[0].scores)


@pytest.mark.oldest
def test_a_prompt_in_chunks(calls):
    ours, untouched = pair(tiny("gemma2"))
    assert_same_results(
        ours, untouched, **prompt(ours), **SAMPLED, **EVERYTHING, min_new_tokens=8, prefill_chunk_size=4
    )
    assert (on_static_cache(calls), reasons(ours)) == (7, [])


@pytest.mark.oldest
def test_the_stock_loop_takes_over_after_the_prompt_if_later_steps_would_differ(calls):
    """Phi-3 drops its cache when the sequence outgrows the original positions."""
    ours, untouched = pair(tiny("phi3", original_max_position_embeddings=12))
    assert_same_results(ours, untouched, **prompt(ours), **SAMPLED, **EVERYTHING, min_new_tokens=8)
    assert (len(calls), on_static_cache(calls)) == (8, 0)
    assert ["treats later steps differently" in reason for reason in reasons(ours)] == [True]


def test_no_trial_step_reads_beyond_the_position_table():
    ours, untouched = pair(tiny("gpt2"))
    inputs = prompt(ours, length=24)
    assert_same_results(ours, untouched, **inputs, token_type_ids=inputs["attention_mask"], max_new_tokens=1)
    assert ["all of the model's positions" in reason for reason in reasons(ours)] == [True]


@pytest.mark.oldest
def test_autocast_keeps_the_dtypes_of_the_stock_cache(calls):
    ours, untouched = pair(tiny("llama"))
    inputs, settings = prompt(ours), {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True}
    with torch.autocast("cpu"):
        results = [model.generate(**inputs, **settings) for model in (ours, untouched)]
        ours.generate(**next_turn(inputs, results[0]), **settings)
    dtypes = [(each[CACHE].layers[0].keys.dtype, each[CACHE].layers[0].values.dtype) for each in results]
    assert (dtypes[0], on_static_cache(calls), reasons(ours)) == (dtypes[1], 6, [])


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["gemma2", "llava", "t5", "whisper"])
def test_beam_search_keeps_its_loop_on_a_static_cache(calls, monkeypatch, name):
    monkeypatch.setattr(caches, "HEADROOM", 4)
    ours, untouched = pair(tiny(name))
    for outputs in (EVERYTHING, {}):
        assert_same_results(
            ours, untouched, **prompt(ours), **outputs, num_beams=3, max_new_tokens=18, min_new_tokens=18
        )
        assert on_static_cache(calls) == 17
    assert reasons(ours) == ["generate runs its stock loop: the mode is beam search"]


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("assistant", [None, "untouched", "optimised"])
def test_assisted_decoding_keeps_its_loop_on_a_static_cache(calls, name, assistant):
    ours, untouched = pair(tiny(name))
    settings = prompt(ours, 1) | EVERYTHING | {"max_new_tokens": 12, "eos_token_id": 99}
    helpers = pair(tiny("llama", intermediate_size=16))
    results = [
        model.generate(**settings, **{"assistant_model": helper} if assistant else {"prompt_lookup_num_tokens": 3})
        for model, helper in ((ours, helpers[assistant != "optimised"]), (untouched, helpers[1]))
    ]
    assert_same(*((r.sequences, r.scores, r.logits, [layer[:2] for layer in r[CACHE]]) for r in results))
    assert results[0][CACHE].get_seq_length() == results[1][CACHE].get_seq_length()
    assert len(calls) - 1 == on_static_cache(calls) > 0  # all but the prompt
    assert reasons(ours) == ["generate runs its stock loop: the mode is assisted decoding"]
    assert reasons(helpers[0]) == []


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("causal/gpt_oss", None),
        ("causal/gpt_neo", "does not declare"),
        ("causal/xlnet", "no cache"),
        *[("causal/qwen4", "pool several tokens")] * HAS_INDEXES,  # its trial must leave the stock cache's tails alone
    ],
)
def test_the_zoo_says_which_loop_an_architecture_gets(name, reason):
    found = fast_loop.obstacle(name)
    assert found is None if reason is None else reason in found


def test_the_zoo_notices_other_results(monkeypatch):
    monkeypatch.setattr(caches.ReusableCache, "store", lambda *_: None)
    with pytest.raises(AssertionError, match="differ from the stock loop's"):
        fast_loop.obstacle("causal/llama")


@pytest.mark.sweep
def test_every_architecture_that_generates_keeps_its_tokens_logits_and_cache():
    fast = []
    for name in architectures.names():
        if name.startswith(("causal/", "seq2seq/")):
            with contextlib.suppress(architectures.Unbuilt):
                fast += [name] * (fast_loop.obstacle(name) is None)
    assert len(fast) >= 150


def prefix_of(model, tokens):
    return model(tokens, use_cache=True)[CACHE]


@pytest.mark.parametrize("call", ["a cache of the whole prompt", "an assisted second turn", "lookup after embeddings"])
def test_a_mask_that_transformers_has_dropped_comes_back_only_where_it_fits(call):
    ours, untouched = pair(tiny("llama"))
    inputs, settings = prompt(ours, 1), {"max_new_tokens": 8, "return_dict_in_generate": True}
    if call == "a cache of the whole prompt":
        with torch.no_grad():
            inputs[CACHE] = prefix_of(untouched, inputs["input_ids"])
    elif call == "an assisted second turn":
        inputs = next_turn(inputs, untouched.generate(**inputs, **settings)) | {"prompt_lookup_num_tokens": 3}
    else:
        inputs = embedded(untouched, inputs) | {"prompt_lookup_num_tokens": 3}
    results = [model.generate(**copy.deepcopy(inputs), **settings).sequences for model in (ours, untouched)]
    assert torch.equal(*results)


def test_a_sliding_cache_that_lacks_a_part_of_its_window_is_left_to_transformers():
    ours, untouched = pair(tiny("mistral"))
    first = untouched.generate(**prompt(ours, 1), max_new_tokens=8, return_dict_in_generate=True)
    for layer in first[CACHE].layers:
        layer.keys, layer.values = layer.keys[:, :, 2:], layer.values[:, :, 2:]
    with contextlib.suppress(RuntimeError):  # as transformers' own loop raises
        ours.generate(first.sequences, max_new_tokens=4, **{CACHE: first[CACHE]})
    assert [reason for reason in reasons(ours) if "less than its window" in reason]


def test_the_callers_cache_is_full_when_assisted_decoding_ends_its_stream():
    lengths = []
    for model in pair(tiny("llama")):
        cache = transformers.DynamicCache()
        streamer = mock.Mock(end=lambda cache=cache: lengths.append(cache.get_seq_length()))
        model.generate(
            **prompt(model, 1), max_new_tokens=8, prompt_lookup_num_tokens=3, streamer=streamer, **{CACHE: cache}
        )
    assert lengths[0] == lengths[1] > 9


def test_a_hybrids_prefix_that_was_computed_with_gradients():
    ours, untouched = pair(tiny("lfm2"))
    inputs = prompt(ours, 1)
    with torch.enable_grad():
        caches = [prefix_of(untouched, inputs["input_ids"][:, :5]) for _ in range(2)]
    results = [
        m.generate(**inputs, max_new_tokens=6, **{CACHE: c}) for m, c in zip((ours, untouched), caches, strict=True)
    ]
    assert (torch.equal(*results), reasons(ours)) == (True, [])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "changed", "reason"),
    [
        ("doge", {"keep_window_size": 6}, "the sequence may outgrow keep_window_size"),
        ("deepseek_v32", {"index_topk": 6}, "the sequence may outgrow index_topk"),
        ("falcon", {"alibi": True}, None),
    ],
)
def test_a_setting_that_makes_the_caches_length_matter(name, changed, reason):
    model, inputs = architectures.build(f"causal/{name}")
    model.config.update(changed)
    assert fast_loop.obstacle_of(randomise(type(model)(model.config).eval(), gain=10.0), inputs) == reason
