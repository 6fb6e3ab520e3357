"""Threads, many models, many shapes, and calls that go wrong."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxfuse
from fxfuse.frontend import dispatch
from fxfuse.passes import pipeline
from fxfuse.private import tracing
from fxfuse.runtime import devices
from fxfuse.runtime.schedules import launches
from testbed.models import build, padded_batch
from tests.support import Block, assert_same
from tests.usage.pairs import Pair, mlp, rows, unfused_reasons


def serve(pairs, use, sizes):
    """Each pair has a thread, which starts on a cold model. Returns the launches."""
    barrier = Barrier(len(pairs), timeout=60)
    with torch.no_grad():
        expected = [[use(pair.theirs, size) for size in sizes] for pair in pairs]

    def work(index):
        with torch.inference_mode() if index % 2 else torch.no_grad():
            barrier.wait()
            return [use(pairs[index].ours, size) for size in sizes]

    settings = torch._dynamo.config.get_config_copy()
    with launches() as launched, ThreadPoolExecutor(len(pairs)) as threads:
        assert_same(list(threads.map(work, range(len(pairs)))), expected)
    assert torch._dynamo.config.get_config_copy() == settings
    return launched


@pytest.mark.oldest
def test_threads_call_one_model_and_others_while_they_compile():
    shared, other, sizes = Pair(mlp()), Pair(mlp()), [2, 3, 4, 5] * 3
    assert len(serve([shared] * 4 + [other], rows, sizes)) == 5 * len(sizes) * 2
    assert (shared.graphs, other.graphs) == (2, 1)  # one for each mode, however many threads missed it


@pytest.mark.oldest
@pytest.mark.parametrize("has_compiled", [False, True])
def test_a_thread_that_is_overtaken_after_its_miss_adds_no_second_graph(monkeypatch, has_compiled):
    """The first thread stops before it takes Dynamo's lock, or after it has released it."""
    pair, stock, stopped, overtaken = Pair(mlp()), dispatch.Dispatcher._on_frame, Event(), Event()

    def on_frame(self, frame):
        if stopped.is_set():
            try:
                return stock(self, frame)
            finally:
                if has_compiled:
                    overtaken.set()
        verdict = stock(self, frame) if has_compiled else None
        stopped.set()
        assert overtaken.wait(60)
        return verdict if has_compiled else stock(self, frame)

    monkeypatch.setattr(dispatch.Dispatcher, "_on_frame", on_frame)
    use = torch.no_grad()(rows)
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(use, pair.ours, 3)
        assert stopped.wait(60)
        second = use(pair.ours, 3)
        overtaken.set()
        assert_same([first.result(), second], [use(pair.theirs, 3)] * 2)
    assert pair.graphs == 1


@pytest.mark.sweep
@pytest.mark.parametrize("settings", [{}, {"cache_implementation": "dynamic"}])
def test_threads_generate(settings):
    def generate(model, length):
        return model.generate(**padded_batch(model, 2, length), max_new_tokens=3, eos_token_id=None, **settings)

    llama, gpt2 = Pair(build("llama", layers=1)), Pair(build("gpt2", layers=1))
    launched = serve([llama, llama, llama, gpt2], generate, [5, 7, 6])
    assert sum(launch.spec.skeleton == "attention" for launch in launched) >= 4 * 3 * 3


@pytest.mark.sweep
def test_threads_ask_for_hidden_states():
    def states(model, length):
        return model(**padded_batch(model, 2, length), output_hidden_states=length % 2 == 0)

    assert serve([Pair(build("bert", layers=1))] * 4, states, [4, 5, 6, 7] * 2)


@pytest.mark.oldest
def test_a_thread_compiles_after_the_first_to_do_so_has_ended():
    script = """
from concurrent.futures import ThreadPoolExecutor
import torch, fxfuse
from fxfuse.runtime.schedules import launches
model = fxfuse.optimize(torch.nn.Linear(8, 8).requires_grad_(False), kernels="triton", compiler="eager", strict=True)
with launches() as launched:
    for x in (torch.randn(8), torch.randn(3, 8)):
        with ThreadPoolExecutor(1) as thread:
            torch.testing.assert_close(thread.submit(model, x).result(), x @ model.weight.T + model.bias)
assert len(launched) == 2
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class Breaks(nn.Module):
    """Its pieces are compiled on functions that all instances share."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        return F.linear(x if x.sum() > 0 else -x, self.w)


@pytest.mark.oldest
@pytest.mark.parametrize("count", [10, pytest.param(70, marks=pytest.mark.sweep)])
def test_many_models_share_no_recompile_limit(monkeypatch, count):
    monkeypatch.setattr(dispatch, "RECOMPILE_LIMIT", 1)
    pairs, x = [Pair(Breaks()) for _ in range(count)], torch.ones(3, 8)
    for pair in pairs * 2:
        assert pair.check(lambda model: model(x)) == {"matmul": 1}
    assert {pair.graphs for pair in pairs} == {2}


@pytest.mark.oldest
def test_the_recompile_limit_is_announced_and_earlier_graphs_go_on(monkeypatch):
    monkeypatch.setattr(dispatch, "RECOMPILE_LIMIT", 2)
    pair = Pair(mlp())
    for count in (5, 1, *range(2, 40, 6)):
        pair.check(lambda model, count=count: rows(model, count))
    x = torch.randn(2, 3, 8)
    with torch.no_grad(), pytest.warns(fxfuse.UnfusedWarning, match="recompile limit of 2") as warned:
        for each in (x, x, x[None]):
            assert torch.equal(pair.ours(each), pair.theirs(each))
    assert (len(warned), len(unfused_reasons(pair.ours)), pair.graphs) == (1, 1, 2)
    assert pair.check(rows) == {"matmul": 2}


def test_a_model_of_which_dynamo_captures_nothing_says_so():
    class Silent(nn.Module):
        forward = torch.compiler.disable(lambda self, x: x)

    pair = Pair(nn.Sequential(Silent(), nn.Linear(8, 8), Silent()))
    with torch.no_grad(), pytest.warns(fxfuse.UnfusedWarning, match="captured none") as warned:
        for _ in range(2):
            assert torch.equal(rows(pair.ours), rows(pair.theirs))
    assert len(warned) == 1


@pytest.mark.oldest
@pytest.mark.parametrize("error", [KeyboardInterrupt, KeyError])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._dynamo.output_graph.OutputGraph, "compile_subgraph"),
        (tracing._Replay, "call_function"),
        (pipeline, "hand_over"),
    ],
    ids=["trace", "re-trace", "passes"],
)
def test_the_model_outlives_an_interrupted_compilation(monkeypatch, owner, name, error):
    def interrupt(*args, **kwargs):
        raise error("planted")

    pair = Pair(nn.Sequential(nn.Identity(), nn.Linear(8, 8)))
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(owner, name, interrupt)
        with pytest.raises(error if error is KeyboardInterrupt else Exception, match="planted"):
            rows(pair.ours)
    assert torch.is_grad_enabled()
    assert (pair.check(rows), pair.graphs, unfused_reasons(pair.ours)) == ({"matmul": 1}, 1, [])


def test_the_model_outlives_an_interrupted_tuning(monkeypatch):
    class Timed(devices.Interpreter):
        def __init__(self):
            self.interrupts = [KeyboardInterrupt]

        def can_time(self):
            return True

        def time(self, run):
            if self.interrupts:
                raise self.interrupts.pop()
            return 1.0

    device, pair = Timed(), Pair(nn.Sequential(nn.Identity(), nn.Linear(8, 8)))
    monkeypatch.setattr(devices, "device_for", lambda _: device)
    with torch.no_grad(), pytest.raises(KeyboardInterrupt):
        rows(pair.ours)
    pair.check(rows)
    assert ([choice.origin for choice in fxfuse.report(pair.ours).choices], pair.graphs) == (["measured"], 1)


def test_a_failure_after_a_graph_break_runs_no_part_twice(monkeypatch):
    def counted(model, x):
        model.calls.add_(1)
        torch._dynamo.graph_break()
        return torch.frac(F.linear(x, model.w))

    def crash(graph, *args, stock=torch._dynamo.output_graph.OutputGraph.compile_subgraph, **kwargs):
        if any(node.target is torch.frac for node in graph.graph.nodes):
            raise KeyError("planted")
        return stock(graph, *args, **kwargs)

    pair, x = Pair(Block(counted, w=(8, 8), calls=(1,)), strict=False), torch.randn(3, 8)
    monkeypatch.setattr(torch._dynamo.output_graph.OutputGraph, "compile_subgraph", crash)
    with torch.no_grad(), pytest.warns(fxfuse.UnfusedWarning, match="planted") as warned:
        for _ in range(2):
            assert_same((pair.ours(x), pair.ours.calls), (pair.theirs(x), pair.theirs.calls))
    assert (len(warned), [kind for kind, _ in unfused_reasons(pair.ours)]) == (1, ["failed"])


@pytest.mark.oldest
def test_the_users_errors_are_the_untouched_models_and_cost_no_fusion_afterwards():
    pair = Pair(build("bert", layers=1), strict=False)
    inputs = padded_batch(pair.ours)
    mistakes = [
        {"input_ids": None},
        {"input_ids": inputs["input_ids"].float()},
        {"token_type_ids": inputs["input_ids"][:2] * 0},
    ]
    for mistake in mistakes:
        raised = []
        for model in (pair.ours, pair.theirs):
            with torch.no_grad(), pytest.raises((ValueError, RuntimeError)) as caught:
                model(**inputs | mistake)
            raised.append((caught.type, str(caught.value)))
        assert raised[0] == raised[1]
    graphs = pair.graphs
    assert pair.check(lambda model: model(**inputs))["attention"] == 1
    with torch.no_grad(), pytest.raises(IndexError, match="index out of range"):
        pair.ours(**inputs | {"input_ids": inputs["input_ids"] + 99})
    pair.check(lambda model: model(**inputs))
    assert (pair.graphs, {remark.kind for remark in fxfuse.report(pair.ours).remarks}) == (graphs + 1, {"fused"})
