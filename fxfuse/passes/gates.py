"""Moves pointwise ops on an attention's merged heads, such as a gate, ahead of the views that merge the heads."""

from __future__ import annotations

from collections.abc import Container

from torch.fx import Graph, Node

from fxfuse.passes.edit import Builder, erase_with_inputs
from fxfuse.passes.moves import moves_before
from fxfuse.patterns.nodes import RESHAPES, arguments, aten, dtype, first_input, is_op, only_user, shape, value
from fxfuse.patterns.pointwise import is_pointwise

_SWAP = [0, 2, 1, 3]  # between [batch, heads, tokens, columns] and [batch, tokens, heads, columns]
_MAX_DEPTH = 4


def hoist_gates(graph: Graph, frozen: Container[Node]) -> None:
    results: set[Node] = set()  # of attentions, and of the ops that have been moved to them
    for node in list(graph.nodes):
        if is_op(node, aten.scaled_dot_product_attention, aten.matmul):
            results.add(node)
        elif results and _is_movable(node, frozen) and not is_op(node, aten.clone):
            chains = (moves_before(side, frozen) for side in node.all_input_nodes if shape(side) == shape(node))
            if moves := next((each for each in chains if _merges_heads(each, results)), None):
                results.add(_hoisted(node, moves, frozen))


def _is_movable(node: Node, frozen: Container[Node]) -> bool:
    return is_pointwise(node) and not any(each in frozen for each in (node, *node.all_input_nodes))


def _merges_heads(moves: list[Node], results: set[Node]) -> bool:
    if not moves or first_input(moves[0]) not in results or not all(map(only_user, (first_input(moves[0]), *moves))):
        return False
    swap, *others = moves
    if not is_op(swap, aten.permute) or arguments(swap)["dims"] != _SWAP:
        return False
    batch, tokens, heads, columns = shape(swap)
    shapes = [shape(swap), *([(batch, tokens, heads * columns)] if isinstance(heads * columns, int) else [])]
    return all(shape(move) in shapes and not is_op(move, aten.permute) for move in others)


def _hoisted(node: Node, moves: list[Node], frozen: Container[Node]) -> Node:
    swap = moves[0]
    is_merged = shape(node) != shape(swap)

    def rebuilt(step: Node, depth: int) -> Node:
        """Repeats `step` on [batch, heads, tokens, columns], with the pointwise ops that only it reads."""
        inputs = {}
        for side in filter(shape, step.all_input_nodes):
            if side is moves[-1]:
                inputs[side] = first_input(swap)
            elif depth < _MAX_DEPTH and only_user(side) and _is_movable(side, frozen):
                inputs[side] = rebuilt(side, depth + 1)
            else:
                new = Builder(step)
                inputs[side] = new.permute(_unmerged(side, swap, new) if is_merged else new.padded(side, 4), _SWAP)
        return Builder(step).again(step, inputs)

    hoisted, new = rebuilt(node, 0), Builder(node)
    result = new.flatten(new.permute(hoisted, _SWAP), 2, 1 + is_merged)
    if value(node).is_contiguous() and not value(result).is_contiguous():  # free once a kernel has that layout
        result = new.call(aten.contiguous.default, result)
    node.replace_all_uses_with(new.with_strides_of(result, node))
    erase_with_inputs(node)
    return hoisted


def _unmerged(side: Node, swap: Node, new: Builder) -> Node:
    """Returns `side` with its last axis split into heads, as `swap` has them."""
    # The gate may be a part of each head of a wider projection, which its reshape would copy.
    if is_op(side, *RESHAPES) and (shape(source := first_input(side)), dtype(source)) == (shape(swap), dtype(side)):
        return source
    return new.call(aten.unflatten.int, new.padded(side, 3), -1, [1, 1] if shape(side)[-1] == 1 else shape(swap)[2:])
