"""The kernels of a mixture: each form in the interpreter, and compiled at the sizes of real models."""

import functools
import math
import random
from dataclasses import replace

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from fxfuse.codegen.experts.spec import ExpertsSpec, GradientSpec, OrderSpec, unchanged
from fxfuse.codegen.kernel import bind, fused, reference
from fxfuse.codegen.router.spec import Result, RouterSpec, Step, step_result
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.codegen.tiles import Tile
from fxfuse.frontend.analysis import analyse
from fxfuse.ir.expr import number, where
from fxfuse.ir.limits import FP8
from fxfuse.options import Options
from fxfuse.runtime.offline import TARGETS, OfflineGpu, compile_launch
from testbed import models
from tests.codegen import specs
from tests.codegen.real_kernels import Kernel, in_training
from tests.codegen.specs import V0, V1
from tests.codegen.test_skeletons import BF16, EVERY_TILE, F16, F32, check, randn
from tests.support import swept
from tests.watched import Watched

pytestmark = pytest.mark.oldest
EXPERTS, CHOICES, OUT, IN = 5, 3, 22, 43


def ids_of(tokens):
    """They are uneven, one expert has none, and some select no expert."""
    return torch.tensor([0, 0, 0, 0, 1, 2, 4, 4, EXPERTS, -1])[torch.randint(10, (tokens, CHOICES))]


def up(dtype, tokens):
    norm = specs.add_and_layer_norm(dtype)
    spec = ExpertsSpec(
        dtype, specs.gated(dtype).epilogue, True, stacks=2, prologue=replace(norm, outputs=norm.outputs[:1])
    )
    x, *others = (randn(*shape, dtype=dtype) for shape in ((tokens, IN), (tokens, IN), (IN,), (IN,)))
    return spec, [x, ids_of(tokens), *(randn(EXPERTS, 2 * OUT, IN, dtype=dtype) / 4).chunk(2, 1), *others]


def interleaved(dtype, tokens):
    spec = ExpertsSpec(dtype, specs.gated(dtype).epilogue, True, interleaved=True, biased=True)
    x, weight, bias = (randn(*shape, dtype=dtype) for shape in ((tokens, IN), (EXPERTS, IN, OUT), (EXPERTS, OUT)))
    return spec, [x, ids_of(tokens), weight.mT, bias]


def down(dtype, tokens, stored=None):
    adding = RowSpec((Operand(dtype),) * 2, (Output(V0 + V1, dtype),))
    spec = ExpertsSpec(dtype, adding, sums="weighted", biased=True, scaled=stored is not None)
    shapes = (tokens * CHOICES, IN), (EXPERTS, OUT, IN), (EXPERTS, OUT), (tokens, OUT)
    x, weight, bias, residual = (randn(*shape, dtype=dtype) for shape in shapes)
    weights = [(weight * 30).to(stored), bias, torch.rand(EXPERTS, OUT) / 30] if stored else [weight, bias]
    return spec, [x, ids_of(tokens), *weights, torch.rand(tokens, CHOICES), residual]


def plain_sum(dtype, tokens):
    x, weight = randn(tokens * CHOICES, IN, dtype=dtype), randn(EXPERTS, IN, OUT, dtype=dtype)
    return ExpertsSpec(dtype, unchanged(dtype), sums="plain"), [x, ids_of(tokens).int(), weight.mT]


FORMS = {"gathered": (2, Tile(1, 8, 16)), "unsorted": (13, Tile(16, 16, 32)), "sorted": (90, Tile(64, 16, 32))}
MAKERS = [up, interleaved, down, plain_sum]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (up, F32),
        (interleaved, BF16),
        (functools.partial(down, stored=torch.int8), BF16),
        *(swept(make, dtype) for make in (*MAKERS, functools.partial(down, stored=FP8[0])) for dtype in (F32, F16)),
    ],
)
def test_each_form_matches_and_repeats_in_any_order_of_its_programs(monkeypatch, form, make, dtype):
    tokens, tile = FORMS[form]
    spec, tensors = make(dtype, tokens)
    first, stock = check(spec, tensors, [tile]), InterpreterBuilder.set_grid_idx
    shuffled = functools.cache(lambda count: random.Random(0).sample(range(count), count))
    monkeypatch.setattr(
        InterpreterBuilder, "set_grid_idx", lambda self, x, y, z: stock(self, shuffled(self.grid_dim[0])[x], y, z)
    )
    torch.testing.assert_close(fused(tile).run(Watched(), bind(spec, tensors)), first, rtol=0, atol=0)


@pytest.mark.sweep
@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("tokens", [1, 5, 85, 86, 250])
def test_every_candidate(make, tokens):
    check(*make(BF16, tokens), EVERY_TILE)


@pytest.mark.parametrize("tokens", [1, 200])
def test_the_sort_is_stable(tokens):
    spec, ids = OrderSpec(EXPERTS), ids_of(tokens)
    pairs, ends = fused(Tile(1, 256)).run(Watched(), bind(spec, [ids]))
    assert [pairs.tolist(), ends.tolist()] == [each.tolist() for each in reference(spec, [ids])]


@pytest.mark.parametrize(("dtype", "repeats"), [(F32, True), (BF16, False)])
def test_the_gradient_of_the_weights(dtype, repeats):
    given, x = randn(20 * CHOICES, OUT, dtype=dtype), randn(20 if repeats else 20 * CHOICES, IN, dtype=dtype)
    (gradient,) = check(GradientSpec(dtype, EXPERTS, repeats), [given, x, ids_of(20)], [Tile(16, 32, 16)])
    assert gradient.flatten(1).any(1).tolist() == [True, True, True, False, True]


def test_a_router_takes_nan_first_and_the_first_of_equal_scores():
    spec = RouterSpec((Operand(F32),), (Step("top", (V0,), (5, 4)),), (Result(step_result(0), torch.int64, 4),), 5)
    scores = [[1, 2, 2, math.nan, math.inf], [-math.inf] * 5, [-0.0, 0.0, -1e-30, -0.0, 1e-40], [-3, -1, -2, -5, -4]]
    (ids,) = fused(Tile(1, 32)).run(Watched(), bind(spec, [torch.tensor(scores)]))
    assert ids.tolist() == [[3, 4, 1, 2], [0, 1, 2, 3], [4, 0, 1, 3], [1, 2, 0, 4]]


def test_a_router_with_groups_that_are_no_power_of_two():
    steps = (
        Step("group_scores", (V0,), (15, 5, 2, 4)),
        Step("top", (step_result(0),), (3, 2)),
        Step("put", (number(0.0), step_result(1), number(1.0)), (3, 2)),
        Step("repeated", (step_result(2),), (3, 5)),
    )
    spec = RouterSpec((Operand(F32),), steps, (Result(where(step_result(3), V0, 0.0), F32, 15),), 15)
    (kept,) = check(spec, [randn(9, 15, dtype=F32)], [Tile(4, 16)])
    assert (kept != 0).sum(1).tolist() == [10] * 9


@functools.cache
def real_kernels(name, tokens, dtype=BF16, precision=None):
    with torch.device("meta"):
        model = models.build(name, tiny=False, layers=1).to(dtype)
    inputs = {"input_ids": torch.zeros((tokens, 1) if tokens <= 64 else (1, tokens), dtype=torch.int64, device="meta")}
    found = analyse(model, (), inputs, Options(kernels="triton", precision=precision, strict=True), dynamic=False)
    return [Kernel(use.op.spec, use.tensors) for use in found.uses if use.op.spec.skeleton in ("experts", "router")]


def assert_fit(kernels, target, *, every=False):
    launches = [each for k in kernels for each in OfflineGpu(target).launches(k.spec, k.tensors, every=every)]
    compiled = [compile_launch(call, tile, target) for call, tile in launches]
    seen = [(each.name, str(each.tile), each.registers, each.spill_bytes, each.shared_bytes) for each in compiled]
    assert all(each.shared_bytes <= TARGETS[target].shared_bytes for each in compiled), seen
    assert every or not any(each.spill_bytes for each in compiled), seen
    return launches


@pytest.mark.parametrize(
    ("name", "tokens", "dtype", "precision", "target"),
    [
        ("qwen3_moe", 1, BF16, None, "sm_90"),
        *(swept(name, tokens, BF16, None, "sm_90") for name in models.MIXTURES for tokens in (1, 16, 512, 4096)),
        *(swept("qwen3_moe", tokens, BF16, p, "sm_90") for tokens in (1, 16, 4096) for p in ("int8", "fp8")),
        *(swept("qwen3_moe", tokens, F32, None, "sm_90") for tokens in (1, 16, 4096)),
        *(swept("qwen3_moe", tokens, BF16, None, target) for tokens in (16, 4096) for target in TARGETS),
    ],
)
def test_the_defaults_of_a_real_model_fit_without_spills(name, tokens, dtype, precision, target):
    launches = assert_fit(real_kernels(name, tokens, dtype, precision), target)
    assert len(launches) == (3 if tokens <= 16 else 6)


@pytest.mark.sweep
@pytest.mark.parametrize("tokens", [1, 16, 512, 4096])
def test_every_candidate_compiles(tokens):
    assert len(assert_fit(real_kernels("qwen3_moe", tokens), "sm_90", every=True)) > 6


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["sm_86", "sm_90"])
def test_the_kernels_for_training_fit(target):
    kernels = in_training([each for each in real_kernels("qwen3_moe", 4096) if each.spec.skeleton == "experts"])
    assert [call.spec.skeleton for call, _ in assert_fit(kernels, target)].count("gradient") == 3
