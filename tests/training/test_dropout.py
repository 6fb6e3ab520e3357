"""Dropout inside fused kernels."""

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.runtime.schedules import launches
from tests.support import STRICT, Block
from tests.training.support import check_step, leaves

ATTENTIONS = {
    "sdpa": lambda m, q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, scale=1.0),
    "written out": lambda m, q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.3) @ v,
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_on_the_cpu_an_attention_draws_eagers_mask(name):
    ran = check_step(Block(ATTENTIONS[name]), *leaves(*[(2, 2, 8, 8)] * 3))
    assert (ran.forward, ran.backward["attention_grad"], ran.heavy) == ({"attention": 1}, 1, {})


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_joins_the_epilogue(inplace):
    block = Block(lambda m, x: F.dropout(F.linear(x, m.w, m.b), 0.25, inplace=inplace) + x, w=(8, 8), b=(8,))
    ran = check_step(block, *leaves((8, 8, 8)))
    assert (ran.forward, ran.backward) == ({"matmul": 1}, {"row": 1, "matmul": 2})
    assert "residual add" in ran.reasons("fused")


@pytest.mark.oldest
@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_a_gpus_hashed_mask_has_the_rate_and_is_the_same_in_both_directions(name, compiler, monkeypatch):
    monkeypatch.setattr("fxfuse.passes.dropout.hashes_masks", lambda device: True)
    model = fxfuse.optimize(Block(ATTENTIONS[name]), **STRICT | {"compiler": compiler})
    # With the identity for values, the result is the dropped probabilities themselves.
    q, k = (t * 0.3 for t in leaves(*[(2, 3, 64, 16)] * 2))
    inputs = [q, k, torch.eye(64).repeat(2, 3, 1, 1).requires_grad_()]
    with launches() as launched:
        out = model(*inputs)
        ours = torch.autograd.grad(out, inputs, g := torch.randn_like(out))
    assert not any(own.rows and own.columns for own in launched[0].spec.operands)
    kept = out != 0
    expected = ((q @ k.mT).softmax(-1) * kept / 0.7) @ inputs[2]
    torch.testing.assert_close((out, ours), (expected, torch.autograd.grad(expected, inputs, g)))

    # Four standard deviations, for the rate and for the independence of neighbours along each axis.
    assert abs(kept.float().mean() - 0.7) < 0.012
    for other in (*(kept.roll(1, axis) for axis in range(4)), model(*inputs) != 0):
        assert abs((kept & other).float().mean() - 0.49) < 0.02
    seeded = []
    for mode in (torch.enable_grad, torch.no_grad):  # as a reentrant checkpoint runs it
        torch.manual_seed(5)
        with mode():
            seeded.append(model(*inputs))
    assert torch.equal(*seeded)
