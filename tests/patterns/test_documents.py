"""Packed sequences: the same results and gradients, with no mask in memory and no read of another document's tiles."""

import dataclasses
import math
from unittest import mock

import pytest
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import fxfuse
from fxfuse.codegen.attention.spec import Span
from fxfuse.runtime import devices
from fxfuse.runtime.spans import renumbered, spans
from testbed import models
from tests.patterns.test_mask import APPLIED
from tests.support import Block, check, swept
from tests.training.support import check_step, leaves
from tests.watched import times_touched

LENGTH = 103  # which no other size is a multiple of
DOCUMENTS = [[40, 1, 62], [7, 70, 26]]


def positions(documents=DOCUMENTS):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in documents])


def counted(documents=DOCUMENTS):
    return (positions(documents) == 0).cumsum(-1)


@pytest.fixture
def calls(monkeypatch):
    """The calls of kernels, on the interpreter's tiles. A GPU's tiles would take several times as long."""
    real, seen = devices.Interpreter.launch, []

    def launch(device, source, call, tile):
        seen.append(dataclasses.replace(call, tensors=[tensor.clone() for tensor in call.tensors]))
        real(device, source, call, tile)

    monkeypatch.setattr(devices.Interpreter, "launch", launch)
    return seen


def square_tensors(model, *args, **kwargs):
    """The shapes with two axes of tokens that the ops of a step take. Its kernels do not run."""
    with (
        mock.patch.object(type(devices.device_for(torch.device("cpu"))), "launch"),
        profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace,
    ):
        output = model(*args, **kwargs)
        if (output := getattr(output, "logits", output)).requires_grad:
            output.sum().backward()
    shapes = {tuple(shape) for event in trace.events() for shape in event.input_shapes if shape}
    assert any(LENGTH in shape for shape in shapes)
    return {shape for shape in shapes if shape.count(LENGTH) > 1}


def assert_spans(call, seen):
    """They are exactly those of the dense mask `seen`."""
    forward = getattr(call.spec, "forward", call.spec)
    given = forward.split(call.tensors[: -4 if forward is not call.spec else None]).spans
    given, exact = torch.broadcast_tensors(given, spans(seen, [], [], [], LENGTH, False, seen.device))
    has_keys = exact[..., 0] < exact[..., 1]
    assert torch.equal(given[has_keys], exact[has_keys])
    assert (given[~has_keys][:, 0] >= given[~has_keys][:, 1]).all()


def same(ids):
    return ids[:, :, None] == ids[:, None, :]


def causal():
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()


SHUFFLED = torch.tensor([[2**40 + 1] * 30 + [2**40] * 40 + [-5] * 20 + [2**40 + 1] * 13, [9] * 50 + [3] * 53])
# Each takes the positions, ids in no order, and which tokens are not padding. The number is that of the operands.
MASKS = {
    "counted": (lambda p, ids, real: (same((p == 0).cumsum(-1)) & causal())[:, None], 0),
    "counted from 0, in both directions": (lambda p, ids, real: same((p == 0).long().cumsum(1) - 1)[:, None], 0),
    "counted, with padding": (
        lambda p, ids, real: same((p == 0).cumsum(-1))[:, None] & causal() & real[:, None, None],
        1,
    ),
    "any ids": (lambda p, ids, real: same(ids).tril().unsqueeze(1), 2),
    "any ids, negated": (lambda p, ids, real: ~(ids[:, None, None] != ids[:, None, :, None]), 2),
    "any ids, for the whole batch": (lambda p, ids, real: (ids[0] == ids[0, :, None]) & causal(), 2),
    "any ids, with padding": (
        lambda p, ids, real: (same(ids) & real[:, None] & real[:, :, None]).view(2, 1, LENGTH, LENGTH) & causal(),
        3,
    ),
    "queries whose id no key has": (lambda p, ids, real: (ids.flip(0)[:, :, None] % 9 == ids[:, None] % 9)[:, None], 2),
    "ids of both kinds": (lambda p, ids, real: (same(ids) & same((p == 0).cumsum(-1)))[:, None], 2),
}
REAL = torch.stack([(torch.arange(LENGTH) - 33).abs() > 8, torch.arange(LENGTH) < 90])


def attending(applied, built):
    return Block(lambda m, q, k, v, *rest: APPLIED[applied](q, k, v, built(*rest)))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("applied", "name"),
    [
        *((applied, name) for applied in ("sdpa", "selected") for name in MASKS),
        *((applied, "counted, with padding") for applied in ("sdpa, added", "filled", "added")),
    ],
)
def test_a_users_own_mask(calls, applied, name):
    (built, operands), rest = MASKS[name], (positions(), SHUFFLED, REAL)
    model, factors = attending(applied, built), leaves(*[(2, 1, LENGTH, 8)] * 3)
    ran = check_step(model, *factors, *rest)
    assert (ran.forward["attention"], ran.backward["attention_grad"], ran.heavy) == (1, 1, {})
    assert len(calls[0].spec.operands) == operands
    for call in (calls[0], calls[-1]):
        assert_spans(call, built(*rest))
    assert square_tensors(model, *factors, *rest) == set()


@pytest.mark.sweep
@pytest.mark.parametrize("applied", ["sdpa", "filled", "added"])
@pytest.mark.parametrize("name", ["counted, with padding", "any ids, with padding"])
def test_gradients_on_a_gpus_tiles(watched, applied, name):
    ran = check_step(attending(applied, MASKS[name][0]), *leaves(*[(2, 1, LENGTH, 8)] * 3), positions(), SHUFFLED, REAL)
    assert (ran.backward["attention_grad"], watched.last("attention_grad")[1].m) == (1, 32)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["any ids", "counted"])
def test_inference_reads_no_tile_of_another_document(watched, name):
    rest = positions(), SHUFFLED, REAL
    ran = check(attending("sdpa", MASKS[name][0]), *torch.randn(3, 2, 1, LENGTH, 8), *rest)
    call, tile, touched = watched.last("attention")
    seen = torch.stack([block.any(-2) for block in MASKS[name][0](*rest).split(tile.m, -2)])
    between = (seen.cumsum(-1) > 0) & (seen.flip(-1).cumsum(-1).flip(-1) > 0)
    assert torch.equal(times_touched(call.tensors[1], touched)[..., 0], between.sum(0))
    assert "packed sequences" in ran.reasons("fused")


@pytest.mark.parametrize("seed", range(5))
def test_spans_are_exact_for_any_ids(seed):
    torch.manual_seed(seed)
    of_queries, of_keys = torch.randint(-2, 4, (3, 2, 9, 1)) * 2**61, torch.randint(-2, 3, (3, 1, 1, 14)) * 2**61
    real, first, end = torch.rand(3, 1, 1, 14) < 0.7, torch.randint(-2, 9, (9, 1)), torch.randint(17, (9, 1))
    ids, index = renumbered(of_queries, of_keys), torch.arange(14)
    assert torch.equal(ids[0] == ids[1], of_queries == of_keys)
    seen = (of_queries == of_keys) & real & (first <= index) & (index < end)
    found = spans(real, [first], [end], [], 14, True, real.device, [], ids)
    for row, span in zip(seen.flatten(0, 2), found.flatten(0, 2).tolist(), strict=True):
        live = index[row].tolist()
        kind = Span.SOLID if live and len(live) == live[-1] + 1 - live[0] else Span.MIXED
        assert span == ([live[0], live[-1] + 1, kind] if live else [0, 0, Span.UNSURE])


def decoder(name, attention):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    window = {} if name == "Llama" else {"sliding_window": 45, "head_dim": 16}
    config = getattr(transformers, f"{name}Config")(
        **sizes, **window, vocab_size=50, num_hidden_layers=1 + (name == "Gemma2"), attn_implementation=attention
    )
    return models.randomise(getattr(transformers, f"{name}ForCausalLM")(config), gain=5.0)


def packed_batch(rows=2):
    return {"input_ids": torch.randint(50, (2, LENGTH)), "position_ids": positions()[:rows], "use_cache": False}


def seen_by(window, rows=2):
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    return (same(counted()[:rows]) & (distance >= 0) & (distance < window))[:, None]


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("name", "attention", "rows", "settings"),
    [
        ("Mistral", "sdpa", 2, ""),
        *(swept(name, "eager", 2, "") for name in ("Llama", "Mistral", "Gemma2")),
        *(swept(name, "sdpa", 1, "") for name in ("Llama", "Mistral")),
        swept("Llama", "sdpa", 2, "checkpointed"),
        swept("Gemma2", "eager", 2, "checkpointed"),
        swept("Mistral", "sdpa", 2, "checkpointed, under Inductor"),
        swept("Llama", "eager", 1, "under Inductor"),
    ],
)
def test_a_decoder_trains_on_positions_that_restart(calls, name, attention, rows, settings):
    model, inputs = decoder(name, attention).train(), packed_batch(rows)
    if "checkpointed" in settings:
        model.gradient_checkpointing_enable()
    ran = check_step(model, **inputs, options={"compiler": "inductor"} if "Inductor" in settings else None)
    windows = {"Llama": [math.inf], "Mistral": [45], "Gemma2": [45, math.inf]}[name]
    assert (ran.backward["attention_grad"], ran.heavy) == (len(windows), {})
    backward = [call for call in calls if call.spec.skeleton == "attention_grad"][::-1]
    for call, window in zip(backward, windows, strict=False):
        assert call.spec.forward.operands == ()
        assert_spans(call, seen_by(window, rows))
    assert square_tensors(model, **inputs) == set()


@pytest.mark.sweep
@pytest.mark.oldest
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("padded_outputs", [True, False])
def test_a_decoder_infers_on_positions_that_restart(watched, attention, padded_outputs):
    model, inputs = decoder("Mistral", attention).eval(), packed_batch()
    assert check(model, **inputs, options={"padded_outputs": padded_outputs}).kernels["attention"] == 1
    assert_spans(watched.last("attention")[0], seen_by(45))
    with torch.no_grad():
        assert square_tensors(model, **inputs) == set()
        fxfuse.restore(model)
        assert square_tensors(model, **inputs) != set()
