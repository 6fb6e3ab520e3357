"""The backward pass of a per-head formula, such as a rotary embedding: the same column moves in reverse."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fxfuse.codegen.autograd import Forward, Gradients, differentiate
from fxfuse.codegen.heads.spec import HeadFormula, HeadsSpec, Read
from fxfuse.codegen.kernel import Run
from fxfuse.codegen.row.backward import summed_to
from fxfuse.ir.derivative import gradients
from fxfuse.ir.expr import COLUMN, Expr, apply, number, operand, operands_in, substitute, walk, where
from fxfuse.private import hint


def heads(run: Run, spec: HeadsSpec, tensors: Sequence[Tensor]) -> Tensor:
    formula = spec.formula

    def forward(tensors: Sequence[Tensor], wanted: list[int]) -> Forward:
        shapes = [tensor.shape for tensor in tensors]
        plans = {i: _plans(formula, i, hint((1, *shapes[i])[-1]) == formula.width) for i in wanted}
        used = sorted({i for each in plans.values() for _, places, _ in each for i in places[1:]})
        axes = range(tensors[0].dim() - 1)
        order = (*sorted(axes, key=lambda axis: -hint(tensors[0].stride(axis))), len(axes))

        def backward(saved: Sequence[Tensor], given: Gradients) -> dict[int, Tensor]:
            kept, found = dict(zip(used, saved, strict=True)), {}
            for index, each in plans.items():
                terms = []
                for kernel, places, read in each:
                    assert given[0] is not None
                    (term,) = run(HeadsSpec(kernel, order), [given[0], *(kept[i] for i in places[1:])])
                    terms.append(term if read is None else _moved_back(term, read, (1, *shapes[index])[-1]))
                if terms:
                    found[index] = summed_to(functools.reduce(torch.add, terms), shapes[index])
            return found

        return Forward(run(spec, tensors), [tensors[i] for i in used], backward)

    return differentiate(forward, tensors)[0]


@functools.cache
def _plans(formula: HeadFormula, tensor: int, is_as_wide: bool) -> list[tuple[HeadFormula, list[int], Read | None]]:
    """Returns formulas that sum to the gradient of input number `tensor`, each with the indices of its inputs.

    The first input is always the result's gradient. If a formula comes with a `Read`, it gives the gradient of the
    columns as they were read, and torch must scatter those back to their source columns.
    """
    reads = [*formula.reads, Read(len(formula.tensors), 0, formula.width)]
    own = {operand(index): read for index, read in enumerate(formula.reads) if read.tensor == tensor}
    found = gradients([(formula.value, operand(len(formula.reads)))], own)
    if not found or not is_as_wide or any(read.step != read.repeat for read in own.values()):
        return [(*_pruned(formula, value, reads, torch.float32), own[variable]) for variable, value in found.items()]
    terms = []
    for variable, value in found.items():
        read = own[variable]
        for shift in range(-read.offset, read.repeat - read.offset):
            inside = (read.first - shift <= COLUMN) & (read.end - shift > COLUMN)
            if read.repeat > 1:
                steps = (COLUMN - read.offset) / read.repeat
                inside &= apply("eq", steps, apply("floor", steps))
            terms.append(where(inside, _shifted(formula, value, reads, shift), 0.0))
    return [(*_pruned(formula, functools.reduce(Expr.__add__, terms), reads, formula.tensors[tensor]), None)]


def _shifted(formula: HeadFormula, value: Expr, reads: list[Read], shift: int) -> Expr:
    """Returns an expression whose column c is column `c + shift` of `value`, and appends its reads to `reads`."""
    moved = {expr: expr for expr in walk([value]) if expr.op == "row_sum"} | {COLUMN: COLUMN + shift}
    for index in operands_in(value):
        old, read_dtype = reads[index], (*formula.tensors, formula.dtype)[reads[index].tensor]
        new = replace(old, first=max(old.first - shift, 0), end=min(old.end - shift, formula.width), shift=shift)
        if new.first >= new.end:  # the formula selects another read there
            moved[operand(index, read_dtype)] = COLUMN < 0.0 if read_dtype == torch.bool else number(0.0)
            continue
        reads.extend([new] * (new not in reads))
        moved[operand(index, read_dtype)] = operand(reads.index(new), read_dtype)
    return substitute(value, moved)


def _pruned(
    formula: HeadFormula, value: Expr, reads: Sequence[Read], dtype: torch.dtype
) -> tuple[HeadFormula, list[int]]:
    dtypes, used = (*formula.tensors, formula.dtype), operands_in(value)
    places = list(dict.fromkeys([len(formula.tensors), *(reads[index].tensor for index in used)]))
    renumbered = {
        operand(old, dtypes[reads[old].tensor]): operand(new, dtypes[reads[old].tensor]) for new, old in enumerate(used)
    }
    kept = tuple(replace(reads[index], tensor=places.index(reads[index].tensor)) for index in used)
    return HeadFormula(
        substitute(value, renumbered), kept, tuple(dtypes[i] for i in places), formula.width, dtype
    ), places


def _moved_back(gradient: Tensor, read: Read, width: int) -> Tensor:
    columns = torch.arange(read.first, read.end, device=gradient.device) // read.repeat * read.step + read.offset
    # Columns that the formula does not select have no gradient, and may lie outside the tensor.
    zeros = gradient.new_zeros(*gradient.shape[:-1], width)
    return zeros.index_add(-1, columns.clamp(0, width - 1), gradient[..., read.first : read.end])
