"""Pointwise ops on an attention's result, and heads of unusual sizes."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import Block, check, swept
from tests.training.support import check_step, leaves

HEADS, SIZE = 3, 12
WIDTH = HEADS * SIZE
WEIGHTS = {"q": (2 * WIDTH, WIDTH), "k": (WIDTH, WIDTH), "out": (WIDTH, WIDTH), "bias": (HEADS,), "few": (HEADS, WIDTH)}


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def written_out(q, k, v):
    return (q @ k.mT * 0.1).softmax(-1) @ v


def gated(attend, gate):
    def function(m, x):
        q, packed = F.linear(x, m.q).unflatten(-1, (HEADS, -1)).chunk(2, -1)
        k = F.linear(x, m.k).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        mixed = attend(q.transpose(1, 2), k, k).transpose(1, 2).contiguous()
        return F.linear(gate(m, x, mixed, packed).flatten(2), m.out)

    return Block(function, **WEIGHTS)


GATES = {
    "beside each head's query": lambda m, x, y, gate: y.flatten(2) * gate.flatten(2).float().sigmoid().to(y.dtype),
    "with a bias for each head": lambda m, x, y, gate: y * (F.linear(x, m.out).view_as(y) + m.bias[:, None]).sigmoid(),
    "one for each head": lambda m, x, y, gate: y * F.linear(x, m.few).sigmoid()[..., None],
    "one for each token": lambda m, x, y, gate: y.flatten(2) * x[..., :1],
    "an activation": lambda m, x, y, gate: F.hardswish(y.flatten(2)),
    "a selection": lambda m, x, y, gate: y.masked_fill(gate > 0, 2.0),
}
FIRST, *OTHERS = GATES


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("gate", "attend", "dtype"),
    [
        (FIRST, sdpa, torch.float32),
        swept(FIRST, sdpa, torch.bfloat16),
        *(swept(gate, attend, torch.float32) for gate in GATES for attend in (sdpa, written_out)),
    ],
)
def test_a_gate_has_no_launch_of_its_own(gate, attend, dtype):
    ran = check(gated(attend, GATES[gate]).to(dtype), torch.randn(2, 7, WIDTH, dtype=dtype))
    assert (ran.kernels, ran.work) == ({"matmul": 2, "attention": 1}, {})
    assert "gate or activation" in ran.reasons("fused")


@pytest.mark.parametrize(
    ("gate", "attend", "options"),
    [
        swept(FIRST, sdpa, {"kernels": "torch"}),
        swept(FIRST, sdpa, {"compiler": "inductor"}),
        (FIRST, written_out, {}),
        *(swept(gate, sdpa, {}) for gate in OTHERS),
    ],
)
def test_a_gate_trains(gate, attend, options):
    step = check_step(gated(attend, GATES[gate]), *leaves((2, 7, WIDTH)), options=options)
    assert "gate or activation" in step.reasons("fused")
    assert "kernels" in options or (step.backward["attention_grad"], step.heavy) == (1, {})


@pytest.mark.sweep
def test_a_gate_joins_a_decode_step_that_writes_its_cache():
    def function(m, q, new, keys, values, position, gate):
        assert q.shape[1::2] == values.shape[1::2] == (HEADS, SIZE)  # static, as after a projection
        keys, values = keys.index_copy_(2, position, new), values.index_copy_(2, position, q)
        return F.scaled_dot_product_attention(q, keys, values).transpose(1, 2).flatten(2) * gate.sigmoid()

    tokens, caches = ([torch.randn(2, HEADS, length, SIZE) for _ in range(2)] for length in (1, 300))
    ran = check(Block(function), *tokens, *caches, torch.tensor([7]), torch.randn(2, 1, WIDTH))
    assert (ran.kernels, ran.work) == ({"attention": 1}, {})


def heads(dtype, key_size, value_size):
    return leaves((2, 4, 19, key_size), (2, 2, 19, key_size), (2, 2, 19, value_size), dtype=dtype)


def grouped():
    return Block(lambda m, q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), w=(1,))


@pytest.mark.parametrize("sizes", [(512, 512), swept((192, 128)), swept((320, 24))], ids=str)
def test_a_wide_head_is_one_launch(sizes):
    ran = check(grouped(), *heads(torch.float32, *sizes))
    assert (ran.kernels, ran.work) == ({"attention": 1}, {})


@pytest.mark.sweep
@pytest.mark.parametrize("sizes", [(512, 512), (192, 128)], ids=str)
def test_a_wide_head_trains_in_half_precision(sizes):
    step = check_step(grouped().bfloat16(), *heads(torch.bfloat16, *sizes))
    assert (step.forward, step.backward["attention_grad"], step.heavy) == ({"attention": 1}, 1, {})


def test_a_wide_head_in_fp32_trains_on_torchs_kernels():
    step = check_step(grouped(), *heads(torch.float32, 260, 260))
    assert not step.forward and "in fp32, the backward kernel takes head sizes to 256" in step.reasons("declined")
