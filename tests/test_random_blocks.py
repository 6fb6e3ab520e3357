"""Transformer blocks put together from random spellings, with or without one change of meaning."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from testbed.audit import leftovers, rewritten_graphs
from tests.support import Block, check

N = 4  # the batch, the length, the heads and their size, so that no wrong match is saved by a shape
D = N * N
MUTATIONS = (
    *("norm axis", "eps outside", "no centring", "norm cast", "statistic returned", "write in the norm"),
    *("softmax axis", "mask first", "score cast", "scores returned", "probabilities returned", "write to the keys"),
    *("alpha", "keys transposed", "activation first", "hidden returned", "gate cast", "write to the input"),
)


def mean(x, axis):
    return x.mean(axis, keepdim=True)


def norm(m, x, spelling, mutation, extras):
    axis = 1 if mutation == "norm axis" else -1
    if spelling == "builtin" and not (mutation or "").count("norm"):
        return F.layer_norm(x, (D,), m.scale, m.shift, 0.1)
    centred = x * 1.5 if mutation == "no centring" else x - mean(x, axis)
    variance = {
        "var": lambda: x.var(axis, correction=0, keepdim=True),
        "var_mean": lambda: torch.var_mean(x, axis, keepdim=True)[0],
        "dropped axis": lambda: (centred * centred).sum(axis).div(D).unsqueeze(axis),
    }.get(spelling, lambda: mean(centred.pow(2), axis))()
    if mutation == "statistic returned":
        extras.append(variance)
    if mutation == "write in the norm":
        centred.mul_(0.5)
    if mutation == "norm cast":
        centred = centred.bfloat16().float()
    deviation = variance.sqrt() + 0.1 if mutation == "eps outside" else (variance + 0.1).sqrt()
    if spelling == "in place":
        return centred.div(deviation).mul_(m.scale).add_(m.shift)
    return centred / deviation * m.scale + m.shift


LINEARS = {
    "linear": lambda x, weight, bias: F.linear(x, weight, bias),
    "matmul": lambda x, weight, bias: x @ weight.T + bias,
    "addmm": lambda x, weight, bias: torch.addmm(bias, x.reshape(-1, D), weight.T).view(x.shape),
    "einsum": lambda x, weight, bias: bias + torch.einsum("oi,bsi->bso", weight, x),
    "left": lambda x, weight, bias: (weight @ x.mT + bias[:, None]).mT,
}
PRODUCTS = {  # each gives the scores of [batch, length, heads, size] factors, their keys' axis, and the second product
    "matmul": lambda q, k, v: (
        q.transpose(1, 2) @ k.permute(0, 2, 3, 1),
        3,
        lambda p: (p @ v.transpose(1, 2)).transpose(1, 2),
    ),
    "einsum": lambda q, k, v: (
        torch.einsum("bihd,bjhd->bhij", q, k),
        3,
        lambda p: torch.einsum("bhij,bjhd->bihd", p, v),
    ),
    "heads last": lambda q, k, v: (
        torch.einsum("bihd,bjhd->bijh", q, k),
        2,
        lambda p: torch.einsum("bjhd,bijh->bihd", v, p),
    ),
    "keys first": lambda q, k, v: (
        k.transpose(1, 2) @ q.permute(0, 2, 3, 1),
        2,
        lambda p: (v.permute(0, 2, 3, 1) @ p).permute(0, 3, 1, 2),
    ),
}
MASKINGS = {
    "filled": lambda s, mask: s.masked_fill(~mask, -1e4),
    "in place": lambda s, mask: s.masked_fill_(mask == 0, torch.finfo(s.dtype).min),
    "selected": lambda s, mask: torch.where(mask, s, -math.inf),
    "added": lambda s, mask: s + (1.0 - mask.float()) * -1e4,
}
SOFTMAXES = {
    "op": lambda s, axis: s.softmax(axis),
    "logs": lambda s, axis: s.log_softmax(axis).exp(),
    "by hand": lambda s, axis: (e := (s - s.max(axis, True).values).exp()) / e.sum(axis, True),
}
ACTIVATIONS = {
    "gelu": F.gelu,
    "erf": lambda h: h * 0.5 * (1 + torch.erf(h / math.sqrt(2))),
    "squared": lambda h: h.clamp(min=0) ** 2,
    "quick": lambda h: h / (1 + torch.exp(-1.702 * h)),
    "in place": lambda h: F.silu(h, inplace=True),
}


def block(spelled, mutation):
    linear, activation = LINEARS[spelled["linear"]], ACTIVATIONS[spelled["activation"]]

    def forward(m, x, mask):
        extras = []
        h = norm(m, x, spelled["norm"], mutation, extras)
        q = linear(h, m.q, m.shift)
        if mutation == "write to the input":
            h.add_(1.0)
        q, k, v = (t.unflatten(-1, (N, N)) for t in (q, linear(h, m.k, m.scale), linear(h, m.v, m.shift)))
        scores, axis, mix = PRODUCTS[spelled["product"]](q, k.mT if mutation == "keys transposed" else k, v)
        if mutation == "write to the keys":
            v.add_(k.mul_(2))
        masking = MASKINGS[spelled["masking"]]
        scores = masking(scores, mask) * 0.5 if mutation == "mask first" else masking(scores * 0.5, mask)
        if mutation == "score cast":
            scores = scores.bfloat16().float()
        probabilities = SOFTMAXES[spelled["softmax"]](scores, 1 if mutation == "softmax axis" else axis)
        attended = linear(mix(probabilities).flatten(2), m.out, m.shift)
        x = torch.add(x, attended, alpha=2 if mutation == "alpha" else 1)
        h = F.rms_norm(x, (D,), m.scale)
        hidden = (
            linear(activation(h * 1.0), m.q, m.shift) if mutation == "activation first" else linear(h, m.q, m.shift)
        )
        extras += {"scores returned": [scores], "probabilities returned": [probabilities]}.get(mutation, [])
        extras += [hidden] * (mutation == "hidden returned")
        gate = linear(h, m.k, m.scale)
        gate = (gate > 0).half().float() if mutation == "gate cast" else gate
        return x + linear(activation(hidden) * gate, m.v, m.shift), extras

    return Block(forward, scale=(D,), shift=(D,), **dict.fromkeys(("q", "k", "v", "out"), (D, D)))


SPELLINGS = st.fixed_dictionaries(
    {
        "norm": st.sampled_from(["builtin", "written out", "var", "var_mean", "dropped axis", "in place"]),
        "linear": st.sampled_from(list(LINEARS)),
        "product": st.sampled_from(list(PRODUCTS)),
        "masking": st.sampled_from(list(MASKINGS)),
        "softmax": st.sampled_from(list(SOFTMAXES)),
        "activation": st.sampled_from(list(ACTIVATIONS)),
    }
)


def run(spelled, mutation):
    """Asserts the untouched block's results, and returns what is not fused."""
    torch.manual_seed(0)
    torch.compiler.reset()
    mask = (torch.rand(N, 1, N, N) > 0.3) | torch.eye(N, dtype=torch.bool)
    with rewritten_graphs() as graphs:
        ran = check(block(spelled, mutation), torch.randn(N, N, D), mask)
    assert ran.kernels["matmul"]
    assert not ran.heavy or ran.reasons("missed", "declined")
    (gm,) = graphs
    return [each.what for each in leftovers(gm.graph, {}, layers_only=False)]


def seeded(count):
    phases, quiet = [Phase.generate], list(HealthCheck)
    return settings(max_examples=count, deadline=None, derandomize=True, phases=phases, suppress_health_check=quiet)


COUNTS = [2, pytest.param(60, marks=pytest.mark.sweep)]


@pytest.mark.parametrize("count", COUNTS)
def test_any_spelling_is_fully_fused(count):
    @seeded(count)
    @given(SPELLINGS)
    def holds(spelled):
        assert run(spelled, None) == []

    holds()


@pytest.mark.parametrize("count", COUNTS)
def test_a_mutation_keeps_its_own_meaning_or_stays_with_a_reason(count):
    @seeded(2 * count)
    @given(SPELLINGS, st.sampled_from(MUTATIONS))
    def holds(spelled, mutation):
        run(spelled, mutation)

    holds()
