import copy
import gc
import inspect
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import fxfuse
from fxfuse.passes import pipeline
from fxfuse.runtime.schedules import launches
from testbed.models import build, padded_batch, randomise
from tests.support import STRICT, assert_same, check, observe


def mlp():
    return randomise(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))).eval()


@pytest.mark.oldest
def test_optimize_is_in_place_and_restore_is_exact():
    model = build("gpt2", layers=1)
    inputs, kind, attributes = padded_batch(model), type(model), set(vars(model))
    before, signature, keys = observe(model, **inputs), inspect.signature(model.forward), list(model.state_dict())

    assert not fxfuse.is_optimized(model)
    assert fxfuse.optimize(model, **STRICT) is model
    assert fxfuse.is_optimized(model)
    assert (type(model), inspect.signature(model.forward), list(model.state_dict())) == (kind, signature, keys)
    assert fxfuse.report(model) == fxfuse.Report([], graphs=0)
    assert observe(model, **inputs).kernels

    assert fxfuse.restore(fxfuse.restore(model)) is model
    after = observe(model, **inputs)
    assert not fxfuse.is_optimized(model)
    assert set(vars(model)) == attributes
    assert torch.equal(after.output.logits, before.output.logits)
    assert not after.kernels


def test_new_options_replace_the_old_and_an_instances_own_forward_comes_back():
    model, x = mlp(), torch.randn(3, 8)
    own = model.forward = lambda x: nn.Sequential.forward(model, x) * 2
    assert check(model, x).heavy == {}
    ran = check(model, x, options={"disable": "norm"})
    assert (ran.kernels, ran.heavy) == ({"matmul": 2}, {"layer_norm": 1})
    assert fxfuse.restore(model).forward is own


@pytest.mark.parametrize(
    ("rule", "kernels"),
    [
        ("norm", {"matmul": 5, "heads": 1, "attention": 1}),
        ("projection", {"row": 3, "matmul": 2, "heads": 1, "attention": 1}),
        ("attention", {"row": 3, "matmul": 5}),
        ("mlp", {"row": 3, "matmul": 3, "heads": 1, "attention": 1}),
        ("rotary", {"row": 3, "matmul": 5, "attention": 1}),
    ],
)
def test_a_disabled_rule_stays_with_torch(rule, kernels):
    model = build("llama", layers=1, attention="eager")
    ran = check(model, options={"disable": [rule]}, **padded_batch(model))
    assert ran.kernels == kernels
    assert {remark.kind for remark in ran.remarks if remark.rule == rule} == {"declined"}


@pytest.mark.parametrize(
    ("options", "error", "names"),
    [
        ({"kernel": "triton"}, TypeError, "'kernels', 'compiler', 'cuda_graphs', 'tune', 'precision', 'exclude'"),
        ({"kernels": "cuda"}, ValueError, "'auto', 'triton', 'torch'"),
        ({"compiler": None}, ValueError, "'inductor', 'eager'"),
        ({"strict": 1}, ValueError, "False, True"),
        ({"disable": ["norms"]}, ValueError, "'norm', 'projection'"),
        ({"disable": 3}, ValueError, "'norm', 'projection'"),
    ],
)
def test_a_bad_option_names_the_valid_ones_and_changes_nothing(options, error, names):
    model = mlp()
    with pytest.raises(error, match=names):
        fxfuse.optimize(model, **options)
    assert not fxfuse.is_optimized(model)


@pytest.mark.parametrize("function", ["optimize", "restore", "is_optimized", "report", "explain"])
@pytest.mark.parametrize("thing", ["gpt2", nn.Linear, torch.relu])
def test_something_that_is_not_a_module(function, thing):
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        getattr(fxfuse, function)(thing)


def test_a_compiled_wrapper_and_a_report_of_nothing_are_refused():
    with pytest.raises(TypeError, match=r"before torch\.compile"):
        fxfuse.optimize(torch.compile(mlp()))
    with pytest.raises(ValueError, match="not optimised"):
        fxfuse.report(mlp())


def test_the_users_own_error_names_its_cause_and_the_model_still_works():
    model = fxfuse.optimize(mlp(), **STRICT)
    with pytest.raises(RuntimeError, match="normalized_shape"), torch.no_grad():
        model(torch.randn(3, 5))
    assert observe(model, torch.randn(3, 8)).kernels == {"matmul": 2}
    assert {remark.kind for remark in fxfuse.report(model).remarks} == {"fused"}


def break_function(monkeypatch, name, when=lambda *args: True):
    function = getattr(pipeline, name)

    def broken(*args, **kwargs):
        if when(*args):
            raise KeyError("planted")
        return function(*args, **kwargs)

    monkeypatch.setattr(pipeline, name, broken)


@pytest.mark.parametrize(
    ("name", "when", "kernels", "rules"),
    [
        ("op_for", lambda spec, policy: spec.skeleton == "matmul", {}, ["norm", "mlp", "mlp"]),
        ("canonicalise", lambda *_: True, {}, ["graph"]),
    ],
)
def test_an_internal_failure_warns_once_and_leaves_that_part(monkeypatch, name, when, kernels, rules):
    break_function(monkeypatch, name, when)
    with pytest.warns(fxfuse.UnfusedWarning, match="planted") as warned:
        ran = check(mlp(), torch.randn(3, 8), options={"strict": False})
    assert len([warning for warning in warned if warning.category is fxfuse.UnfusedWarning]) == 1
    assert ran.kernels == kernels
    assert [remark.rule for remark in ran.remarks if remark.kind == "failed"] == rules
    with pytest.raises(Exception, match="planted"):
        check(mlp(), torch.randn(3, 8))


@pytest.mark.oldest
def test_a_crash_in_dynamo_is_a_failure_but_the_users_own_error_is_not(monkeypatch):
    def crash(*args, **kwargs):
        raise KeyError("planted")

    model = fxfuse.optimize(mlp(), **STRICT | {"strict": False})
    with pytest.raises(RuntimeError, match="normalized_shape") as raised, torch.no_grad():
        model(torch.randn(3, 5))
    assert (type(raised.value), fxfuse.report(model).remarks) == (RuntimeError, [])
    assert observe(model, torch.randn(3, 8)).kernels == {"matmul": 2}

    monkeypatch.setattr(torch._dynamo.output_graph.OutputGraph, "compile_subgraph", crash)
    with pytest.warns(fxfuse.UnfusedWarning, match="planted"):
        ran = check(mlp(), torch.randn(3, 8), options={"strict": False})
    assert not ran.kernels
    assert "Dynamo could not trace" in ran.reasons("failed")


def test_a_frozen_model_fuses_without_no_grad_and_under_inference_mode():
    model, x = mlp().requires_grad_(False), torch.randn(3, 8)
    expected = model(x)
    fxfuse.optimize(model, **STRICT)
    with launches() as launched:
        assert_same(model(x), expected)
        with torch.inference_mode():
            assert_same(model(x.clone()), expected)
    assert len(launched) == 4


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[1].weight.data.mul_(2),
        lambda model: setattr(model[1], "bias", nn.Parameter(torch.ones(16))),
        lambda model: model.__setitem__(2, nn.SiLU()),
        lambda model: model[1].register_forward_hook(lambda module, args, out: out * 3),
        lambda model: setattr(model[0], "eps", 0.5),
    ],
)
def test_the_next_call_sees_a_change(change):
    model, x = mlp(), torch.randn(3, 8)
    untouched = copy.deepcopy(model)
    check(model, x)
    change(model), change(untouched)
    ran = observe(model, x)
    assert_same(ran.output, observe(untouched, x).output)
    assert ran.kernels == {"matmul": 2}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_optimised_and_independent(clone):
    model, x = mlp(), torch.randn(3, 8)
    expected = check(model, x).output
    twin = clone(model)
    model[1].weight.data.zero_()
    ran = observe(twin, x)
    assert_same(ran.output, expected)
    assert ran.kernels == {"matmul": 2}


def test_a_deleted_model_is_freed():
    model = fxfuse.optimize(mlp(), **STRICT)
    with torch.no_grad():
        model(torch.randn(3, 8))
    weight = weakref.ref(model[1].weight)
    del model
    gc.collect(), gc.collect()
    assert weight() is None


def test_torch_compile_around_an_optimised_model():
    model, x = mlp(), torch.randn(3, 8)
    expected = check(model, x).output
    ran = observe(torch.compile(model, backend="eager"), x)
    assert_same(ran.output, expected)
    assert ran.kernels == {"matmul": 2}


def test_many_models_do_not_share_a_recompile_limit():
    for _ in range(10):
        assert check(nn.Linear(4, 4), torch.randn(3, 4)).kernels == {"matmul": 1}


class Breaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(), mlp()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = self.first(x)
        return self.second(x if x.sum() > 0 else -x)


def test_a_graph_break_costs_no_fusion_on_either_side():
    ran = check(Breaks(), torch.randn(3, 8))
    assert ran.kernels == {"matmul": 4}
    assert [remark.module for remark in ran.remarks] == [
        f"{side}.{i}" for side in ("first", "second") for i in (0, 1, 3)
    ]


@pytest.mark.oldest
def test_explain_says_what_optimize_does_and_runs_nothing():
    model = build("gpt2", layers=1)
    inputs = padded_batch(model)
    explained = observe(fxfuse.explain, model, kwargs=inputs, **STRICT)
    assert not explained.kernels
    assert not fxfuse.is_optimized(model)
    assert explained.output.remarks == check(model, **inputs).remarks
    first = explained.output.remarks[0]
    assert (first.kind, first.rule, first.module) == ("fused", "norm", "transformer.h.0.ln_1")
    assert "modeling_gpt2.py:" in first.source


def test_explain_goes_past_a_graph_break_and_leaves_the_model_alone():
    model = Breaks()
    report = fxfuse.explain(model, torch.randn(3, 8), strict=True)
    assert (report.graphs, len(report.remarks), model.calls) == (2, 6, 0)


def test_a_report_folds_layers_and_keeps_names_as_text():
    names = ["layers.0.[bold]\x1b", "layers.1.[bold]\x1b"]
    report = fxfuse.Report([fxfuse.Remark("fused", "norm", name, "", "LayerNorm") for name in names], 1)
    assert str(report).splitlines()[1].split() == ["fused", "norm", r"layers.*.[bold]\x1b", "2", "LayerNorm"]


def test_without_triton_it_inspects_and_runs_the_references():
    script = """
import sys
sys.modules["triton"] = None
import pytest, torch, fxfuse
model, x = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 8)), torch.randn(3, 8)
assert len(fxfuse.explain(model, (x,), kernels="triton", strict=True).remarks) == 2
with pytest.raises(ImportError, match="kernels='torch'"):
    fxfuse.optimize(model, kernels="triton")
with torch.no_grad():
    torch.testing.assert_close(model(x), fxfuse.optimize(model, kernels="torch", compiler="eager", strict=True)(x))
assert len(fxfuse.report(model).remarks) == 2
"""
    subprocess.run([sys.executable, "-c", script], check=True)
