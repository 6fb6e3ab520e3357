"""What lowering gives, and the reading of pointwise nodes that all kinds of kernel share."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch.fx import Node

from fxfuse.codegen.kernel import Spec
from fxfuse.codegen.row.spec import Operand
from fxfuse.ir.expr import Expr, operand
from fxfuse.patterns.nodes import dtype, is_tensor, shape
from fxfuse.patterns.pointwise import translate


@dataclass(frozen=True)
class Argument:
    node: Node
    transposed: bool = False
    heads: int | None = None  # its first axis is to be split into batch and this many heads
    tail: int = 1  # so many last axes are to be flattened
    order: tuple[int, ...] | None = None  # of its axes, once it has been given that many
    is_operand: bool = False  # of a formula. Unlike a product's factor, torch might not keep it for a backward pass.


@dataclass(frozen=True)
class Lowered:
    spec: Spec
    arguments: list[Argument]
    results: list[Node]
    folds_result: bool = False  # the graph wants batch and heads as one axis
    writes: tuple[Node, ...] = ()  # in-place nodes whose work the op takes over
    draws: tuple[Node, ...] = ()  # nodes whose random numbers the op draws anew
    order: list[int] | None = None  # in which the op takes the axes of its tensors, and gives those of its results


@dataclass
class Reader:
    """Turns `nodes` into expressions. Whatever else they read becomes the next of `operands`."""

    nodes: set[Node]
    base: torch.dtype
    operands: list[Node]
    known: dict[Node, Expr] = field(default_factory=dict)

    def __call__(self, node: Node) -> Expr:
        if node not in self.known:
            if node in self.nodes and node not in self.operands:
                self.known[node] = translate(node, self, self.base)
            else:
                if node not in self.operands:
                    self.operands.append(node)
                self.known[node] = operand(self.operands.index(node), operand_dtype(node))
        return self.known[node]


def operand_dtype(node: Node) -> torch.dtype:
    """A number that depends on a dynamic size is passed as an fp32 tensor."""
    return dtype(node) if is_tensor(node) else torch.float32


def as_operand(node: Node, row_axes: slice) -> Operand:
    varies = [size != 1 for size in shape(node)]
    return Operand(operand_dtype(node), rows=any(varies[row_axes]), columns=any(varies[-1:]))
