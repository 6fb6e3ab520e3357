"""The result of lowering, and the translation of pointwise nodes that all kinds of kernel share."""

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
    heads: int | None = None  # if set, split the first axis into batch and this many heads
    tail: int = 1  # flatten this many last axes into one
    order: tuple[int, ...] | None = None  # pad the tensor to this many axes, and permute them into this order
    is_operand: bool = False  # read by a pointwise formula, so torch might not have saved it for backward
    is_shared: bool = False  # read by a per-head formula after it has joined several streams


@dataclass(frozen=True)
class Lowered:
    spec: Spec
    arguments: list[Argument]
    results: list[Node]
    folds_result: bool = False  # flatten the result's batch and heads into one axis
    saves_result: bool = False  # the backward pass reads the result, though torch's would not
    writes: tuple[Node, ...] = ()  # in-place nodes whose work the op takes over
    draws: tuple[Node, ...] = ()  # random ops that the fused op replaces with its own random numbers
    order: list[int] | None = None  # permute the op's tensors into this order of axes, and its results back


@dataclass
class Reader:
    """Translates `nodes` into expressions. Any other node that they read is appended to `operands`."""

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
    """Returns the dtype in which a kernel gets the node. A symbolic number is passed as an fp32 tensor."""
    return dtype(node) if is_tensor(node) else torch.float32


def as_operand(node: Node, row_axes: slice) -> Operand:
    varies = [size != 1 for size in shape(node)]
    return Operand(operand_dtype(node), rows=any(varies[row_axes]), columns=any(varies[-1:]))
