"""LoRA with PEFT's fp32 adapters on every linear: its kernels, its gradients and its tokens."""

import contextlib
import copy

import peft
import pytest
import torch

import fxfuse
from fxfuse.runtime.devices import device_for
from fxfuse.runtime.schedules import launches
from testbed import models
from testbed.calls import samples
from testbed.training import step, wrong_gradients
from tests import simgpu
from tests.gpu.schedules import check_sample
from tests.gpu.support import CUDA, REAL, batches, build, cases, checked_error, optimized, setbacks
from tests.gpu.test_kernels import RERUNS

pytestmark = pytest.mark.gpu


def adapted(dtype, rank=8, dropout=0.0):
    config = peft.LoraConfig(r=rank, target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False)
    return peft.get_peft_model(build("llama", dtype, layers=1), config).train(bool(dropout))


@pytest.mark.parametrize(
    ("dtype", "rank", "dropout", "batch", "length", "trains"),
    cases(
        slow=[("bf16", 8, 0.1, 3, 347 if REAL else 9, True), ("bf16", 16, 0.0, 1, 1, False)],
        exhaustive=[("bf16", 256, 0.0, 3, 347, True), ("fp16", 64, 0.0, 5, 1, False), ("fp32", 3, 0.1, 3, 37, True)],
    ),
)
def test_every_schedule(dtype, rank, dropout, batch, length, trains):
    model = adapted(dtype, rank, dropout)
    inputs = {"input_ids": models.padded_batch(model, batch, length)["input_ids"], "use_cache": False}
    found = [
        sample
        for sample in samples(model, inputs, trains=trains)
        if sample.spec.skeleton == "low_rank"
        or (sample.spec.skeleton == "matmul" and any(each.epilogue.multiplies for each in sample.spec.branches))
    ]
    assert {sample.spec.skeleton for sample in found} == ({"low_rank", "matmul"} if trains else {"matmul"})
    assert [problem for sample in found for problem in check_sample(device_for(CUDA), sample, CUDA, RERUNS)[1]] == []


@pytest.mark.parametrize(("kernels", "compiler"), cases(slow=[("auto", "inductor")], swept=[("triton", "eager")]))
@torch.enable_grad()
def test_gradients(kernels, compiler):
    model = adapted("bf16")
    inputs = {"input_ids": batches(model)[0]["input_ids"], "use_cache": False}
    exact, untouched = step(copy.deepcopy(model).float(), (), inputs, widen=True), step(model, (), inputs)
    fxfuse.optimize(model, kernels=kernels, compiler=compiler, strict=True)
    for _ in range(3):  # the first step tunes, and the third repeats the launches that were recorded
        with launches() as seen:
            ours = step(model, (), inputs)
        checked_error(ours.output, untouched.output, exact.output)
        assert wrong_gradients(ours, untouched, exact) == []
    assert sum(each.spec.skeleton == "low_rank" for each in seen) == 12
    assert setbacks(fxfuse.report(model)) == []


@pytest.mark.parametrize("batch", cases(slow=[1 if REAL else 3], exhaustive=[3]))
def test_a_token_is_one_replay(batch):
    untouched = adapted("fp32")
    model = optimized(untouched, kernels="triton", compiler="inductor" if REAL else "eager", tune=False)
    inputs, counts = models.padded_batch(untouched, batch, 6) | {"eos_token_id": None}, []
    for new in (5, 5, 5, 6):  # the first two calls capture the step and the token
        with simgpu.counted() if simgpu.ACTIVE else contextlib.nullcontext() as asked:
            tokens = model.generate(**inputs, max_new_tokens=new)
        counts.append(asked)
        assert tokens.tolist() == untouched.generate(**inputs, max_new_tokens=new).tolist()
    assert setbacks(fxfuse.report(model)) == []
    if simgpu.ACTIVE:
        token = counts[-1] - counts[-2]
        assert (token["graphs"], token["triton"], token["cublas"]) == (1, 0, 0), counts
