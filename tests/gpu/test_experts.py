"""Mixtures of experts: every schedule, tuning, replay and training."""

import copy

import pytest
import torch

import fxfuse
from fxfuse.runtime.devices import device_for
from fxfuse.runtime.schedules import launches
from fxfuse.runtime.tuning import tuner
from fxfuse.runtime.tuning.chooser import Chooser
from testbed import models
from testbed.settings import DTYPES
from testbed.training import step, wrong_gradients
from tests.gpu.schedules import check_schedules
from tests.gpu.support import CUDA, REAL, cases, optimized, randn, setbacks, slow_when_simulated
from tests.mixtures import block_of, mixture
from tests.support import assert_same

pytestmark = pytest.mark.gpu
SIZES = (
    {"hidden_size": 2048, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768} if REAL else {}
)
WIDTH = SIZES.get("hidden_size", 32)


@pytest.mark.parametrize(
    ("tokens", "dtype", "precision"),
    cases(
        always=[(130, "bf16", None)],
        slow=[(1, "bf16", None), (19, "bf16", None), (1, "bf16", "int8"), (130, "bf16", "fp8")],
        exhaustive=[(tokens, dtype, None) for tokens in (1, 3, 19, 700, 5000) for dtype in DTYPES],
    ),
)
def test_every_schedule(monkeypatch, tokens, dtype, precision):
    block, seen = block_of("qwen3_moe", **SIZES).to(CUDA, DTYPES[dtype]), []
    run = Chooser.run
    monkeypatch.setattr(Chooser, "repeat", lambda *_: None)
    monkeypatch.setattr(Chooser, "run", lambda self, device, call: seen.append(call) or run(self, device, call))
    fxfuse.optimize(block, compiler="eager", cuda_graphs=False, tune=False, precision=precision, strict=True)
    block(randn(1, tokens, WIDTH, dtype=DTYPES[dtype]))
    own = [(c.spec, tuner.test_inputs(c.spec, c.tensors)) for c in seen if c.spec.skeleton in ("router", "experts")]
    assert len(own) == 3
    for spec, tensors in own:
        expected = tuner.expected(spec, tensors)
        allowed = tuner.tolerance(spec, [*tensors, *expected])
        errors, problems = check_schedules(device_for(CUDA), spec, tensors, expected, allowed, 50 * REAL)
        assert problems == []
        has_vendor = torch.cuda.get_device_capability()[0] in (9, 10) and (dtype, precision) == ("bf16", None)
        pairs = tokens * block.gate.top_k
        assert ("vendor library" in errors) == (has_vendor and spec.skeleton == "experts" and pairs > 256)


@pytest.mark.parametrize(
    ("name", "spelling", "kernels"),
    cases(
        slow=[("qwen2_moe", None, "auto"), ("gpt_oss", "eager", "auto")],
        swept=[("glm4_moe", "grouped_mm", "triton"), ("mixtral", None, "torch")],
    ),
)
def test_each_token_is_replayed_and_other_prompts_make_no_graph(graphs, name, spelling, kernels):
    untouched = mixture(name, spelling).to(CUDA)
    model = optimized(untouched, kernels=kernels)
    for size in ((2, 5), (2, 7), (3, 4)):
        settings = models.padded_batch(model, *size) | {"max_new_tokens": 8, "eos_token_id": None, "do_sample": True}
        before = graphs.replays
        results = [(torch.manual_seed(0), each.generate(**settings))[1] for each in (model, untouched)]
        assert torch.equal(*results)
        assert graphs.replays - before >= 5 if kernels != "torch" else graphs.replays == 0
    report = fxfuse.report(model)
    assert (report.graphs, setbacks(report)) == (2, [])
    assert {remark.kind for remark in report.remarks if remark.rule in ("experts", "router")} == {"fused"}


@slow_when_simulated
def test_later_calls_with_sorted_pairs_choose_other_experts():
    untouched = block_of("qwen3_moe", **SIZES).to(CUDA)
    model = optimized(untouched, compiler="eager")
    for _ in range(4):  # from the second, the launches are repeated as they were recorded
        x = randn(1, 130, WIDTH)
        assert_same(model(x), untouched(x))
    assert setbacks(fxfuse.report(model)) == []


@slow_when_simulated
@torch.enable_grad()
def test_a_training_step():
    untouched, x = block_of("qwen3_moe", **SIZES).to(CUDA), randn(2, 70, WIDTH).requires_grad_()
    model = fxfuse.optimize(copy.deepcopy(untouched), strict=True)
    with launches() as seen:
        ours, theirs = (step(each, (x,), {}) for each in (model, untouched))
    assert_same(ours.output, theirs.output)
    assert (wrong_gradients(ours, theirs, None), setbacks(fxfuse.report(model))) == ([], [])
    assert {"experts", "gradient", "order"} <= {launch.spec.skeleton for launch in seen}
