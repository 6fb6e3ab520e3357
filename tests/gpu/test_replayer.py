"""Which calls are captured and replayed, and that a replay looks like a call."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.runtime.cuda_graphs import plan, replayer
from fxfuse.runtime.schedules import launches
from testbed.models import build, padded_batch
from testbed.settings import backend_with
from tests.gpu.support import CUDA, first_captures, randn, slow_when_simulated
from tests.support import STRICT, Block, assert_same

pytestmark = pytest.mark.gpu

FAST = STRICT | {"kernels": "torch"}


def layers(m, x):
    """Enough launches for a replay to pay."""
    for _ in range(12):
        x = F.linear(x, m.w).tanh()
    return x


def pair(function=layers, **options):
    """An optimised model and an untouched one."""
    model = Block(function, w=(8, 8)).to(CUDA)
    return fxfuse.optimize(copy.deepcopy(model), **FAST | options), model


def reasons(model):
    return " | ".join(r.reason for r in fxfuse.report(model).remarks if r.rule == "cuda_graphs")


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_the_second_call_is_captured_and_kept_outputs_stay(graphs, compiler):
    model, untouched = pair(kernels="triton", compiler=compiler)
    inputs = [randn(rows, 8) for rows in (3, 3, 5, 3, 5, 5)]
    outputs, launched = [], []
    for x in inputs:
        with launches() as seen:
            outputs.append(model(x))
        launched.append(len(seen))
    assert_same(outputs, [untouched(x) for x in inputs])
    assert (graphs.captures, graphs.replays, launched[3:], reasons(model)) == (2, 4, [0, 12 * first_captures(), 0], "")


def test_weights_and_buffers_are_read_where_they_lie(graphs):
    model, untouched = pair(lambda m, x: layers(m, x) * m.scale + m.plain)
    x = randn(3, 8)
    for each in (model, untouched):
        each.register_buffer("scale", torch.full((8,), 2.0, device=CUDA))
        each.plain = torch.ones(8, device=CUDA)
    model(x), model(x)
    assert {model.w.data_ptr(), model.scale.data_ptr(), model.plain.data_ptr()} <= graphs.captured_args[0]
    assert x.data_ptr() not in graphs.captured_args[0]

    old = model.w.data
    for change, captures in ((lambda m: m.w.mul_(2), 1), (lambda m: setattr(m.w, "data", m.w.data + 1), 2)):
        change(model), change(untouched)
        assert_same([model(x), model(x)], [untouched(x)] * 2)
        assert graphs.captures == captures
    assert old.data_ptr() != model.w.data_ptr()


def with_state(m, x, state, count):
    state[1:].add_(layers(m, x)[0])
    count += 1
    return x + state[0], state[1:]


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=slow_when_simulated)])
def test_each_call_writes_its_own_inputs_once(graphs, compiler):
    model, untouched = pair(with_state, compiler=compiler)
    ours = [(randn(3, 8), torch.zeros((), device=CUDA)) for _ in range(2)]
    theirs = copy.deepcopy(ours)
    for which in (0, 0, 1, 0, 1, 1):
        x, version = randn(3, 8), ours[which][0]._version
        output = model(x, *ours[which])
        assert_same((output, ours), (untouched(x, *theirs[which]), theirs))
        assert output[1].data_ptr() == ours[which][0][1].data_ptr()
        assert ours[which][0]._version > version
    assert (graphs.captures, graphs.replays) == (2, 4)

    state = weakref.ref(ours[1][0].untyped_storage())
    del ours, output
    gc.collect()
    assert state() is None


_library = torch.library.Library("fxfuse", "FRAGMENT")
_library.define("test_writer(Tensor x, Tensor(a!) cache, Tensor[] others) -> Tensor")
_library.impl(
    "test_writer", lambda x, cache, others: cache.index_add_(0, *others, x).sum(0), "CompositeExplicitAutograd"
)
torch.library.register_fake("fxfuse::test_writer", lambda x, cache, others: x.new_empty(x.shape[1]), lib=_library)


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=slow_when_simulated)])
def test_one_of_our_ops_may_write_an_input(graphs, compiler):
    def function(m, x, cache, at):
        return torch.ops.fxfuse.test_writer(layers(m, x), cache, [at])

    model, untouched = pair(function, compiler=compiler)
    ours, theirs = torch.zeros(7, 8, device=CUDA), torch.zeros(7, 8, device=CUDA)
    for step in range(4):
        x, at = randn(3, 8), torch.arange(3, device=CUDA) + step
        assert_same((model(x, ours, at), ours), (untouched(x, theirs, at), theirs))
    assert (graphs.captures, graphs.replays, ours.data_ptr() in graphs.captured_args[0]) == (1, 3, True)


def test_a_returned_view_of_a_weight_is_not_the_weight(graphs):
    model, _ = pair(lambda m, x: (layers(m, x), m.w.detach()))
    x = randn(3, 8)
    for _ in range(2):
        _, weight = model(x)
        assert (type(weight), weight.requires_grad, weight.data_ptr()) == (torch.Tensor, False, model.w.data_ptr())
    assert graphs.replays == 1


def test_an_input_that_overlaps_a_written_one_is_not_replayed(graphs):
    model, untouched = pair(with_state)
    ours = (randn(3, 8), torch.zeros((), device=CUDA))
    theirs = copy.deepcopy(ours)
    for overlaps in (False, False, True):
        x = randn(3, 8)
        inputs = [state[0].detach() if overlaps else x for state in (ours, theirs)]
        assert_same(model(inputs[0], *ours), untouched(inputs[1], *theirs))
    assert graphs.replays == 1


def aliased(m, x):
    y, z = layers(m, x), x.sin()
    return y, y[1:], y.t(), y.view(torch.int32), z[:, ::2], x.cos().t(), x[1], x.shape[0], x.sum().expand(4)


@pytest.mark.parametrize("make", [lambda: randn(3, 8), lambda: randn(9, 5)[1:, 2:].t(), lambda: randn(8).expand(3, 8)])
def test_outputs_keep_their_strides_and_what_they_share(graphs, make):
    def layout(outputs, x):
        tensors = [t for t in (x, *outputs) if isinstance(t, torch.Tensor)]
        storages = [t.untyped_storage().data_ptr() for t in tensors]
        return [(t.stride(), t.storage_offset(), storages.index(s)) for t, s in zip(tensors, storages, strict=True)]

    model, untouched = pair(aliased)
    calls = [(x, model(x)) for x in (make(), make(), make())]
    for x, outputs in calls:
        expected = untouched(x)
        assert layout(outputs, x) == layout(expected, x)
        assert_same(outputs[:3] + outputs[4:], expected[:3] + expected[4:])
        assert torch.equal(outputs[3].view(torch.float32), outputs[0])
    assert graphs.replays == 2


def put_where(m, x):
    y = layers(m, x)
    return y.index_put_((y > 0,), x.sum(), accumulate=True)  # a plain assignment would become a `where`


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m, x: layers(m, x) + torch.rand_like(x), "random"),
        (put_where, "values from the device"),
        (lambda m, x: (layers(m, x), torch.ones(3)), "is not on cuda"),
        (lambda m, x: torch.cat([x, layers(m, x)]), "appends to a cache"),
        (lambda m, x: F.linear(x, m.w), "1 launches"),
    ],
)
def test_a_graph_that_cannot_be_replayed_says_why_and_does_not_warn(graphs, function, reason):
    model, _ = pair(function)
    for _ in range(3):
        model(randn(3, 8))
    assert reason in reasons(model)
    assert graphs.captures == 0


def test_a_dynamic_cache_is_never_captured_even_when_its_shapes_come_again(graphs):
    model = fxfuse.optimize(build("gpt2", layers=1).to(CUDA), **FAST)
    for _ in range(2):
        model.generate(**padded_batch(model), min_new_tokens=4, max_new_tokens=4, cache_implementation="dynamic")
    assert (graphs.captures, graphs.replays) == (1, 1)  # the prompt
    assert "appends to a cache" in reasons(model)


def test_large_calls_are_not_captured(graphs, monkeypatch):
    monkeypatch.setattr(plan, "BYTES_PER_SECOND", 1e8)
    model, _ = pair()
    for rows in (3, 3, 300, 300, 300):
        model(randn(rows, 8))
    assert (graphs.captures, graphs.replays) == (1, 1)
    assert "launches cost less" in reasons(model)


@pytest.mark.parametrize(("limit", "size"), [("MAX_RECORDINGS", 4), ("MAX_HELD_BYTES", 4 * 2 * 20 * 8 * 4)])
def test_many_shapes_neither_grow_memory_nor_thrash(graphs, monkeypatch, limit, size):
    monkeypatch.setattr(replayer, limit, size)
    monkeypatch.setattr(replayer, "MAX_KEYS", 16)
    others = [r for r in gc.get_objects() if type(r) is replayer.Replayer]
    model, untouched = pair()
    rounds = [*range(20, 30)] * 16
    for rows in [*rounds, *range(30, 70)]:
        x = randn(rows, 8)
        assert_same(model(x), untouched(x))
    (each,) = (r for r in gc.get_objects() if type(r) is replayer.Replayer and r not in others)
    assert (len(each.recordings) <= 4, len(each.seen.keys)) == (True, 16)
    assert 4 < graphs.captures <= 4 + len(rounds) // replayer.CALLS_PER_EVICTION

    for _ in range(2 * replayer.CALLS_PER_EVICTION):  # a new steady shape still gets its turn
        model(x[:31])
    before = graphs.replays
    model(x[:31])
    assert graphs.replays == before + 1


def test_streams_and_modes_have_their_own_graphs(graphs):
    model, untouched = pair()
    x = randn(3, 8)
    for count, (stream, mode) in enumerate([(None, True), (None, False), (torch.cuda.Stream(), False)], 1):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), torch.inference_mode(mode), torch.no_grad():
            assert_same([model(x), model(x)], [untouched(x)] * 2)
        assert (graphs.captures, graphs.replays) == (count, count)


def test_a_call_inside_the_users_own_capture_becomes_part_of_it(graphs):
    model, untouched = pair()
    x, graph = randn(3, 8), torch.cuda.CUDAGraph()
    model(x), model(x)
    with torch.cuda.graph(graph):
        output = [model(x), model(x)][1]
    x.normal_()
    graph.replay()
    assert_same(output, untouched(x))
    assert (graphs.captures, graphs.replays) == (1, 1)


def test_a_capture_does_not_read_autocasts_cached_weights(graphs):
    model, _ = pair(lambda m, x: layers(m, x) + F.layer_norm(x, (8,)))
    with torch.autocast("cuda"):
        outputs = [model(torch.ones(3, 8, device=CUDA)) for _ in range(2)]
        assert (graphs.autocast_cache, torch.is_autocast_cache_enabled()) == ([False], True)
    assert torch.equal(*outputs)


def test_threads_get_their_own_results(graphs):
    model, untouched = pair()
    inputs = [randn(3, 8) for _ in range(60)]
    model(inputs[0]), model(inputs[0])
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(torch.no_grad()(model), inputs))
    assert_same(outputs, [untouched(x) for x in inputs])
    assert (graphs.captures, graphs.replays) == (1, 61)


def test_a_thread_captures_only_what_it_has_run_itself(graphs):
    model, x = torch.no_grad()(pair()[0]), randn(3, 8)
    model(x)
    with ThreadPoolExecutor(1) as thread:
        assert [(thread.submit(model, x).result(), graphs.captures)[1] for _ in range(2)] == [0, 1]


def test_a_failed_capture_warns_once_and_the_call_still_runs(graphs):
    graphs.error, x = RuntimeError("planted"), randn(3, 8)
    model, untouched = pair(strict=False)
    with pytest.warns(fxfuse.UnfusedWarning, match="planted"):
        assert_same([model(x), model(x)], [untouched(x)] * 2)
    model(x)
    assert [r.kind for r in fxfuse.report(model).remarks if r.rule == "cuda_graphs"] == ["failed"]

    model, _ = pair()
    model(x)
    with pytest.raises(RuntimeError, match="planted"):
        model(x)
    graphs.error = torch.OutOfMemoryError()
    model(x)
    assert "no memory" in reasons(model)


@pytest.mark.parametrize(
    ("wrap", "captures"),
    [
        (lambda model: fxfuse.optimize(model, **FAST, cuda_graphs=False), 0),
        (lambda model: torch.compile(model, backend="fxfuse", options=FAST), 0),
        (lambda model: torch.compile(model, backend="fxfuse", options=FAST | {"cuda_graphs": True}), 1),
        (
            lambda model: torch.compile(
                model, backend=backend_with(kernels="torch", cuda_graphs=True), mode="reduce-overhead"
            ),
            0,
        ),
    ],
)
def test_the_backend_captures_only_when_asked(graphs, wrap, captures):
    model = wrap(Block(layers, w=(8, 8)).to(CUDA))
    for _ in range(3):
        model(randn(3, 8))
    assert graphs.captures == captures


def test_a_training_step_is_not_replayed(graphs):
    model, _ = pair()
    with torch.enable_grad():
        sum(model(x).sum() for x in randn(3, 5, 8)).backward()
    assert (graphs.captures, fxfuse.report(model).graphs) == (0, 1)
