"""Every schedule for wide heads, gates, an indexer, a convolution and a diffusion block, and replay under Inductor."""

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.runtime.accuracy import in_fp32
from fxfuse.runtime.devices import device_for
from testbed import models
from testbed.calls import samples
from testbed.settings import DTYPES
from tests.gpu.schedules import check_sample
from tests.gpu.support import CUDA, REAL, build, cases, optimized, randn, setbacks, slow_when_simulated
from tests.support import assert_same

pytestmark = pytest.mark.gpu


def check_kernels(found):
    for sample in found:
        _, problems = check_sample(device_for(CUDA), sample, CUDA, 10 * REAL)
        assert problems == [], str(sample)
    return {sample.spec.skeleton for sample in found}


class Gated(torch.nn.Module):
    def forward(self, q, k, v, gate):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True) * gate.sigmoid()


@pytest.mark.parametrize(
    ("key_size", "value_size", "queries", "trains"),
    cases(
        slow=[(512, 512, 1, False), (192, 128, 37, False)],
        swept=[(512, 512, 37, True)],
        exhaustive=[(256, 256, 301, True)],
    ),
)
def test_every_schedule_of_a_gated_attention(key_size, value_size, queries, trains):
    keys = 601 if REAL else 21
    shapes = {"q": (4, queries, key_size), "k": (1, keys, key_size), "v": (1, keys, value_size)}
    shapes["gate"] = 4, queries, value_size
    inputs = {name: randn(2, *shape, dtype=torch.bfloat16, requires_grad=trains) for name, shape in shapes.items()}
    assert ("attention_grad" if trains else "attention") in check_kernels(samples(Gated(), inputs, trains=trains))


class Indexed(torch.nn.Module):
    """The heads and the taps are its own, since both kernels need their numbers fixed."""

    def __init__(self, heads, size, channels):
        super().__init__()
        self.heads, self.taps = (heads, size), torch.nn.Parameter(randn(channels, 1, 4, dtype=torch.bfloat16))

    def forward(self, q, k, weights, x):
        q = q.unflatten(-1, self.heads)
        mixed = F.silu(F.conv1d(x.mT, self.taps, padding=3, groups=len(self.taps))[..., : x.shape[1]])
        return weights.float() @ (q.float() @ k.mT.float().unsqueeze(1)).relu(), mixed


@pytest.mark.parametrize("queries", cases(slow=[37], exhaustive=[1]))
def test_every_schedule_of_an_indexer_and_a_convolution(queries):
    heads, size, keys = (64, 128, 601) if REAL else (3, 16, 21)
    shapes = {"q": (2, queries, heads * size), "k": (2, keys, size), "weights": (2, queries, 1, heads)}
    shapes |= {"x": (2, queries, keys)}
    inputs = {name: randn(*shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    assert check_kernels(samples(Indexed(heads, size, keys), inputs)) == {"indexer", "convolution"}


def tokens(model):
    return {"input_ids": models.padded_batch(model, 2, 512 + 301 if REAL else 21)["input_ids"]}


@pytest.mark.parametrize("dtype", cases(slow=["bf16"], exhaustive=DTYPES))
def test_every_schedule_of_two_streams(dtype):
    model = build("flux", dtype, layers=1)
    assert check_kernels(samples(model, tokens(model))) == {"matmul", "joined_heads", "attention"}


@slow_when_simulated
def test_two_streams_under_inductor():
    stock = build("flux", "bf16", layers=1)
    model, inputs = optimized(stock), tokens(stock)
    expected = stock(**inputs), in_fp32(stock, kwargs=inputs)
    for _ in range(3):  # the first call tunes, and a small one is then replayed
        assert_same(model(**inputs), *expected)
    report = fxfuse.report(model)
    assert setbacks(report) == [] and any("join of streams" in remark.reason for remark in report.remarks)
