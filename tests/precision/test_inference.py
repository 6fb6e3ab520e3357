"""`precision="int8"` and `"fp8"`."""

import math

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.runtime.accuracy import relative_error
from testbed.models import build, padded_batch
from tests.precision.support import BY_HAND, E4M3, Stack, factor_dtypes, kept, lowered, rounded, with_linear
from tests.support import STRICT, Block, assert_same, observe

F32, I8 = torch.float32, torch.int8
PRECISIONS = pytest.mark.parametrize("precision", ["int8", "fp8"])


@pytest.mark.oldest
@PRECISIONS
def test_the_kernels_do_the_promised_rounding_for_any_number_of_rows(precision, watched):
    model = Stack()
    by_hand = with_linear(model, BY_HAND[precision])
    fxfuse.optimize(model, precision=precision, **STRICT)
    for rows in (0, 37, 1):
        x = torch.randn(rows, 32)
        watched.launched.clear()
        assert_same(observe(model, x).output, by_hand(x).detach())
    inner = (F32, I8) if precision == "int8" else (E4M3, E4M3)
    assert factor_dtypes(watched) == [(F32, F32), inner, inner, (F32, F32)]
    # The norm is int8's prologue, and shares the launch that rounds FP8's input.
    assert len(watched.launched) == (4 if precision == "int8" else 6)
    assert kept(fxfuse.report(model)) == {"first": "it is the first linear", "last": "it is the last linear"}


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("int8", {"compiler": "inductor"}),
        pytest.param("fp8", {"kernels": "auto", "compiler": "inductor"}, marks=pytest.mark.sweep),
        ("fp8", {"kernels": "torch"}),
    ],
)
def test_the_references_and_inductor_round_alike(precision, options):
    model, x = Stack(), torch.randn(5, 32)
    expected = with_linear(model, BY_HAND[precision])(x).detach()
    assert_same(observe(fxfuse.optimize(model, precision=precision, **STRICT | options), x).output, expected)


@pytest.mark.parametrize(
    ("name", "precision", "dtype"), [("gpt2", "int8", torch.float16), ("llama", "fp8", torch.bfloat16)]
)
def test_a_model_stays_close_and_restores_exactly(name, precision, dtype):
    model = build(name, layers=1).to(dtype)
    inputs = padded_batch(model)
    expected = observe(model, **inputs).output.logits
    ran = observe(fxfuse.optimize(model, precision=precision, **STRICT), **inputs)
    assert 3e-3 < relative_error(ran.output.logits, expected) < (0.03 if precision == "int8" else 0.15)
    assert (len(lowered(report := fxfuse.report(model))), len(kept(report))) == (3 if name == "gpt2" else 6, 2)
    assert torch.equal(observe(fxfuse.restore(model), **inputs).output.logits, expected)


def test_halves_of_an_input_major_weight_have_their_own_scales():
    def block(m, x, rounding=lambda w: w):
        gate, up = F.linear(x @ m.a, rounding(m.packed)).chunk(2, -1)
        return (F.silu(gate) * up) @ rounding(m.b.T).T @ m.c

    model, x = Block(block, a=(16, 16), packed=(32, 16), b=(16, 16), c=(16, 16)), torch.randn(16, 16)
    expected = block(model, x, lambda w: rounded(w, I8)).detach()
    assert_same(observe(fxfuse.optimize(model, precision="int8", **STRICT), x).output, expected)


def test_what_keeps_its_precision_says_why():
    model = torch.nn.Sequential(Stack(), Stack(hidden=40), Stack())
    report = fxfuse.explain(model, torch.randn(2, 32), precision="fp8", exclude=["2.gate", "0.*p", "down"])
    reasons = kept(report)
    assert lowered(report) == {"0.gate", "0.last", "1.first", "1.last", "2.first", "2.up"}
    assert reasons["1.up"] == "FP8 takes sizes that are multiples of 16, not 40 x 32"
    assert {reasons[path] for path in ("2.gate", "0.up", "1.down")} == {"exclude names it"}
    with pytest.warns(UserWarning, match="'dwon' names no module"):
        fxfuse.optimize(model, precision="int8", exclude="dwon")


def test_layers_between_graph_breaks_each_get_their_own_choice():
    def broken(m, x):
        for layer in m.layers:
            x = layer(x)
            torch._dynamo.graph_break()
        return x

    model = Block(broken)
    model.layers = torch.nn.ModuleList(Stack() for _ in range(3))
    observe(fxfuse.optimize(model, precision="int8", exclude="layers.1.up", **STRICT), torch.randn(2, 32))
    assert set(kept(fxfuse.report(model))) == {"layers.0.first", "layers.0.last", "layers.1.up", "layers.2.last"}


@PRECISIONS
def test_zeros_give_zeros_and_an_outlier_spoils_only_its_row(precision):
    model = Block(lambda m, x, y: (y @ m.a, F.linear(x, m.b), y @ m.c), a=(16, 16), b=(16, 16), c=(16, 16))
    model.b.data[3] = 0
    x = torch.randn(5, 16)
    x[0], x[1, 2], x[2, 5] = 0, 1e30, math.inf
    expected = F.linear(x, model.b)
    out = observe(fxfuse.optimize(model, precision=precision, **STRICT), x, torch.ones(16)).output[1]
    assert not out[0].any()
    assert not out[[1, 3, 4], 3].any()
    assert torch.equal(out.isfinite(), expected.isfinite())
    assert max(relative_error(out[row], expected[row]) for row in (1, 3, 4)) < 0.1


@PRECISIONS
def test_gradients_pass_through_frozen_quantised_weights(precision):
    model = Stack()
    for frozen in (model.gate, model.up):
        frozen.weight.requires_grad_(False)
    held = I8 if precision == "int8" else E4M3
    twin = with_linear(
        model, lambda m, x: F.linear(x, m.weight if m.weight.requires_grad else rounded(m.weight, held), m.bias)
    )
    fxfuse.optimize(model, precision=precision, **STRICT)
    for each in (model, twin):
        each(torch.linspace(-1, 1, 160).view(5, 32)).square().sum().backward()
    assert_same(*({name: p.grad for name, p in each.named_parameters()} for each in (model, twin)))
    assert kept(fxfuse.report(model))["down"].startswith("its weight needs a gradient")


def test_the_backend_and_rewrite_take_a_precision():
    model, x = Stack(), torch.randn(5, 32)
    expected = with_linear(model, BY_HAND["int8"])(x).detach()
    options = STRICT | {"precision": "int8"}
    assert_same(observe(torch.compile(model, backend="fxfuse", options=options), x).output, expected)
    rewritten = fxfuse.rewrite(torch.fx.symbolic_trace(model), [x], **options)
    assert_same(observe(rewritten, x).output, expected)
    with pytest.warns(fxfuse.UnfusedWarning, match="needs gradients"):
        assert torch.equal(rewritten(x), model(x))
    with pytest.raises(ValueError, match=r"only fxfuse\.optimize"):
        fxfuse.rewrite(torch.fx.symbolic_trace(model), [x], keep_weights=False, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "int3"}, "'int8', 'fp8', 'int4' or an FP8Recipe"),
        ({"precision": "int8", "exclude": [3]}, "globs of module paths"),
        ({"keep_weights": False}, "needs precision"),
        ({"keep_weights": False, "precision": fxfuse.FP8Recipe()}, "needs precision"),
    ],
)
def test_a_bad_option_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        fxfuse.optimize(model := Stack(), **options)
    assert not fxfuse.is_optimized(model)


@pytest.mark.parametrize("precision", ["fp8", fxfuse.FP8Recipe()], ids=["fp8", "recipe"])
def test_a_gpu_without_fp8_is_refused_at_once(precision, monkeypatch):
    class OnAmpere(torch.nn.Parameter):
        device = torch.device("cuda", 0)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    model = Stack()
    model.up.weight = OnAmpere(model.up.weight.data)
    with pytest.raises(RuntimeError, match=r"8\.9 \(sm_89\) or later, and cuda:0 has 8\.0"):
        fxfuse.optimize(model, precision=precision)
    assert not fxfuse.is_optimized(model)
