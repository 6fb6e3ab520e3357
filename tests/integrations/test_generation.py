"""Most of these run the model uncompiled, since what they test is the loop around it."""

import contextlib
import copy
import functools
import inspect
import pickle
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fxfuse
from benchmarks import host_time
from fxfuse import backend
from fxfuse.frontend import dispatch
from fxfuse.integrations.generation import caches
from testbed.models import build, padded_batch, randomise
from tests.support import STRICT, assert_same, observe, swept

FAST = STRICT | {"kernels": "torch"}
SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "rotary_dim": 8}
SIZES |= {"intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 99, "pad_token_id": 0, "eos_token_id": 1}


def pair(model=None, **options):
    model = model or build("llama")
    return fxfuse.optimize(copy.deepcopy(model), **FAST | options), model


def tiny(model_type, **changes):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    return randomise(transformers.AutoModelForCausalLM.from_config(config), gain=5.0).eval()


def kinds(calls):
    return {type(cache).__name__ for cache in calls}


class Witness:
    """Notes all that a processor, a stopping criterion and a streamer are shown."""

    def __init__(self, stop_at=None):
        self.events, self.stop_at = [], stop_at

    def settings(self):
        return {"logits_processor": [self.process], "stopping_criteria": [self.stop], "streamer": self}

    def process(self, ids, scores):
        self.events.append(("process", ids, scores.clone()))
        return scores.add_(torch.rand(()))

    def stop(self, ids, scores):
        self.events.append(("stop", ids, scores))
        return torch.full((len(ids),), ids.shape[1] == self.stop_at)

    def put(self, tokens):
        self.events.append(("put", tokens))

    def end(self):
        self.events.append(("end",))


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("batch", "settings", "stop_at"),
    [
        (1, {}, None),
        (3, {"max_new_tokens": 1}, None),
        (3, {"eos_token_id": list(range(2, 30))}, None),
        (1, {"eos_token_id": list(range(2, 30)), "min_new_tokens": 3}, None),
        (3, {"eos_token_id": None, "repetition_penalty": 1.3}, 13),
        (2, {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2, "eos_token_id": list(range(2, 30))}, None),
    ],
)
def test_nobody_can_tell_the_loop_from_the_stock_one(calls, flags, batch, settings, stop_at):
    results = []
    for model in pair():
        witness, given = Witness(stop_at), {"max_new_tokens": 20, **padded_batch(model, batch)} | settings
        torch.manual_seed(1)
        tokens = model.generate(**given, **witness.settings())
        ends_early, steps = tokens.shape[1] < 9 + given["max_new_tokens"], len(calls)
        results.append((tokens, model.generate(**given), torch.get_rng_state(), witness.events))
        if fxfuse.is_optimized(model):
            assert steps == tokens.shape[1] - 9 + (ends_early and flags == "late")
    ours, theirs = results
    assert all(map(torch.equal, ours[:3], theirs[:3]))
    assert [event[0] for event in ours[3]] == [event[0] for event in theirs[3]]
    assert_same(ours[3], theirs[3])
    assert kinds(calls) == {"StaticCache"}


def replaces_the_token(ids, scores):
    ids[:, -1] = ids[:, -1] % 7 + 2
    return torch.zeros(len(ids), dtype=torch.bool)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("batch", "settings"),
    [
        (1, {"stopping_criteria": [lambda ids, scores: torch.full((len(ids), 1), ids.shape[1] == 14)]}),
        (3, {"stopping_criteria": [lambda ids, scores: torch.full((len(ids), 1), ids.shape[1] == 14)]}),
        (
            3,
            {
                "stopping_criteria": [lambda ids, scores: (torch.arange(3) + 13 < ids.shape[1]).long()],
                "eos_token_id": 1,
            },
        ),
        (1, {"stopping_criteria": [lambda ids, scores: torch.tensor([2 + (ids.shape[1] == 14)])]}),
        (3, {"stopping_criteria": [replaces_the_token]}),
        (1, {"streamer": mock.Mock(put=lambda tokens: tokens.dim() == 1 and tokens.fill_(5))}),
    ],
    ids=["a column", "a longer column", "integers", "even integers", "an editing criterion", "an editing streamer"],
)
def test_odd_criteria_and_streamers_do_what_they_do_in_the_stock_loop(calls, flags, batch, settings):
    given = {"max_new_tokens": 12, "eos_token_id": None} | settings
    ours, theirs = (model.generate(**padded_batch(model, batch), **given) for model in pair())
    assert torch.equal(ours, theirs)
    assert kinds(calls) == {"StaticCache"}


def test_a_length_limit_that_changes_during_the_call(calls):
    def generate(model, new_limit):
        def change(ids, scores):
            limit.max_length = new_limit
            return False

        limit = transformers.MaxLengthCriteria(15)
        return model.generate(
            **padded_batch(model), eos_token_id=None, max_length=15, stopping_criteria=[change, limit]
        )

    ours, theirs = pair()
    assert torch.equal(generate(ours, 12), generate(theirs, 12))
    with pytest.warns(UserWarning, match="max_length was raised during generate"):
        generate(ours, 20)
    assert kinds(calls) == {"StaticCache"}


@pytest.mark.parametrize(
    "settings",
    [{}, swept({"num_beams": 2}), swept({"trust_remote_code": True})],
    ids=["fast loop", "stock loop", "own generate"],
)
def test_compiling_does_not_count_towards_max_time(monkeypatch, settings):
    def compile_slowly(*args, stock=backend.Compiler.__call__):
        clock.now += 100.0
        return stock(*args)

    clock = types.SimpleNamespace(now=0.0, time=lambda: clock.now, monotonic=lambda: clock.now)
    monkeypatch.setattr(backend.Compiler, "__call__", compile_slowly)
    for module in (dispatch, transformers.generation.stopping_criteria):
        monkeypatch.setattr(module, "time", clock)
    model, _ = pair(build("llama", layers=1))
    given = {"max_new_tokens": 6, "max_time": 1.0, "eos_token_id": None, **padded_batch(model), **settings}
    assert model.generate(**given).shape[1] == 9 + 6
    assert clock.now >= 200

    def slow_step(ids, scores):
        clock.now += 0.4
        return scores

    assert model.generate(**given, logits_processor=[slow_step]).shape[1] == 9 + 3


@pytest.mark.oldest
@pytest.mark.parametrize("where", ["call", "config", "model"])
def test_disable_compile_compiles_nothing(where):
    model, untouched = pair()
    settings = {"call": {"disable_compile": True}, "model": {}}.get(where)
    if where == "config":
        settings = {"generation_config": transformers.GenerationConfig(disable_compile=True)}
    model.generation_config.disable_compile = where == "model"
    assert torch.equal(
        *(each.generate(**padded_batch(model), **settings, max_new_tokens=3) for each in (model, untouched))
    )
    report = fxfuse.report(model)
    assert (report.graphs, ["disable_compile" in remark.reason for remark in report.remarks]) == (0, [True])


def test_no_step_runs_ahead_beyond_the_position_table(calls, flags):
    model, untouched = pair(tiny("gpt2", max_position_embeddings=12))
    settings = {"max_new_tokens": 30, "eos_token_id": None, "stopping_criteria": [Witness(stop_at=13).stop]}
    assert torch.equal(*(each.generate(**padded_batch(model), **settings) for each in (model, untouched)))
    assert (len(calls), kinds(calls)) == (4, {"StaticCache"})


def test_stop_strings_get_their_tokenizer(calls):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model, untouched = pair(tiny("gpt2", vocab_size=len(tokenizer)))
    inputs = tokenizer("Hello there", return_tensors="pt")
    stop = tokenizer.decode(untouched.generate(**inputs, max_new_tokens=1)[0, -1])
    assert model.generate(**inputs, max_new_tokens=9, stop_strings=stop, tokenizer=tokenizer).shape == (1, 3)
    assert kinds(calls) == {"StaticCache"}


def hooked(model):
    model.model.layers[0].register_forward_hook(lambda *_: None)
    return {}


def wrapped(function):
    return functools.wraps(function)(lambda **kwargs: function(**kwargs))


def with_own_layer(model):
    class Own(torch.nn.Module):
        def forward(self, x):
            return x

    model.model.norm = Own()
    return {}


@pytest.mark.oldest
@pytest.mark.parametrize(
    "settings",
    [
        lambda model: {"past_key_values": transformers.DynamicCache(), "stopping_criteria": [Witness().stop]},
        lambda model: {"cache_implementation": "dynamic"},
        lambda model: {"generation_config": transformers.GenerationConfig(cache_implementation="dynamic")},
        lambda model: {"return_dict_in_generate": True, "output_hidden_states": True},
        lambda model: {"use_cache": False},
        lambda model: hooked(model) | {"num_beams": 2},
        lambda model: {"custom_generate": transformers.GenerationMixin._sample},
        lambda model: model.train() and {},
        lambda model: setattr(model, "forward", wrapped(model.forward)) or {},
        hooked,
        with_own_layer,
    ],
)
def test_whoever_could_tell_gets_the_stock_loop(calls, settings):
    models = pair()
    ours, theirs = (model.generate(**padded_batch(model, 1) | settings(model), max_new_tokens=4) for model in models)
    assert type(ours) is type(theirs)
    assert torch.equal(getattr(ours, "sequences", ours), getattr(theirs, "sequences", theirs))
    assert calls
    assert "StaticCache" not in kinds(calls)
    assert "generate" in {remark.rule for remark in fxfuse.report(models[0]).remarks}


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("model_type", "changes", "kind"),
    [
        ("gptj", {}, "StaticCache"),
        ("gpt_neox", {}, "StaticCache"),
        ("qwen3", {}, "StaticCache"),
        ("mistral", {"sliding_window": 29}, "StaticCache"),
        ("mistral", {"sliding_window": 12}, "StaticCache"),
        ("llama", {"sliding_window": 29}, "StaticCache"),
        ("llama", {"sliding_window": 12}, "DynamicCache"),  # its cache drops old tokens, but its mask shows them
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}, "DynamicCache"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "DynamicCache"),
    ],
)
def test_which_models_get_a_static_cache(calls, model_type, changes, kind):
    assert_same_scores(tiny(model_type, **changes))
    assert kinds(calls) == {kind}


@pytest.mark.parametrize(
    ("error", "kind", "reason"),
    [
        (None, "declined", "forward hook"),
        (torch.OutOfMemoryError, "declined", "no memory"),
        (KeyError, "failed", "Key"),
    ],
)
def test_the_report_says_why_a_plain_call_got_the_stock_loop(calls, monkeypatch, error, kind, reason):
    model, untouched = pair(strict=False)
    settings = {"max_new_tokens": 3, **padded_batch(model)}
    monkeypatch.setattr(caches.ReusableCache, "start", mock.Mock(side_effect=error)) if error else hooked(model)
    with pytest.warns(fxfuse.UnfusedWarning) if kind == "failed" else contextlib.nullcontext():
        assert torch.equal(model.generate(**settings), untouched.generate(**settings))
    (remark,) = fxfuse.report(model).remarks
    assert (remark.kind, remark.rule, reason in remark.reason, kinds(calls)) == (
        kind,
        "generate",
        True,
        {"DynamicCache"},
    )


def test_right_padding_and_the_callers_positions_keep_their_scores(calls):
    model = build("llama")
    inputs = padded_batch(model)
    assert_same_scores(model, inputs | {"attention_mask": inputs["attention_mask"].flip(1)})
    assert_same_scores(model, inputs | {"position_ids": torch.arange(9)[None] * 2})
    assert kinds(calls) == {"StaticCache"}


def assert_same_scores(model, inputs=None):
    scores = []
    for each in pair(model):
        witness = Witness()
        torch.manual_seed(0)
        given = inputs or padded_batch(model)
        each.generate(**given, max_new_tokens=20, eos_token_id=None, logits_processor=[witness.process])
        scores.append(witness.events)
    assert_same(*scores)


@pytest.mark.sweep
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_every_architecture_that_builds_at_a_tiny_size_keeps_its_scores(calls, attention):
    static = []
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            config = transformers.AutoConfig.for_model(model_type, **SIZES, attn_implementation=attention)
            with torch.device("meta"):
                if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 2e7:
                    continue
            model = tiny(model_type, attn_implementation=attention)
            model.generate(**padded_batch(model), max_new_tokens=2)
        except Exception:
            continue
        calls.clear()
        assert_same_scores(model)
        static += [model_type] * ("StaticCache" in kinds(calls))
    assert len(static) >= 40


@pytest.mark.oldest
@pytest.mark.parametrize("settings", [{"cache_implementation": "dynamic"}, {"num_beams": 2}])
def test_the_stock_loop_keeps_a_mask_of_all_ones_so_that_it_needs_no_graphs_of_its_own(calls, settings):
    (model, untouched), masks = pair(), []
    model.register_forward_pre_hook(lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True)
    settings = settings | padded_batch(model, 1) | {"max_new_tokens": 2, "eos_token_id": None}
    assert torch.equal(model.generate(**settings), untouched.generate(**settings))
    assert [mask.sum(1).tolist() for mask in masks] == [[length] * settings.get("num_beams", 1) for length in (9, 10)]


def test_a_row_of_nothing_but_padding_keeps_its_scores(calls):
    model = build("llama", attention="eager")
    inputs = padded_batch(model)
    inputs["attention_mask"][1] = 0
    assert_same_scores(model, inputs)


@pytest.mark.oldest
def test_autocast_gives_the_same_tokens_though_keys_and_values_differ_in_dtype(calls):
    model, untouched = pair()
    with torch.autocast("cpu"):
        assert torch.equal(*(each.generate(**padded_batch(model), max_new_tokens=3) for each in (model, untouched)))


def test_buckets_are_few_and_tight():
    lengths = range(1, 70_000)
    assert all(n <= caches.bucket(n) <= n + max(15, n / 32) for n in lengths)
    assert len(set(map(caches.bucket, lengths))) < 300


def test_a_huge_limit_grows_the_cache_as_it_fills(calls, monkeypatch):
    monkeypatch.setattr(caches, "HEADROOM", 5)
    model, untouched = pair()
    settings = {"max_length": 10**9, "eos_token_id": None, "stopping_criteria": [Witness(stop_at=40).stop]}
    expected = untouched.generate(**padded_batch(model), **settings)
    for _ in range(2):  # onto new memory, and then within it
        assert torch.equal(model.generate(**padded_batch(model), **settings), expected)
        assert calls[-1].layers[0].keys.untyped_storage().nbytes() == 3 * 2 * 48 * 16 * 4


def test_an_idle_cache_is_reused_clean_and_let_go_when_far_too_large(calls, monkeypatch):
    model, untouched = pair()

    def keys(batch, new):
        settings = {"max_new_tokens": new, "eos_token_id": None, **padded_batch(model, batch)}
        assert torch.equal(model.generate(**settings), untouched.generate(**settings))
        with torch.inference_mode(False):
            calls[-1].layers[0].values.fill_(torch.nan)
        return calls[-1].layers[0].keys

    with torch.inference_mode():
        first = keys(4, 30)
    assert [(k.data_ptr(), k.shape[::2]) for k in (keys(4, 30), keys(2, 3))] == [
        (first.data_ptr(), (4, 48)),
        (first.data_ptr(), (2, 16)),
    ]
    monkeypatch.setattr(caches, "_FEW_SLOTS", 0)
    assert keys(1, 3).untyped_storage().nbytes() == first.nbytes // 12
    model.double(), untouched.double()
    assert keys(1, 3).dtype == torch.float64


@pytest.mark.oldest
def test_a_cache_is_marked_as_dynamo_would_even_while_another_thread_compiles(calls, monkeypatch):
    (model, untouched), marked = pair(), torch.empty(2, 2, 2, 2)
    torch._dynamo.mark_static(marked, [1, 3])
    settings = {"max_new_tokens": 3, **padded_batch(model)}
    expected = untouched.generate(**settings)
    monkeypatch.setattr(torch.compiler, "_is_compiling_flag", True)  # which all threads share
    assert torch.equal(model.generate(**settings), expected)
    assert vars(marked).items() <= vars(calls[-1].layers[0].keys).items()


def test_concurrent_calls_never_share_a_cache(calls):
    model, untouched = pair()
    barrier, batches = Barrier(2, timeout=60), [padded_batch(model, 2, length) for length in (5, 9)]
    settings = {"max_new_tokens": 5, "eos_token_id": None}

    def in_step(ids, scores):
        barrier.wait()
        return scores

    model.generate(**batches[0], **settings)
    with ThreadPoolExecutor(2) as threads:
        outputs = list(threads.map(lambda b: model.generate(**b, **settings, logits_processor=[in_step]), batches))
    assert all(torch.equal(out, untouched.generate(**b, **settings)) for out, b in zip(outputs, batches, strict=True))
    assert len(set(map(id, calls))) == 2


def test_generated_kernels_run_on_the_static_cache():
    model, untouched = pair(build("gpt2", layers=1), kernels="triton")
    settings = {"max_new_tokens": 2, "min_new_tokens": 2, **padded_batch(model)}
    model.generate(**settings)
    ran = observe(model.generate, **settings)
    assert torch.equal(ran.output, untouched.generate(**settings))
    assert (ran.heavy, ran.kernels["attention"] >= 2, model.generate.caches.idle.length) == ({}, True, 16)


@pytest.mark.oldest
def test_transformers_does_not_compile_a_static_cache_again(calls):
    model, _ = pair()
    config = transformers.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True  # as on a GPU
    cache = transformers.StaticCache(config=model.config, max_cache_len=20)
    model.generate(**padded_batch(model), max_new_tokens=3, past_key_values=cache, compile_config=config)
    assert all(each is cache for each in calls)
    assert "_compiled_call" not in vars(model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_generates_for_itself_and_restore_is_exact(calls, clone):
    model, untouched = pair()
    settings = {"max_new_tokens": 3, **padded_batch(model)}
    expected, twin = model.generate(**settings), clone(fxfuse.optimize(model, **FAST))
    assert inspect.signature(model.generate) == inspect.signature(untouched.generate)
    model.lm_head.weight.data.zero_()
    assert twin.generate.caches.idle is None
    assert torch.equal(twin.generate(**settings), expected)
    assert set(vars(fxfuse.restore(twin))) == set(vars(untouched))


def test_an_instances_own_generate_stays():
    model = build("gpt2", layers=1)
    own = model.generate = lambda: "mine"
    assert fxfuse.optimize(model).generate is own
    assert fxfuse.restore(model).generate is own


def test_a_plain_module_does_not_import_transformers():
    script = "import sys, torch, fxfuse; fxfuse.optimize(torch.nn.ReLU()); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.sweep
def test_the_host_time_benchmark_runs():
    assert len(host_time.measure(layers=1, tokens=20, repeats=1)) == 5
