import math

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from tests.support import STRICT, Block, observe

EDGES = [0.0, 1e-6, 1e-3, 0.04, 0.06, 0.5, 1.0, 2.5, 3.0, 7.0, 25.0, 100.0, math.inf]
FUNCTIONS = {
    **{
        function.__name__: function
        for function in (
            *(F.relu, F.relu6, F.silu, F.mish, F.elu, F.selu, F.celu, F.softplus, F.leaky_relu, F.hardtanh),
            *(F.hardswish, F.hardsigmoid, F.hardshrink, F.softshrink, F.softsign, F.tanhshrink, F.logsigmoid),
            *(torch.tanh, torch.sigmoid, torch.erf, torch.exp, torch.exp2, torch.expm1, torch.log, torch.log2),
            *(torch.log1p, torch.sqrt, torch.rsqrt, torch.sin, torch.cos, torch.floor, torch.ceil, torch.sign),
            *(torch.abs, torch.neg, torch.reciprocal, torch.square),
        )
    },
    "gelu": lambda y: F.gelu(y.clamp(-50, 50)),  # torch's devices disagree at infinity
    "tanh gelu": lambda y: F.gelu(y, approximate="tanh"),
    "ndtr": torch.special.ndtr,
    "lerp": lambda y: torch.lerp(y.tanh(), y.cos().clamp(-1, 1), y.sigmoid()),
    "threshold": lambda y: F.threshold(y, 0.5, -2.0),
    "powers": lambda y: torch.where(y > 1, y**3, y**-2) + y**1.5,
    "alpha": lambda y: torch.rsub(torch.add(y, y, alpha=2), 3, alpha=0.5),
    "addcmul": lambda y: torch.addcdiv(torch.addcmul(y, y, y, value=0.5), y, y.exp(), value=2),
    "clamps": lambda y: torch.min(y.clip(max=2), torch.maximum(y.clamp_min(-1), -y)),
    "in-place aliases": lambda y: (y * 0.5).multiply_(3).absolute_().clip_(max=2).negative_(),
    "logic": lambda y: y * (((y >= 0.5) & ~(y == 3)) | (y != y) | (y <= -7)),
    "where": lambda y: torch.where(y < 0, torch.zeros_like(y), 0.1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_epilogue_gives_torchs_value_at_every_edge(name):
    model = Block(lambda m, x: FUNCTIONS[name](F.linear(x, m.w)), w=(1, 1))
    model.w.data.fill_(1.0)
    x = torch.tensor([*EDGES, *(-edge for edge in EDGES[1:]), math.nan])[:, None]
    expected = FUNCTIONS[name](x.double()).float()
    observe(fxfuse.optimize(model, **STRICT), x)
    ran = observe(model, x)
    assert (ran.kernels, ran.work) == ({"matmul": 1}, {})
    torch.testing.assert_close(ran.output, expected, rtol=2e-5, atol=1e-7, equal_nan=True)
