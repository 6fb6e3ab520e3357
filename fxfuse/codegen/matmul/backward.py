"""The backward pass of a matmul: its epilogue's derivative, then one product for each input and each weight."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fxfuse.codegen import recompute
from fxfuse.codegen.autograd import Forward, Gradients, differentiate
from fxfuse.codegen.dequantise.spec import DequantiseSpec
from fxfuse.codegen.kernel import Run
from fxfuse.codegen.matmul.adapters import Adapters, Term, adding, after_downs, with_constant_scales
from fxfuse.codegen.matmul.spec import Branch, BranchTensors, MatmulSpec, Product
from fxfuse.codegen.matmul.vendor import as_matrix
from fxfuse.codegen.row.backward import Derivative, Request, row, summed_to
from fxfuse.codegen.row.saved import recomputable
from fxfuse.codegen.row.spec import Factor, Operand, Output, RowSpec
from fxfuse.ir.expr import PRODUCTS, operand, walk
from fxfuse.ir.limits import FLOATS
from fxfuse.private import hint

_NARROW = 128  # a gradient of up to this width is read in a step or two, which would not repay a copy


@dataclass(frozen=True)
class Factors:
    """The indices of one product's input and weight. An `input_major` weight is stored as [in, out]."""

    x: int
    weight: int
    input_major: bool
    scales: tuple[int, ...] = ()
    dequantiser: DequantiseSpec | None = None


class Products:
    """Computes a matmul's forward and backward products. It lives as long as the autograd node, so holds no tensor."""

    def __init__(self, run: Run, dtype: torch.dtype, linears: Sequence[Factors], wanted: Sequence[int]) -> None:
        self.run, self.dtype, self.linears, self.wanted = run, dtype, linears, wanted

    def forward(self, spec: MatmulSpec, tensors: Sequence[Tensor]) -> tuple[list[Tensor], dict[Any, Tensor]]:
        """Returns the outputs, and the tensors to save for `backward`."""
        kept = {each.x: tensors[each.x] for each in self.linears if each.weight in self.wanted}
        read = (place for each in self.linears if each.x in self.wanted for place in (each.weight, *each.scales))
        kept |= {place: tensors[place] for place in read}
        return self.multiply(spec, spec.split(tensors).flat()), kept

    def multiply(self, spec: MatmulSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self.run(spec, tensors)

    def backward(
        self, kept: Mapping[Any, Tensor], given: Mapping[Factors, Tensor], terms: Mapping[int, Sequence[Term]]
    ) -> dict[int, Tensor]:
        """Returns the gradients of the factors. `terms` are what adapters add to those of the inputs."""
        found, widths = {}, {each: g.shape[-1] for each, g in given.items()}
        given = {each: _aligned(g, -1) for each, g in given.items()}
        for x in dict.fromkeys(each.x for each in given if each.x in self.wanted):
            readers = [each for each in given if each.x == x]
            spec = plain_product(given[readers[0]].dtype, self.dtype, len(readers))
            epilogue, operands = adding(spec.branches[0].epilogue, terms.get(x, ()))
            spec = replace(spec, branches=(replace(spec.branches[0], epilogue=epilogue),))
            weights = [_aligned(self._weight(each, kept), 0).mT for each in readers]
            (found[x],) = self.run(spec, [*(given[each] for each in readers), *weights, *operands])
        for each, g in given.items():
            if each.weight in self.wanted:
                spec = replace(plain_product(self.dtype, self.dtype), any_depth=True)
                factors = [as_matrix(g).mT, as_matrix(kept[each.x]).mT]
                product = self.run(spec, factors[::-1])[0].mT if each.input_major else self.run(spec, factors)[0]
                found[each.weight] = product if product.shape[0] == widths[each] else product[: widths[each]]
        return found

    def _weight(self, linear: Factors, kept: Mapping[Any, Tensor]) -> Tensor:
        """A gradient has many rows, so a quantised weight is written out for the time of its product."""
        if linear.dequantiser is None:
            return kept[linear.weight]
        return self.run(linear.dequantiser, [kept[place] for place in (linear.weight, *linear.scales)])[0]


def _aligned(tensor: Tensor, axis: int) -> Tensor:
    """Pads a product's width with zeros to a multiple of 16.

    Otherwise its gradient's rows are not aligned, as with an odd vocabulary, and are loaded element by element.
    """
    if (width := tensor.shape[axis]) <= _NARROW or width % 16 == 0:
        return tensor
    return torch.cat([tensor, torch.zeros_like(tensor.narrow(axis, 0, -width % 16))], axis)


def matmul(run: Run, spec: MatmulSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    spec, tensors = prepared(run, spec, tensors)
    return differentiate(functools.partial(forward, run, spec, Products), tensors)


def prepared(run: Run, spec: MatmulSpec, tensors: Sequence[Tensor]) -> tuple[MatmulSpec, Sequence[Tensor]]:
    """Runs the steps before the products under autograd, and returns what is left for `forward`."""
    spec, tensors = after_norm(run, spec, with_constant_scales(spec, tensors))
    factors = {place for linear in spec.linears(range(len(tensors))) for place in (linear.x, linear.weight)}
    # Under autocast, cast each factor once here instead of in every tile of all three products.
    return spec, [t.to(spec.dtype) if i in factors and t.dtype in FLOATS else t for i, t in enumerate(tensors)]


def after_norm(run: Run, spec: MatmulSpec, tensors: Sequence[Tensor]) -> tuple[MatmulSpec, Sequence[Tensor]]:
    """Runs the prologue separately, since the weight gradients need its result, and returns the remaining matmul."""
    if (norm := spec.prologue) is None:
        return spec, tensors
    if norm.outputs[0].dtype == torch.float32:
        norm = replace(norm, outputs=(replace(norm.outputs[0], dtype=spec.dtype),))
    return spec.after_prologue(tensors, *row(run, norm, spec.split(tensors).prologue))


def forward(run: Run, spec: MatmulSpec, multiplier: Any, tensors: Sequence[Tensor], wanted: list[int]) -> Forward:
    """Runs a matmul's forward pass and defines its backward pass. `multiplier` constructs the `Products`."""
    adapters, (spec, after) = Adapters(run, spec, tensors, wanted), after_downs(run, spec, tensors)
    of_adapters, tensors = adapters.kept(tensors, after), [*after, *tensors[len(after) :]]
    parts = zip(spec.branches, spec.split(range(len(tensors))).branches, strict=True)
    branches = [_Branch(spec, branch, part, tensors, wanted, adapters.live) for branch, part in parts]
    products = multiplier(run, spec.dtype, [linear for branch in branches for linear in branch.linears], wanted)
    results, kept = products.forward(replace(spec, branches=tuple(branch.storing for branch in branches)), tensors)

    outputs, constant, rest = [], [], iter(results)
    for number, branch in enumerate(branches):
        stored = list(itertools.islice(rest, len(branch.storing.epilogue.outputs)))
        outputs += stored[: branch.count]
        constant += [stored[index] for index in range(branch.count) if branch.derivative.is_constant(index)]
        kept |= {(number, index): branch.read(index, tensors, stored) for index in branch.reads}
        operands = [*[None] * len(branch.linears), *(tensors[place] for place in branch.operands)]
        recompute.note(recomputable(branch.storing.epilogue, operands, stored, kept.values()))
    kept |= of_adapters
    keys = list(kept)

    def backward(saved: Sequence[Tensor], given: Gradients) -> dict[int, Tensor]:
        kept, rest = dict(zip(keys, saved, strict=True)), iter(given)
        found: dict[Any, Tensor] = {}
        for number, branch in enumerate(branches):
            own = {index: kept[number, index] for index in branch.reads}
            results = branch.derivative(run, own, list(itertools.islice(rest, branch.count)), branch.width)
            found |= {target: results[request] for target, request in branch.requests.items() if request in results}
        of_products = {target: found.pop(target) for target in list(found) if isinstance(target, Factors)}
        of_weights, terms = adapters.backward(kept, {down: found.pop(down) for down in adapters.live if down in found})
        found = {place: summed_to(gradient, shapes[place]) for place, gradient in found.items()}
        return found | of_weights | products.backward(kept, of_products, terms)

    shapes = [tensor.shape for tensor in tensors]
    return Forward(outputs, list(kept.values()), backward, constant)


class _Branch:
    """A branch's backward plan. `storing` is the branch with an extra output for each product that backward reads."""

    def __init__(
        self,
        spec: MatmulSpec,
        branch: Branch,
        places: BranchTensors[int],
        tensors: Sequence[Tensor],
        wanted: list[int],
        adapters: Container[int],
    ) -> None:
        epilogue, self.operands = branch.epilogue, places.operands
        self.count, self.width = len(epilogue.outputs), tensors[places.linears[0].weight].shape[0]
        whole = DequantiseSpec(spec.quantisation, spec.dtype) if spec.quantisation else None
        self.linears = [
            Factors(each.x, each.weight, hint(tensors[each.weight].stride(1)) != 1, each.scales, whole)
            for each in places.linears
        ]
        # A gradient multiplied by the scale of a quantised weight would underflow in fp16.
        is_quantised_fp16 = spec.dtype == torch.float16 and tensors[places.linears[0].weight].dtype not in FLOATS
        is_quantised_fp16 &= not whole
        self.requests: dict[Factors | int, Request] = {}
        for index, linear in enumerate(self.linears):
            if linear.x in wanted or linear.weight in wanted:
                self.requests[linear] = Request(index, torch.bfloat16 if is_quantised_fp16 else spec.dtype)
            if (bias := places.linears[index].bias) is not None and bias in wanted:
                self.requests[bias] = Request(index, torch.float32, rows=False)
        for index, place in enumerate(places.operands, len(self.linears)):
            if place in adapters:
                self.requests[place] = Request(index, spec.dtype)
            elif place in wanted and not isinstance(epilogue.operands[index], Factor):
                self.requests[place] = Request.of(epilogue, index)
        # The derivative reads a product with its adapters as it would read an output.
        steps = walk(output.value for output in epilogue.outputs)
        readable = (*epilogue.outputs, *(Output(step, spec.dtype) for step in steps if step.op in PRODUCTS))
        self.derivative = Derivative(replace(epilogue, outputs=readable), tuple(self.requests.values()))
        self.reads = self.derivative.reads
        dtype = torch.float32 if is_quantised_fp16 else spec.dtype  # an unscaled product would overflow
        products = {index: Output(operand(index), dtype) for index in range(len(self.linears))}
        products |= dict(enumerate(readable, len(epilogue.operands)))
        self._products = {index: products[index] for index in self.reads if index in products}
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
