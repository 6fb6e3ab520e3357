"""Writes small random blocks as Python source, so that a failing one can be read and run."""

import random

import torch
import torch.nn.functional as F

from tests.support import Block

N = 4  # the heads and their size
D = N * N
SHAPE = (N, N, D)  # of every tensor: with equal sizes, no wrong match is saved by a shape
PARAMETERS = {
    **dict.fromkeys(("w0", "w1", "w2"), (D, D)),
    **dict.fromkeys(("b0", "b1"), (D,)),
    "wide": (2 * D, D),
    "row": (1, D),
    "whole": SHAPE,
    "gain": (),
}

# `{a}`, `{b}` and `{c}` are earlier tensors, `{w}` is a matrix, and `{u}` and `{v}` are vectors.
LINEARS = (
    "F.linear({a}, {w})",
    "F.linear({a}, {w}, {u})",
    "F.linear({a}, {w}, {u}) + {b}",
    "F.linear({a}, m.w0, {u}) + F.linear({b}, m.w1, {v})",
    "F.silu(F.linear({a}, m.w0)) * F.linear({a}, {w}, {u})",
    "{a} @ {w} + {u}",
    "torch.addmm({u}, {a}.reshape(-1, D), {w}).view(SHAPE)",
    "torch.mul(*F.linear({a}, m.wide).chunk(2, -1))",
    "F.linear({a}, m.wide)[..., :D]",
)
NORMS = (
    "F.layer_norm({a}, (D,))",
    "F.layer_norm({a}, (D,), {u}, {v})",
    "F.layer_norm({a} + {b}, (D,), {u}, {v})",
    "F.rms_norm({a}, (D,), {u}, 0.1)",
    "{a} * torch.rsqrt({a}.pow(2).mean(-1, keepdim=True) + 0.1) * (1 + {u})",
    "F.rms_norm({a}.unflatten(-1, (N, N)), (N,), {u}[:N], 0.1).flatten(2)",
)
ATTENTIONS = (
    "merged(sdpa(heads({a}), heads({b}), heads({c})))",
    "merged(sdpa(heads({a}), heads({b}), heads({c}), is_causal=True))",
    "merged(sdpa(rotated(heads({a})), rotated(heads({b})), heads({c}), mask))",
    "merged(sdpa(heads({a}), heads({b})[:, :2], heads({c})[:, 2:], enable_gqa=True))",
    "merged(sdpa(*(heads(F.linear({a}, w, {u})) for w in (m.w0, {w}, m.w2)), mask))",
    "merged((heads({a}) @ heads({b}).mT * 0.3).masked_fill(~mask, -torch.inf).softmax(-1) @ heads({c}))",
    "merged((heads({a}) @ heads({b}).mT * 0.3 + {u}.view(N, N)).softmax(-1) @ heads({c}))",
    "({a} @ {b}.mT * 0.1).softmax(-1) @ {c}",
)
POINTWISE = (
    *("F.gelu({a})", "F.relu({a})", "torch.tanh({a})", "torch.sigmoid({a}) * {b}", "{a}.clamp(-0.5, 1.0)"),
    *("{a} + {b}", "{a} + {b} + {c}", "{a} - 0.5 * {b}", "{a} * {u} + {v}", "{a} + m.row", "{a} + m.whole"),
    *("{a} * m.gain", "{a} * 1", "{a} + 0", "torch.where({a} > 0.3, {b}, {c})", "{a} * {b}[:, :1]"),
    *("F.dropout({a}, 0.25)", "F.dropout({a}, 0.0)"),
)
VIEWS = (
    *("{a}.transpose(0, 1)", "{a}.reshape(-1, D).view(SHAPE)", "{a}.contiguous()", "{a}.clone()", "{a}.detach()"),
    *("{a}[:]", "{a}.float()", "{a}[:, :1].expand(SHAPE)", "{a}.unflatten(-1, (N, N)).mT.flatten(2)"),
    "torch.cat([{a}[..., N:], {b}[..., :N]], -1)",
)
WRITES = ("{a}.add_({b})", "{a}.mul_(0.5)", "{a}.relu_()", "{a}.add_({u})", "{a}.copy_({b})", "zeroed_row({a})")
_STEPS = (LINEARS, LINEARS, LINEARS, NORMS, NORMS, ATTENTIONS, POINTWISE, POINTWISE, VIEWS, WRITES)

_ANGLES = torch.arange(N)[:, None] * torch.tensor([1.0, 0.1, 1.0, 0.1])
COS, SIN = _ANGLES.cos(), _ANGLES.sin()
sdpa = F.scaled_dot_product_attention


def heads(x):
    return x.unflatten(-1, (N, N)).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).flatten(2)


def rotated(x):
    return x * COS + torch.cat([-x[..., N // 2 :], x[..., : N // 2]], -1) * SIN


def zeroed_row(x):
    x[:, 0] = 0.0
    return x


def source(chance: random.Random):
    """Of `forward(m, x, y, mask)`. Eager may refuse it, for example where it writes to a tensor that autograd keeps."""
    names, lines = ["x", "y"], []

    def earlier():
        return chance.choice(names[-2:] if chance.random() < 0.7 else names)

    steps = [chance.choice(_STEPS) for _ in range(chance.randint(1, 6))]
    steps.insert(chance.randint(0, len(steps)), LINEARS)
    for number, kind in enumerate(steps):
        step = chance.choice(kind).format(
            **{name: earlier() for name in "abc"},
            **{name: chance.choice(["m.b0", "m.b1"]) for name in "uv"},
            w=chance.choice(["m.w0", "m.w1", "m.w2", "m.w0.T", "m.tied"]),
        )
        region = "with torch.no_grad(): " if chance.random() < 0.04 else ""
        lines.append(f"    {region}t{number} = {step}")
        names.append(f"t{number}")
    results = [names[-1], *chance.choices(names, k=chance.choice([0, 0, 1, 2]))]
    return "\n".join(["def forward(m, x, y, mask):", *lines, f"    return [{', '.join(results)}]"])


def block(text, chance: random.Random):
    """One weight has two names, and some are frozen."""
    namespace = dict(globals())
    exec(text, namespace)
    model = Block(namespace["forward"], **PARAMETERS)
    model.tied = model.w1
    for parameter in model.parameters():
        parameter.requires_grad_(chance.random() < 0.85)
    return model
