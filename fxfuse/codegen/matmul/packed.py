"""Runs sibling linears as one vendor matmul if their weights are adjacent in memory.

No guard checks a weight's address, and `.to()` or a reload changes it, so adjacency is checked on each call.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.codegen.matmul.spec import MatmulSpec
from fxfuse.private import storage_of


class _Product(NamedTuple):
    place: tuple[int, int]  # (index of the branch, index within the branch)
    x: Tensor
    weight: Tensor
    bias: Tensor | None


def adjacency(spec: MatmulSpec, tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """Returns the length of each run of adjacent weights, or () if none are adjacent."""
    if sum(len(branch.products) for branch in spec.branches) == spec.inputs:
        return ()
    if tensors[spec.inputs].element_size() == 1:  # quantised weights are never packed
        return ()
    return tuple(sorted(len(run) for run in _runs(spec, tensors) if len(run) > 1))


def products(spec: MatmulSpec, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Returns the products of each branch, with one matmul for each run of adjacent weights."""
    found: dict[tuple[int, int], Tensor] = {}
    for run in _runs(spec, tensors):
        for linear, product in zip(run, _multiply(run, spec.dtype), strict=True):
            # An epilogue reads its slice in place. A result needs its own memory: an op's outputs may not share any.
            leaves = len(run) > 1 and spec.branches[linear.place[0]].epilogue.is_identity
            found[linear.place] = product.clone(memory_format=torch.contiguous_format) if leaves else product
    return [[found[b, index] for index in range(len(branch.products))] for b, branch in enumerate(spec.branches)]


def _runs(spec: MatmulSpec, tensors: Sequence[Tensor]) -> list[list[_Product]]:
    siblings: dict[object, list[_Product]] = defaultdict(list)
    for b, (branch, named) in enumerate(zip(spec.branches, spec.split(tensors).branches, strict=True)):
        for index, (product, each) in enumerate(zip(branch.products, named.linears, strict=True)):
            siblings[product.input, storage_of(each.weight)].append(
                _Product((b, index), each.x, each.weight, each.bias)
            )
    runs: list[list[_Product]] = []
    for group in siblings.values():
        first, *others = sorted(group, key=lambda linear: linear.weight.storage_offset())
        runs.append([first])
        for linear in others:
            if _continues(runs[-1], linear):
                runs[-1].append(linear)
            else:
                runs.append([linear])
    return runs


def _continues(run: Sequence[_Product], new: _Product) -> bool:
    last = run[-1]
    if _is_input_major(run[0].weight):
        fits = last.weight.shape == new.weight.shape and _follows(last.weight, new.weight, last.weight.numel())
    else:
        fits = _follows(last.weight, new.weight, len(last.weight) * last.weight.stride(0))
    if last.bias is None or new.bias is None:
        return fits and last.bias is new.bias
    return fits and _follows(last.bias, new.bias, len(last.bias) * last.bias.stride(0))


def _follows(last: Tensor, new: Tensor, distance: int) -> bool:
    alike = storage_of(last) == storage_of(new) and last.dtype == new.dtype and last.stride() == new.stride()
    return alike and int(new.storage_offset()) == int(last.storage_offset()) + distance


def _is_input_major(weight: Tensor) -> bool:
    """Returns whether the weight is stored as a contiguous [K, N] matrix. Several of those form a batch for `bmm`."""
    return weight.stride() == (1, len(weight)) and len(weight) > 1


def _multiply(run: Sequence[_Product], dtype: torch.dtype) -> Sequence[Tensor]:
    _, x, weight, bias = run[0]
    x, widths, depth = x.to(dtype), [len(linear.weight) for linear in run], weight.shape[1]
    if bias is not None:
        bias = bias.as_strided((sum(widths),), bias.stride()).to(dtype)
    if len(run) == 1 or not _is_input_major(weight):
        whole = F.linear(x, weight.as_strided((sum(widths), depth), weight.stride()).to(dtype), bias)
        return whole.split(widths, -1) if len(run) > 1 else [whole]
    count, width = len(run), len(weight)
    batch = weight.as_strided((count, depth, width), (depth * width, width, 1)).to(dtype)
    rows = x.reshape(-1, depth).expand(count, -1, -1)
    whole = torch.bmm(rows, batch) if bias is None else torch.baddbmm(bias.view(count, 1, width), rows, batch)
    return whole.view(count, *x.shape[:-1], width).unbind()
