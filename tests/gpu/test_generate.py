"""`generate` in fp32, where the tokens must be the untouched model's."""

from itertools import product
from unittest import mock

import pytest
import torch

import fxfuse
from fxfuse.frontend import dispatch
from fxfuse.integrations.generation import caches, loop
from fxfuse.runtime.schedules import launches
from testbed import models
from tests.gpu.support import CUDA, REAL, batches, build, cases, checked_error, generated, optimized, setbacks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "cache", "kernels", "compiler"),
    cases(
        slow=[("gpt2", "dynamic", "triton", "eager"), ("gpt2", "static", "triton", "eager")],
        exhaustive=[
            (name, cache, *options)
            for options in (("auto", "inductor"), ("triton", "eager"))
            for cache, name in product(("dynamic", "static"), ("llama", "gpt2", "gptj"))
        ],
    ),
)
def test_the_stock_loop(graphs, record_property, name, cache, kernels, compiler):
    """Random weights repeat tokens, so the logits count too."""
    model, count = build(name, "fp32"), 8 if REAL else 4
    settings = batches(model)[0] | {"min_new_tokens": count, "max_new_tokens": count, "cache_implementation": cache}
    settings |= {"do_sample": False, "pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}
    untouched = model.generate(**settings, disable_compile=True)
    fxfuse.optimize(model, kernels=kernels, compiler=compiler, strict=True)
    with launches() as seen:
        actual = model.generate(**settings)
    assert torch.equal(actual.sequences, untouched.sequences)
    # The prompt and the first step run as they are. A dynamic cache is never captured.
    assert (graphs.replays, setbacks(fxfuse.report(model))) == ((count - 2) * (cache == "static"), [])
    record_property("error", checked_error(actual.logits, untouched.logits))
    record_property("launches", generated(seen, kernels))


@pytest.mark.parametrize(
    ("name", "kernels", "compiler"),
    cases(
        always=[("llama", "torch", "eager")],
        slow=[("llama", "auto", "inductor")],
        exhaustive=[("gpt2", "auto", "inductor"), ("gptj", "auto", "inductor"), ("llama", "triton", "inductor")],
    ),
)
def test_the_fast_loop(graphs, name, kernels, compiler):
    """Random weights repeat their greedy token whatever the cache holds, but sampled tokens show any change."""
    untouched, count = build(name, "fp32"), 24 if REAL else 6
    model = optimized(untouched, kernels=kernels, compiler=compiler)
    settings = batches(model)[0] | {"max_new_tokens": count, "pad_token_id": 0, "eos_token_id": None}

    def tokens(of, streams, **changes):
        """And then the next random numbers, which show the generator's state."""
        torch.manual_seed(0)
        streamer = mock.Mock()
        sequences = of.generate(**settings | changes, streamer=streamer if streams else None)
        streamed = [call.args[0] for call in streamer.put.call_args_list]
        return [tensor.tolist() for tensor in (sequences, *streamed, torch.rand(3, device=CUDA))]

    # Each row ends at another step, so that the last one leaves a needless step running.
    sampled = tokens(untouched, False, do_sample=True)[0]
    ends = [row[index - count // 2 - 1] for index, row in enumerate(sampled)]
    variants = product((False, True), [{"do_sample": True}, {"do_sample": True, "eos_token_id": ends}, {}])
    with launches() as seen:
        for streams, changes in variants if REAL else list(variants)[::2]:
            with graphs.replaying(at_least=count // 2):
                assert tokens(model, streams, **changes) == tokens(untouched, streams, **changes), changes
    assert model.generate.caches.idle is not None, "generate ran its stock loop"
    assert not seen if kernels == "torch" else generated(seen, kernels)
    assert setbacks(fxfuse.report(model)) == []


def test_varied_prompts_take_two_graphs_and_captured_steps_outlive_a_call(monkeypatch, graphs):
    monkeypatch.setattr(loop.HostCopy, "is_ready", lambda self: False)
    guarded, call = [], dispatch.Dispatcher.__call__
    monkeypatch.setattr(dispatch.Dispatcher, "__call__", lambda *args: guarded.append(1) or call(*args))
    monkeypatch.setattr(caches, "HEADROOM", 20)
    untouched = models.build("llama", layers=1).to(CUDA)
    model = optimized(untouched, kernels="torch", compiler="eager")

    def counts(shape, new, padded=True, **settings):
        settings |= {"max_new_tokens": new, "min_new_tokens": new, **models.padded_batch(model, *shape)}
        settings["attention_mask"] |= not padded
        before = (graphs.captures, graphs.replays, len(guarded))
        assert torch.equal(model.generate(**settings), untouched.generate(**settings))
        return tuple(b - a for a, b in zip(before, (graphs.captures, graphs.replays, len(guarded)), strict=True))

    # The step is captured, and then the whole token. Each runs once before its capture.
    assert counts((4, 20), 10) == (2, 7, 4)
    assert counts((2, 1), 10) == (2, 8, 3)  # the prompt is a step
    assert counts((4, 16), 10, padded=False) == (0, 9, 3)
    assert counts((4, 17), 10, logits_processor=[lambda ids, scores: scores]) == (0, 9, 10)
    assert counts((4, 18), 10, stopping_criteria=[lambda ids, scores: ids[:, -1] < 0]) == (0, 9, 10)
    assert counts((3, 9), 40) == (4, 35, 7)
    assert fxfuse.report(model).graphs == 2
