"""Finds the pointwise ops on an attention's result, such as a gate, that its kernel can apply before it stores."""

from __future__ import annotations

from collections.abc import Callable

from torch.fx import Node

from fxfuse.patterns.attention import Attention
from fxfuse.patterns.nodes import dtype, only_user, rank, shape
from fxfuse.patterns.pointwise import constant

_MAX_NODES = 12


def find_gate(attention: Attention, is_free: Callable[[Node], bool]) -> frozenset[Node]:
    """Returns the ops, of which only the last is read elsewhere. `is_free` accepts the pointwise ops that are left."""
    root = attention.root
    if rank(root) != 4:
        return frozenset()

    def fits(node: Node) -> bool:
        is_formula = is_free(node) and constant(node) is None  # `zeros_like` reads no column of the result
        # The kernel may write a KV cache, which no operand may overlap.
        return is_formula and not any(each.meta.get("is_written") for each in (node, *node.all_input_nodes))

    chain = [root]
    while len(chain) < _MAX_NODES and (user := only_user(chain[-1])) and fits(user) and shape(user) == shape(root):
        chain.append(user)
    while dtype(chain[-1]) != dtype(root):
        chain.pop()
    nodes = chain[1:]
    for node in nodes:  # the list grows by the private producers, such as the sigmoid of a gate
        producers = (s for s in node.all_input_nodes if s not in nodes and only_user(s) is node and fits(s))
        nodes += list(producers)[: _MAX_NODES - len(nodes)]
    return frozenset(nodes)
