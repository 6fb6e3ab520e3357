"""Lowers a router."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.fx import Node

from fxfuse.codegen.router.spec import Result, RouterSpec, Step, step_result
from fxfuse.codegen.row.spec import Operand
from fxfuse.ir.expr import Expr, number, rounded
from fxfuse.passes.lower.reader import Argument, Lowered, Reader, as_operand
from fxfuse.patterns.nodes import dtype, shape
from fxfuse.patterns.router import Router, RowOp


def lower_router(router: Router) -> Lowered:
    """Every step is rounded to its dtype, since a skipped rounding could choose another expert."""
    nodes, steps = router.nodes, list[Step]()
    results = [node for node in router.values if not nodes.issuperset(node.users)]
    rows = shape(results[0])[:-1]
    reader = Reader(set(nodes), torch.float32, [next(each for each in router.inputs if shape(each)[:-1] == rows)])

    def run(op: RowOp, rounds_to: Node | None = None) -> Expr:
        args = [
            number(run(arg) if isinstance(arg, RowOp) else reader(arg) if isinstance(arg, Node) else arg)
            for arg in op.args
        ]
        step = Step(op.name, tuple(args), op.sizes)
        if rounds_to is not None:  # `softmax` and `sum` cast their input to their result's dtype
            step = replace(step, args=(rounded(args[0], dtype(rounds_to)),))
        steps.extend([step] * (step not in steps))
        return step_result(steps.index(step))

    for node, op in router.values.items():
        if op is not None:
            reader.known[node] = rounded(run(op, node if op.name in ("softmax", "total") else None), dtype(node))
    stored = tuple(Result(reader(node), dtype(node), shape(node)[-1]) for node in results)
    first, *others = (as_operand(node, slice(-1)) for node in reader.operands)
    operands = Operand(first.dtype, columns=first.columns), *others
    widest = max(width for node in (*router.values, *reader.operands) for width in (1, *shape(node)[-1:]))
    return Lowered(RouterSpec(operands, tuple(steps), stored, widest), list(map(Argument, reader.operands)), results)
