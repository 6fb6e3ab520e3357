"""A tensor subclass costs only the calls on it."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxfuse
from fxfuse.private import dynamo
from testbed.models import build, padded_batch
from testbed.settings import backend_with
from tests.opaque.support import (
    Doubling,
    Hiding,
    OwnParameter,
    Scaled,
    ScaledWithOwnLinear,
    Spreading,
    Tagged,
    remarks_of,
    stack,
    with_weight,
)
from tests.support import STRICT, Block, assert_same, observe, swept

FAST = STRICT | {"kernels": "torch"}
COMPILERS = ["eager", swept("inductor")]
X = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(1))
scaled, doubling = with_weight(Scaled), with_weight(lambda weight: weight.as_subclass(Doubling))


def plain(tensor):
    return tensor.values_ * tensor.factor if isinstance(tensor, Scaled) else tensor.as_subclass(torch.Tensor)


def run(model, *inputs, **options):
    """Compares an optimised call with an untouched one, and returns the report."""
    with torch.no_grad():
        expected = model(*inputs)
        output = fxfuse.optimize(model, **FAST | options)(*inputs)
    assert type(output) is type(expected)
    assert_same(plain(output), plain(expected))
    return fxfuse.report(model)


def fused(report):
    return {remark.module: remark.reason for remark in report.remarks if remark.kind == "fused"}


def assert_all_but_q(report, kind="Scaled"):
    assert set(fused(report)) == {"0", "0.norm", "0.k", "0.v", "0.out"}
    assert fused(report)["0.k"].startswith("2 linears in one launch")
    assert remarks_of(report, "library") == [("0.q", f"linear on the tensor subclass {kind} is another library's op")]
    assert (report.graphs, report.graph_breaks) == (1, [])


@pytest.mark.oldest
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("kind", [Scaled, ScaledWithOwnLinear])
def test_everything_around_a_wrapper_is_fused(kind, compiler):
    assert_all_but_q(run(stack(with_weight(kind)), X, compiler=compiler), kind.__name__)


@pytest.mark.parametrize("compiler", [swept("eager"), swept("inductor")])
def test_a_llama_runs_every_other_linear_norm_and_attention_on_generated_kernels(compiler):
    model = build("llama")
    attention, inputs = model.model.layers[1].self_attn, padded_batch(model)
    attention.k_proj = scaled(attention.k_proj)
    expected = observe(model, **inputs)
    observe(fxfuse.optimize(model, **STRICT | {"compiler": compiler}), **inputs)
    ran = observe(model, **inputs)
    assert_same(ran.output.logits, expected.output.logits)
    assert (ran.kernels["attention"], ran.kernels["matmul"]) == (2, 9)
    assert sum(count for op, count in ran.heavy.items() if op != "matmul") == 1
    unfused = [remark.module for remark in fxfuse.report(model).remarks if remark.kind != "fused"]
    assert unfused == ["model.layers.1.self_attn.k_proj"]


@pytest.mark.oldest
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    "convert", [doubling, swept(with_weight(lambda w: w.as_subclass(Tagged))), with_weight(OwnParameter)]
)
def test_a_subclass_that_holds_its_own_data_is_fused_with_its_own_maths(convert, compiler):
    report = run(stack(convert), X, compiler=compiler)
    assert fused(report)["0.q"].startswith("3 linears in one launch")
    assert remarks_of(report, "library") == []


@pytest.mark.oldest
@pytest.mark.parametrize("compiler", COMPILERS)
def test_each_layer_keeps_its_own_kind_of_weight(compiler):
    halved, tripled = scaled, with_weight(lambda weight: Scaled(weight, 3.0))
    kinds = [None, halved, tripled, with_weight(ScaledWithOwnLinear), doubling, with_weight(OwnParameter)]
    report = run(stack(*kinds, halved, None), X, compiler=compiler)
    assert [module for module, _ in remarks_of(report, "library")] == ["1.q", "2.q", "3.q", "6.q"]


@pytest.mark.oldest
@pytest.mark.parametrize("compiler", COMPILERS)
def test_two_kinds_that_override_one_function_each_run_once_in_an_unfused_graph(compiler):
    def pair():
        torch.manual_seed(0)
        return torch.nn.Sequential(
            doubling(torch.nn.Linear(32, 8)), with_weight(ScaledWithOwnLinear)(torch.nn.Linear(8, 8))
        )

    assert fused(run(pair(), X, compiler=compiler, disable=["projection"])) == {}
    model = pair()
    assert list(fused(run(model, X, compiler=compiler))) == ["0"]
    with torch.no_grad(), torch.autograd.forward_ad.dual_level(), pytest.warns(fxfuse.UnfusedWarning):
        assert_same(model(X), pair()(X))
    assert "forward-mode AD" in remarks_of(fxfuse.report(model), "graph")[0][1]


@pytest.mark.oldest
@pytest.mark.parametrize("kind", [Doubling, swept(Tagged), swept(None)])
def test_a_wrappers_function_does_not_run_where_it_is_switched_off(kind):
    def function(m, x):
        if kind:
            return m.wrapped(x) + F.linear(x, m.w)
        with torch._C.DisableTorchFunctionSubclass():
            return m.wrapped(x) + F.linear(x, m.w)

    model = Block(function, w=(8, 32))
    model.wrapped = with_weight(ScaledWithOwnLinear)(torch.nn.Linear(32, 8))
    run(model, X.as_subclass(kind or torch.Tensor))


@pytest.mark.sweep
@pytest.mark.parametrize("odd", [None, 3])
def test_equal_layers_are_compiled_once(odd, monkeypatch):
    compiled, stock = [], dynamo.inductor
    monkeypatch.setattr(dynamo, "inductor", lambda gm, *rest: compiled.append(len(gm.graph.nodes)) or stock(gm, *rest))
    converts = [with_weight(lambda weight: Scaled(weight, 3.0)) if n == odd else scaled for n in range(9)]
    run(stack(*converts), X, compiler="inductor", kernels="triton")
    assert 1 <= len(compiled) <= 4 and max(compiled) < 40, compiled


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_later_call_sees_a_swapped_weight(compiler):
    model, untouched = stack(scaled), stack(scaled)
    run(model, X, compiler=compiler)
    for change, graphs in (
        (lambda m: setattr(m[0].q.weight, "values_", m[0].q.weight.values_ + 1), 1),
        (lambda m: with_weight(lambda w: Scaled(w.values_, 3.0))(m[0].q), 2),
        (lambda m: setattr(m[0].q, "weight", m[0].k.weight), 3),
    ):
        change(model), change(untouched)
        with torch.no_grad():
            assert_same(model(X), untouched(X))
        assert fxfuse.report(model).graphs == graphs


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_wrapper_that_spreads_leaves_the_layers_before_it_fused(compiler):
    report = run(stack(None, with_weight(Spreading)), X, compiler=compiler)
    assert set(fused(report)) == {"0", "0.norm", "0.k", "0.q", "0.v", "0.out", "1.norm", "1.k", "1.v"}
    assert {module for module, _ in remarks_of(report, "library")} == {"1", "1.q", "1.out"}


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("make", [Scaled, swept(lambda x: x.as_subclass(Tagged))])
def test_an_argument_may_be_a_subclass_of_any_size(make, compiler):
    model = Block(lambda m, x: F.linear(F.linear(x, m.w).view(x.shape[0], -1, 32), m.w).tanh(), w=(32, 32))
    untouched = copy.deepcopy(model)
    assert "linear + activation" in fused(run(model, make(X), compiler=compiler)).values()
    with torch.no_grad():
        other = make(torch.randn(3, 7, 32))
        assert_same(plain(model(other)), plain(untouched(other)))
    assert fxfuse.report(model).graphs == 1


class Shedding(Scaled):
    """Its `detach` gives a plain tensor."""

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        is_detach = op is torch.ops.aten.detach.default
        return plain(args[0]) if is_detach else super().__torch_dispatch__(op, types, args, kwargs)


@pytest.mark.sweep
@pytest.mark.parametrize("trains", [False, True])
def test_a_deep_model_is_compiled_in_pieces_with_its_wrappers(trains):
    def results(model):
        with torch.set_grad_enabled(trains):
            output = model(X)
        weights = [layer.q.weight for layer in model]
        return output, trains and list(map(plain, torch.autograd.grad(output.square().sum(), weights)))

    model = stack(*[with_weight(Scaled, trains=True) if trains else with_weight(Shedding)] * 6)
    expected = results(model)
    assert_same(results(fxfuse.optimize(model, **FAST | {"compiler": "inductor"})), expected)


def writes_to_wrapper(m, x, wrapper, inside):
    before = F.linear(x, inside)
    wrapper.mul_(2)
    return before + F.linear(x, inside) + F.linear(x, wrapper)


def writes_from_wrapper(m, x, wrapper, inside):
    hidden = F.linear(x, m.w)
    before = F.linear(hidden, m.w)
    hidden.add_(wrapper.sum(0))
    return before + F.linear(hidden, m.w)


def writes_inside_wrapper(m, x, wrapper, inside):
    hidden = F.linear(m.w, m.w)
    made = Scaled(hidden).t()
    before = F.linear(x, made)
    hidden += 1
    return F.linear(before, m.w) + F.linear(x, made)


@pytest.mark.parametrize(
    ("function", "compiler"),
    [
        *((each, "eager") for each in (writes_to_wrapper, writes_from_wrapper, writes_inside_wrapper)),
        *(swept(each, "inductor") for each in (writes_from_wrapper, writes_inside_wrapper)),
    ],
)
def test_no_read_moves_across_a_write(function, compiler):
    model, ours = Block(function, w=(32, 32)), torch.randn(32, 32)
    theirs = ours.clone()
    with torch.no_grad():
        expected = model(X, Scaled(theirs), theirs)
        output = fxfuse.optimize(model, **FAST | {"compiler": compiler})(X, Scaled(ours), ours)
    assert_same((output, ours), (expected, theirs))
    assert fused(fxfuse.report(model))


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    ("convert", "checkpointed"),
    [
        (with_weight(Scaled, trains=True), True),
        swept(with_weight(Scaled, trains=True), False),
        swept(with_weight(ScaledWithOwnLinear), False),
        swept(with_weight(lambda weight: weight.as_subclass(Doubling), trains=True), False),
    ],
)
def test_gradients_pass_through(convert, checkpointed, compiler):
    def gradients(optimises):
        layers = stack(*[convert] * (1 if compiler == "eager" else 4))
        model = Block(lambda m, x: checkpoint(m.layers, x, use_reentrant=False) if checkpointed else m.layers(x))
        model.layers, x = layers, X.clone().requires_grad_()
        (fxfuse.optimize(model, **FAST | {"compiler": compiler}) if optimises else model)(x).square().sum().backward()
        named = {"x": x, **dict(model.named_parameters())}
        # The gradient of a key's bias is zero, but for rounding.
        return model, {name: plain(p.grad) for name, p in named.items() if p.grad is not None and "k.bias" not in name}

    (model, ours), (_, theirs) = gradients(True), gradients(False)
    assert_same(ours, theirs)
    assert "layers.0.k" in fused(fxfuse.report(model))


def test_a_wrapper_of_a_written_cache_is_noticed_in_a_later_call():
    def function(m, x, cache, wrapper):
        before = F.linear(x, wrapper)
        cache.index_copy_(0, torch.arange(5), F.linear(x[0], m.w))
        return before + F.linear(x, wrapper)

    model, ours = Block(function, w=(32, 32)), torch.randn(32, 32)
    untouched, theirs = copy.deepcopy((model, ours))
    run(model, X, torch.randn(32, 32), Scaled(ours))
    with torch.no_grad(), pytest.warns(fxfuse.UnfusedWarning, match="share memory"):
        assert_same(model(X, ours, Scaled(ours.detach())), untouched(X, theirs, Scaled(theirs)))


def test_explain_names_the_call():
    assert_all_but_q(fxfuse.explain(stack(scaled), (X,)))


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("convert", [with_weight(ScaledWithOwnLinear), swept(doubling)])
def test_the_backend_fuses_around_it(convert, compiler):
    model = stack(convert)
    compiled = torch.compile(model, backend=backend_with(**STRICT | {"compiler": compiler}))
    ran = observe(compiled, X)
    assert_same(ran.output, observe(model, X).output)
    assert (ran.kernels["attention"], ran.kernels["matmul"]) == (1, 2)


@pytest.mark.parametrize("trace", [torch.fx.symbolic_trace, swept(lambda m: torch.export.export(m, (X,)).module())])
def test_rewrite_fuses_around_it(trace):
    model = stack(scaled)
    rewritten = fxfuse.rewrite(trace(model), (X,), **STRICT)
    ran = observe(rewritten, X)
    assert_same(ran.output, observe(model, X).output)
    assert (ran.kernels["attention"], ran.kernels["matmul"]) == (1, 2)

    with_weight(lambda weight: Scaled(weight, 3.0))(rewritten.get_submodule("0.k"))
    model[0].k.weight = rewritten.get_submodule("0.k").weight
    with pytest.warns(fxfuse.UnfusedWarning, match="differ from those"):
        assert_same(observe(rewritten, X).output, observe(model, X).output)


@pytest.mark.sweep
def test_a_rewritten_graph_can_be_compiled_and_pickled():
    model = stack(scaled)
    rewritten = fxfuse.rewrite(torch.fx.symbolic_trace(model), (X,), **FAST)
    for other in (torch.compile(rewritten, backend="aot_eager", fullgraph=True), pickle.loads(pickle.dumps(rewritten))):
        assert_same(observe(other, X).output, observe(model, X).output)


@pytest.mark.parametrize(
    ("convert", "reason"), [(doubling, "__torch_function__"), (with_weight(Hiding), "no __tensor")]
)
def test_rewrite_declines_a_subclass_that_it_cannot_trace(convert, reason):
    traced = torch.fx.symbolic_trace(stack(convert))
    with pytest.warns(fxfuse.UnfusedWarning, match=reason):
        assert fxfuse.rewrite(traced, (X,), **FAST) is traced


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_wrapper_that_hides_its_tensors_runs_between_graphs(compiler):
    model = Block(lambda m, x: F.linear(m.hidden(F.linear(x, m.w).tanh()), m.w), w=(32, 32))
    model.hidden = with_weight(Hiding)(torch.nn.Linear(32, 32))
    report = run(model, X, compiler=compiler)
    assert {remark.reason for remark in report.remarks if remark.kind == "fused"} == {"linear + activation", "linear"}
    assert [remark.module for remark in report.remarks if remark.kind != "fused"] == ["hidden"]


@pytest.mark.sweep
@pytest.mark.parametrize("convert", [scaled, doubling])
def test_freeing_the_weights_leaves_a_subclass_alone(convert):
    kept, freed = stack(None, convert, None), stack(None, convert, None)
    kind = type(freed[1].q.weight)
    with torch.no_grad():
        expected = fxfuse.optimize(kept, **FAST, precision="int8")(X)
        fxfuse.optimize(freed, **FAST, precision="int8", keep_weights=False)
        assert_same([freed(X), freed(X)], [expected] * 2)
    assert type(freed[1].q.weight) is kind
