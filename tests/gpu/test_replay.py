"""`optimize`'s CUDA graphs on whole models. All in fp32, where a stale value cannot hide in the tolerance."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fxfuse
from fxfuse.frontend.compile_log import CompileLog
from fxfuse.runtime.cuda_graphs import replayer
from fxfuse.runtime.cuda_graphs.recording import Recording
from tests.gpu.support import (
    CUDA,
    REAL,
    batches,
    build,
    cases,
    optimized,
    reserved,
    rows,
    setbacks,
    slow_when_simulated,
    stack,
)
from tests.support import assert_same

pytestmark = pytest.mark.gpu


def move(parameter):
    parameter.data = parameter.data * 1.1


@pytest.mark.parametrize(
    ("name", "attention", "kernels", "compiler"),
    cases(
        always=[("bert", "sdpa", "torch", "eager")],
        slow=[("bert", "sdpa", "auto", "inductor")],
        exhaustive=[(*each, "auto", "inductor") for each in [("clip", "sdpa"), ("llama", "eager"), ("gptj", "eager")]],
    ),
)
def test_outputs_are_kept_while_weights_change_and_move(graphs, name, attention, kernels, compiler):
    """Two shapes take turns in one pool. Every output is compared only at the end."""
    untouched = build(name, "fp32", attention)
    model, sizes = optimized(untouched, kernels=kernels, compiler=compiler), batches(untouched)
    settings = {"use_cache": False, "logits_to_keep": 1} if model.can_generate() else {}
    actual, expected, counts = [], [], []
    for change in (lambda parameter: None, lambda parameter: parameter.mul_(0.9), move):
        for parameter in (*model.parameters(), *untouched.parameters()):
            change(parameter)
        for inputs in sizes * 2:
            inputs["input_ids"] = inputs["input_ids"].roll(1, 1)
            actual.append(model(**inputs, **settings))
            expected.append(untouched(**inputs, **settings))
        counts.append((graphs.captures, graphs.replays))
    assert_same(actual, expected)
    assert counts == [(2, 2), (2, 6), (4, 8)]  # a new address needs a new capture, and an edit in place does not
    assert setbacks(fxfuse.report(model)) == []


def test_the_call_the_generator_and_the_allocator_survive_an_invalidated_capture(monkeypatch, graphs):
    def waiting(log, graph):
        """CUDA invalidates a capture that waits for the device."""
        return lambda *args: [output + 0 * output.sum().item() for output in graph(*args)]

    untouched, x = stack(), rows(5)
    model = optimized(untouched, strict=False)
    with monkeypatch.context() as patch, pytest.warns(fxfuse.UnfusedWarning, match="the capture raised"):
        patch.setattr(CompileLog, "with_decision_log", waiting)
        assert_same([model(x) for _ in range(3)], [untouched(x)] * 3)
    assert [remark.rule for remark in fxfuse.report(model).remarks if remark.kind == "failed"] == ["cuda_graphs"]

    before = reserved()
    torch.rand(1 << 23, device=CUDA)
    assert reserved() <= before
    model = optimized(untouched)
    assert_same([model(x) for _ in range(3)], [untouched(x)] * 3)
    assert (graphs.captures, graphs.replays) == (1, 2)


@slow_when_simulated
def test_a_replay_beside_inductors_writes_only_its_own_memory(graphs):
    """Inductor frees cuBLAS's workspaces when it captures, while a graph of ours still uses one."""
    untouched, x = stack(), rows(5)
    model, rival = optimized(untouched, kernels="torch"), torch.compile(untouched, mode="reduce-overhead")
    for _ in range(4):
        assert_same(rival(x), untouched(x))
        torch.cuda.empty_cache()
        canaries = [torch.ones(1 << (22 if REAL else 18), device=CUDA) for _ in range(16)]
        assert_same(model(x), untouched(x))
        assert all(canary.all() for canary in canaries)
    assert graphs.replays == 3


def test_threads_draw_random_numbers_while_others_capture_or_tune(graphs):
    """Two threads share a stream, and two have their own."""
    untouched, calls = stack(), 24 if REAL else 6
    model, sizes = optimized(untouched), 4 if REAL else 2
    model(rows(2))

    @torch.no_grad()
    def serve(index):
        with torch.cuda.stream(torch.cuda.Stream() if index >= 2 else None):
            inputs, outputs = [], []
            for call in range(calls):
                inputs.append(rows(3 + call % sizes))
                outputs.append(model(inputs[-1]))
            assert_same(outputs, [untouched(x) for x in inputs])

    with graphs.replaying(at_least=4 * (calls - sizes)), ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    assert setbacks(fxfuse.report(model)) == []


@slow_when_simulated
def test_memory_stays_flat_while_graphs_are_evicted_and_none_outlives_its_model(monkeypatch, graphs):
    monkeypatch.setattr(replayer, "MAX_RECORDINGS", 4)
    monkeypatch.setattr(replayer, "CALLS_PER_EVICTION", 2)
    others = weakref.WeakSet(thing for thing in gc.get_objects() if type(thing) is Recording)
    untouched, counts, sizes = stack(), range(17, 33 if REAL else 23), []
    model = optimized(untouched)
    for _ in range(4):
        with graphs.replaying(at_least=len(counts)):
            for x in map(rows, counts):
                assert_same([model(x) for _ in range(3)], [untouched(x)] * 3)
        sizes.append(reserved())
    assert (sizes[3] <= sizes[1], setbacks(fxfuse.report(model))) == (True, []), sizes
    del model
    reserved(), reserved()  # the first collection makes Dynamo drop the graphs, which the second frees
    assert [thing for thing in gc.get_objects() if type(thing) is Recording and thing not in others] == []
