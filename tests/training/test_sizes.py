"""Batches differ in size, so the backward pass, which AOTAutograd traces for Inductor, must fix no size either."""

import pytest
import torch
import torch.nn.functional as F

from testbed.models import build, padded_batch
from tests.integrations.test_quantised import with_lora
from tests.mixtures import mixture
from tests.support import Block, assert_same, swept
from tests.usage.pairs import Pair

SIZES = (3, 9), (2, 5), (4, 14)


def assert_one_graph(pair, loss):
    for model in (pair.ours, pair.theirs):
        for size in SIZES:
            torch.manual_seed(1)
            loss(model, *size).backward()
    assert_same(*([p.grad for p in model.parameters()] for model in (pair.ours, pair.theirs)))
    assert pair.graphs == 1


@pytest.mark.parametrize("is_frozen", [False, swept(True)])
def test_a_head_with_its_loss(is_frozen):
    def function(m, x, labels):
        return F.cross_entropy(F.linear((x * m.gain).cumsum(1), m.w).flatten(0, 1), labels.flatten())

    model = Block(function, gain=(8,), w=(2000 if is_frozen else 20, 8))
    model.w.requires_grad_(not is_frozen)
    pair = Pair(model, compiler="inductor", kernels="torch")
    assert_one_graph(pair, lambda model, *size: model(torch.randn(*size, 8), torch.randint(20, size)))


def padded(model, *size):
    inputs = padded_batch(model, *size)
    return model(**inputs, labels=inputs["input_ids"], use_cache=False).loss


def packed(model, batch, length):
    tokens, positions = torch.randint(20, (batch, length)), (torch.arange(length) % 4).repeat(batch, 1)
    return model(input_ids=tokens, position_ids=positions, labels=tokens, use_cache=False).loss


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("make", "loss", "options"),
    [
        pytest.param(lambda: build("llama", layers=1), padded, {"keep_logits": False}, id="no logits"),
        pytest.param(lambda: build("llama", layers=1), packed, {}, id="packed"),
        pytest.param(lambda: with_lora("nf4", torch.float32, prepared=False), padded, {}, id="QLoRA"),
        pytest.param(lambda: mixture("mixtral"), padded, {}, id="experts"),
    ],
)
def test_a_model(make, loss, options):
    assert_one_graph(Pair(make().train(), compiler="inductor", **options), loss)
