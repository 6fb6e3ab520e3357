"""Lowers a short convolution with its epilogue."""

from __future__ import annotations

from fxfuse.codegen.convolution.spec import ConvolutionSpec, Result
from fxfuse.passes.group import Part
from fxfuse.passes.lower.reader import Argument, Lowered, Reader, operand_dtype
from fxfuse.patterns.convolution import Convolution
from fxfuse.patterns.nodes import dtype, memory_order, value


def lower_convolution(match: Convolution, part: Part) -> Lowered:
    reader = Reader(part.nodes, dtype(match.root), [match.root])
    results = [node for node in sorted(part.nodes) if not part.nodes.issuperset(node.users)]
    stored = tuple(Result(reader(node), dtype(node), tuple(memory_order(value(node)))) for node in results)
    operands = reader.operands[1:]
    form = len(match.terms), match.groups, match.bias is not None, match.transposed
    spec = ConvolutionSpec(match.offsets, match.extra, *form, tuple(map(operand_dtype, operands)), stored)
    return Lowered(spec, list(map(Argument, (*match.inputs, *operands))), results)
