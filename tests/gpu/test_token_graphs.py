"""A token of `generate` is one replay, which also chooses it and checks for the end."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest import mock

import pytest
import torch
import transformers

import fxfuse
from fxfuse.integrations.generation import caches, choice, loop, token_graphs
from fxfuse.runtime.cuda_graphs.shortcut import RecordedStep
from testbed import models
from tests import simgpu
from tests.gpu.support import CUDA, cases, optimized, setbacks, slow_when_simulated
from tests.support import swept

pytestmark = pytest.mark.gpu

SAMPLED = {"do_sample": True, "temperature": 1.5, "top_k": 40, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.3}
# The prompt and two steps come before the first token of a graph, once the step has been captured.
LEAD = 3
REPLAY = token_graphs.TokenGraph.replay


class Twins:
    """An optimised model and the untouched one. `replays` counts those of token graphs."""

    def __init__(self, untouched=None, **options):
        self.untouched = untouched or models.build("llama", layers=1).to(CUDA)
        self.model = optimized(self.untouched, **{"kernels": "torch", "compiler": "eager"} | options)

    def check(self, shape=(3, 6), new=10, streams=False, **settings):
        """Compares the tokens, what a streamer gets, and the next random numbers. Returns the new tokens."""
        settings = models.padded_batch(self.model, *shape) | {"max_new_tokens": new} | settings
        results = []
        with mock.patch.object(token_graphs.TokenGraph, "replay", autospec=True, side_effect=REPLAY) as replay:
            for model in (self.model, self.untouched):
                torch.manual_seed(0)
                streamer = transformers.TextStreamer(None) if streams else None
                with mock.patch.multiple(transformers.TextStreamer, put=mock.DEFAULT, end=mock.DEFAULT) as calls:
                    sequences = model.generate(**settings, streamer=streamer)
                streamed = [(call.args[0].dtype, call.args[0].tolist()) for call in calls["put"].call_args_list]
                facts = (sequences.dtype, sequences.stride(), streamed, calls["end"].call_count)
                results.append((sequences.tolist(), *facts, torch.rand(3, device=CUDA).tolist()))
        self.replays = replay.call_count
        assert results[0] == results[1]
        return [row[shape[1] :] for row in results[0][0]]

    @property
    def remarks(self):
        return [(each.kind, each.reason) for each in fxfuse.report(self.model).remarks if each.rule == "generate"]


@pytest.fixture
def twins():
    """The step has been captured, and no token graph has."""
    twins = Twins()
    twins.model.generate(**models.padded_batch(twins.model, 3, 6), max_new_tokens=3, eos_token_id=None)
    return twins


@pytest.fixture
def captures():
    with mock.patch.object(RecordedStep, "capture", autospec=True, side_effect=RecordedStep.capture) as capture:
        yield capture


@pytest.fixture
def late(monkeypatch):
    """No stop flag has reached the host when the loop first looks, so a token always runs ahead."""
    monkeypatch.setattr(loop.HostCopy, "is_ready", lambda self: False)


def ends_of(tokens, steps):
    """End tokens, with which each row ends at its step, or earlier."""
    return [row[step] for row, step in zip(tokens, steps, strict=True)]


@pytest.mark.parametrize(("batch", "streams"), cases(always=[(3, True)], slow=[(1, False)]))
def test_a_token_is_one_replay(late, batch, streams):
    """Beside it are the copy to the host and the random numbers. `inside` bounds what it adds to the model's step."""

    def one_more_token(new, settings):
        counts, inputs = [], models.padded_batch(twins.model, batch, 6) | settings
        for count in (new, new + 1):
            streamer = transformers.TextStreamer(None) if streams else None
            with mock.patch.object(transformers.TextStreamer, "put"), simgpu.counted() as asked:
                twins.model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, streamer=streamer)
            counts.append(asked)
        return counts[1] - counts[0]

    twins, ends = Twins(), {"eos_token_id": [1, 5]}
    for settings in (ends, SAMPLED | ends):
        twins.check((batch, 6), 7, streams, **settings, min_new_tokens=7)
        assert twins.replays > 0
    if simgpu.ACTIVE:
        step = one_more_token(1, ends)["in_graphs"]
        for settings, beside, inside in ((ends, 1, 7 + (batch > 1)), (SAMPLED | ends, 2, 50)):
            asked = one_more_token(LEAD + 1, settings)
            assert asked["graphs"] == 1
            assert sum(asked[name] for name in ("torch", "cublas", "triton", "copies")) == beside
            assert 0 < asked["in_graphs"] - step <= inside


@pytest.mark.parametrize(("is_late", "streams"), cases(always=[(True, True)], slow=[(False, False), (True, False)]))
def test_rows_end_at_different_steps_and_a_needless_token_leaves_no_trace(twins, monkeypatch, is_late, streams):
    monkeypatch.setattr(loop.HostCopy, "is_ready", lambda self: not is_late)
    ends = ends_of(twins.check(**SAMPLED, eos_token_id=[99]), steps=(1, 5, 7))
    tokens = twins.check(**SAMPLED, streams=streams, eos_token_id=ends, pad_token_id=7)
    assert LEAD + 1 < len(tokens[0]) < 10
    assert tokens[0][2:] == [7] * (len(tokens[0]) - 2)
    assert twins.replays == len(tokens[0]) - LEAD + is_late


def test_later_calls_reuse_the_graph_with_their_own_lengths_and_end_tokens(twins, late, captures):
    plain = {"do_sample": True, "top_k": 3, "repetition_penalty": 1.5}
    free = twins.check(**plain, eos_token_id=[99], min_new_tokens=1)
    ends, outcomes = [token for row in free for token in row[LEAD + 1 : LEAD + 4]], []
    for shape, settings in [
        ((3, 6), {"eos_token_id": ends, "min_new_tokens": 6, "pad_token_id": 9}),
        ((3, 4), {"eos_token_id": ends[::2], "min_length": 9}),
        ((3, 6), {"eos_token_id": [99], "min_new_tokens": 1}),
    ]:
        outcomes.append(twins.check(shape, **plain, **settings))
        assert twins.replays >= len(outcomes[-1][0]) - LEAD > 0
    assert outcomes[-1] == free not in outcomes[:-1]
    assert captures.call_count == 1


@slow_when_simulated
@pytest.mark.parametrize(
    "variants",
    [
        [{"temperature": 0.3}, {"temperature": 3.0}, {"do_sample": False}],
        swept([{"top_k": 2}, {"top_k": 9}, {"top_p": 0.3}, {"top_p": 0.8}, {"min_p": 0.3}, {"min_p": 0.9}]),
        swept([{"typical_p": 0.3}, {"epsilon_cutoff": 0.03}, {"renormalize_logits": True, "temperature": 2.0}]),
        swept([{"do_sample": False, "repetition_penalty": penalty} for penalty in (0.2, 1.05, 5.0)]),
        swept([{"remove_invalid_values": True}, {"suppress_tokens": list(range(5, 99, 10))}, {"eos_token_id": 30}]),
    ],
)
def test_other_settings_get_a_graph_of_their_own(twins, captures, variants):
    for count, variant in enumerate(variants, 1):
        tokens = twins.check(**{"do_sample": True, "eos_token_id": None} | variant)
        assert (captures.call_count, twins.replays) == (count, len(tokens[0]) - LEAD - 1)
    assert twins.remarks == []


@slow_when_simulated
def test_the_graphs_of_a_cache_are_bounded(twins, captures, monkeypatch):
    def made(*temperatures):
        captures.reset_mock()
        for temperature in temperatures:
            twins.check(new=6, do_sample=True, temperature=temperature, eos_token_id=None)
        return captures.call_count

    monkeypatch.setattr(token_graphs, "MAX_GRAPHS", 2)
    assert [made(0.5, 0.6, 0.5, 0.7), made(0.5), made(0.6)] == [3, 0, 1]
    monkeypatch.setattr(token_graphs, "MAX_HELD_BYTES", 1)
    assert [made(0.8, 0.8), made(0.6)] == [1, 1]


class OwnTemperature(transformers.TemperatureLogitsWarper):
    def __call__(self, input_ids, scores):
        return scores / input_ids.shape[1]


@slow_when_simulated
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"no_repeat_ngram_size": 2}, "NoRepeatNGram"),
        ({"logits_processor": [OwnTemperature(1.0)]}, None),
        swept({"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(9.0, 10)]}, "RepetitionPenalty"),
        swept({"max_time": 1e6}, "TimeLimit"),
    ],
)
def test_other_processors_and_criteria_run_outside_the_graph(twins, captures, settings, named):
    twins.check(new=6, do_sample=True, eos_token_id=None, **settings)
    assert (twins.replays, captures.call_count) == (0, 0)
    assert [(kind, named in reason) for kind, reason in twins.remarks] == [("declined", True)] * bool(named)


@pytest.mark.parametrize("value", [torch.nan, swept(torch.inf)])
def test_probabilities_that_are_nan_raise(twins, monkeypatch, value):
    def poisoned(step, *args, run=RecordedStep.run):
        logits = run(step, *args)
        logits[1, :, 5] += poison
        return logits

    poison = torch.zeros((), device=CUDA)
    monkeypatch.setattr(RecordedStep, "run", poisoned)
    given = models.padded_batch(twins.model, 3, 6) | {"do_sample": True, "eos_token_id": None, "max_new_tokens": 4}
    twins.model.generate(**given)
    poison.fill_(value)
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        twins.model.generate(**given)


@slow_when_simulated
def test_a_draw_is_not_undone_once_someone_else_has_drawn(twins, late, monkeypatch):
    def undo_after_another_draw(self, undo=choice.Choice.undo_draw):
        drawn.append(torch.rand(3, device=CUDA))
        undo(self)

    drawn, ends = [], ends_of(twins.check(do_sample=True, eos_token_id=[99]), steps=(5, 5, 5))
    monkeypatch.setattr(choice.Choice, "undo_draw", undo_after_another_draw)
    torch.manual_seed(0)
    twins.model.generate(**models.padded_batch(twins.model, 3, 6), max_new_tokens=10, do_sample=True, eos_token_id=ends)
    (theirs,) = drawn
    assert not any(torch.equal(torch.rand(3, device=CUDA), theirs) for _ in range(3))


@slow_when_simulated
def test_the_cache_grows_between_graphs(late, monkeypatch):
    monkeypatch.setattr(caches, "HEADROOM", 8)
    twins = Twins()
    ends = ends_of(twins.check(new=40, **SAMPLED, eos_token_id=[99]), steps=(7, 39, 39))[:1]
    for streams in (False, True):  # onto new memory, and then within it
        tokens = twins.check(new=40, streams=streams, **SAMPLED, eos_token_id=ends, min_new_tokens=4)
        assert (len(tokens[0]), tokens[0][-1], twins.model.generate.caches.idle.length) == (40, 0, 48)
    assert twins.replays >= 40 - 3 * (LEAD + 1)


@slow_when_simulated
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_end_of_the_positions(late, name):
    """GPT-2 must not run ahead beyond its table. Llama goes on, and transformers warns."""
    sizes = {"vocab_size": 999, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(name, **sizes, max_position_embeddings=14, pad_token_id=0)
    twins = Twins(models.randomise(transformers.AutoModelForCausalLM.from_config(config)).eval().to(CUDA))
    given = {"shape": (2, 6), "do_sample": True, "top_k": 0, "temperature": 9.0, "new": 9 if name == "gpt2" else 14}
    ends = ends_of(twins.check(**given, eos_token_id=None), steps=(-1, -1))
    with mock.patch.object(transformers.generation.stopping_criteria.logger, "warning_once") as warn:
        tokens = twins.check(**given | {"new": 26}, eos_token_id=ends)
    assert (len(tokens[0]), twins.replays > 0) == (given["new"], True)
    expected = 2 + given["new"] - 9  # the stock loop warns at each length beyond 14, and ours at the first
    assert sum("maximum length" in call.args[0] for call in warn.call_args_list) == expected


@slow_when_simulated
@pytest.mark.parametrize(("error", "kind"), [(ValueError, "failed"), (torch.OutOfMemoryError, "declined")])
def test_a_failed_capture_leaves_the_choice_outside_the_graph(graphs, recwarn, error, kind):
    twins = Twins(strict=False)
    twins.check(new=4, eos_token_id=None)
    graphs.error = error("no")
    for _ in range(2):
        with graphs.replaying(at_least=8):
            twins.check(**SAMPLED, eos_token_id=None)
        assert twins.replays == 0
        graphs.error = None
    assert [(each[0], "outside the CUDA graph" in each[1]) for each in twins.remarks] == [(kind, True)]
    assert sum(each.category is fxfuse.UnfusedWarning for each in recwarn) == (kind == "failed")


@slow_when_simulated
def test_a_failed_capture_raises_under_strict(twins, captures):
    captures.side_effect = ValueError("no capture")
    with pytest.raises(ValueError, match="no capture"):
        twins.check(eos_token_id=None)


@slow_when_simulated
def test_a_graph_reads_live_weights_and_keeps_neither_them_nor_the_cache_alive():
    twins = Twins()
    given = {"do_sample": True, "eos_token_id": None}
    first = twins.check(**given)
    for model in (twins.model, twins.untouched):
        model.lm_head.weight.mul_(-8)
    assert twins.check(**given) != first
    old = weakref.ref(twins.model.lm_head.weight.untyped_storage())
    held = twins.untouched.lm_head.weight.data = twins.untouched.lm_head.weight / -8
    twins.model.lm_head.weight.data = held.clone()
    assert old() is None
    assert (twins.check(**given), twins.replays > 0) == (first, True)
    keys = weakref.ref(twins.model.generate.caches.idle.cache.layers[0].keys.untyped_storage())
    fxfuse.restore(twins.model)
    gc.collect()
    assert keys() is None


@slow_when_simulated
def test_concurrent_calls_never_share_a_graph(monkeypatch):
    def in_step(graph):
        if graph not in used:
            used.add(graph)
            barrier.wait()
        REPLAY(graph)

    twins, used, barrier = Twins(), set(), Barrier(2, timeout=60)
    given = {"max_new_tokens": 11, "repetition_penalty": 2.0, "eos_token_id": None}
    batches = [models.padded_batch(twins.model, 3, length) | given for length in (5, 6)]
    twins.model.generate(**batches[0] | {"max_new_tokens": 2})
    twins.model.generate.caches.idle = None
    monkeypatch.setattr(token_graphs.TokenGraph, "replay", in_step)
    with ThreadPoolExecutor(2) as threads:
        outputs = list(threads.map(lambda batch: twins.model.generate(**batch).tolist(), batches))
    assert outputs == [twins.untouched.generate(**batch).tolist() for batch in batches]
    assert len(used) == 2


@slow_when_simulated
@pytest.mark.parametrize("mode", ["bf16", "autocast", "inference_mode", "inductor"])
def test_the_graph_gives_the_tokens_of_separate_steps(late, mode):
    """The reference is the same optimised model, since rounding differs from the untouched one's."""
    model = models.build("llama", layers=1).to(CUDA)
    twins = Twins(model, compiler="inductor" if mode == "inductor" else "eager")
    twins.untouched = mock.Mock(generate=lambda **given: twins.model.generate(**given, stopping_criteria=[never]))
    twins.model.to(torch.bfloat16 if mode == "bf16" else torch.float32)
    with torch.autocast("cuda", enabled=mode == "autocast"), torch.inference_mode(mode == "inference_mode"):
        for settings in ({}, SAMPLED, SAMPLED):
            twins.check(**settings, eos_token_id=list(range(10)), min_new_tokens=7)
            assert twins.replays > 0
    assert setbacks(fxfuse.report(twins.model)) == []


def never(ids, scores):
    return ids[:, -1] < 0
