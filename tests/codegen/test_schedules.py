"""Every candidate that an H100 is offered for a decoder's ops, in the interpreter, on sizes that no tile divides."""

import pytest
import torch
import transformers

import fxfuse
from fxfuse.codegen.kernel import bind, candidates, reference
from fxfuse.runtime.accuracy import relative_error
from fxfuse.runtime.tuning import tuner
from fxfuse.runtime.tuning.chooser import Chooser
from testbed.models import padded_batch, randomise
from tests.support import STRICT

COMMON = {"num_hidden_layers": 1, "vocab_size": 37, "bos_token_id": 0, "eos_token_id": 1}
CONFIGS = {
    "qwen3": transformers.Qwen3Config(
        hidden_size=70, intermediate_size=35, num_attention_heads=3, num_key_value_heads=1, head_dim=24, **COMMON
    ),
    "gptj": transformers.GPTJConfig(n_embd=20, n_head=1, n_inner=70, rotary_dim=6, **COMMON),
    "gpt2": transformers.GPT2Config(n_embd=20, n_head=1, n_inner=70, **COMMON),
}
# Against the fp32 yardstick, half precision may differ by a rounding of the factors and one of the result.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-7}


def calls_of(monkeypatch, name, dtype, batch, length, before):
    """The ops' calls, on the model's own tensors, when `length` tokens follow others in a static cache."""
    model = randomise(transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).eval(), 5.0).to(dtype)
    ids, mask = padded_batch(model, batch, before + length).values()
    cache, calls = transformers.StaticCache(model.config, max_cache_len=before + length + 75), []
    monkeypatch.setattr(
        Chooser, "run", lambda self, device, call: calls.append(call) or reference(call.spec, call.tensors)
    )
    with torch.no_grad():
        model(ids[:, :before], attention_mask=mask[:, :before], past_key_values=cache)
        fxfuse.optimize(model, **STRICT, disable=["norm"] * (name == "gpt2"))
        model(ids[:, before:], attention_mask=mask, past_key_values=cache)
    return calls


def as_interpreted(schedule):
    """The interpreter ignores stages and warps."""
    tile = schedule.tile
    return (
        (schedule.name.startswith("staged"), tile.m, tile.n, tile.k, tile.splits, tile.persistent)
        if tile
        else schedule.name
    )


@pytest.mark.parametrize(
    ("name", "dtype", "batch", "length", "before"),
    [
        pytest.param("qwen3", torch.bfloat16, 1, 1, 190, marks=pytest.mark.oldest),
        ("gptj", torch.float32, 1, 1, 190),
        ("gpt2", torch.bfloat16, 1, 1, 10),
        ("qwen3", torch.float32, 3, 5, 21),
        pytest.param("gptj", torch.bfloat16, 2, 3, 190, marks=pytest.mark.sweep),
        ("qwen3", torch.bfloat16, 1, 45, 3),
    ],
    ids=str,
)
def test_every_candidate_agrees_with_the_reference(monkeypatch, watched, name, dtype, batch, length, before):
    calls = calls_of(monkeypatch, name, dtype, batch, length, before)
    assert [bool(call.spec.new) for call in calls if call.spec.skeleton == "attention"] == [True]
    for call in calls:
        tensors = [tensor.detach() for tensor in call.tensors]
        expected = tuner.expected(call.spec, tensors)
        for schedule in {as_interpreted(each): each for each in candidates(watched, call, vendor=True)}.values():
            tuner.fill_with_nan(trial := bind(call.spec, tensors))
            actual = tuner.results(call.spec, tensors, schedule.run(watched, trial))
            for got, want in zip(actual, expected, strict=True):
                assert got.isfinite().all(), schedule
                assert relative_error(got, want) <= TOLERANCES[dtype], schedule
    tiles = {tile for _, tile, _ in watched.launched}
    assert any(tile.splits > 1 for tile in tiles) == (before == 190)
