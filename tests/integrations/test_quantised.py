"""Models that torchao, bitsandbytes or transformers has quantised run in our kernels, on the library's own tensors."""

import copy
import io
import re

import peft
import pytest
import torch
import transformers
from torch import nn

import fxfuse
from fxfuse.runtime.accuracy import in_fp32
from fxfuse.runtime.schedules import launches
from testbed import models
from testbed.quantised import FORMATS, dequantised, quantised
from tests.support import STRICT, assert_same, observe, swept

ASKED = ["torchao-int8", "torchao-int4", "block-fp8", "nf4"]
EVERY = [form if form in ASKED else swept(form) for form in FORMATS]


def block(form, width=64, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    layers = nn.LayerNorm(width), nn.Linear(width, 96), nn.GELU(), nn.Linear(96, 32)
    return quantised(models.randomise(nn.Sequential(*layers)).to(dtype).eval(), form, **settings)


def run(model, *args, options=None, **kwargs):
    """Asserts the result of the library's dequantised weights, with no linear left to torch."""
    plain = dequantised(model)
    fxfuse.optimize(model, **STRICT | (options or {}))
    with torch.no_grad():
        is_half = next(plain.parameters()).element_size() == 2
        exact = in_fp32(plain, args, copy.deepcopy(kwargs)) if is_half else None
        expected = plain(*args, **copy.deepcopy(kwargs))
        model(*args, **copy.deepcopy(kwargs))
    ran = observe(model, *args, **kwargs)
    assert_same(ran.output, expected, exact)
    ran.remarks = fxfuse.report(model).remarks
    assert (ran.heavy, ran.reasons("declined", "failed"), fxfuse.report(model).graphs) == ({}, "", 1)
    return ran


@pytest.mark.parametrize("form", EVERY)
def test_a_decoder_layer_is_five_launches_on_the_librarys_own_tensors(form):
    model = models.build("llama", layers=1)
    step = models.step_inputs(model, torch.randint(99, (1, 5)), 16)
    ran = run(quantised(model, form), **step)
    assert ran.kernels == {"matmul": 4 + 1, "attention": 1}
    assert not any("dequantise" in event.name for event in ran.trace.events())


@pytest.mark.sweep
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_deep_model_in_half_precision_on_a_padded_batch_with_its_head(form, dtype):
    model = quantised(models.build("qwen3", layers=5).to(dtype), form, head=True)
    assert run(model, **models.padded_batch(model)).kernels["matmul"] == 5 * 4 + 1


@pytest.mark.parametrize("form", ["torchao-int8", swept("torchao-int4-in-bytes"), swept("torchao-fp8"), "nf4"])
@pytest.mark.parametrize("autocast", [False, True])
def test_biases_and_dtypes_are_as_the_library_runs_them(form, autocast):
    model, x = block(form), torch.randn(2, 3, 64)
    with torch.no_grad():
        exact = model(x)
        with torch.autocast("cpu", enabled=autocast):
            expected = model(x)
            ran = observe(fxfuse.optimize(model, **STRICT), x)
    assert_same(ran.output, expected, exact if autocast else None)
    assert ran.kernels["matmul"] == 2


@pytest.mark.parametrize(
    "settings", [{"quant_storage": torch.bfloat16}, {"nested": False}, {"compute_dtype": None}], ids=str
)
def test_other_settings_of_bitsandbytes_and_blocks_that_run_on_into_the_next_row(settings):
    model, x = block("nf4", width=40, **settings), torch.randn(3, 40)
    with torch.no_grad():
        ran = observe(fxfuse.optimize(copy.deepcopy(model), **STRICT), x)
        assert_same(ran.output, model(x))
    assert ran.kernels["matmul"] == 2


@pytest.mark.parametrize(
    ("form", "width", "together"),
    [("block-fp8", 96, True), swept("block-fp8", 88, False), swept("nf4", 256, True), ("nf4", 96, False)],
)
def test_a_packed_gate_and_up_share_their_tiles_unless_the_second_starts_inside_a_block(form, width, together):
    model = quantised(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 2 * width), nn.GLU()).eval(), form)
    plain, x = dequantised(model), torch.randn(3, 64)
    with torch.no_grad(), launches() as launched:
        assert_same(fxfuse.optimize(model, **STRICT)(x), plain(x))
    (spec,) = (launch.spec for launch in launched if launch.spec.skeleton == "matmul")
    assert (len(spec.branches[0].products), spec.quantisation is not None) == (1 + together, True)


@pytest.mark.sweep
def test_siblings_in_different_formats_get_a_launch_each():
    model = models.build("llama", layers=1)
    attention = model.model.layers[0].self_attn
    attention.q_proj, attention.k_proj = FORMATS["nf4"](attention.q_proj), FORMATS["block-fp8"](attention.k_proj)
    model.model.layers[0].mlp.up_proj = FORMATS["torchao-int8"](model.model.layers[0].mlp.up_proj)
    assert run(model, **models.padded_batch(model)).kernels["matmul"] == 3 + 1 + 2 + 1 + 1


@pytest.mark.oldest
@pytest.mark.parametrize("form", ["torchao-int4", "nf4", swept("block-fp8")])
def test_changed_and_replaced_weights_are_read_and_restore_is_exact(form):
    model, x = block(form), torch.randn(2, 64)
    run(model, x)
    with torch.no_grad():
        weight = model[1].weight
        getattr(weight, "qdata", weight).view(torch.uint8)[3].zero_()
        assert_same(model(x), dequantised(fxfuse.restore(copy.deepcopy(model)))(x))
        other = FORMATS[form](nn.Linear(96, 32).eval())
        for name, parameter in other.named_parameters():
            setattr(model[3], name, parameter)
        ran = observe(model, x)
        assert_same(ran.output, dequantised(fxfuse.restore(model))(x))
    assert ran.kernels["matmul"] == 2
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.sweep
def test_another_backends_graph_keeps_the_librarys_op():
    model = fxfuse.optimize(block("nf4"), **STRICT)
    graphs = []
    with torch.no_grad(), pytest.warns(fxfuse.UnfusedWarning, match="takes it into its own graph"):
        outer = torch.compile(lambda x: model(x), backend=lambda gm, _: graphs.append(gm.code) or gm, fullgraph=True)
        outer(torch.randn(2, 64))
    assert [("gemm_4bit" in code, "dequantise" in code) for code in graphs] == [(True, False)]


@pytest.mark.oldest
def test_a_model_with_torchaos_weights_can_be_cast_after_a_call():
    model, x = block("torchao-int8"), torch.randn(2, 64)
    run(model, x)
    assert run(model.to(torch.bfloat16), x.bfloat16()).kernels["matmul"] == 2


@pytest.mark.parametrize("removed", [False, swept(True)])
def test_linears_inside_the_hooks_of_a_device_map_are_read(removed):
    from accelerate import hooks

    model, x = block("nf4"), torch.randn(2, 64)
    for linear in model[1::2]:
        hooks.add_hook_to_module(linear, hooks.AlignDevicesHook("cpu"))
    if removed:
        hooks.remove_hook_from_module(model, recurse=True)
    before = [dict(vars(linear)) for linear in model[1::2]]
    assert run(model, x).kernels["matmul"] == 2
    assert_same(observe(copy.deepcopy(model), x).output, observe(model, x).output)
    for linear, own in zip(fxfuse.restore(model)[1::2], before, strict=True):
        assert all(vars(linear).get(name) is own.get(name) for name in ("forward", "_old_forward"))


def test_a_model_that_is_one_linear():
    model, x = block("nf4")[1], torch.randn(2, 64)
    expected = observe(model, x).output
    for each in (fxfuse.optimize(model, **STRICT), copy.deepcopy(model)):
        ran = observe(each, x)
        assert_same(ran.output, expected)
        assert ran.kernels == {"matmul": 1}
    assert "forward" not in vars(fxfuse.restore(model))


def test_a_pickle_runs_fused():
    model, x, file = block("block-fp8"), torch.randn(2, 64), io.BytesIO()
    expected = run(model, x).output
    torch.save(model, file)
    ran = observe(torch.load(io.BytesIO(file.getvalue()), weights_only=False), x)
    assert torch.equal(ran.output, expected)
    assert ran.kernels["matmul"] == 2


def test_explain_names_the_bits_and_leaves_the_model_alone():
    model = block("nf4")
    reasons = [remark.reason for remark in fxfuse.explain(model, torch.randn(2, 64)).remarks]
    assert "linear + bias + activation, on 4-bit weights" in reasons
    assert not any("forward" in vars(module) for module in model.modules())


def test_precision_leaves_what_is_quantised_already():
    model = fxfuse.optimize(block("nf4"), precision="int8", **STRICT)
    observe(model, torch.randn(2, 64))
    declined = {remark.reason for remark in fxfuse.report(model).remarks if remark.kind == "declined"}
    assert declined == {"it keeps its precision: its library has quantised it already"}


def test_a_layout_that_no_kernel_reads_stays_with_its_library():
    model, x = block("nf4", width=36), torch.randn(2, 36)
    with torch.no_grad():
        expected = model(x)
    ran = observe(fxfuse.optimize(model, **STRICT), x)
    assert_same(ran.output, expected)
    assert ran.kernels == {"row": 1, "matmul": 1}
    reason = (
        "its library runs this quantised linear: its 36 inputs, or those that share a scale, are not a multiple of 8"
    )
    assert ("1", reason) in [(remark.module, remark.reason) for remark in fxfuse.report(model).remarks]


DAMAGE = [
    ("block-fp8", lambda m: setattr(m, "weight_scale_inv", None), "its scales are missing"),
    ("block-fp8", lambda m: setattr(m, "weight_scale_inv", nn.Parameter(torch.ones(3, 2))), "shape (3, 2), but a"),
    ("nf4", lambda m: setattr(m, "quant_state", None) or setattr(m.weight, "quant_state", None), "scales are missing"),
    ("nf4", lambda m: setattr(m.quant_state, "absmax", m.quant_state.absmax[1:]), "the shape (47,) and"),
    ("torchao-int8", lambda m: setattr(m.weight, "scale", m.weight.scale[1:]), "of shape (32, 96) needs (32, 1)"),
]


@pytest.mark.parametrize(("form", "damage", "words"), DAMAGE)
def test_scales_that_are_missing_or_misshapen_are_refused_by_name(form, damage, words):
    model = block(form)
    damage(model[3])
    for entry in (fxfuse.optimize, fxfuse.explain):
        with pytest.raises(ValueError, match=f"the quantised linear 3 is damaged: .*{re.escape(words)}"):
            entry(model)
    assert not fxfuse.is_optimized(model)


def with_lora(form, dtype, *, prepared, dropout=0.0):
    model = quantised(models.build("llama", layers=2).to(dtype), form)
    model.is_loaded_in_4bit = form == "nf4"
    if prepared:
        model = peft.prepare_model_for_kbit_training(model)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout)
    return peft.get_peft_model(model, config).train()


def losses(model, steps, autocast=False):
    optimiser, found = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2), []
    tokens = torch.randint(99, (2, 9), generator=torch.Generator().manual_seed(0))
    for _ in range(steps):
        with torch.autocast("cpu", enabled=autocast):
            found.append(model(tokens, labels=tokens, use_cache=False).loss)
        found[-1].backward()
        optimiser.step()
        optimiser.zero_grad()
    return torch.stack(found).detach()


def assert_adapters_fused(model):
    remarks = fxfuse.report(model).remarks
    assert [remark.reason for remark in remarks if remark.kind != "fused"] == []
    assert sum("+ adapter" in remark.reason and "-bit weights" in remark.reason for remark in remarks) == 2 * 7


@pytest.mark.oldest
@pytest.mark.parametrize(
    "options",
    [{"kernels": "torch"}, swept({"kernels": "triton"}), swept({"compiler": "inductor"})],
    ids=str,
)
def test_ten_qlora_steps_follow_the_untouched_losses(options):
    untouched = with_lora("nf4", torch.float32, prepared=False)
    model = fxfuse.optimize(copy.deepcopy(untouched), **STRICT | options)
    expected = losses(untouched, 10)
    torch.testing.assert_close(losses(model, 10), expected, rtol=1e-4, atol=0)
    assert expected[-1] < 0.8 * expected[0]
    assert_adapters_fused(model)


@pytest.mark.parametrize(
    ("form", "prepared", "autocast"),
    [
        swept("nf4", True, True),
        swept("nf4", False, False),
        swept("nf4", False, True),
        swept("torchao-int8-groups", False, True),
    ],
)
def test_qlora_in_half_precision_as_peft_prepares_it(form, prepared, autocast):
    untouched = with_lora(form, torch.bfloat16, prepared=prepared)
    model = fxfuse.optimize(copy.deepcopy(untouched), **STRICT)
    with launches() as launched:
        found = losses(model, 2, autocast)
    torch.testing.assert_close(found, losses(untouched, 2, autocast), rtol=2e-2, atol=0)
    assert_adapters_fused(model)
    assert {launch.spec.skeleton for launch in launched} >= {"dequantise", "matmul", "low_rank"}


@pytest.mark.parametrize("form", [swept("torchao-int8"), swept("torchao-int4"), "block-fp8", swept("nf4")])
@pytest.mark.parametrize(
    "options", [{}, swept({"compiler": "inductor"}), swept({"compiler": "inductor", "kernels": "torch"})], ids=str
)
def test_an_inputs_gradient_is_right_and_no_dequantised_weight_waits_for_it(form, options):
    model, x = block(form).requires_grad_(False), torch.randn(5, 64, requires_grad=True)
    (expected,) = torch.autograd.grad(dequantised(model)(x).square().sum(), x)
    fxfuse.optimize(model, **STRICT | options)(x)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = model(x)
    assert_same(torch.autograd.grad(result.square().sum(), x)[0], expected)
    assert saved
    assert [t.shape for t in saved if t.numel() * t.element_size() > 96 * 64] == []


@pytest.mark.sweep
@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_a_checkpoint_as_transformers_loads_it_generates_the_same_tokens(tmp_path, library):
    from torchao.quantization import Int8WeightOnlyConfig

    config = transformers.TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False))
    if library == "bitsandbytes":
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    load = transformers.AutoModelForCausalLM.from_pretrained
    models.build("llama", layers=3).save_pretrained(tmp_path / "plain")
    load(tmp_path / "plain", quantization_config=config).save_pretrained(tmp_path / "quantised")
    model = fxfuse.optimize(load(tmp_path / "quantised"), **STRICT)
    inputs = models.padded_batch(model) | {"max_new_tokens": 4, "do_sample": False}
    with launches() as launched:
        tokens = model.generate(**inputs)
    assert torch.equal(tokens, dequantised(load(tmp_path / "quantised")).generate(**inputs))
    assert sum(launch.spec.skeleton == "matmul" for launch in launched) == 4 * (3 * 4 + 1)
