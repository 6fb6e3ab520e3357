"""Whole models with their own loss, over a vocabulary of several chunks."""

import copy
import itertools

import pytest
import torch

import fxfuse
from fxfuse.codegen.matmul import loss as chunks
from fxfuse.runtime.accuracy import compare
from testbed import architectures
from testbed.training import Stepped, wrong_gradients
from tests.support import STRICT

BF16 = torch.bfloat16
NAMES = ["causal/llama", "causal/gemma2", "causal/gpt2", "masked/bert", "seq2seq/t5"]
SETTINGS = {
    "plain": {},
    "no logits": {"keep_logits": False, "kernels": "triton"},
    "all ignored": {"ignores": True},
    "all ignored, no logits": {"ignores": True, "keep_logits": False},
    "autocast": {"autocast": True},
    "bf16, no logits": {"dtype": BF16, "keep_logits": False, "kernels": "triton"},
    "checkpointing, no logits": {"checkpoints": True, "keep_logits": False},
    "Inductor": {"compiler": "inductor"},
    "Inductor, autocast, checkpointing, no logits": {"compiler": "inductor", "keep_logits": False}
    | {"autocast": True, "checkpoints": True},
}
QUICK = ("causal/gpt2", "checkpointing, no logits")


def accumulate(model, batches, autocast):
    """Several passes, which share their count of labels as in Trainer."""
    model.zero_grad()
    torch.manual_seed(1)
    count, outputs = sum((batch["labels"] != -100).sum() for batch in batches), []
    counted = (
        {"num_items_in_batch": count} if count and model.can_generate() and "T5" not in type(model).__name__ else {}
    )
    for batch in batches:
        with torch.autocast("cpu", BF16, enabled=autocast):
            outputs.append(model(**batch, **counted))
        outputs[-1].loss.backward()
    return Stepped(outputs, {name: each.grad for name, each in model.named_parameters()})


def check(name, monkeypatch, *, ignores=False, autocast=False, checkpoints=False, dtype=torch.float32, **options):
    model, inputs = architectures.build(name)
    monkeypatch.setattr(chunks, "chunk_width", lambda depth: model.config.vocab_size // 3 + 1)
    model.train().to(dtype)
    if checkpoints:
        model.gradient_checkpointing_enable()
    tokens = inputs.get("decoder_input_ids", inputs["input_ids"])
    batches = [inputs | {"labels": tokens.roll(i).masked_fill((tokens % 4 == i) | ignores, -100)} for i in range(4)]
    exact = accumulate(copy.deepcopy(model).float(), batches, False) if autocast or dtype == BF16 else None
    untouched = accumulate(model, batches, autocast)
    ours = accumulate(fxfuse.optimize(model, **STRICT | {"kernels": "torch"} | options), batches, autocast)

    assert wrong_gradients(ours, untouched, exact) == []
    keeps = options.get("keep_logits", True)
    assert all((output.logits is not None) == keeps for output in ours.output)
    # The losses are one vector, since the ratio of two single rounding errors can be anything.
    results = [
        each and [torch.stack([out[name] for out in each.output]) for name in ("loss", "logits")[: 1 + keeps]]
        for each in (ours, untouched, exact)
    ]
    assert [each for each in compare(*results) if not each.passed] == []
    assert all(output.loss.isnan() == ignores for output in ours.output)
    report = fxfuse.report(model)
    assert [remark.kind for remark in report.remarks if remark.rule == "loss"] == ["fused"]
    assert report.graphs == 1 or (checkpoints and name == "seq2seq/t5")  # which has graph breaks then


# The gradient of the keys' bias is zero but for rounding, and with dropout the CPU's SDPA rounds nothing inside.
MISSES = {("masked/bert", "bf16, no logits"): "the keys' bias has a gradient of 4.4 times eager's noise"}


def cases():
    for case in itertools.product(NAMES, SETTINGS):
        marks = [pytest.mark.xfail(reason=MISSES[case], strict=True)] if case in MISSES else []
        yield pytest.param(*case, marks=marks + [pytest.mark.sweep] * (case != QUICK))


@pytest.mark.parametrize(("name", "setting"), list(cases()))
def test_the_loss_and_every_gradient(name, setting, monkeypatch):
    check(name, monkeypatch, **SETTINGS[setting])
