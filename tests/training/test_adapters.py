"""Low-rank adapters in both directions: what shares a launch, what is saved, and every gradient."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.runtime.accuracy import relative_error
from fxfuse.runtime.schedules import launches
from testbed.models import build, padded_batch
from testbed.training import step
from tests.adapted import Adapted, Layer
from tests.precision.support import rounded
from tests.support import STRICT, Block, assert_same, check, swept
from tests.training.support import check_step, leaves

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# For each of a `Layer`'s three groups: the downs and the matmul, and then two low-rank launches and the matmul.
FORWARD, BACKWARD = {"row": 1, "low_rank": 3, "matmul": 3}, {"low_rank": 6, "matmul": 3, "row": 4}
LAYERS = {
    "ranks that differ, several or none, with dropout": {
        "ranks": [(8,), (), (3, 40), (1,), (16,), (5,)],
        "dropout": 0.2,
    },
    "fp32 adapters": {},
    "bf16 adapters": {"own_dtype": BF16, "dropout": 0.2},
    "fp16": {"dtype": F16, "own_dtype": F16},
    "fp32 adapters on fp16": {"dtype": F16},
    "fp32": {"dtype": F32, "ranks": [(8,), (), (3, 40), (1,), (), (5,)], "dropout": 0.2},
    "rank 256": {"ranks": [(256,), (128,), (64,), (200,), (256,), (256,)]},
    "rank 1": {"ranks": [(1,)] * 6, "own_dtype": BF16},
}


def layer_and_input(rows=(3, 23), **settings):
    model = Layer(**settings)
    return model, *leaves((*rows, 40), dtype=model.norm.weight.dtype)


@pytest.mark.oldest
@pytest.mark.parametrize("name", [name if index == 0 else swept(name) for index, name in enumerate(LAYERS)])
def test_a_layer_on_an_h100s_tiles(name, watched):
    ran = check_step(*layer_and_input(**LAYERS[name]))
    assert (ran.forward, ran.backward, ran.heavy) == (FORWARD, BACKWARD, {})


@pytest.mark.sweep
@pytest.mark.parametrize("rows", [(), (1,), (2, 3), (0, 3), (2, 300)], ids=str)
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_any_number_of_rows(rows, dropout, watched):
    ran = check_step(*layer_and_input(rows, dtype=F32, dropout=dropout))
    assert (ran.forward, ran.backward) == (({}, {}) if 0 in rows else (FORWARD, BACKWARD))


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, BF16), (F32, BF16), (F32, F16)], ids=str)
def test_autocast(dtype, autocast):
    ran = check_step(*layer_and_input(dtype=dtype, dropout=0.1), autocast=autocast)
    assert (ran.forward, ran.backward["low_rank"], ran.backward["matmul"], ran.heavy) == (FORWARD, 6, 3, {})


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_biases(dtype):
    ran = check_step(*layer_and_input(dtype=dtype, bias=True, ranks=[(4, 8)] * 6))
    assert (ran.forward, ran.backward["low_rank"], ran.backward["matmul"], ran.heavy) == (FORWARD, 6, 3, {})


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"kernels": "torch"}, {"compiler": "inductor"}], ids=str)
def test_on_the_references_and_under_inductor(options):
    ran = check_step(*layer_and_input(ranks=[(8,), (), (3, 40), (1,), (16,), (5,)]), options=options)
    assert "adapter" in ran.reasons("fused")
    assert ran.backward == ({} if "kernels" in options else BACKWARD)


SHAPES = {"w": (24, 20), "down": (4, 20), "up": (24, 4), "scale": (1,)}


def adapted(m, x):
    return (F.linear(x, m.w) + F.linear(F.linear(x, m.down), m.up) * m.scale).tanh()


@pytest.mark.parametrize(
    ("trained", "low_rank", "matmul"),
    [
        ("down up", 2, 0),
        ("x w down up scale", 2, 2),
        *(swept(*case) for case in [("x", 1, 1), ("up", 1, 0), ("down", 2, 0), ("w", 0, 1), ("scale", 2, 0)]),
    ],
)
def test_what_is_frozen_costs_no_launch(trained, low_rank, matmul):
    model, (x,) = Block(adapted, **SHAPES), leaves((5, 20))
    for name in ("x", *SHAPES):
        getattr(model, name, x).requires_grad_(name in trained.split())
    ran = check_step(model, x)
    assert (ran.forward, ran.backward["low_rank"], ran.backward["matmul"]) == (
        {"low_rank": 1, "matmul": 1},
        low_rank,
        matmul,
    )


@pytest.mark.sweep
def test_input_major_weights_get_gradients_in_their_own_layout():
    model = Block(lambda m, x: x @ m.w + x @ m.down @ m.up / 3, w=(20, 24), down=(20, 4), up=(4, 24))
    assert check_step(model, *leaves((5, 20))).backward == {"low_rank": 2, "matmul": 2}
    given = torch.autograd.grad(model(torch.randn(5, 20)).sum(), [model.down, model.up])
    assert all(gradient.is_contiguous() for gradient in given)


@pytest.mark.sweep
def test_an_unused_sibling_gets_no_gradient():
    def function(m, x):
        return m.q(x), m.k(x).detach()

    model = Block(function)
    model.q, model.k = (Adapted(20, 24, (4,), F32, F32) for _ in range(2))
    assert check_step(model, *leaves((5, 20))).backward == {"low_rank": 2, "matmul": 1}
    assert model.k.ups[0].weight.grad is None


@pytest.mark.sweep
def test_no_copy_of_an_input_and_no_up_product_is_saved():
    model, x = layer_and_input(dropout=0.2)
    saved = {}
    fxfuse.optimize(model, **STRICT | {"kernels": "torch"})(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t):
        model(x)
    wide = [(t.dtype, t.shape[-1]) for t in saved.values() if t.shape[:-1] == (3, 23) and t.shape[-1] > 8]
    # The inputs of the norm and of the gated pair, and the pair's two sums. The other inputs are recomputed from them.
    inputs = [(BF16, 40)] * 2 + [(BF16, 72)] * 2
    assert sorted(wide, key=str) == sorted(inputs + [(torch.bool, 40)] * 5 + [(torch.bool, 72)], key=str)


def test_fp32_adapters_on_a_bf16_base_keep_their_precision():
    """Rounding the adapter's factors to bf16 would be off by 3e-3."""
    model, x = Adapted(200, 24, (8,), BF16, F32), torch.randn(70, 200).bfloat16()
    untouched = step(model, (x,), {})
    with launches() as seen:
        ours = step(fxfuse.optimize(model, **STRICT), (x,), {})
    assert [each.spec.skeleton for each in seen] == ["low_rank", "matmul", "low_rank", "low_rank"]
    for name in ("downs.0.weight", "ups.0.weight"):
        assert relative_error(ours.gradients[name], untouched.gradients[name]) < 2e-5


@pytest.mark.sweep
def test_a_scaled_down_product_does_not_overflow_fp16():
    model = Adapted(16, 16, (4,), F16, F16)
    model.scales[0] = 64.0
    with torch.no_grad():
        model.downs[0].weight.fill_(1.0)
        model.ups[0].weight.mul_(1e-3)
    ran = check(model, torch.full((3, 16), 2000.0, dtype=F16))
    assert ran.output.isfinite().all()
    assert ran.kernels == {"low_rank": 1, "matmul": 1}


class Between(Layer):
    """The first and the last linear keep their precision."""

    def __init__(self, **settings):
        super().__init__(dtype=F32, width=48, **settings)
        self.k, self.v = (Adapted(48, 32, ranks, F32, F32) for ranks in ((4,), ()))
        self.first, self.last = (torch.nn.Linear(48, 48).requires_grad_(False) for _ in range(2))

    def forward(self, x):
        y, k, v = super().forward(self.first(x))
        return self.last(y), k, v


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_adapters_keep_their_precision_on_a_quantised_base(precision):
    model, (x,) = Between(dropout=0.1, bias=True), leaves((2, 5, 48))
    by_hand = copy.deepcopy(model)
    lowered = ["q", "k", "v", "gate", "up", "down"] if precision == "int8" else ["q", "k", "v"]
    for name in lowered:
        weight = getattr(by_hand, name).base.weight
        weight.copy_(rounded(weight, torch.int8 if precision == "int8" else torch.float8_e4m3fn))
    fxfuse.optimize(model, precision=precision, **STRICT)
    with launches() as seen:
        ours = step(model, (x,), {})
    theirs = step(by_hand, (x,), {})
    assert_same((ours.output, ours.gradients), (theirs.output, theirs.gradients))
    assert sum(each.spec.skeleton == "low_rank" for each in seen) == 9


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["fp8", fxfuse.FP8Recipe(), fxfuse.FP8Recipe(scaling="current")], ids=str)
def test_adapters_beside_fp8_inputs(precision):
    """With base weights that are tiny beside the adapters, FP8's own error is too."""
    model, (x,) = Between(dropout=0.1), leaves((2, 8, 48))
    for name in ("q", "k", "v"):
        getattr(model, name).base.weight.mul_(1e-4 if name != "v" else 0)
    with torch.set_grad_enabled(trains := precision != "fp8"):
        theirs = step(model, (x,), {}, backward=trains)
        with launches() as seen:
            ours = step(fxfuse.optimize(model, precision=precision, **STRICT), (x,), {}, backward=trains)
    assert_same((ours.output, ours.gradients), (theirs.output, theirs.gradients))
    assert any(each.spec.skeleton == "matmul" and each.spec.dtype.itemsize == 1 for each in seen)
    assert sum(each.spec.skeleton == "low_rank" for each in seen) == (9 if trains else 3)


def with_lora(name, dtype=BF16, layers=3, **settings):
    settings = {"r": 8, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.get_peft_model(build(name, layers=layers).to(dtype), peft.LoraConfig(**settings)).train()


def batch(model):
    return padded_batch(model) | {"use_cache": False}


# The model, PEFT's settings, a layer's matmuls, and how many of those have adapters.
MODELS = {
    "all-linear": ("llama", {}, 4, 4),
    "dropout": ("llama", {"lora_dropout": 0.1}, 4, 4),
    "q and v": ("llama", {"target_modules": ["q_proj", "v_proj"]}, 4, 1),
    "a rank for each": ("llama", {"rank_pattern": {"q_proj": 64, "k_proj": 1, "up_proj": 17}}, 4, 4),
    "Conv1D": ("gpt2", {"lora_dropout": 0.1, "fan_in_fan_out": True}, 4, 4),
    "biases": ("gpt2", {"lora_bias": True, "fan_in_fan_out": True, "bias": "all", "dtype": F32}, 4, 4),
    "a norm for each head": ("qwen3", {}, 4, 4),
    "two inputs in one launch": ("neox", {}, 3, 3),
    "a norm after a linear": ("gemma3", {}, 4, 4),
}


@pytest.mark.sweep
@pytest.mark.parametrize("autocast", [None, BF16], ids=str)
@pytest.mark.parametrize("case", MODELS)
def test_pefts_models(case, autocast):
    name, settings, matmuls, groups = MODELS[case]
    model = with_lora(name, **settings)
    ran = check_step(model, autocast=autocast, **batch(model))
    assert (ran.forward["low_rank"], ran.backward["low_rank"]) == (3 * groups, 6 * groups)
    assert (ran.forward["matmul"], ran.heavy) == (3 * matmuls + 1, {})
    # One for each input of a linear. Those of the first layer's norms need none, unless a bias is trained.
    assert ran.backward["matmul"] == 13 - (0 if "bias" in settings else 2 if name == "neox" else 1)


@pytest.mark.sweep
def test_several_active_adapters():
    model = with_lora("llama", lora_dropout=0.1)
    model.add_adapter("other", peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    ran = check_step(model, **batch(model))
    assert (ran.forward["low_rank"], ran.forward["matmul"], ran.backward["low_rank"], ran.heavy) == (12, 13, 24, {})
    assert all(p.grad is not None for name, p in model.named_parameters() if "other" in name)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_dora_runs_as_separate_linears(dtype):
    model = with_lora("llama", dtype, layers=2, use_dora=True)
    ran = check_step(model, **batch(model))
    assert (ran.forward["low_rank"], ran.forward["attention"]) == (0, 2)


@pytest.mark.sweep
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_accumulation_over_two_steps(reentrant):
    theirs = with_lora("llama", F32, lora_dropout=0.1)
    theirs.gradient_checkpointing_enable({"use_reentrant": reentrant})
    theirs.enable_input_require_grads()
    ours = copy.deepcopy(theirs)
    for layer in ours.get_base_model().model.layers if reentrant else [ours]:
        fxfuse.optimize(layer, **STRICT)
    for model in (theirs, ours):
        torch.manual_seed(1)
        with launches() as seen:
            for length in (9, 7, 9, 7):
                inputs = padded_batch(model, 2, length)
                model(**inputs, use_cache=False).logits.square().mean().backward()
                if length == 7:
                    torch.optim.SGD(model.parameters(), lr=0.5).step()
    assert_same(*([(p, p.grad) for p in model.parameters()] for model in (ours, theirs)))
    # For each call, layer and group: the downs twice, and the two launches of the backward pass.
    assert sum(each.spec.skeleton == "low_rank" for each in seen) == 4 * 3 * 4 * 4


@pytest.mark.sweep
def test_an_adapter_on_a_head_that_is_fused_with_its_loss(monkeypatch):
    monkeypatch.setattr("fxfuse.codegen.matmul.loss.chunk_width", lambda depth: 16)
    model = Block(lambda m, x, labels: F.cross_entropy(m.head(x).float().flatten(0, 1), labels.flatten()))
    model.head = Adapted(24, 37, (4,), BF16, F32, dropout=0.2, bias=True)
    (x,), labels = leaves((3, 19, 24), dtype=BF16), torch.randint(37, (3, 19))
    ran = check_step(model, x, labels)
    assert [remark.kind for remark in ran.remarks if remark.rule == "loss"] == ["fused"]
    assert (ran.forward["low_rank"], ran.forward["matmul"], ran.heavy) == (3, 3, {})


@pytest.mark.sweep
def test_padded_rows_are_still_skipped_and_weights_packed(monkeypatch):
    monkeypatch.setattr("fxfuse.codegen.matmul.kernel._SKIPPING_ROWS", 1)
    model = Block(lambda m, ids, mask: m.inner(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, -1])
    model.inner = with_lora("llama", F32, layers=2).eval()
    ran = check(model, *padded_batch(model.inner, 8, 70).values(), options={"pack_weights": True})
    assert "may skip the padded rows" in ran.reasons("fused")
    assert (ran.kernels["low_rank"], ran.kernels["matmul"], ran.heavy) == (8, 9, {})
