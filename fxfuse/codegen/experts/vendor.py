"""Runs an experts' spec on PyTorch's own products, for the vendor's schedule and for the reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxfuse.codegen.experts.order import sort_pairs
from fxfuse.codegen.experts.spec import ExpertsSpec, Stack
from fxfuse.codegen.kernel import Launcher, Run, without_autocast
from fxfuse.ir.quantisation import DEQUANTISE
from fxfuse.ir.routed import by_pair, weighted_sum
from fxfuse.private import GROUPED_MM

Multiply = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]  # from x, the ids and weights to their products


def in_steps(spec: ExpertsSpec, tensors: Sequence[Tensor], multiply: Multiply, run: Run) -> list[Tensor]:
    """Computes `spec`, using `multiply` for the products and `run` for the prologue and the epilogue."""
    if spec.prologue is not None:
        spec, tensors = spec.after_prologue(tensors, *run(spec.prologue, spec.split(tensors).prologue))
    named, products = spec.split(tensors), list[Tensor]()
    with without_autocast(named.x):
        stacks = [_dequantised(spec, stack) for stack in named.stacks]
        weights = [stack.weight for stack in stacks]
        for stack, rows in zip(stacks, multiply(named.x.flatten(0, -2), named.ids, weights), strict=True):
            rows = rows if stack.scale is None else rows * by_pair(stack.scale, named.ids)
            rows = rows if stack.bias is None else rows + by_pair(stack.bias, named.ids)
            if spec.sums:
                gates = torch.ones_like(named.ids, dtype=rows.dtype) if named.gates is None else named.gates
                rows = weighted_sum(rows, gates)
            products += [rows[:, ::2], rows[:, 1::2]] if spec.interleaved else [rows]
    products = [rows.to(own.dtype) for rows, own in zip(products, spec.epilogue.operands, strict=False)]
    return products if spec.epilogue.is_identity else run(spec.epilogue, [*products, *named.operands])


def _dequantised(spec: ExpertsSpec, stack: Stack[Tensor]) -> Stack[Tensor]:
    if spec.quantisation is None:
        return stack
    return Stack(DEQUANTISE(stack.weight, [stack.scale], spec.quantisation.name, spec.dtype), stack.bias)


def takes(spec: ExpertsSpec, tensors: Sequence[Tensor]) -> bool:
    """Returns whether torch has a grouped product for the call. Its other cases are a loop that waits for the GPU."""
    x, weights = tensors[0], [stack.weight for stack in spec.split(tensors).stacks]
    if not x.is_cuda or torch.version.hip or torch.cuda.get_device_capability(x.device)[0] not in (9, 10):
        return False
    sizes = [number for weight in weights for number in (*weight.shape[1:], *sorted(weight.stride())[1:])]
    is_aligned = all(number % 8 == 0 for number in sizes) and all(1 in each.stride()[1:] for each in weights)
    return is_aligned and {spec.dtype, *(weight.dtype for weight in weights)} == {torch.bfloat16}


def grouped(device: Launcher, repeats: bool, x: Tensor, ids: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    order, products = sort_pairs(device, ids, len(weights[0])), []
    pairs, ends = order.pairs.long(), order.ends[:-1]
    rows = x.index_select(0, pairs // ids.shape[1] if repeats else pairs).to(torch.bfloat16)
    has_expert = torch.arange(len(pairs), device=x.device)[:, None] < ends[-1:]  # torch leaves the other rows unwritten
    for weight in weights:
        product = torch.where(has_expert, GROUPED_MM(rows, weight.mT, ends), 0)
        products.append(torch.empty_like(product).index_copy_(0, pairs, product))
    return products
