"""Short convolutions, and formulas that resemble them. Each input is [N, N, N]."""

import pytest
import torch
import torch.nn.functional as F

from tests.near_misses.tables import N, Outcome, assert_outcome, autocast, cases, poked


def causal(m, x, **settings):
    return F.conv1d(x, m.w[:, None], **{"padding": N - 1, "groups": N} | settings)


def windows(x, before=N - 1, after=0, axis=-1, flipped=(-1,), order=(0, 2, 1, 3), **padding):
    """Returns [batch, tokens, 2, 2, taps]."""
    unfolded = F.pad(x.mT, (before, after), **padding).unfold(axis, N, 1)
    return (unfolded.flip(flipped) if flipped else unfolded).permute(order).reshape(N, -1, 2, 2, N)


def by_token(m, k):
    return m.w.view(2, 2, N) + k[:, :, None, None, :]


def summed(product, axis=-1):
    return product.sum(axis).reshape(N, -1, N)


def weighted(**settings):
    return lambda m, q, k, v: summed(windows(q, **settings) * by_token(m, k)) + v


def regrouped(split, total=lambda product: product.sum(-1).reshape(N, N, N), weight=lambda m: m.b, step=1):
    """`split` gets the windows as [batch, tokens, channels, taps]."""

    def function(m, q, k, v):
        unfolded = F.pad(q, (step * (N - 1), 0)).unfold(-1, N, step)
        return total(split(unfolded.permute(0, 2, 1, 3)) * weight(m))

    return function


def as_shape(*sizes):
    return lambda x: x.reshape(sizes)


CONVOLUTIONS = {
    Outcome(convolution=1, left={"conv1d": 0, "slice": 0, "silu": 0, "add": 0}): {
        "causal": lambda m, q, k, v: F.silu(causal(m, q.mT, bias=m.b)[..., :N]),
        "with a residual": lambda m, q, k, v: causal(m, q.mT)[..., :N].mT + q,
        "two results": lambda m, q, k, v: ((y := causal(m, q)[..., :N].mT + m.b), F.silu(y) * k.amax(1, True)),
        "a factor for each channel": lambda m, q, k, v: causal(m, q)[..., :N] * m.b[:, None],
        "after a state": lambda m, q, k, v: causal(m, torch.cat([k, q], -1))[..., : 2 * N][..., -N:] * 2,
        "no padding": lambda m, q, k, v: causal(m, q, padding=0),
        "centred and dilated": lambda m, q, k, v: causal(m, q, dilation=2),
        "not sliced": lambda m, q, k, v: causal(m, q).mT * 2,
        "weights by token": weighted(),
        "not flipped": weighted(flipped=None),
        "padded at both ends": weighted(before=1, after=2),
        "the weights first": lambda m, q, k, v: summed(m.w.view(2, 2, N) * windows(q)),
    },
    Outcome(convolution=1, left={"slice": 1}): {
        "a slice of the channels": lambda m, q, k, v: causal(m, q)[:, 1:] * 2,
        "a slice of the middle": lambda m, q, k, v: causal(m, q)[..., 1:5] * 2,
        "every second token": lambda m, q, k, v: causal(m, q)[..., ::2] * 2,
        "the whole is also read": lambda m, q, k, v: ((y := causal(m, q))[..., :N] * 2, y),
        "the slice is returned": lambda m, q, k, v: causal(m, q)[..., :N],
    },
    Outcome(convolution=1, left={"permute": 1}): {
        "the batch is swapped": lambda m, q, k, v: causal(m, q, padding=1).transpose(0, 1) * 2,
    },
    Outcome(convolution=1, left={"pad": 1}): {
        "padded with ones": weighted(value=1.0),
        "padded by reflection": weighted(mode="reflect"),
        "cropped": lambda m, q, k, v: summed(windows(q, 4, -1) * by_token(m, k)),
    },
    Outcome(convolution=1, left={"add": 1}): {
        "a scaled term": lambda m, q, k, v: summed(windows(q) * torch.add(m.b, m.w.view(2, 2, N), alpha=2)),
        "a constant term": lambda m, q, k, v: summed(windows(q) * (m.w.view(2, 2, N) + 1)),
    },
    Outcome(left={"conv1d": 1}): {
        "strided": lambda m, q, k, v: causal(m, q, stride=2),
        "one tap": lambda m, q, k, v: F.conv1d(q, m.b[:, None, None], groups=N),
        "groups of two": lambda m, q, k, v: F.conv1d(q, m.w.view(N, 2, 2), groups=2),
        "two results for each channel": lambda m, q, k, v: F.conv1d(q, m.packed[:, None], groups=N),
        "no batch": lambda m, q, k, v: causal(m, q[0]),
    },
    Outcome(left={"unfold": 1}): {
        "flipped tokens": weighted(flipped=(2,)),
        "tokens and channels swapped": weighted(order=(0, 1, 2, 3)),
        "batch and tokens swapped": weighted(order=(2, 0, 1, 3)),
        "windows of channels": lambda m, q, k, v: (
            (F.pad(q, (0, 0, 3, 0)).unfold(1, N, 1).permute(0, 2, 1, 3).reshape(N, N, 2, 2, N) * m.b)
            .sum(-1)
            .reshape(N, N, N)
        ),
        "a sum over the groups": regrouped(as_shape(N, N, N, 1, N), lambda y: y.sum(2).reshape(N, N, N)),
        "a mean": regrouped(as_shape(N, N, 2, 2, N), lambda y: y.mean(-1).reshape(N, N, N)),
        "a norm for a reshape": regrouped(as_shape(N, N, N, 1, N), lambda y: y.sum(-1).norm(dim=-1)),
        "six axes": regrouped(as_shape(N, N, 2, 1, N, 2), lambda y: y.sum(4).reshape(N, N, N), lambda m: m.b[:2]),
        "windows that are broadcast": regrouped(
            as_shape(N, N, 2, 1, 2 * N), weight=lambda m: m.w.view(2, 2 * N).repeat(N, N, 2, 1, 1)
        ),
        "a function of the windows": regrouped(lambda x: x.sin().reshape(N, N, 2, 2, N)),
        "other samples": regrouped(as_shape(2, 2 * N, 2, 2, N), lambda y: y.sum(-1).reshape(2, 2 * N, N)),
        "other samples for the weights": regrouped(as_shape(2, 2 * N, 2, 2, N)),
        "every second window": regrouped(as_shape(N, N, 2, 2, N), step=2),
        "a quotient": lambda m, q, k, v: summed(windows(q) / m.b),
        "times a number": lambda m, q, k, v: summed(windows(q) * 2),
        "windows that are also read": lambda m, q, k, v: (summed((w := windows(q)) * m.b), w),
    },
    Outcome(left={"unfold": 2}): {"windows of windows": regrouped(lambda x: x.unfold(2, N, 1))},
    Outcome("more than 8 taps"): {
        "long": lambda m, q, k, v: F.conv1d(q, m.w.repeat(1, 3)[:, None], padding=11, groups=N),
    },
    Outcome("differ in dtype"): {"under autocast": lambda m, q, k, v: autocast(causal, m, q)},
    Outcome("not torch.float64"): {"float64": lambda m, q, k, v: F.conv1d(q.double(), m.w[:, None].double(), groups=N)},
}


@pytest.mark.parametrize(("outcome", "function"), cases(CONVOLUTIONS))
def test_convolutions(outcome, function):
    assert_outcome(outcome, function)


def test_a_write_between_the_convolution_and_its_slice():
    def function(m, q, k, v):
        whole = causal(m, q)
        return whole[..., :N] + poked(q)

    assert_outcome(Outcome(convolution=1, left={"add": 1}), function)


def test_slices_padding_and_groups_that_vary():
    def function(m, q, k, v):
        x = m.w[:, :1] * q[:, :1]  # with a fixed number of channels
        grouped = k.unfold(-1, 2, 1).permute(0, 2, 1, 3).unsqueeze(3)
        return causal(m, x)[..., :2] * 2, causal(m, x, padding=len(q)), (grouped * v[0, 0, :2]).sum(-1).flatten(2)

    assert_outcome(Outcome(convolution=1), function, static=False)


def test_training_keeps_torchs_convolution():
    outcome = Outcome("no backward pass", left={"conv1d": 1})
    assert_outcome(outcome, lambda m, q, k, v: causal(m, q) + (m.b + m.packed).sum(), trains=True)
