"""Finds MLPs: linears, a nonlinear pointwise function of their results, and another linear."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Node

from fxfuse.patterns.nodes import aten, is_cast, is_op, shape
from fxfuse.patterns.pointwise import is_pointwise, operands_of
from fxfuse.patterns.projections import Linear

_MAX_NODES = 64


def find_mlp_linears(linears: Sequence[Linear], norm_nodes: set[Node]) -> set[Node]:
    """Returns the root nodes of the linears that belong to an MLP. All other linears count as projections."""
    roots = {linear.root for linear in linears}
    found: set[Node] = set()
    for down in linears:
        stack = [(down.x, False)]
        seen: set[tuple[Node, bool]] = set()
        while stack and len(seen) < _MAX_NODES:
            node, activated = state = stack.pop()
            if state in seen or node in norm_nodes:
                continue
            seen.add(state)
            if node in roots:
                if activated:
                    found |= {node, down.root}
            elif is_op(node, aten.dropout, aten.view, aten.reshape):
                stack.append((operands_of(node)[0], activated))
            elif is_pointwise(node):
                sources = [source for source in operands_of(node) if shape(source) == shape(node)]
                stack.extend((source, activated or is_activation(node)) for source in sources)
    return found


def is_activation(node: Node) -> bool:
    """Returns whether a pointwise node is more than a sum, a cast or a scaling."""
    if is_op(node, aten.mul, aten.div):
        return all(isinstance(side, Node) and shape(side) == shape(node) for side in node.args)
    return not (is_cast(node) or is_op(node, aten.add, aten.sub, aten.neg, aten.clone))
