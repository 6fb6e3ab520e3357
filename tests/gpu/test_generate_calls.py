"""Windows, returned scores, a chat's cache, embeddings, images, encoders and experts take one replay a token too."""

from unittest import mock

import pytest

import fxfuse
from fxfuse.integrations.generation import caches, loop, token_graphs
from tests import simgpu
from tests.generating import EVERYTHING, assert_same_results, embedded, next_turn, prompt, tiny
from tests.gpu.support import CUDA, cases, optimized, setbacks, slow_when_simulated

pytestmark = pytest.mark.gpu

NEW = 7
# Random weights repeat their greedy token whatever the cache holds, but sampled tokens show any change.
SAMPLED = {"do_sample": True, "suppress_tokens": [48, 49], "max_new_tokens": NEW, "min_new_tokens": NEW}
LEAD = 3  # the prompt and two steps come before the first token of a graph, once the step has been captured
OTHERS = ["gemma2", "gemma3_text", "phi3", "llava", "gemma3", "qwen2_5_vl", "bart", "whisper"]


@pytest.fixture(autouse=True)
def late(monkeypatch):
    """No stop flag has reached the host when the loop first looks, so a token always runs ahead."""
    monkeypatch.setattr(loop.HostCopy, "is_ready", lambda self: False)


@pytest.fixture
def replays():
    """Counts the replays of token graphs."""
    stock = token_graphs.TokenGraph.replay
    with mock.patch.object(token_graphs.TokenGraph, "replay", autospec=True, side_effect=stock) as replay:
        yield replay


def twins(name, kernels="torch", compiler="eager"):
    untouched = tiny(name).to(CUDA)
    return optimized(untouched, kernels=kernels, compiler=compiler), untouched


def remarks(model):
    report = fxfuse.report(model)
    return setbacks(report) + [remark.reason for remark in report.remarks if remark.rule == "generate"]


def assert_one_replay_a_token(model, inputs):
    """Beside it are the random numbers, the copy to the host, and the copies of the scores and the logits."""
    if simgpu.ACTIVE:
        counts = []
        for new in (NEW - 1, NEW - 1, NEW):  # the first of these may capture
            with simgpu.counted() as asked:
                model.generate(**inputs | SAMPLED | EVERYTHING | {"max_new_tokens": new, "min_new_tokens": new})
            counts.append(asked)
        extra = counts[2] - counts[1]
        assert extra["graphs"] == 1
        assert sum(extra[name] for name in ("cublas", "triton")) == 0
        assert extra["torch"] + extra["copies"] <= 4 or model.config.model_type == "whisper"  # it splits its results


@pytest.mark.parametrize(
    ("name", "kernels", "compiler"),
    cases(
        slow=[(name, "torch", "eager") for name in ("mistral", "t5", "lfm2", *OTHERS)]
        + [("mixtral", "triton", "eager"), ("gpt_oss", "triton", "eager")],  # the experts' reference waits for the host
        swept=[(name, "triton", "eager") for name in ("gemma3_text", "t5", "whisper")]
        + [("gemma3_text", "auto", "inductor"), ("bart", "auto", "inductor")],
        exhaustive=[("qwen3_5_text", "torch", "eager")],  # the simulator cannot run the scan of its prompt
    ),
)
def test_a_token_is_one_replay(replays, name, kernels, compiler):
    """The second call has other inputs of the same sizes, and so shows anything that the graph kept of the first."""
    ours, untouched = twins(name, kernels, compiler)
    inputs = prompt(ours)
    for given in (inputs, {key: value.flip(0) for key, value in inputs.items()}):
        replays.reset_mock()
        assert_same_results(ours, untouched, **given, **SAMPLED, **EVERYTHING)
    # BART forces its last token, which is chosen outside the graph.
    assert (replays.call_count, remarks(ours)) == (NEW - LEAD - (name == "bart"), [])
    assert_one_replay_a_token(ours, inputs)


def test_a_second_turn_past_the_window_makes_no_new_graph(replays):
    ours, untouched = twins("mistral")
    inputs = prompt(ours)
    first = assert_same_results(ours, untouched, **inputs, **SAMPLED, **EVERYTHING)
    compiled, turn = fxfuse.report(ours).graphs, next_turn(inputs, first)
    replays.reset_mock()
    second = assert_same_results(ours, untouched, **turn, **SAMPLED, **EVERYTHING, eos_token_id=99)
    assert replays.call_count == NEW - LEAD - 2  # the longer cache takes two captures
    # Both rows end early, and a needless token follows.
    ends = {"min_new_tokens": 1, "eos_token_id": second.sequences[:, -2].tolist()}
    assert len(assert_same_results(ours, untouched, **turn, **SAMPLED | ends, **EVERYTHING).scores) < NEW
    assert (fxfuse.report(ours).graphs, compiled, remarks(ours)) == (2, 2, [])


@slow_when_simulated
def test_embeddings_in_a_cache_that_grows(replays, monkeypatch):
    """The sequences leave out the prompt, so their length is not the cache's."""
    monkeypatch.setattr(caches, "HEADROOM", 4)
    ours, untouched = twins("llama")
    settings = SAMPLED | EVERYTHING | {"max_new_tokens": 24, "min_new_tokens": 20, "repetition_penalty": 1.5}
    for _ in range(2):
        assert_same_results(ours, untouched, **embedded(untouched, prompt(ours, 1)), **settings)
    assert (replays.call_count > 24, remarks(ours)) == (True, [])


@slow_when_simulated
def test_an_encoders_output_may_change_its_length(replays):
    ours, untouched = twins("t5")
    for batch, length in ((2, 12), (2, 9), (3, 9), (2, 12)):
        replays.reset_mock()
        assert_same_results(ours, untouched, **prompt(ours, batch, length), **SAMPLED, **EVERYTHING)
    assert (replays.call_count > 0, fxfuse.report(ours).graphs, remarks(ours)) == (True, 3, [])


@slow_when_simulated
@pytest.mark.parametrize("name", ["mistral", "t5"])
def test_beam_search_replays_its_steps(graphs, name):
    ours, untouched = twins(name)
    with graphs.replaying(at_least=NEW - 2):
        assert_same_results(
            ours, untouched, **prompt(ours), **SAMPLED | {"do_sample": False}, **EVERYTHING, num_beams=2
        )
    assert remarks(ours) == ["generate runs its stock loop: the mode is beam search"]


@slow_when_simulated
def test_assisted_decoding_replays_its_steps(graphs):
    ours, untouched = twins("mistral")
    helper = tiny("llama").to(CUDA)
    helper.generation_config.update(num_assistant_tokens=2, assistant_confidence_threshold=0.0)
    with graphs.replaying(at_least=3):
        settings = {"max_new_tokens": 12, "eos_token_id": 99, "assistant_model": helper}
        assert_same_results(ours, untouched, **prompt(ours, 1), **settings, **EVERYTHING)
    assert remarks(ours) == ["generate runs its stock loop: the mode is assisted decoding"]
