"""Kernels at the sizes that only a GPU holds: offsets past 2^31 elements, and grids of over 65,535 blocks."""

from __future__ import annotations

import torch
from torch import Tensor

import fxfuse
from benchmarks import models
from benchmarks.bench import Bench, require_generated, require_same, worst_error
from benchmarks.cases import Outcome, require
from fxfuse.codegen.launch import bind
from fxfuse.ir.expr import operand, row_sum
from fxfuse.ir.reference import reference
from fxfuse.ir.specs import (
    AttentionSpec,
    Branch,
    HeadFormula,
    HeadsSpec,
    MatmulSpec,
    Operand,
    Output,
    Product,
    Read,
    RowSpec,
    Spec,
)
from fxfuse.runtime.schedules import candidates, launches

SKELETONS = ("row", "matmul", "attention", "heads")
MAX_BLOCKS = 65_535  # along a grid's second and third axes
_DTYPE, _WIDTH, _TOLERANCE = torch.bfloat16, 16, 2**-6
_FAR = 2**30 + 16  # a stride that fits 32 bits, although twice that does not


def spec_of(skeleton: str) -> Spec:
    x, plain = operand(0), (Operand(_DTYPE),)
    specs: dict[str, Spec] = {
        "row": RowSpec(plain, (Output(x * row_sum(x * x), _DTYPE),)),
        "matmul": MatmulSpec(_DTYPE, 1, (Branch((Product(0, bias=False),), RowSpec(plain, (Output(x, _DTYPE),))),)),
        "attention": AttentionSpec(x * 0.25, (), _DTYPE, _DTYPE),
        "heads": HeadsSpec(HeadFormula(x * 2.0, (Read(0, 0, _WIDTH),), (_DTYPE,), _WIDTH, _DTYPE)),
    }
    return specs[skeleton]


def far_apart(skeleton: str, device: torch.device, axis: int) -> list[Tensor]:
    """Along `axis`, three elements span over 2^31. Only the few that are read ever take memory on a CPU."""
    shape = [3, 3, 3, _WIDTH] if skeleton in ("attention", "heads") else [3, _WIDTH]
    shape[axis] = 3
    strides = list(torch.empty(shape, device="meta").stride())
    strides[axis] = _FAR
    x = torch.empty_strided(shape, strides, dtype=_DTYPE, device=device).copy_(torch.randn(shape))
    return [x] * {"attention": 3, "matmul": 2}.get(skeleton, 1)


def many_blocks(skeleton: str, device: torch.device, blocks: int = MAX_BLOCKS + 9) -> list[Tensor]:
    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=_DTYPE, device=device)

    if skeleton == "attention":
        return [randn(blocks, 1, 3, _WIDTH) for _ in range(3)]
    return [randn(128 * blocks, _WIDTH), *[randn(_WIDTH, _WIDTH)] * (skeleton == "matmul")]


def check_far_offsets(bench: Bench, skeleton: str) -> Outcome:
    axes = {"attention": (0, 1, 2), "heads": (0, 1, 2)}.get(skeleton, (0, 1))
    errors = [_error(bench, skeleton, far_apart(skeleton, bench.device, axis)) for axis in axes]
    return Outcome({"error": max(errors)})


def check_many_blocks(bench: Bench, skeleton: str) -> Outcome:
    tensors = many_blocks(skeleton, bench.device) if bench.gpu else many_blocks(skeleton, bench.device, 2)
    return Outcome({"error": _error(bench, skeleton, tensors)})


def check_another_device(bench: Bench) -> Outcome:
    """The model is on the last GPU, and the first is current."""
    device = torch.device("cuda", torch.cuda.device_count() - 1) if bench.gpu else bench.device
    model = models.build("gpt2", layers=1).to(device)
    inputs = models.padded_batch(model)
    expected = model(**inputs)
    with launches() as seen:
        require_same(fxfuse.optimize(model, kernels="triton", compiler="eager", strict=True)(**inputs), expected)
    require_generated(seen, "triton")
    return Outcome({"device": str(device)})


def _error(bench: Bench, skeleton: str, tensors: list[Tensor]) -> float:
    spec, device = spec_of(skeleton), bench.runner
    call = bind(spec, tensors)
    outputs = candidates(device, call, vendor=False)[0].run(device, call)
    error = worst_error(outputs, reference(spec, [tensor.contiguous() for tensor in tensors], exact=True))
    require(error <= _TOLERANCE, f"off by {error:.2e}")
    return error
