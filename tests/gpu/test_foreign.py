"""When a graph with a tensor subclass or another library's op is replayed, and that nothing is lost if it is."""

import importlib
import itertools

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from testbed.models import build, padded_batch
from tests.gpu.support import CUDA, REAL, randn, slow_when_simulated
from tests.gpu.test_replayer import FAST, layers, pair, reasons
from tests.opaque.support import Doubling, Scaled, ScaledWithOwnLinear, llm_int8, with_torchao, with_weight
from tests.support import assert_same

pytestmark = pytest.mark.gpu

COMPILERS = ["eager", pytest.param("inductor", marks=slow_when_simulated)]
scaled, doubling = with_weight(Scaled), with_weight(lambda weight: weight.as_subclass(Doubling))
calls = []


def custom(function, **settings):
    name = f"fxfuse_tests::{function.__name__}"
    op = torch.library.custom_op(name, function, mutates_args=(), schema="(Tensor x) -> Tensor", **settings)
    op.register_fake(torch.empty_like)
    return op


def registered(function):
    """An op whose Python function the dispatcher hides."""
    name = f"fxfuse_tests::{function.__name__}"
    torch.library.define(name, "(Tensor x) -> Tensor")
    torch.library.impl(name, "default", function)
    torch.library.register_fake(name, torch.empty_like)
    return getattr(torch.ops.fxfuse_tests, function.__name__).default


@custom
def increments(x):
    return x + 1


@custom
def counts(x):
    calls.append(None)
    return x + 1


@custom
def prints(x):
    print("called")
    return x + 1


@registered
def waits(x):
    return x + x.sum().item()


@registered
def draws(x):
    return x + torch.rand_like(x)


@registered
def drifts(x, steps=itertools.count()):  # noqa: B008
    return x + next(steps)


def unsafe(x):
    return x + 1


@pytest.fixture
def int8_kernels():
    """The simulator cannot run bitsandbytes' CUDA kernels, so it gets the ones that are written in torch's ops."""
    with torch.library._scoped_library("bitsandbytes", "IMPL") as library:
        for name in () if REAL else ("vectorwise_quant", "linear_matmul", "mm_dequant", "mixed_scaled_mm"):
            importlib.import_module("bitsandbytes")
            kernel = torch.library.get_kernel(f"bitsandbytes::int8_{name}", "XLA")  # which has none of its own
            library.impl(f"int8_{name}", kernel.call_boxed, "CUDA", with_keyset=True, allow_override=True)
        yield


def with_linear(convert, **options):
    models = pair(lambda m, x: m.linear(layers(m, x)))
    for each in models:
        torch.manual_seed(0)
        each.linear = convert(torch.nn.Linear(8, 8, device=CUDA))
    return fxfuse.optimize(models[0], **FAST | options), models[1]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_an_op_that_can_be_captured_is_replayed_with_a_remark(graphs, compiler):
    model, untouched = pair(lambda m, x: increments(layers(m, x)), compiler=compiler)
    inputs = [randn(3, 8) for _ in range(4)]
    assert_same([model(x) for x in inputs], [untouched(x) for x in inputs])
    assert (graphs.captures, graphs.replays) == (1, 4)  # one replay is the check
    assert "fxfuse_tests.increments.default does on the GPU, but not its host code" in reasons(model)


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (counts, "uses `calls` on the host"),
        (prints, "uses `print` on the host"),
        (custom(unsafe, tags=[torch.Tag.cudagraph_unsafe]), "tagged cudagraph_unsafe"),
        (waits, "its capture, with fxfuse_tests.waits.default, raised"),
        (draws, "draws random numbers"),
    ],
)
def test_an_op_that_works_on_the_host_runs_in_every_call(graphs, op, reason):
    def results(model):
        torch.manual_seed(1)
        calls.clear()
        return [model(x) for _ in range(3)], len(calls)

    (model, untouched), x = pair(lambda m, x: op(layers(m, x))), randn(3, 8)
    assert_same(results(model), results(untouched))
    assert reason in reasons(model)
    assert graphs.replays == 0


def test_an_op_whose_result_changes_is_not_replayed_and_writes_happen_once(graphs):
    def function(m, x, count):
        count += 1
        return drifts(layers(m, x))

    (model, _), x, count = pair(function), randn(3, 8), torch.zeros((), device=CUDA)
    outputs = [model(x, count) for _ in range(4)]
    assert_same(outputs[3], outputs[2] + 1)
    assert "a replay and a plain run gave different results" in reasons(model)
    assert (count.item(), graphs.replays) == (4, 1)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("kind", [Scaled, pytest.param(ScaledWithOwnLinear, marks=slow_when_simulated)])
def test_a_replay_reads_the_tensors_that_are_now_inside_a_wrapper(graphs, kind, compiler):
    (model, untouched), x = with_linear(with_weight(kind), compiler=compiler), randn(3, 8)
    old = model.linear.weight.values_
    for change, captures in (
        (lambda weight: None, 1),
        (lambda weight: weight.values_.mul_(2), 1),
        (lambda weight: setattr(weight, "values_", weight.values_ + 1), 2),
    ):
        change(model.linear.weight), change(untouched.linear.weight)
        with graphs.replaying(at_least=2):
            assert_same([model(x) for _ in range(3)], [untouched(x)] * 3)
        assert graphs.captures == captures
    assert old is not model.linear.weight.values_


class Waiting(Scaled):
    @classmethod
    def result(cls, op, plain):
        return plain.index_put((plain > 0,), plain.sum(), accumulate=True)


@pytest.mark.parametrize(
    ("function", "make", "reason"),
    [
        (lambda m, x: layers(m, x), Scaled, "an argument or a result is a tensor subclass"),
        (lambda m, x: F.linear(layers(m, x), m.held.mul_(2)), torch.clone, "writes in place"),
        (lambda m, x: F.linear(layers(m, x), m.waiting), torch.clone, "needs values from the device"),
    ],
)
def test_a_wrapper_that_cannot_be_replayed_says_why(graphs, function, make, reason):
    (model, untouched), x = pair(function), randn(3, 8)
    for each in (model, untouched):
        each.held, each.waiting = Scaled(each.w.detach().clone()), Waiting(each.w.detach())
    assert_same([model(make(x)) for _ in range(3)], [untouched(make(x)) for _ in range(3)])
    assert reason in reasons(model)
    assert graphs.captures == 0


def assert_one_replay_a_token(graphs, convert, compiler):
    model = build("llama", layers=1).to(CUDA)
    attention, inputs = model.model.layers[0].self_attn, padded_batch(model, 2, 5)
    attention.q_proj = convert(attention.q_proj)
    expected = model.generate(**inputs, min_new_tokens=8, max_new_tokens=8, do_sample=False)
    fxfuse.optimize(model, **FAST | {"compiler": compiler})
    replays = []
    for count in (8, 8, 8, 6):
        before = graphs.replays
        tokens = model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        replays.append(graphs.replays - before)
        assert torch.equal(tokens, expected[:, : 5 + count])
    assert replays[2:] == [8, 6]
    assert [each for each in fxfuse.report(model).remarks if each.kind != "fused" and each.rule != "library"] == []


@pytest.mark.parametrize(
    ("convert", "compiler"),
    [
        (scaled, "eager"),
        pytest.param(scaled, "inductor", marks=slow_when_simulated),
        pytest.param(doubling, "eager", marks=slow_when_simulated),
        pytest.param(with_torchao("Int8DynamicActivationInt8WeightConfig"), "inductor", marks=slow_when_simulated),
    ],
)
def test_a_token_is_one_replay(graphs, convert, compiler):
    assert_one_replay_a_token(graphs, convert, compiler)


@slow_when_simulated
def test_a_token_is_one_replay_with_llm_int8(graphs, int8_kernels):
    assert_one_replay_a_token(graphs, llm_int8(0.0), "eager")


@slow_when_simulated
def test_llm_int8_with_outliers_is_one_graph_with_no_replay(graphs, int8_kernels):
    (model, untouched), x = with_linear(llm_int8(0.5)), randn(3, 8)
    assert_same([model(x) for _ in range(3)], [untouched(x)] * 3)
    assert "linear_with_outliers.default is tagged cudagraph_unsafe" in reasons(model)
    assert (fxfuse.report(model).graphs, graphs.captures) == (1, 0)
