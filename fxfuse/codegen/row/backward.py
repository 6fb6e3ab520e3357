"""The backward pass of a row spec, such as a norm or a matmul's epilogue, computed by another row kernel."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fxfuse.codegen import recompute
from fxfuse.codegen.autograd import Forward, Gradients, differentiate
from fxfuse.codegen.kernel import Run
from fxfuse.codegen.row.saved import recomputable
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.derivative import differentiable_operands, gradients
from fxfuse.ir.expr import PRODUCTS, Expr, number, operand, operands_in, substitute, walk


@dataclass(frozen=True)
class Request:
    """A request for the gradient of operand number `index`. If `rows` is false, it is summed over all rows."""

    index: int
    dtype: torch.dtype
    rows: bool = True

    @classmethod
    def of(cls, spec: RowSpec, index: int) -> Request:
        own = spec.operands[index]
        return (
            cls(index, own.dtype)
            if own.rows and own.columns
            else cls(index, torch.float32, own.rows or not own.columns)
        )


@dataclass(frozen=True)
class Derivative:
    """Computes the requested gradients. Its tensors are numbered: operands, then outputs, then output gradients."""

    spec: RowSpec
    requests: tuple[Request, ...]

    @property
    def reads(self) -> list[int]:
        """The indices of the operands and outputs that the forward pass must save."""
        formulas = _formulas(self, tuple(range(len(self.spec.outputs))))
        return [i for i in operands_in(*formulas.values()) if i < len(self.spec.operands) + len(self.spec.outputs)]

    def is_constant(self, output: int) -> bool:
        read = differentiable_operands(self.spec.outputs[output].value)
        return all(request.index not in read for request in self.requests)

    def __call__(self, run: Run, saved: Mapping[int, Tensor], given: Gradients, width: int) -> dict[Request, Tensor]:
        first = len(self.spec.operands) + len(self.spec.outputs)
        present = {i: g for i, g in enumerate(given) if g is not None and not self.is_constant(i)}
        if not present:
            return {}
        tensors = dict(saved) | {first + i: g.expand(*g.shape[:-1], width) for i, g in present.items()}
        kernel, used, places = _plan(self, tuple(present))
        results = [*(inputs := [tensors[i] for i in used]), *(run(kernel, inputs) if kernel.outputs else ())]
        return {request: results[place] for request, place in places.items()}


def row(run: Run, spec: RowSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    def forward(tensors: Sequence[Tensor], wanted: list[int]) -> Forward:
        derivative, shapes = Derivative(spec, tuple(Request.of(spec, i) for i in wanted)), [t.shape for t in tensors]
        outputs, reads = run(spec, tensors), derivative.reads

        def backward(saved: Sequence[Tensor], given: Gradients) -> dict[int, Tensor]:
            found = derivative(run, dict(zip(reads, saved, strict=True)), given, shapes[0][-1])
            return {request.index: summed_to(g, shapes[request.index]) for request, g in found.items()}

        constant = [output for index, output in enumerate(outputs) if derivative.is_constant(index)]
        saved = [[*tensors, *outputs][i] for i in reads]
        recompute.note(recomputable(spec, tensors, outputs, saved))
        return Forward(outputs, saved, backward, constant)

    return differentiate(forward, tensors)


def summed_to(gradient: Tensor, shape: torch.Size) -> Tensor:
    return gradient[(None,) * (len(shape) - gradient.dim())].sum_to_size(shape)


@functools.cache
def _formulas(derivative: Derivative, present: tuple[int, ...]) -> dict[int, Expr]:
    spec, count = derivative.spec, len(derivative.spec.operands)
    seeds: dict[bool, list[tuple[Expr, Expr]]] = {True: [], False: []}
    for index in present:
        seeds[spec.outputs[index].columns].append(
            (spec.outputs[index].value, operand(count + len(spec.outputs) + index))
        )
    by_row = [operand(index, own.dtype) for index, own in enumerate(spec.operands) if not own.columns]
    wanted = {request.index: operand(request.index) for request in derivative.requests}
    found = gradients(seeds[True], wanted.values(), seeds[False], by_row)
    # Read the residual sum before a norm, which is stored anyway, instead of saving and reading both of its terms.
    # A sum with an adapter's product is read too, since its terms never reach memory.
    summed = set(walk(expr for expr in walk(out.value for out in spec.outputs) if expr.op == "row_sum"))
    stored = {
        out.value: operand(count + i)
        for i, out in enumerate(spec.outputs)
        if (out.value.op == "add" and out.value in summed) or out.value.op in PRODUCTS
    }
    read = differentiable_operands(*(spec.outputs[index].value for index in present))
    return {i: substitute(found.get(variable, number(0.0)), stored) for i, variable in wanted.items() if i in read}


@functools.cache
def _plan(derivative: Derivative, present: tuple[int, ...]) -> tuple[RowSpec, list[int], dict[Request, int]]:
    """Returns the backward spec, the indices of its inputs, and each request's index in `[*inputs, *results]`."""
    spec, formulas = derivative.spec, _formulas(derivative, present)
    results = [Operand(output.dtype, columns=output.columns) for output in spec.outputs]
    operands = [*spec.operands, *results, *results]
    used = list(dict.fromkeys([len(operands) - len(results) + present[0], *operands_in(*formulas.values())]))
    renumbered = {operand(old, operands[old].dtype): operand(new, operands[old].dtype) for new, old in enumerate(used)}
    wanted = {
        request: Output(substitute(formulas[request.index], renumbered), request.dtype, rows=request.rows)
        for request in derivative.requests
        if request.index in formulas
    }
    # A gradient that passes through unchanged, as that of a residual does, needs no kernel.
    given = [Output(operand(new), operands[old].dtype) for new, old in enumerate(used)]
    outputs = [output for output in dict.fromkeys(wanted.values()) if output not in given]
    kernel = replace(spec, operands=tuple(operands[i] for i in used), outputs=tuple(outputs))
    return kernel, used, {request: [*given, *outputs].index(output) for request, output in wanted.items()}
