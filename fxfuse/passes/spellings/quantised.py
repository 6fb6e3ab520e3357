"""Takes some rows of a quantised weight without dequantising it."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Node

from fxfuse.ir.quantisation import DEQUANTISE
from fxfuse.passes.edit import Builder
from fxfuse.patterns.nodes import aten, dtype, rank, shape
from fxfuse.patterns.projections import Codes


def rows_of(node: Node, bounds: Sequence[int | None], new: Builder) -> Node | None:
    """Returns a slice of a weight's rows, or None if the weight is quantised and the slice starts inside a block."""
    if (weight := Codes.of(node)) is None:
        return new.call(aten.slice.Tensor, node, rank(node) - 2, *bounds)
    *stack, count, columns = shape(weight.node)
    rows, scales = range(count)[slice(*bounds)], list[Node]()
    for blocks, tensor, table in weight.quantisation.with_tables(weight.scales):
        each, size = (columns, blocks.columns) if blocks.flat else (1, blocks.rows)
        if size == each:
            tensor = new.call(aten.slice.Tensor, tensor, len(stack), rows.start, rows.stop, rows.step)
        elif size and (rows.step != 1 or rows.start * each % size):
            return None
        elif size:
            tensor = new.call(
                aten.slice.Tensor, tensor, len(stack), rows.start * each // size, -(-rows.stop * each // size)
            )
        scales += filter(None, (tensor, table))
    codes = new.call(aten.slice.Tensor, weight.codes, len(stack), rows.start, rows.stop, rows.step)
    traced = new.empty_like(weight.node, (*stack, len(rows), columns))
    return new.call(DEQUANTISE, codes, scales, weight.quantisation.name, dtype(weight.node), traced=traced)
