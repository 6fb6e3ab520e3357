"""Reads a group as a spec, with the tensors that the kernel takes and the nodes that it replaces."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from fxfuse.ir.expr import Expr, operand, rounded, where
from fxfuse.ir.specs import AttentionSpec, Branch, MatmulSpec, Operand, Output, Product, RowSpec, Spec
from fxfuse.passes.group import Group, Part
from fxfuse.patterns.attention import Attention
from fxfuse.patterns.factors import is_refolding
from fxfuse.patterns.nodes import (
    arguments,
    aten,
    dtype,
    first_input,
    is_op,
    is_tensor,
    memory_order,
    rank,
    shape,
    value,
)
from fxfuse.patterns.pointwise import operands_of, translate
from fxfuse.patterns.projections import Linear


@dataclass(frozen=True)
class Argument:
    node: Node
    transposed: bool = False
    heads: int | None = None  # its first axis is to be split into batch and this many heads


@dataclass(frozen=True)
class Lowered:
    spec: Spec
    arguments: list[Argument]
    results: list[Node]
    folds_result: bool = False  # the graph wants batch and heads as one axis


def lower(group: Group, position: Mapping[Node, int]) -> Lowered:
    part = group.parts[0]
    match = part.matches[0]
    if isinstance(match, Attention):
        return _attention(match, part)
    if isinstance(match, Linear):
        return _matmul(group, position)
    full = shape(part.root)
    ordered = sorted(part.nodes, key=position.__getitem__)
    row = next(s for node in ordered for s in node.all_input_nodes if s not in part.nodes and shape(s) == full)
    reader = _Reader(part.nodes, dtype(row), [row])
    spec, results = _formulas(reader, ordered, full)
    return Lowered(spec, [Argument(node) for node in reader.operands], results)


@dataclass
class _Reader:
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
                self.known[node] = operand(self.operands.index(node), _operand_dtype(node))
        return self.known[node]


def _operand_dtype(node: Node) -> torch.dtype:
    """A number that depends on a dynamic size is passed as an fp32 tensor."""
    return dtype(node) if is_tensor(node) else torch.float32


def _operand(node: Node, row_axes: slice) -> Operand:
    varies = [size != 1 for size in shape(node)]
    return Operand(_operand_dtype(node), rows=any(varies[row_axes]), columns=any(varies[-1:]))


def _formulas(reader: _Reader, ordered: Sequence[Node], full: tuple[object, ...]) -> tuple[RowSpec, list[Node]]:
    results = [node for node in ordered if not reader.nodes.issuperset(node.users)]
    outputs = tuple(Output(reader(node), dtype(node), columns=shape(node) == full) for node in results)
    # A single row counts as varying, so that one token and many share a kernel.
    operands = tuple(
        Operand(dtype(node)) if shape(node) == full else _operand(node, slice(-1)) for node in reader.operands
    )
    return RowSpec(operands, outputs), results


def _matmul(group: Group, position: Mapping[Node, int]) -> Lowered:
    inputs = list(dict.fromkeys(match.x for match in group.matches if isinstance(match, Linear)))
    tensors, results, branches = [Argument(x) for x in inputs], [], []
    base = dtype(group.parts[0].root)
    for part in group.parts:
        linears = [match for match in part.matches if isinstance(match, Linear)]
        reader = _Reader(part.nodes, base, [linear.root for linear in linears])
        epilogue, stored = _formulas(reader, sorted(part.nodes, key=position.__getitem__), shape(part.root))
        for linear in linears:
            tensors.append(Argument(linear.weight, linear.transposed))
            if linear.bias is not None:
                tensors.append(Argument(linear.bias))
        tensors.extend(Argument(node) for node in reader.operands[len(linears) :])
        products = tuple(Product(inputs.index(linear.x), linear.bias is not None) for linear in linears)
        branches.append(Branch(products, epilogue))
        results.extend(stored)
    return Lowered(MatmulSpec(base, len(inputs), tuple(branches)), tensors, results)


def _attention(match: Attention, part: Part) -> Lowered:
    product = operand(0) * (match.scale * match.q.scale * match.k.scale)
    if match.product is None or match.scores is None:
        score, operands = product, [] if match.mask is None else [match.mask]
        if match.mask is not None:
            mask = operand(1, dtype(match.mask))
            score = where(mask, score, -math.inf) if mask.boolean else score + mask
    else:
        peeled = match.q.nodes | match.k.nodes | match.v.nodes
        reader = _ScoreReader(part.nodes - peeled, dtype(match.product), [match.product])
        if is_op(match.product, aten.baddbmm):
            named = arguments(match.product)
            alpha, beta = (reader(n) if isinstance(n, Node) else n for n in (named["alpha"], named["beta"]))
            product *= alpha
            if beta != 0:  # at 0 the addend is not read, and may hold NaN
                product = rounded(product + reader(named["self"]) * beta, reader.base)
        reader.known[match.product] = product
        score = reader(match.scores)
        for softmax in (node for node in match.scores.users if is_op(node, aten.softmax)):
            score = rounded(score, arguments(softmax)["dtype"] or torch.float32)
        operands = reader.operands[1:]
    folds = match.folded_heads is not None and rank(match.root) == 3
    spec = AttentionSpec(
        score,
        tuple(_operand(node, slice(-3, -1)) for node in operands),
        key_dtype=match.key_dtype,
        dtype=dtype(match.root),
        causal=match.causal,
        zero_if_all_masked=match.product is None,
        heads_inner=_wants_heads_inner(match.root),
    )
    tensors = [
        Argument(f.source, f.transposed, match.folded_heads if f.unfolded else None)
        for f in (match.q, match.k, match.v)
    ]
    tensors += [Argument(node, heads=match.folded_heads if node in match.folded else None) for node in operands]
    return Lowered(spec, tensors, [match.root], folds)


class _ScoreReader(_Reader):
    def __call__(self, node: Node) -> Expr:
        """Keeps the rounding after a mask is added. In fp16 that is what makes a fully masked row uniform."""
        if node in self.nodes and is_refolding(node):
            return self(first_input(node))
        expr = super().__call__(node)
        adds_mask = node in self.nodes and is_op(node, aten.add, aten.sub) and len(operands_of(node)) == 2
        return rounded(expr, dtype(node)) if adds_mask else expr


def _wants_heads_inner(root: Node) -> bool:
    """Whether [batch, length, heads, head size] is how the result lay, or how its readers will lay it."""
    if rank(root) != 4:
        return False
    merged = all(is_op(user, aten.permute) and arguments(user)["dims"] == [0, 2, 1, 3] for user in root.users)
    return merged or memory_order(value(root)) == [0, 2, 1, 3]
