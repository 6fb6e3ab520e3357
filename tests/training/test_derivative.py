"""The derivative of each formula, against torch's own for the op that it stands for."""

import pytest
import torch
import torch.nn.functional as F

from fxfuse.ir.derivative import gradients
from fxfuse.ir.expr import evaluate, operand
from fxfuse.patterns.formulas import POINTWISE, aten
from tests.support import Block
from tests.training.support import check_step, leaves

X, Y, G = map(operand, range(3))
# Each kink, and values at which an untaken branch overflows.
POINTS = torch.tensor([-100.0, -3.5, -1.0, -0.5, -0.01, 0.0, 0.01, 0.5, 1.0, 2.5, 6.0, 100.0])
ARGUMENTS = {
    **dict.fromkeys((aten.add, aten.sub, aten.rsub), (Y, 2)),
    **dict.fromkeys((aten.mul, aten.div, aten.maximum, aten.minimum, aten.clamp_min, aten.clamp_max), (Y,)),
    **dict.fromkeys((aten.addcmul, aten.addcdiv), (Y, Y, 0.5)),
    **dict.fromkeys((aten.clamp, aten.hardtanh), (-1.0, 0.5)),
    **dict.fromkeys((aten.leaky_relu, aten.hardshrink, aten.softshrink, aten.celu), (0.5,)),
    aten.pow: (1.5,),
    aten.lerp: (Y, 0.25),
    aten.threshold: (0.5, 2.0),
    aten.gelu: ("tanh",),
    aten.elu: (0.5, 2.0, 1.5),
    aten.clone: (None,),
}
KEYWORDS = {aten.add: "alpha", aten.sub: "alpha", aten.rsub: "alpha", aten.gelu: "approximate"}
KEYWORDS |= {aten.addcmul: "value", aten.addcdiv: "value", aten.clone: "memory_format"}
POSITIVE = (aten.log, aten.log2, aten.log1p, aten.sqrt, aten.rsqrt, aten.reciprocal)


@pytest.mark.parametrize(
    "op",
    [
        pytest.param(op, marks=[pytest.mark.oldest] * ("clamp" in str(op)))
        for op in POINTWISE
        if op not in (aten.where, aten.masked_fill)
    ],
    ids=str,
)
def test_each_pointwise_op_has_torchs_gradient(op):
    x = (POINTS[POINTS > 0] if op in POSITIVE else POINTS[POINTS >= 0] if op is aten.pow else POINTS).clone()
    y = torch.full_like(x, 0.5)
    g, arguments = torch.randn_like(x), ARGUMENTS.get(op, ())
    found = gradients([(POINTWISE[op](X, *arguments), G)], [X, Y])
    ours = dict(zip(found, evaluate(list(found.values()), {"v0": x, "v1": y, "v2": g}, x.device), strict=True))

    x.requires_grad_(), y.requires_grad_()
    given = [y if argument is Y else argument for argument in arguments]
    keywords = {KEYWORDS[op]: given.pop()} if op in KEYWORDS else {}
    op(x, *given, **keywords).backward(g)
    for variable, tensor in ((X, x), (Y, y)):
        expected = torch.zeros_like(x) if tensor.grad is None else tensor.grad
        torch.testing.assert_close(ours.get(variable, torch.zeros_like(x)), expected, rtol=1e-4, atol=1e-5)


NORMS = {
    "unbiased, eps outside": lambda m, x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-3) * m.w + m.b,
    "one plus w": lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + m.w),
    "learnt eps and gain": lambda m, x: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + m.s.abs()) * m.s,
    "zero rows": lambda m, x: F.normalize(x * (torch.arange(8) > 2)[:, None], dim=-1),
    "its statistic is returned": lambda m, x: (x * (r := torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)), r),
    "after an add": lambda m, x: (F.layer_norm(h := x + x.flip(0), (8,), m.w, m.b), h),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_has_one_kernel_for_all_its_gradients(name, watched):
    ran = check_step(Block(NORMS[name], w=(8,), b=(8,), s=(1,)), *leaves((8, 8, 8)))
    assert (ran.forward, ran.backward, ran.heavy) == ({"row": 1}, {"row": 1}, {})


def test_a_sum_over_more_rows_than_there_are_programs(watched, monkeypatch):
    monkeypatch.setattr("fxfuse.codegen.row.kernel._SUMMING_PROGRAMS", 2)
    ran = check_step(Block(lambda m, x: F.rms_norm(x, (300,), m.w), w=(300,)), *leaves((11, 300)))
    call, tile, _ = watched.last("row")
    assert ran.backward == {"row": 1}
    assert call.programs(tile) == 2 < 11 / tile.m
