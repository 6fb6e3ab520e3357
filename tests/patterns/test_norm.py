import pytest
import torch
import torch.nn.functional as F

from fxfuse.ir.limits import MAX_ROW_WIDTH
from tests.support import Block, check

N = 8  # every axis, so that no wrong match is saved by a shape


def mean(x):
    return x.mean(-1, keepdim=True)


def in_place(m, x):
    scale = mean(x * x)
    scale += 1e-3
    y = x * scale.rsqrt_()
    y *= m.w
    return y


NORMS = {
    "layer_norm": lambda m, x: F.layer_norm(x, (N,), m.w, m.b, 1e-2),
    "layer_norm without weights": lambda m, x: F.layer_norm(x, (N,)),
    "rms_norm": lambda m, x: F.rms_norm(x, (N,), m.w, 1e-2),
    "rms_norm with the default eps": lambda m, x: F.rms_norm(x * 1e-3, (N,), m.w),
    "widened": lambda m, x: m.w * (x.float() * torch.rsqrt(mean(x.float().pow(2)) + 1e-2)).to(x.dtype),
    "one plus weight": lambda m, x: (x.float() * (mean(x.float() ** 2) + 1e-2) ** -0.5 * (1 + m.w.float())).type_as(x),
    "divided": lambda m, x: m.w * x / torch.sqrt(x.square().sum(-1, keepdim=True) / N + 1e-2),
    "eps outside the root": lambda m, x: x / (mean(x * x).sqrt() + 0.5),
    "unsqueezed": lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1).unsqueeze(-1) + 1e-2),
    "centred": lambda m, x: (x - mean(x)) / torch.sqrt(mean((x - mean(x)) ** 2) + 1e-2) * m.w + m.b,
    "var": lambda m, x: (x - mean(x)) * torch.rsqrt(x.var(-1, keepdim=True, unbiased=False) + 1e-2),
    "unbiased std": lambda m, x: m.w * (x - mean(x)) / (x.std(-1, keepdim=True) + 1e-2) + m.b,
    "length": lambda m, x: x / x.norm(dim=-1, keepdim=True).clamp(min=1e-2) * m.w,
    "moments": lambda m, x: (x - mean(x)) * torch.rsqrt(mean(x * x) - mean(x) ** 2 + 1e-2),
    "in place": in_place,
    "normalize": lambda m, x: F.normalize(x, dim=-1) * 3 * m.w,
    "linalg.norm": lambda m, x: x / torch.linalg.norm(x, dim=-1, keepdim=True),
    "var_mean": lambda m, x: (x - (s := torch.var_mean(x, -1, correction=0, keepdim=True))[1]) / (s[0] + 1e-2).sqrt(),
    "std_mean": lambda m, x: m.w * (x - (s := torch.std_mean(x, -1, keepdim=True))[1]) / s[0],
    "axis put back late": lambda m, x: x * (x.square().mean(-1) + 1e-2).rsqrt()[..., None],
    "axis put back by a view": lambda m, x: x / x.norm(dim=-1).view(*x.shape[:-1], 1),
    "einsum": lambda m, x: x * torch.rsqrt(torch.einsum("...d,...d->...", x, x) / N + 1e-2).unsqueeze(-1),
    "vecdot": lambda m, x: x / torch.linalg.vecdot(x, x).sqrt().unsqueeze(-1),
    "centred twice": lambda m, x: (x - mean(x)) / mean((x - mean(x)) * (x - mean(x))).add(1e-2).sqrt(),
    "absolute value": lambda m, x: x / mean(x.abs() ** 2).sqrt(),
    "transposed": lambda m, x: ((t := x.mT) * t.pow(2).mean(1, keepdim=True).rsqrt() * m.w[:, None]).mT,
    "weight first": lambda m, x: m.w / x.std(-1, keepdim=True) * (x - mean(x)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_row_kernel(name, dtype):
    ran = check(Block(NORMS[name], w=(N,), b=(N,)).to(dtype), torch.randn(N, N, N).to(dtype) + 0.5)
    assert (ran.kernels, ran.work) == ({"row": 1}, {})
    assert [(remark.kind, remark.rule) for remark in ran.remarks] == [("fused", "norm")]


@pytest.mark.oldest
def test_the_residual_add_before_a_norm_joins_it_and_is_still_returned():
    def block(m, x, y):
        total = x + y
        return F.layer_norm(total, (N,), m.w), total

    ran = check(Block(block, w=(N,)), torch.randn(N, N), torch.randn(N, N))
    assert (ran.kernels, ran.work) == ({"row": 1}, {})
    assert ran.reasons("fused") == "LayerNorm + residual add"


def test_the_residual_add_after_a_norm_joins_it():
    ran = check(Block(lambda m, x, y: y + F.rms_norm(x, (N,), m.w), w=(N,)), torch.randn(N, N), torch.randn(N, N))
    assert (ran.kernels, ran.work) == ({"row": 1}, {})


def test_a_statistic_that_is_returned_is_still_produced():
    def block(m, x):
        scale = torch.rsqrt(mean(x * x) + 1e-2)
        return x * scale, scale

    ran = check(Block(block), torch.randn(N, N, N))
    assert (ran.kernels, ran.work) == ({"row": 1}, {})


def test_a_norm_of_transposed_rows_keeps_its_strides_without_a_copy():
    ran = check(Block(NORMS["widened"], w=(N,)), torch.randn(N, N, N, N).transpose(1, 2))
    assert (ran.kernels, ran.work) == ({"row": 1}, {})


def test_a_weight_that_varies_along_one_leading_axis():
    ran = check(Block(lambda m, x: (m.w * x) * mean(x * x).rsqrt(), w=(N, 1, N)), torch.randn(N, N, N))
    assert (ran.kernels, ran.heavy) == ({"row": 1}, {})


def test_a_large_mean_does_not_cancel():
    assert check(Block(NORMS["layer_norm"], w=(N,), b=(N,)), torch.randn(N, N) + 100).kernels == {"row": 1}


def written_between(m, x, y):
    scale = mean(x * x).rsqrt()
    x.add_(1)
    return x * scale


NEAR_MISSES = {
    "axis 1, 2": lambda m, x, y: x * torch.rsqrt(x.pow(2).mean((1, 2), keepdim=True) + 1e-2),
    "drops its axis": lambda m, x, y: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-2),
    "scales another": lambda m, x, y: y * torch.rsqrt(mean(x.pow(2)) + 1e-2),
    "over 2 axes": lambda m, x, y: F.layer_norm(x, (N, N)),
    "float64": lambda m, x, y: F.layer_norm(x.double(), (N,)),
    "a write": written_between,
    "aten.sum": lambda m, x, y: x * ((s := mean(x * x)) + s.sum(-1, keepdim=True)).rsqrt(),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_stays_and_says_why(reason):
    ran = check(Block(NEAR_MISSES[reason]), torch.randn(N, N, N), torch.randn(N, N, N))
    assert not ran.kernels
    assert reason in ran.reasons("missed", "declined")
    assert all(remark.source.startswith(__file__) for remark in ran.remarks)


def test_a_row_past_the_limit_is_declined():
    ran = check(Block(lambda m, x: F.layer_norm(x, x.shape[-1:])), torch.randn(2, MAX_ROW_WIDTH + 1))
    assert not ran.kernels
    assert "wider than" in ran.reasons("declined")
