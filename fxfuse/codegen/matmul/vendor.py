"""Runs a matmul spec on PyTorch's own matmuls, for the vendor schedules and for the reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.codegen.dequantise.spec import DequantiseSpec
from fxfuse.codegen.kernel import Linear, Run, without_autocast
from fxfuse.codegen.matmul.adapters import after_downs
from fxfuse.codegen.matmul.spec import MatmulSpec
from fxfuse.ir.limits import FP8
from fxfuse.private import kernels

Multiply = Callable[[MatmulSpec, Sequence[Tensor]], list[list[Tensor]]]  # gives the products of each branch


def matmul(spec: MatmulSpec, tensors: Sequence[Tensor], multiply: Multiply, run: Run) -> list[Tensor]:
    """Computes `spec`, using `multiply` for the products and `run` for the prologue, adapters and epilogues."""
    if spec.prologue is not None:
        spec, tensors = spec.after_prologue(tensors, *run(spec.prologue, spec.split(tensors).prologue))
    spec, tensors = dequantised(*after_downs(run, spec, tensors), run)
    with without_autocast(tensors[0]):
        by_branch = multiply(spec, tensors)
    outputs = []
    for branch, named, products in zip(spec.branches, spec.split(tensors).branches, by_branch, strict=True):
        if branch.epilogue.is_identity:
            outputs.append(products[0].to(spec.dtype).contiguous())
        else:
            outputs.extend(run(branch.epilogue, [*products, *named.operands]))
    return outputs


def dequantised(spec: MatmulSpec, tensors: Sequence[Tensor], run: Run) -> tuple[MatmulSpec, Sequence[Tensor]]:
    """Returns the same matmul on plain weights, which live as long as the result."""
    if spec.quantisation is None:
        return spec, tensors
    whole = DequantiseSpec(spec.quantisation, spec.dtype)
    return spec.with_weights(tensors, lambda w: Linear(w.x, run(whole, [w.weight, *w.scales])[0], w.bias), None)


def products(spec: MatmulSpec, tensors: Sequence[Tensor], *, exact: bool = False) -> list[list[Tensor]]:
    branches = spec.split(tensors).branches
    # A product of quantised factors could overflow the spec's dtype before the epilogue has scaled it.
    is_quantised = branches[0].linears[0].weight.element_size() == 1
    in_fp32 = exact or spec.dtype in FP8 or (spec.dtype == torch.float16 and is_quantised)

    def factor(tensor: Tensor) -> Tensor:
        tensor = tensor if spec.dtype in FP8 else tensor.to(spec.dtype)
        return tensor.float() if in_fp32 else tensor

    def product(linear: Linear[Tensor]) -> Tensor:
        return F.linear(factor(linear.x), factor(linear.weight), None if linear.bias is None else factor(linear.bias))

    def total(first: Linear[Tensor], *others: Linear[Tensor]) -> Tensor:
        result = as_matrix(factor(first.x)) @ factor(first.weight).mT
        for linear in others:
            result.addmm_(as_matrix(factor(linear.x)), factor(linear.weight).mT)
        return result.view(*first.x.shape[:-1], result.shape[-1])

    return [
        [total(*named.linears)] if branch.summed else list(map(product, named.linears))
        for branch, named in zip(spec.branches, branches, strict=True)
    ]


def fp8_products(spec: MatmulSpec, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    def product(x: Tensor, weight: Tensor) -> Tensor:
        return kernels.scaled_mm(as_matrix(x), weight).view(*x.shape[:-1], len(weight))

    return [[product(each.x, each.weight) for each in branch.linears] for branch in spec.split(tensors).branches]


def as_matrix(tensor: Tensor) -> Tensor:
    return torch.atleast_2d(tensor).flatten(0, -2)
