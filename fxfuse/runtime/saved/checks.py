"""Checks that a saved spec fits its tensors. A kernel trusts both, and would read out of bounds."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse import private
from fxfuse.codegen.attention.spec import AttentionSpec
from fxfuse.codegen.experts.spec import ExpertsSpec
from fxfuse.codegen.heads.spec import HeadFormula, HeadsSpec, JoinedHeadsSpec
from fxfuse.codegen.kernel import Spec, kernel_for
from fxfuse.codegen.matmul.spec import MatmulSpec
from fxfuse.codegen.router.spec import RouterSpec
from fxfuse.codegen.row.spec import Factor, Operand, RowSpec
from fxfuse.ir.expr import Expr, dtype_name, operands_in
from fxfuse.ir.limits import MAX_ROUTER_WIDTH
from fxfuse.ir.quantisation import Quantisation
from fxfuse.reports.text import summary
from fxfuse.runtime.saved.codec import damaged
from fxfuse.runtime.saved.records import SavedCall


def check_call(call: SavedCall, tensors: Sequence[Tensor]) -> None:
    """Raises unless the tensors are like those that the op was saved with."""
    if len(tensors) != len(call.arguments):
        raise damaged(f"a fused {call.spec.skeleton} takes {len(call.arguments)} tensors, and gets {len(tensors)}")
    varying: dict[int, int] = {}
    for place, (tensor, saved) in enumerate(zip(tensors, call.arguments, strict=True)):
        pairs = zip(saved.shape, tensor.shape, strict=False)
        wanted = [size if size >= 0 else varying.setdefault(size, given) for size, given in pairs]
        if tensor.dtype != saved.dtype or tensor.dim() != len(saved.shape) or list(tensor.shape) != wanted:
            sizes = ", ".join(str(size if size >= 0 else varying.get(size, "any")) for size in saved.shape)
            problem = f"is {dtype_name(tensor.dtype)} {list(tensor.shape)}, not {dtype_name(saved.dtype)} [{sizes}]"
        elif tensor.dim() and tensor.device != tensors[0].device:
            problem = f"is on {tensor.device}, and the first on {tensors[0].device}"
        else:
            continue
        raise ValueError(
            f"tensor {place} of a fused {call.spec.skeleton} {problem}; the graph has been converted or damaged since "
            "fxfuse.rewrite made it, or its inputs are unlike the examples"
        )


def check_spec(call: SavedCall) -> None:
    """Raises unless the spec can run on the tensors that it was saved with. It tries them on the meta device."""
    try:
        for part in _parts(call.spec):
            _check_numbers(part)
        if None in call.varying:
            return
        with private.unrecorded(), torch.no_grad():
            shapes = ([size if size >= 0 else call.varying[~size] for size in each.shape] for each in call.arguments)
            tensors = [
                torch.empty(shape, dtype=each.dtype, device="meta")  # type: ignore[arg-type]
                for shape, each in zip(shapes, call.arguments, strict=True)
            ]
            _check_reads(call.spec, tensors)
            computed, allocated = kernel_for(call.spec).reference(tensors), call.spec.allocate(tensors)
            _require([t.shape for t in computed] == [t.shape for t in allocated], "its results have other shapes")
    except Exception as error:
        raise damaged(f"a fused {call.spec.skeleton} does not fit its tensors ({summary(error)})") from error


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _parts(value: Any) -> Iterator[Any]:
    """Yields the dataclasses in a spec. It leaves out formulas, whose shared steps it would repeat."""
    if isinstance(value, tuple):
        for each in value:
            yield from _parts(each)
    elif dataclasses.is_dataclass(value) and not isinstance(value, Expr):
        yield value
        yield from _parts(tuple(getattr(value, field.name) for field in dataclasses.fields(value)))


def _check_numbers(part: Any) -> None:
    formulas, count = [], 0
    if isinstance(part, RowSpec):
        formulas, count = [output.value for output in part.outputs], len(part.operands)
    elif isinstance(part, AttentionSpec):
        formulas, count = [part.score, part.solid_score or part.score, part.weight, part.finish], 1 + len(part.operands)
    elif isinstance(part, HeadFormula):
        formulas, count = [part.value], len(part.reads)
        _require(all(0 <= read.tensor < len(part.tensors) for read in part.reads), "a read names no tensor")
    elif isinstance(part, ExpertsSpec) and part.quantisation:
        _require((part.quantisation.bits, part.quantisation.tensors, part.scaled) == (8, 1, True), "its scales differ")
    elif isinstance(part, Quantisation):
        formulas, count = [part.scale, part.shift or part.scale], len(part.blocks)
        _require((part.bits, len(part.table)) in ((8, 0), (4, 0), (4, 16)), "its codes have an unknown form")
        _require(all(min(each.rows, each.columns - each.flat) >= 0 for each in part.blocks), "a block has no size")
    elif isinstance(part, RouterSpec):
        widths = [*(step.sizes[0] for step in part.steps), *(result.width for result in part.results)]
        _require(max(widths) <= part.widest <= MAX_ROUTER_WIDTH, "a row is too wide")
    _require(all(index < count for index in operands_in(*formulas)), "a formula reads an operand that does not exist")


def _check_reads(spec: Spec, tensors: Sequence[Tensor]) -> None:
    """Checks the columns that kernels read, where a reference would broadcast them or not look at its indices."""
    if isinstance(spec, RowSpec):
        _check_operands(spec.operands, tensors, tensors[0].shape[-1])
    elif isinstance(spec, MatmulSpec):
        for branch, own in zip(spec.branches, spec.split(tensors).branches, strict=True):
            width = len(own.linears[0].weight)
            _check_operands(branch.operands, own.operands, width)
            biases = (linear.bias for linear in own.linears if linear.bias is not None)
            _require(all(len(each) == width for each in (*biases, *(x.weight for x in own.linears))), "widths differ")
    elif isinstance(spec, AttentionSpec):
        named = spec.split(tensors)
        sources = ([named.q, *named.tables], named.new_key, named.new_value)
        for formula, own_tensors in zip((spec.query, *(spec.new or ())), sources, strict=False):
            if formula:
                _check_head(formula, own_tensors)
    elif isinstance(spec, HeadsSpec):
        _check_head(spec.formula, tensors)
    elif isinstance(spec, JoinedHeadsSpec):
        for formula, own_tensors in spec.split(tensors):
            _check_head(formula, own_tensors)
    if isinstance(spec, MatmulSpec | ExpertsSpec) and spec.prologue:
        _check_operands(spec.prologue.operands, spec.split(tensors).prologue, tensors[0].shape[-1])


def _check_operands(kinds: Sequence[Operand], tensors: Sequence[Tensor], width: int) -> None:
    _require(len(kinds) == len(tensors), "it has another number of operands")
    for kind, tensor in zip(kinds, tensors, strict=True):
        if not isinstance(kind, Factor):
            _require((1, *tensor.shape)[-1] == (width if kind.columns else 1), "an operand has another width")


def _check_head(formula: HeadFormula, tensors: Sequence[Tensor]) -> None:
    for read in formula.reads:
        _require(0 <= read.first < read.end <= formula.width and read.repeat > 0, "a read lies outside its head")
        ends = ((column + read.shift) // read.repeat * read.step + read.offset for column in (read.first, read.end - 1))
        _require(all(0 <= end < (1, *tensors[read.tensor].shape)[-1] for end in ends), "a read lies outside its tensor")
