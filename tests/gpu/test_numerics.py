"""What a compiled kernel could get wrong although the interpreter gets it right."""

import math

import pytest
import torch

from fxfuse.codegen.attention.spec import AttentionSpec, Span
from fxfuse.codegen.kernel import reference
from fxfuse.codegen.matmul.spec import Branch, MatmulSpec, Product
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.expr import apply, operand
from fxfuse.runtime.accuracy import relative_error
from fxfuse.runtime.devices import device_for
from fxfuse.runtime.spans import SPANS
from tests.gpu.schedules import check_schedules
from tests.gpu.support import CUDA, cases, randn

pytestmark = pytest.mark.gpu


def test_nan_passes_through_maximum_and_minimum():
    """Compiled, Triton's default maximum and minimum drop NaN. Interpreted, they keep it."""
    outputs = tuple(Output(apply(op, operand(0), 0.0), torch.float32) for op in ("maximum", "minimum"))
    spec, x = RowSpec((Operand(torch.float32),), outputs), randn(5, 77)
    x[:, ::3] = math.nan
    errors, problems = check_schedules(device_for(CUDA), spec, [x], [x.clamp(min=0), x.clamp(max=0)], 0.0)
    assert (set(errors.values()), problems) == ({0}, [])


@pytest.mark.parametrize("skeleton", ["matmul", "attention"])
def test_fp32_products_do_not_use_tf32(skeleton):
    """Against fp64, with a limit that TF32's ten bits miss thirty times over."""
    q, k, v = randn(3, 1, 2, 37, 64)
    if skeleton == "matmul":
        identity = RowSpec((Operand(torch.float32),), (Output(operand(0), torch.float32),))
        spec = MatmulSpec(torch.float32, 1, (Branch((Product(0, bias=False),), identity),))
        tensors, exact = [q, k[0, 0]], q.double() @ k[0, 0].double().T
    else:
        spec = AttentionSpec(operand(0) * 0.125, (), torch.float32, torch.float32)
        tensors, exact = [q, k, v], (q.double() @ k.double().mT * 0.125).softmax(-1) @ v.double()
    assert relative_error(reference(spec, tensors)[0], exact) < 1e-5, "torch itself is set to use TF32"
    errors, problems = check_schedules(device_for(CUDA), spec, tensors, [exact.float()], 1e-5)
    assert (max(errors.values()) > 0, problems) == (True, [])


@pytest.mark.parametrize("kind", cases(always=["boolean"], slow=["additive"]))
def test_spans_under_inductor_match_a_walk_along_each_row(kind):
    """An attention's reference reads the same spans as its kernel, so a wrong one would not show there."""
    rows, keys = 40, 301
    index, bounds = torch.arange(keys), torch.randint(keys + 1, (rows, 2)).sort().values
    seen = (bounds[:, :1] <= index) & (index < bounds[:, 1:])
    seen[::3] &= torch.rand(keys) < 0.8
    seen[1], seen[2] = False, True
    is_finite = kind == "additive"
    mask = torch.where(seen, 0.0, torch.finfo(torch.bfloat16).min).bfloat16() if is_finite else seen
    summarise = torch.compile(
        lambda mask: SPANS(mask, [], [], [], mask.shape[-1], is_finite, mask.device, [], []),
        dynamic=True,
        fullgraph=True,
    )
    for row, span in zip(seen, summarise(mask.to(CUDA)).tolist(), strict=True):
        if live := index[row].tolist():
            assert span == [live[0], live[-1] + 1, Span.SOLID if len(live) == live[-1] + 1 - live[0] else Span.MIXED]
        else:
            assert (span[0] >= span[1], span[2] == Span.UNSURE) == (True, is_finite)
