"""Whole training runs, as users set them up."""

import copy
import math

import peft
import pytest
import torch
import transformers

import fxfuse
from fxfuse.runtime.schedules import launches
from testbed.models import build, padded_batch
from tests.support import STRICT, assert_same, check
from tests.training.support import check_step

RECIPE = fxfuse.FP8Recipe()


class KeepsScales(transformers.TrainerCallback):
    def on_save(self, args, state, control, model, **_):
        torch.save(fxfuse.scaling_state(model), f"{args.output_dir}/checkpoint-{state.global_step}/scales.pt")


def losses(folder, steps, resume=None, **options):
    """Of a small Llama that learns to count."""
    model = build("llama", layers=1)
    if options:
        fxfuse.optimize(model, **STRICT | options)
    if resume:
        fxfuse.load_scaling_state(model, torch.load(resume / "scales.pt"))
    rows = [(torch.arange(8) * (1 + row % 2) + row) % 99 for row in range(200)]
    saves = "precision" in options
    settings = transformers.TrainingArguments(
        folder, max_steps=steps, per_device_train_batch_size=4, learning_rate=2e-3, logging_steps=1, use_cpu=True,
        save_steps=steps // 2, save_strategy="steps" if saves else "no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, settings, train_dataset=data, callbacks=[KeepsScales()] * saves)
    with launches() as launched:
        trainer.train(resume_from_checkpoint=resume and str(resume))
    assert ("attention_grad" in {each.spec.skeleton for each in launched}) == (options.get("kernels") == "triton")
    assert not options or fxfuse.report(model).graphs == 1
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.sweep
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_fifty_steps_follow_eagers_loss_and_in_fp8_resume_exactly(kernels, tmp_path):
    eager = losses(tmp_path, 50)
    assert eager[-1] < 0.8 * eager[0]
    assert losses(tmp_path, 50, kernels=kernels) == pytest.approx(eager, rel=1e-3)
    in_fp8 = losses(tmp_path, 50, kernels=kernels, precision=RECIPE)
    assert in_fp8 != eager
    assert math.isclose(in_fp8[-1], eager[-1], rel_tol=0.05)
    assert losses(tmp_path / "again", 50, tmp_path / "checkpoint-25", kernels=kernels, precision=RECIPE) == in_fp8


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_lora_on_a_frozen_model_with_checkpointing(compiler):
    model = build("llama", layers=1)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1, init_lora_weights=False)
    model = peft.get_peft_model(model, config).train()
    inputs = padded_batch(model)
    ran = check_step(model, options={"compiler": compiler}, **inputs, labels=inputs["input_ids"], use_cache=False)
    assert (ran.backward["attention"], ran.backward["attention_grad"], ran.heavy) == (1, 1, {})


@pytest.mark.sweep
def test_a_model_that_is_set_up_for_checkpointing_evaluates_fused():
    model = build("llama", layers=1)
    model.gradient_checkpointing_enable()
    assert check(model, **padded_batch(model)).heavy == {}


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "autocast"), [("bert", None), ("gpt2", None), ("llama", torch.bfloat16)], ids=str)
def test_a_step_under_inductor_with_dropout_and_labels(name, autocast):
    model = build(name, layers=2).train()
    inputs = padded_batch(model)
    ran = check_step(model, options={"compiler": "inductor"}, autocast=autocast, **inputs, labels=inputs["input_ids"])
    assert (ran.backward["attention_grad"], ran.heavy) == (2, {})


@pytest.mark.sweep
@pytest.mark.parametrize("packs", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_one_model_alternates_between_training_and_generate(packs):
    theirs = build("llama", layers=1)
    ours = fxfuse.optimize(copy.deepcopy(theirs), **STRICT, pack_weights=packs)
    inputs, graphs = padded_batch(theirs, 2, 5), []
    for _ in range(2):
        tokens = []
        for model in (theirs, ours):
            model.train().zero_grad()
            for half in range(2):
                model(inputs["input_ids"].roll(half), labels=inputs["input_ids"]).loss.backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            tokens.append(model.eval().generate(**inputs, max_new_tokens=2))
        assert torch.equal(*tokens)
        assert_same(ours.state_dict(), theirs.state_dict())
        graphs.append(fxfuse.report(ours).graphs)
    assert graphs[0] == graphs[1]
