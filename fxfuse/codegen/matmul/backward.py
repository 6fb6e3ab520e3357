"""The backward pass of a matmul: its epilogue's derivative, then one product for each input and each weight."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fxfuse.codegen.autograd import Forward, Gradients, differentiate
from fxfuse.codegen.kernel import Run
from fxfuse.codegen.matmul.spec import Branch, BranchTensors, MatmulSpec, Product
from fxfuse.codegen.matmul.vendor import as_matrix
from fxfuse.codegen.row.backward import Derivative, Request, row, summed_to
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.expr import operand
from fxfuse.ir.limits import FLOATS
from fxfuse.private import hint


@dataclass(frozen=True)
class Factors:
    """The indices of one product's input and weight. An `input_major` weight is stored as [in, out]."""

    x: int
    weight: int
    input_major: bool


class Products:
    """Computes a matmul's forward and backward products. It lives as long as the autograd node, so holds no tensor."""

    def __init__(self, run: Run, dtype: torch.dtype, linears: Sequence[Factors], wanted: Sequence[int]) -> None:
        self.run, self.dtype, self.linears, self.wanted = run, dtype, linears, wanted

    def forward(self, spec: MatmulSpec, tensors: Sequence[Tensor]) -> tuple[list[Tensor], dict[Any, Tensor]]:
        """Returns the outputs, and the tensors to save for `backward`."""
        kept = {each.x: tensors[each.x] for each in self.linears if each.weight in self.wanted}
        kept |= {each.weight: tensors[each.weight] for each in self.linears if each.x in self.wanted}
        return self.run(spec, tensors), kept

    def backward(self, kept: Mapping[Any, Tensor], given: Mapping[Factors, Tensor]) -> dict[int, Tensor]:
        found = {}
        for x in dict.fromkeys(each.x for each in given if each.x in self.wanted):
            readers = [each for each in given if each.x == x]
            spec = plain_product(given[readers[0]].dtype, self.dtype, len(readers))
            (found[x],) = self.run(
                spec, [*(given[each] for each in readers), *(kept[each.weight].mT for each in readers)]
            )
        for each, g in given.items():
            if each.weight in self.wanted:
                spec = replace(plain_product(self.dtype, self.dtype), any_depth=True)
                factors = [as_matrix(g).mT, as_matrix(kept[each.x]).mT]
                found[each.weight] = (
                    self.run(spec, factors[::-1])[0].mT if each.input_major else self.run(spec, factors)[0]
                )
        return found


def matmul(run: Run, spec: MatmulSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    spec, tensors = after_norm(run, spec, tensors)
    factors = {place for linear in spec.linears(range(len(tensors))) for place in (linear.x, linear.weight)}
    # Under autocast, cast each factor once here instead of in every tile of all three products.
    tensors = [t.to(spec.dtype) if i in factors and t.dtype in FLOATS else t for i, t in enumerate(tensors)]
    return differentiate(functools.partial(forward, run, spec, Products), tensors)


def after_norm(run: Run, spec: MatmulSpec, tensors: Sequence[Tensor]) -> tuple[MatmulSpec, Sequence[Tensor]]:
    """Runs the prologue separately, since the weight gradients need its result, and returns the remaining matmul."""
    if (norm := spec.prologue) is None:
        return spec, tensors
    if norm.outputs[0].dtype == torch.float32:
        norm = replace(norm, outputs=(replace(norm.outputs[0], dtype=spec.dtype),))
    return spec.after_prologue(tensors, *row(run, norm, spec.split(tensors).prologue))


def forward(run: Run, spec: MatmulSpec, multiplier: Any, tensors: Sequence[Tensor], wanted: list[int]) -> Forward:
    """Runs a matmul's forward pass and defines its backward pass. `multiplier` constructs the `Products`."""
    parts = spec.split(range(len(tensors))).branches
    branches = [_Branch(spec, branch, part, tensors, wanted) for branch, part in zip(spec.branches, parts, strict=True)]
    products = multiplier(run, spec.dtype, [linear for branch in branches for linear in branch.linears], wanted)
    results, kept = products.forward(replace(spec, branches=tuple(branch.storing for branch in branches)), tensors)

    outputs, constant, rest = [], [], iter(results)
    for number, branch in enumerate(branches):
        stored = list(itertools.islice(rest, len(branch.storing.epilogue.outputs)))
        outputs += stored[: branch.count]
        constant += [stored[index] for index in range(branch.count) if branch.derivative.is_constant(index)]
        kept |= {(number, index): branch.read(index, tensors, stored) for index in branch.reads}
    keys = list(kept)

    def backward(saved: Sequence[Tensor], given: Gradients) -> dict[int, Tensor]:
        kept, rest = dict(zip(keys, saved, strict=True)), iter(given)
        found: dict[Any, Tensor] = {}
        for number, branch in enumerate(branches):
            own = {index: kept[number, index] for index in branch.reads}
            results = branch.derivative(run, own, list(itertools.islice(rest, branch.count)), branch.width)
            found |= {target: results[request] for target, request in branch.requests.items() if request in results}
        of_products = {target: found.pop(target) for target in list(found) if isinstance(target, Factors)}
        found = {place: summed_to(gradient, shapes[place]) for place, gradient in found.items()}
        return found | products.backward(kept, of_products)

    shapes = [tensor.shape for tensor in tensors]
    return Forward(outputs, list(kept.values()), backward, constant)


class _Branch:
    """A branch's backward plan. `storing` is the branch with an extra output for each product that backward reads."""

    def __init__(
        self, spec: MatmulSpec, branch: Branch, places: BranchTensors[int], tensors: Sequence[Tensor], wanted: list[int]
    ) -> None:
        epilogue, self.operands = branch.epilogue, places.operands
        self.count, self.width = len(epilogue.outputs), tensors[places.linears[0].weight].shape[0]
        self.linears = [
            Factors(each.x, each.weight, hint(tensors[each.weight].stride(1)) != 1) for each in places.linears
        ]
        # A gradient multiplied by the scale of a quantised weight would underflow in fp16.
        is_quantised_fp16 = spec.dtype == torch.float16 and tensors[places.linears[0].weight].dtype not in FLOATS
        self.requests: dict[Factors | int, Request] = {}
        for index, linear in enumerate(self.linears):
            if linear.x in wanted or linear.weight in wanted:
                self.requests[linear] = Request(index, torch.bfloat16 if is_quantised_fp16 else spec.dtype)
            if (bias := places.linears[index].bias) is not None and bias in wanted:
                self.requests[bias] = Request(index, torch.float32, rows=False)
        for index, place in enumerate(places.operands, len(self.linears)):
            if place in wanted:
                self.requests[place] = Request.of(epilogue, index)
        self.derivative = Derivative(epilogue, tuple(self.requests.values()))
        self.reads = self.derivative.reads
        dtype = torch.float32 if is_quantised_fp16 else spec.dtype  # an unscaled product would overflow
        self._products = {index: Output(operand(index), dtype) for index in self.reads if index < len(self.linears)}
        outputs = (*epilogue.outputs, *(out for out in self._products.values() if out not in epilogue.outputs))
        self.storing = replace(branch, epilogue=replace(epilogue, outputs=outputs))

    def read(self, index: int, tensors: Sequence[Tensor], stored: Sequence[Tensor]) -> Tensor:
        if index in self._products:
            return stored[self.storing.epilogue.outputs.index(self._products[index])]
        return tensors[self.operands[index - len(self.linears)]]


@functools.cache
def plain_product(dtype: torch.dtype, result: torch.dtype, count: int = 1) -> MatmulSpec:
    """Returns the spec for the sum of `count` products, each with its own input."""
    epilogue = RowSpec((Operand(dtype),), (Output(operand(0), result),))
    return MatmulSpec(dtype, count, (Branch(tuple(Product(i, False) for i in range(count)), epilogue, count > 1),))
