"""Follows a batch's tokens through a fused graph, to find the ops that compute each token from that token alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fxfuse.codegen.attention.spec import AttentionSpec
from fxfuse.codegen.heads.spec import HeadsSpec
from fxfuse.codegen.kernel import Spec
from fxfuse.codegen.matmul.spec import MatmulSpec
from fxfuse.codegen.row.spec import RowSpec
from fxfuse.ir.expr import RESULT, WIDTH, Expr, walk
from fxfuse.patterns.nodes import RESHAPES, arguments, aten, first_input, is_getitem, is_op, rank, shape, value
from fxfuse.private import formula, tree_leaves

# These give finite results for any finite input of an ordinary size.
_POINTWISE = (
    *(aten.add, aten.sub, aten.mul, aten.neg, aten.to, aten.clone, aten.contiguous),
    *(aten.gelu, aten.silu, aten.relu, aten.tanh, aten.sigmoid),
)
_UNBOUNDED = ("exp", "expm1", "log", "log1p")
_SLICES = (aten.slice, aten.split, aten.split_with_sizes, aten.chunk)


class Axes(NamedTuple):
    batch: int
    token: int


ROWS, HEADS = Axes(0, 1), Axes(0, 2)  # of [batch, tokens, columns] and [batch, heads, tokens, columns]


@dataclass
class Tokens:
    axes: dict[Node, Axes] = field(default_factory=dict)
    sources: dict[Node, list[Node]] = field(default_factory=dict)  # the inputs that a node reads token by token

    def size(self, node: Node) -> tuple[Any, Any]:
        """Returns the batch size and the length."""
        sizes, axes = _shapes(node)[0], self.axes[node]
        return sizes[axes.batch], sizes[axes.token]


def follow_tokens(graph: Graph, specs: Mapping[Node, Spec]) -> Tokens:
    """`specs` has the nodes that call generated kernels. An op that could turn a finite token into NaN is left out."""
    tokens = Tokens()
    for node in graph.nodes:
        axes, read = _through_kernel(node, specs[node]) if node in specs else _through_op(node, tokens.axes)
        if axes is None:
            continue
        tokens.axes[node], tokens.sources[node] = axes, []
        mentions = tree_leaves((node.args, dict(node.kwargs)))
        # A view takes its axes from its input. Any other op needs them where its result has them.
        is_view = node not in specs and not is_op(node, *_POINTWISE)
        for each in dict.fromkeys(read):
            tokens.sources.setdefault(each, [])
            is_aligned = tokens.axes.setdefault(each, axes) == axes or is_view
            if is_aligned and read.count(each) == mentions.count(each):  # and not also read as a weight, say
                tokens.sources[node].append(each)
    return tokens


def _through_kernel(node: Node, spec: Spec) -> tuple[Axes | None, list[Node]]:
    """Returns the axes of the results, and the inputs that are read token by token, as often as they are."""
    tensors: Any = node.args[0]
    if isinstance(spec, RowSpec):
        formulas, axes, read = [out.value for out in spec.outputs], ROWS, tensors
    elif isinstance(spec, MatmulSpec):
        named, rows = spec.split(tensors), (spec.prologue, *(branch.epilogue for branch in spec.branches))
        formulas, axes = [out.value for row in rows if row for out in row.outputs], ROWS
        read = [*named.inputs, *named.prologue[1:], *(each for branch in named.branches for each in branch.operands)]
    elif isinstance(spec, HeadsSpec):
        formulas, axes, read = [spec.formula.value], HEADS, tensors
    elif isinstance(spec, AttentionSpec) and not spec.writes_cache and spec.finish == RESULT:
        formulas, axes, read = [spec.score, *([spec.query.value] if spec.query else [])], HEADS, tensors[:1]
        formulas += [out.value for out in spec.epilogue.outputs] if spec.epilogue else []
    else:
        return None, []
    if rank(read[0]) != axes.token + 2 or not _stays_finite(formulas):
        return None, []
    size = shape(read[0])[: axes.token + 1]
    return axes, [each for each in read if shape(each)[:-1] == size]


def _through_op(node: Node, known: Mapping[Node, Axes]) -> tuple[Axes | None, list[Node]]:
    source = next((each for each in node.all_input_nodes if each in known), None)
    if source is None:
        return None, []
    axes = known[source]
    if is_getitem(node):
        return axes, [source]
    if is_op(node, *_POINTWISE) and "out" not in node.kwargs:
        full = [each for each in node.args if isinstance(each, Node) and shape(each) == shape(node)]
        return (axes, full) if source in full and value(source).device == value(node).device else (None, [])
    if is_op(node, aten.permute):
        order = [axis % rank(node) for axis in arguments(node)["dims"]]
        return Axes(*map(order.index, axes)), [source]
    if is_op(node, aten.select, aten.unbind):
        removed = arguments(node)["dim"] % rank(source)
        return (None, []) if removed in axes else (Axes(*(axis - (axis > removed) for axis in axes)), [source])
    # A slice that keeps the size of an axis keeps all of it. A reshape must also keep the axes that lie before.
    kept = range(max(axes) + 1) if is_op(node, *RESHAPES) else axes if is_op(node, *_SLICES) else None
    if kept is None or source is not first_input(node):
        return None, []
    is_kept = all(each[axis : axis + 1] == shape(source)[axis : axis + 1] for each in _shapes(node) for axis in kept)
    return (axes, [source]) if is_kept else (None, [])


def _shapes(node: Node) -> list[tuple[Any, ...]]:
    return [tuple(map(formula, leaf.shape)) for leaf in tree_leaves(value(node)) if isinstance(leaf, torch.Tensor)]


def _stays_finite(formulas: Iterable[Expr]) -> bool:
    """Returns whether no step has a pole or overflows early, as a norm without an epsilon does on a row of zeros."""
    return all(
        _is_positive(expr.args[-1]) if expr.op in ("div", "sqrt", "rsqrt") else expr.op not in _UNBOUNDED
        for expr in walk(formulas)
    )


def _is_positive(expr: Expr) -> bool:
    if expr.op in ("add", "maximum"):  # a variance or a largest magnitude, and an epsilon
        measure, epsilon = expr.args
        is_measure = expr.op == "maximum" or any(step.op == "row_sum" for step in walk([measure]))
        return is_measure and epsilon.op == "constant" and epsilon.value > 0
    return (
        _is_positive(expr.args[0]) if expr.op == "sqrt" else expr == WIDTH or (expr.op == "constant" and expr.value > 0)
    )
