"""Finds the outputs of a row spec that a backward pass can recompute from what the spec's own op saves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fxfuse import private
from fxfuse.codegen.recompute import Formula
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.expr import Expr, operand, operands_in, substitute, walk

_UNREAD = Operand(torch.float32, rows=False, columns=False)


def recomputable(
    spec: RowSpec, operands: Sequence[Tensor | None], outputs: Sequence[Tensor], saved: Iterable[Tensor]
) -> Iterator[tuple[Tensor, Formula]]:
    """Yields each output that follows from `saved` and from operands that lack an axis, such as a bias."""
    ids, known = set(map(id, saved)), dict[Expr, tuple[Operand, Tensor]]()
    for index, (kind, tensor) in enumerate(zip(spec.operands, operands, strict=True)):
        if tensor is not None and (id(tensor) in ids or not (kind.rows and kind.columns)):
            known[operand(index, kind.dtype)] = kind, tensor
    for output, tensor in zip(spec.outputs, outputs, strict=True):
        if id(tensor) in ids:
            known[output.value] = Operand(output.dtype, output.rows, output.columns), tensor
    for output, tensor in zip(spec.outputs, outputs, strict=True):
        if id(tensor) not in ids and output.columns and (formula := _formula(output, tensor, known)):
            yield tensor, formula


def _formula(output: Output, result: Tensor, known: Mapping[Expr, tuple[Operand, Tensor]]) -> Formula | None:
    def is_whole(leaf: Expr) -> bool:
        return [*map(private.formula, known[leaf][1].shape)] == [*map(private.formula, result.shape)]

    names = {leaf: Expr("variable", name=f"known{number}") for number, leaf in enumerate(known)}
    value = substitute(output.value, names)
    steps = set(walk([value]))
    leaves = sorted((leaf for leaf in known if names[leaf] in steps), key=is_whole, reverse=True)
    if operands_in(value) or not any(map(is_whole, leaves)):  # a row kernel's first operand has the whole shape
        return None
    kinds, tensors = zip(*map(known.__getitem__, leaves), strict=True)
    value = substitute(value, {names[leaf]: operand(i, kinds[i].dtype) for i, leaf in enumerate(leaves)})
    return Formula(RowSpec((*kinds, _UNREAD), (replace(output, value=value),)), tensors)
