"""Calls of each skeleton with offsets past 2^31 elements, or with a grid of over 65,535 blocks."""

import torch

from fxfuse.codegen.attention.spec import AttentionSpec
from fxfuse.codegen.heads.spec import HeadFormula, HeadsSpec, Read
from fxfuse.codegen.kernel import bind, candidates, reference
from fxfuse.codegen.matmul.spec import Branch, MatmulSpec, Product
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.expr import operand, row_sum
from fxfuse.runtime.devices import device_for
from testbed.checks import worst_error

SKELETONS = ("row", "matmul", "attention", "heads")
MAX_BLOCKS = 65_535  # along a grid's second and third axes
TOLERANCE = 2**-6
_DTYPE, _WIDTH = torch.bfloat16, 16
_FAR = 2**30 + 16  # a stride that fits 32 bits, although twice that does not


def spec_of(skeleton):
    x, plain = operand(0), (Operand(_DTYPE),)
    specs = {
        "row": RowSpec(plain, (Output(x * row_sum(x * x), _DTYPE),)),
        "matmul": MatmulSpec(_DTYPE, 1, (Branch((Product(0, bias=False),), RowSpec(plain, (Output(x, _DTYPE),))),)),
        "attention": AttentionSpec(x * 0.25, (), _DTYPE, _DTYPE),
        "heads": HeadsSpec(HeadFormula(x * 2.0, (Read(0, 0, _WIDTH),), (_DTYPE,), _WIDTH, _DTYPE)),
    }
    return specs[skeleton]


def far_apart(skeleton, device, axis):
    """Along `axis`, three elements span over 2^31. Only the few that are read ever take memory on a CPU."""
    shape = [3, 3, 3, _WIDTH] if skeleton in ("attention", "heads") else [3, _WIDTH]
    shape[axis] = 3
    strides = list(torch.empty(shape, device="meta").stride())
    strides[axis] = _FAR
    x = torch.empty_strided(shape, strides, dtype=_DTYPE, device=device).copy_(torch.randn(shape))
    return [x] * {"attention": 3, "matmul": 2}.get(skeleton, 1)


def many_blocks(skeleton, device, blocks=MAX_BLOCKS + 9):
    def randn(*shape):
        return torch.randn(shape, dtype=_DTYPE, device=device)

    if skeleton == "attention":
        return [randn(blocks, 1, 3, _WIDTH) for _ in range(3)]
    return [randn(128 * blocks, _WIDTH), *[randn(_WIDTH, _WIDTH)] * (skeleton == "matmul")]


def error_at_far_offsets(skeleton, device):
    axes = (0, 1, 2) if skeleton in ("attention", "heads") else (0, 1)
    return max(error_of(skeleton, far_apart(skeleton, device, axis)) for axis in axes)


def error_of(skeleton, tensors):
    spec, device = spec_of(skeleton), device_for(tensors[0].device)
    call = bind(spec, tensors)
    outputs = candidates(device, call, vendor=False)[0].run(device, call)
    return worst_error(outputs, reference(spec, [tensor.contiguous() for tensor in tensors], exact=True))
