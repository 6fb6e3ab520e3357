"""Routed experts and their routers, in each spelling that transformers has."""

import copy
import math
import pickle

import pytest
import torch
import transformers

import fxfuse
from testbed.models import padded_batch, step_inputs
from tests import mixtures
from tests.mixtures import block_of, mixture
from tests.precision.support import E4M3, kept, lowered, rounded
from tests.support import STRICT, assert_same, check, observe, swept
from tests.training.support import check_step, leaves
from tests.watched import times_touched

SPELLINGS = ("grouped_mm", "batched_mm", "eager")
PRIVACY_FILTER = {
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_local_experts": 5,
    "num_hidden_layers": 1,
    "vocab_size": 50,
    "pad_token_id": 0,
}
_QUICK = {("mixtral", "eager"), ("qwen2_moe", "batched_mm"), ("gpt_oss", "grouped_mm"), ("glm4_moe", "grouped_mm")}


def some(cases, quick):
    return [case if case in quick else swept(*case) for case in cases]


@pytest.mark.oldest
@pytest.mark.parametrize(("name", "spelling"), some([(n, s) for n in mixtures.NAMES for s in SPELLINGS], _QUICK))
def test_a_block_leaves_nothing_to_torch(name, spelling):
    ran = check(block_of(name, spelling), torch.randn(3, 5, 32))
    assert (ran.kernels["router"], ran.kernels["experts"], ran.work, ran.reasons("missed", "declined")) == (
        1,
        2,
        {},
        "",
    )


@pytest.mark.parametrize(
    ("name", "dtype", "tokens"),
    [
        ("qwen3_moe", torch.bfloat16, 1),
        swept("qwen3_moe", torch.float32, 150),
        *(swept(name, dtype, 3) for name in mixtures.NAMES for dtype in (torch.bfloat16, torch.float16)),
        *(swept(name, torch.float32, tokens) for name in mixtures.NAMES for tokens in (1, 300)),
    ],
)
def test_one_token_and_enough_to_be_sorted(name, dtype, tokens):
    ran = check(block_of(name).to(dtype), torch.randn(1, tokens, 32, dtype=dtype))
    assert (ran.kernels["experts"], ran.kernels["order"]) == (2, 2 * (tokens > 100))
    assert ran.work == ({"to": 1} if name == "glm4_moe" and dtype != torch.float32 else {})  # for its router


@pytest.mark.parametrize(
    ("name", "batch", "dtype"),
    [
        ("qwen2_moe", 1, torch.float32),
        *(swept(name, batch, torch.float32) for name in mixtures.NAMES for batch in (1, 3)),
        *(swept(name, 1, torch.bfloat16) for name in mixtures.NAMES if name != "glm4_moe"),
    ],
)
def test_a_decoder_layer_is_at_most_eight_launches(name, batch, dtype):
    model = mixture(name, layers=2).to(dtype)

    def step(model):
        torch.manual_seed(0)
        return observe(model, **step_inputs(model, torch.ones(batch, 4).long(), 16))

    untouched, exact = step(model), step(copy.deepcopy(model).float()) if dtype != torch.float32 else None
    step(fxfuse.optimize(model, **STRICT))
    assert_same((ran := step(model)).output.logits, untouched.output.logits, exact and exact.output.logits)
    has_shared_expert, head = name in ("qwen2_moe", "glm4_moe"), 1
    assert ran.kernels == {"matmul": 2 * (3 + has_shared_expert) + head, "attention": 2, "router": 2, "experts": 4}
    assert not ran.heavy


@pytest.mark.parametrize("tokens", [1, 2, swept(150)])
def test_the_weights_of_an_expert_that_is_not_chosen_are_not_read(watched, tokens):
    block, x = block_of("qwen3_moe"), torch.randn(1, tokens, 32).abs()
    with torch.no_grad():
        block.gate.weight[4] = -1
        chosen = block.gate(x)[2].unique().tolist()
    check(block, x)
    *_, up, down = (touched for call, _, touched in watched.launched if call.spec.skeleton == "experts")
    for weights, touched in ((block.experts.gate_up_proj, up), (block.experts.down_proj, down)):
        reads = times_touched(weights, touched).flatten(1)
        assert reads.any(1).nonzero().flatten().tolist() == chosen
        assert 4 not in chosen
        assert reads[chosen].all()
        assert tokens > 1 or reads.max() == 1


@pytest.mark.sweep
def test_an_overflow_in_one_expert_reaches_only_its_tokens():
    block = block_of("mixtral")
    with torch.no_grad():
        block.experts.down_proj[1, 0, 0] = math.inf
    is_finite = check(block, torch.randn(2, 6, 32)).output.isfinite().all(-1)
    assert 0 < is_finite.sum() < 12


@pytest.mark.parametrize("rule", ["experts", "router"])
def test_a_disabled_rule_says_so(rule):
    ran = check(block_of("mixtral"), torch.randn(2, 3, 32), options={"disable": [rule]})
    assert (ran.kernels["router"], ran.kernels["experts"]) == (0, 2 * (rule == "router"))
    assert f"the rule {rule!r} is disabled" in ran.reasons("declined")


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"kernels": "torch"}, {"kernels": "auto", "compiler": "inductor"}])
def test_the_reference_serves_other_sizes_with_the_same_graph(options):
    model = mixture("gpt_oss", layers=2)
    untouched = copy.deepcopy(model)
    fxfuse.optimize(model, **STRICT | options)
    for size in ((3, 9), (2, 14)):
        inputs = padded_batch(model, *size) | {"use_cache": False}
        assert_same(observe(model, **inputs).output, observe(untouched, **inputs).output)
    report = fxfuse.report(model)
    assert (report.graphs, sum(remark.rule == "experts" and remark.kind == "fused" for remark in report.remarks)) == (
        1,
        6,
    )


def test_the_loop_comes_back_with_restore_and_is_replaced_in_a_pickle():
    block, x = block_of("mixtral", "eager"), torch.randn(2, 3, 32)
    before, expected = set(vars(block.experts)), observe(block, x).output
    twin = pickle.loads(pickle.dumps(fxfuse.optimize(block, **STRICT)))
    ran = observe(twin, x)
    assert_same(ran.output, expected)
    assert ran.kernels["experts"] == 2
    assert set(vars(fxfuse.restore(twin).experts)) == before


@pytest.mark.parametrize(
    ("name", "spelling", "settings"),
    [
        ("gpt_oss", "grouped_mm", {}),
        *(swept(name, spelling, {}) for name in mixtures.NAMES for spelling in SPELLINGS),
        swept("qwen2_moe", "batched_mm", {"autocast": torch.bfloat16}),
        swept("mixtral", "grouped_mm", {"autocast": torch.bfloat16}),
        swept("glm4_moe", "grouped_mm", {"options": {"compiler": "inductor"}}),
        swept("mixtral", "grouped_mm", {"options": {"compiler": "inductor", "kernels": "torch"}}),
    ],
)
def test_training(name, spelling, settings):
    ran = check_step(block_of(name, spelling), *leaves((2, 7, 32)), **settings)
    if settings.get("options", {}).get("kernels") != "torch":
        stacks = 2 if name == "gpt_oss" else 3
        assert (ran.forward["experts"], ran.backward["experts"], ran.backward["gradient"]) == (stacks,) * 3
        assert ran.heavy.keys() <= {"aten::_softmax_backward_data"}  # the router's


@pytest.mark.sweep
@pytest.mark.parametrize("choices", [1, 2])
def test_experts_whose_input_is_scaled_to_zero_do_not_run(choices):
    block = block_of("llama4_text", None, num_experts_per_tok=choices)
    ran = check(copy.deepcopy(block), torch.randn(2, 7, 32))
    assert (ran.kernels["router"], ran.kernels["experts"], ran.heavy) == (1, 2, {})
    assert check_step(block, *leaves((2, 7, 32))).backward["gradient"] == 3


def by_hand(model, dtype, *, transposed):
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for weights in (weights for weights in twin.parameters() if weights.dim() == 3):
            weights.copy_(rounded(weights.mT, dtype).mT if transposed else rounded(weights, dtype))
    return twin


@pytest.mark.parametrize(
    ("name", "precision", "keep_weights"),
    some(
        [
            (name, precision, keep)
            for name in ("gpt_oss", "mixtral")
            for precision in ("int8", "fp8")
            for keep in (True, False)
        ],
        {("mixtral", "int8", False)},
    ),
)
def test_quantised_experts_and_a_router_that_keeps_its_precision(watched, name, precision, keep_weights):
    model, dtype = mixture(name), {"int8": torch.int8, "fp8": E4M3}[precision]
    expected = by_hand(model, dtype, transposed=name == "gpt_oss")
    fxfuse.optimize(model, **STRICT, precision=precision, keep_weights=keep_weights, exclude=["self_attn"])
    ids = torch.randint(50, (2, 3))
    assert_same(observe(model, ids).output.logits, observe(expected, ids).output.logits)
    assert watched.last("experts")[0].tensors[2].dtype == dtype
    report = fxfuse.report(model)
    assert lowered(report) == {"model.layers.0.mlp.experts"}
    assert "its results choose the experts" in kept(report).values()
    if not keep_weights:
        with pytest.warns(UserWarning, match="freed"):
            assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_gradients_pass_through_frozen_quantised_experts(dtype):
    block = block_of("mixtral").requires_grad_(False)
    expected, (x,) = by_hand(block, torch.int8, transposed=False), leaves((2, 7, 32))
    fxfuse.optimize(block.to(dtype), **STRICT, precision="int8")
    ours, theirs = (
        torch.autograd.grad(m(x.to(d)).float().square().sum(), x)[0] for m, d in ((block, dtype), (expected, x.dtype))
    )
    assert lowered(fxfuse.report(block)) == {"experts"}
    assert (ours - theirs).norm() / theirs.norm() < (1e-4 if dtype == torch.float32 else 3e-2)


@pytest.mark.sweep
def test_a_router_keeps_its_precision_when_it_is_not_fused():
    model = fxfuse.optimize(mixture("mixtral"), **STRICT, precision="int8", disable="router")
    observe(model, torch.randint(50, (2, 3)))
    assert kept(fxfuse.report(model))["model.layers.0.mlp.gate"] == "its results choose the experts"


@pytest.mark.sweep
def test_a_loop_under_autocast_multiplies_in_its_dtype(watched):
    with torch.autocast("cpu", torch.bfloat16):
        check(block_of("mixtral", "eager"), torch.randn(2, 5, 32), half=True)
    assert watched.last("experts")[0].spec.dtype == torch.bfloat16


@pytest.mark.sweep
def test_a_loop_with_rows_that_torchs_grouped_product_refuses():
    block = block_of("mixtral", "eager", intermediate_size=20).bfloat16()
    assert check(block, torch.randn(2, 5, 32, dtype=torch.bfloat16)).kernels["experts"] == 2


@pytest.mark.sweep
def test_a_loop_that_widens_half_precision_stays():
    config = transformers.AutoConfig.for_model("openai_privacy_filter", **PRIVACY_FILTER)
    block = transformers.AutoModel.from_config(config, experts_implementation="eager").layers[0].mlp
    assert check(block.eval().bfloat16(), torch.randn(2, 5, 32, dtype=torch.bfloat16)).kernels["experts"] == 0


@pytest.mark.sweep
def test_an_input_that_is_scaled_down_keeps_its_product_within_fp16():
    block, x = block_of("llama4_text", None).half(), torch.full((1, 4, 32), 100.0, dtype=torch.float16)
    with torch.no_grad():
        block.router.weight.uniform_(-0.004, -0.003)
        block.experts.gate_up_proj.fill_(25)
        block.shared_expert.up_proj.weight.zero_()
    assert check(block, x, options={"kernels": "torch"}).output[0].isfinite().all()


@pytest.mark.sweep
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_auxiliary_loss_under_checkpointing(reentrant):
    model, ids = mixture("mixtral", layers=2, router_aux_loss_coef=1.0).train(), torch.randint(50, (2, 6))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_step(model, ids, labels=ids, output_router_logits=True, use_cache=False, options={"kernels": "torch"})
