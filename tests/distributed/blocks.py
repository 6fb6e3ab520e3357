"""Hand-written layers. Their sizes are as equal as they can be, and their names say nothing."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, SIZE = 16, 4, 4


class Part(nn.Module):
    """`function(self, x, ...)` with the given attributes. A pair of sizes stands for a linear."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, each in attributes.items():
            setattr(self, name, nn.Linear(*each) if isinstance(each, tuple) else each)

    def forward(self, x, *others):
        return self.function(self, x, *others)


def separate(function, keys=WIDTH, **attributes):
    return Part(function, a=(WIDTH, WIDTH), b=(WIDTH, keys), c=(WIDTH, keys), z=(WIDTH, WIDTH), **attributes)


def packed(function, width=3 * WIDTH, **attributes):
    return Part(function, a=(WIDTH, width), z=(WIDTH, WIDTH), **attributes)


def mlp(function, width=32, inner=32, **attributes):
    return Part(function, a=(WIDTH, width), z=(inner, WIDTH), **attributes)


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


def heads(x):
    return x.unflatten(-1, (-1, SIZE)).transpose(1, 2)


def projected(m, x):
    return heads(m.a(x)), heads(m.b(x)), heads(m.c(x))


def attend(m, q, k, v, bias=0.0):
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + bias
    return m.z((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def sizes_from_the_input(m, x):
    batch, length, width = x.shape
    q, k, v = (each.view(batch, length, m.n, width // m.n).transpose(1, 2) for each in m.a(x).split(m.e, dim=2))
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return m.z(y.transpose(1, 2).contiguous().view(batch, length, width))


def literal_sizes(m, x):
    q, k, v = m.a(x).reshape(*x.shape[:2], 3, 4, 4).permute(2, 0, 3, 1, 4).unbind(0)
    return attend(m, q, k, v)


def literal_slices(m, x):
    y = m.a(x)
    q, k, v = (each.view(*x.shape[:2], 4, -1).transpose(1, 2) for each in (y[..., :16], y[..., 16:32], y[..., 32:]))
    return attend(m, q, k, v)


def folded_heads(m, x):
    batch, length, _ = x.shape
    q, k, v = (f(x).view(batch, -1, m.n, m.d).transpose(1, 2).reshape(batch * m.n, -1, m.d) for f in (m.a, m.b, m.c))
    y = torch.bmm(torch.bmm(q * m.d**-0.5, k.transpose(1, 2)).softmax(-1), v)
    return m.z(y.view(batch, m.n, length, m.d).transpose(1, 2).reshape(batch, length, m.e))


def einsums(m, x):
    q, k, v = (f(x).view(*x.shape[:2], m.n, -1) for f in (m.a, m.b, m.c))
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / 2).softmax(-1)
    return m.z(torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2))


def packed_groups(m, x):
    q, k, v = map(heads, m.a(x).split(m.widths, -1))
    return attend(m, q, k.repeat_interleave(m.g, 1), v.repeat_interleave(m.g, 1))


def one_key_head(m, x):
    return attend(m, *map(heads, m.a(x).split([16, 4, 4], -1)))


def learned_bias(m, x):
    q, k, v = projected(m, x)
    return attend(m, q * m.t, k, v, m.p[:, : x.shape[1], : x.shape[1]] * m.s[:, None, None])


def slopes(count, x):
    return (2.0 ** -torch.arange(1, count + 1))[:, None, None] * torch.arange(x.shape[1])


def rotated_in_place(m, x):
    q, k, v = (each.clone() for each in projected(m, x))
    q[..., :2] = q[..., :2].flip(-1) * 2
    return attend(m, q, k, v)


def with_past(m, x):
    def step(x, past):
        q, k, v = projected(m, x)
        k, v = (torch.cat([old, new], 2) for old, new in zip(past, (k, v), strict=True)) if past else (k, v)
        return attend(m, q, k, v), (k, v)

    first, past = step(x, None)
    return first + step(x[:, -1:], past)[0]


def branches_on_values(m, x):
    y = x + m.z(m.a(x).relu())
    return y * 2 if y.sum() > m.a.in_features * -1e3 else y


def gate(m, x):
    up, gate = m.a(x).chunk(2, -1)
    return m.z(up * F.silu(gate))


def keeps_a_statistic(m, x):
    hidden = m.a(x).relu()
    m.statistic = hidden.detach().mean()
    return m.z(hidden)


def mixes_heads(m, x):
    q, k, v = projected(m, x)
    return attend(m, q, k, v - v.mean(1, keepdim=True))


def scales_by_its_width(m, x):
    hidden = m.a(x).relu()
    return m.z(hidden / hidden.shape[-1])


def only_in_training(m, x):
    hidden = m.a(x).relu()
    return m.z(hidden) + (hidden.square().mean() if m.training else 0)


def shared_layer():
    inner = mlp(lambda m, x: m.z(m.a(x).tanh()))
    return nn.Sequential(inner, nn.LayerNorm(WIDTH), inner)


# Each with the number of all-reduces in a call.
SPLIT = {
    "sizes from the input": (lambda: packed(sizes_from_the_input, n=HEADS, e=WIDTH), 1),
    "literal sizes": (lambda: packed(literal_sizes), 1),
    "literal slices": (lambda: packed(literal_slices), 1),
    "folded heads": (lambda: separate(folded_heads, n=HEADS, d=SIZE, e=WIDTH, index=HEADS), 1),
    "einsums": (lambda: separate(einsums, n=HEADS), 1),
    "packed groups": (lambda: packed(packed_groups, 32, widths=[16, 8, 8], g=2), 1),
    "one key head": (lambda: packed(one_key_head, 24), 1),
    "learned bias": (lambda: separate(learned_bias, p=weight(HEADS, 8, 8), s=weight(HEADS), t=weight(SIZE)), 1),
    "bias as an argument": (
        lambda: Part(
            lambda m, x: m.inner(x, slopes(HEADS, x)),
            inner=separate(lambda m, x, bias: attend(m, *projected(m, x), bias)),
        ),
        1,
    ),
    "rotated in place": (lambda: separate(rotated_in_place), 1),
    "with a past": (lambda: separate(with_past), 2),
    "branches on values": (lambda: mlp(branches_on_values), 1),
    "packed gate": (lambda: mlp(gate, 64), 1),
    "first linear is no module": (
        lambda: Part(lambda m, x: m.z(F.gelu(x @ m.w + m.b)), w=weight(WIDTH, 32), b=weight(32), z=(32, WIDTH)),
        1,
    ),
    "shared layer": (shared_layer, 2),
}
# Each with a part of its remark.
WHOLE = {
    "mixes heads": (lambda: separate(mixes_heads), "needs all of it"),
    "norm over all heads": (
        lambda: separate(lambda m, x: attend(m, heads(m.n(m.a(x))), heads(m.b(x)), heads(m.c(x))), n=nn.RMSNorm(WIDTH)),
        "works across the heads",
    ),
    "slopes made on the spot": (
        lambda: separate(lambda m, x: attend(m, *projected(m, x), slopes(m.n, x)), n=HEADS),
        "on the spot",
    ),
    "hidden state is returned": (lambda: mlp(lambda m, x: (m.z(h := m.a(x).relu()), h)), "returned or kept"),
    "keeps a statistic": (lambda: mlp(keeps_a_statistic), "needs all of it"),
    "scales by its width": (lambda: mlp(scales_by_its_width), "fixes a size"),
    "only in training": (lambda: mlp(only_in_training), "needs all of it"),
    "odd width": (lambda: mlp(lambda m, x: m.z(m.a(x).relu()), 33, 33), "33 channels do not divide"),
    "weight is read twice": (lambda: mlp(lambda m, x: m.z(m.a(x).relu()) + m.a.weight.sum()), "a.weight is also read"),
    "norm in the middle": (lambda: mlp(lambda m, x: m.z(m.n(m.a(x).relu())), n=nn.LayerNorm(32)), "recognised"),
    "last linear is no module": (
        lambda: Part(lambda m, x: m.a(x).relu() @ m.w, a=(WIDTH, 32), w=weight(32, WIDTH)),
        "not a module of its own",
    ),
    "torch's encoder layer": (lambda: nn.TransformerEncoderLayer(WIDTH, HEADS, 32, 0.0, batch_first=True), "whole"),
}
