"""FP8 training, against the same arithmetic written out by hand."""

import collections
import copy
import io
import math
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fxfuse
from fxfuse import FP8Recipe
from fxfuse.runtime.accuracy import relative_error
from tests.precision.support import E4M3, E5M2, Stack, factor_dtypes, rounded, with_linear
from tests.support import STRICT, Block, assert_same, observe


def by_hand(recipe):
    histories = collections.defaultdict(list)

    def cast(tensor, key, dtype=E4M3):
        past = histories[key][-recipe.amax_history_len :] if recipe.scaling == "delayed" else []
        histories[key].append(amax := tensor.abs().max())
        known = amax if not past else max(past) if recipe.amax_compute_algo == "max" else past[-1]
        return rounded(tensor, dtype, known, recipe.margin)

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, key):
            ctx.x, ctx.weight, ctx.key = cast(x, (key, 0)), cast(weight, (key, 1)), key
            return ctx.x @ ctx.weight.T

        @staticmethod
        def backward(ctx, grad):
            grad = cast(grad, (ctx.key, 2), E5M2 if recipe.format == "HYBRID" else E4M3)
            return grad @ ctx.weight, grad.T @ ctx.x, None

    return lambda module, x: Linear.apply(x, module.weight, id(module)) + module.bias


def gradients(model, x, gain=1.0):
    model.zero_grad()
    (model(x).square().sum() * gain).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


RECIPES = [
    pytest.param(FP8Recipe(amax_history_len=2), "eager", marks=pytest.mark.oldest),
    (FP8Recipe(amax_compute_algo="most_recent", margin=2), "eager"),
    (FP8Recipe("current", "E4M3"), "eager"),
    pytest.param(FP8Recipe(), "inductor", marks=pytest.mark.sweep),
]


@pytest.mark.parametrize(("recipe", "compiler"), RECIPES)
def test_each_step_follows_the_recipe(recipe, compiler, watched):
    model = Stack()
    twin = with_linear(model, by_hand(recipe))
    fxfuse.optimize(model, precision=recipe, **STRICT | {"compiler": compiler})
    for rows, size in ((7, 1.0), (19, 30.0), (7, 0.1), (7, 0.1), (7, 0.1)):  # the second step saturates
        x = torch.randn(rows, 32) * size
        watched.launched.clear()
        # A last digit may tip a rounding. Any other recipe would be off by percents.
        assert max(map(relative_error, gradients(model, x).values(), gradients(twin, x).values())) < 1e-3
    held = E5M2 if recipe.format == "HYBRID" else E4M3
    expected = collections.Counter([(torch.float32, torch.float32)] * 5 + [(E4M3, E4M3)] * 2 + [(held, E4M3)] * 6)
    assert collections.Counter(factor_dtypes(watched)) == expected
    assert fxfuse.report(model).graphs == 1


def test_a_checkpoint_recomputes_with_the_same_scales():
    plain = Stack()
    model = Block(lambda m, x: checkpoint(m.inner, x, use_reentrant=False))
    model.inner = copy.deepcopy(plain)
    for each in (model, plain):
        fxfuse.optimize(each, precision=FP8Recipe(), **STRICT)
    for x in (torch.randn(4, 32), 5 * torch.randn(4, 32)):
        assert all(map(torch.equal, gradients(model, x).values(), gradients(plain, x).values()))


@pytest.mark.parametrize("in_eval", [False, True])
def test_evaluation_runs_in_fp8_only_when_asked_and_records_nothing(in_eval):
    model, x = Stack().eval(), torch.randn(4, 32)
    expected = (with_linear(model, by_hand(FP8Recipe())) if in_eval else model)(x).detach()
    assert_same(observe(fxfuse.optimize(model, precision=FP8Recipe(in_eval=in_eval), **STRICT), x).output, expected)
    assert not any(history.any() for history in fxfuse.scaling_state(model)["amax_history"].values())


def test_an_overflowed_step_shows_and_leaves_the_scales_alone():
    model, x = fxfuse.optimize(Stack(), precision=FP8Recipe(), **STRICT), torch.randn(4, 32)
    gradients(model, x)
    before = gradients(model, x)
    assert not gradients(model, x, gain=math.inf)["up.weight"].isfinite().any()
    assert not any(gradient.any() for gradient in gradients(model, x, gain=0.0).values())
    assert max(relative_error(gradient, before[name]) for name, gradient in gradients(model, x).items()) < 0.05


def test_a_weight_that_outgrew_its_history_is_neither_clipped_nor_flushed():
    model = Block(lambda m, x: (x @ m.a, x @ m.b, x @ m.c), a=(16, 16), b=(16, 16), c=(16, 16))
    x, weight = torch.randn(4, 16), model.b.detach().clone()
    fxfuse.optimize(model, precision=FP8Recipe(in_eval=True), **STRICT)
    sum(model(x)).sum().backward()
    for factor in (10, 1e-6):
        model.b.data.copy_(weight * factor)
        assert 0.01 < relative_error(observe(model, x).output[1] / factor, x @ weight) < 0.1


def test_a_saved_state_continues_identically():
    model, inputs = fxfuse.optimize(Stack(), precision=FP8Recipe(), **STRICT), torch.randn(2, 4, 32)
    gradients(model, 9 * inputs[0])
    torch.save(fxfuse.scaling_state(model), file := io.BytesIO())
    resumed, fresh = copy.deepcopy(model), copy.deepcopy(model)
    fxfuse.load_scaling_state(resumed, torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    unbroken, *others = (gradients(each, inputs[1])["up.weight"] for each in (model, resumed, fresh))
    assert [torch.equal(unbroken, other) for other in others] == [True, False]


def state(name="up.weight", history=None, version=1):
    return {"version": version, "amax_history": {name: torch.ones(3, 4) if history is None else history}}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([], "expected what fxfuse.scaling_state returned"),
        (state(version=2), "version 2, and this release reads 1"),
        (state("side.weight"), "no parameter 'side.weight'"),
        (state() | {"matrices": 3}, "not a mapping from names to shapes"),
        (state(history=torch.ones(3, 9)), "amax_history_len is 4"),
        (state(history=torch.full((3, 4), math.nan)), "not finite"),
    ],
)
def test_version_1_loads_and_a_bad_state_changes_nothing(bad, cause):
    model = fxfuse.optimize(Stack(), precision=FP8Recipe(amax_history_len=4))
    fxfuse.load_scaling_state(model, state())
    with pytest.raises(ValueError, match=cause):
        fxfuse.load_scaling_state(model, bad)
    assert_same(fxfuse.scaling_state(model), state())


def layered(depth, width=16, called=None, **options):
    model = Block(lambda m, x: m.layers[:called](x))
    model.layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(depth)))
    return fxfuse.optimize(model, precision=FP8Recipe(amax_history_len=4), **STRICT | {"kernels": "torch"}, **options)


def without_matrices(*layers):
    return {"version": 1, "amax_history": {f"layers.{n}.weight": torch.full((3, 4), 50.0) for n in layers}}


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("depth", "width", "steps", "cause"),
    [
        (3, 16, 1, "'layers.3.weight' is absent in that one"),
        (3, 16, 0, "'layers.3.weight' is absent in that one"),
        (5, 16, 0, "'layers.4.weight' is .16, 16. in that one and absent here"),
        (4, 32, 0, "'layers.0.weight' is .32, 32. in that one and .16, 16. here"),
    ],
)
def test_the_state_of_a_model_of_another_size_is_refused(depth, width, steps, cause):
    other, model = layered(depth, width), layered(4)
    for _ in range(steps):
        gradients(other, torch.randn(4, width))
    with pytest.raises(ValueError, match=f"of another model: {cause}"):
        fxfuse.load_scaling_state(model, fxfuse.scaling_state(other))
    assert fxfuse.scaling_state(model)["amax_history"] == {}


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("options", "saved", "running"),
    [({}, [], [1, 2, 3]), ({"exclude": ["layers.2", "layers.3"]}, [1], [1]), ({"called": 3}, [1], [1])],
    ids=["before any step", "excluded", "never called"],
)
def test_a_state_of_the_same_model_loads_with_or_without_matrices(options, saved, running):
    model = layered(5, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*scaling state")
        fxfuse.load_scaling_state(model, without_matrices(*saved))
        gradients(model, torch.randn(4, 16))
        fxfuse.load_scaling_state(resumed := layered(5, **options), after := fxfuse.scaling_state(model))
    assert "layers.4.weight" in after["matrices"]
    histories = fxfuse.scaling_state(resumed)["amax_history"]
    older = {name: history[0, 1].item() for name, history in histories.items()}
    assert older == {f"layers.{n}.weight": 50.0 * (n in saved) for n in running}


@pytest.mark.oldest
def test_a_smaller_models_state_without_matrices_warns_at_the_first_step():
    fxfuse.load_scaling_state(model := layered(4), without_matrices(1))
    with pytest.warns(UserWarning, match="no history for 'layers.2.weight'.*fewer layers"):
        gradients(model, torch.randn(4, 16))


@pytest.mark.parametrize(
    "bad",
    [
        {"scaling": "lazy"},
        {"format": "E5M2"},
        {"margin": -1},
        {"margin": 0.5},
        {"amax_history_len": 0},
        {"amax_compute_algo": max},
        {"in_eval": "yes"},
    ],
)
def test_an_invalid_recipe_is_refused(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))}=.* is not valid"):
        FP8Recipe(**bad)


def test_a_model_without_a_recipe_has_no_scaling_state():
    with pytest.raises(ValueError, match="FP8Recipe"):
        fxfuse.scaling_state(fxfuse.optimize(Stack(), precision="fp8"))
