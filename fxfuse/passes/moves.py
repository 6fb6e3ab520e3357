"""Removes views and copies ("moves") between a linear and its neighbours, so that they can be fused with it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container

import torch
from torch.fx import Graph, Node

from fxfuse.ir.routed import ROUTED
from fxfuse.passes.edit import Builder, inverse, is_repeat
from fxfuse.patterns.adapters import with_adapters
from fxfuse.patterns.experts import before_reshapes
from fxfuse.patterns.formulas import NORMS, POINTWISE
from fxfuse.patterns.nodes import (
    arguments,
    aten,
    dtype,
    first_input,
    is_cast,
    is_op,
    is_parameter,
    memory_order,
    rank,
    shape,
    value,
)
from fxfuse.patterns.norm import find_scalings
from fxfuse.patterns.pointwise import between, is_pointwise, operands_of
from fxfuse.patterns.projections import Linear, find_linears

_RESHAPES = (aten.view, aten.reshape, aten.flatten, aten.unflatten)
_COPIES = (aten.clone, aten.contiguous)
_MAX_MOVES = 8


def bypass_views(graph: Graph, frozen: Container[Node]) -> None:
    position = {node: index for index, node in enumerate(graph.nodes)}
    scalings = list(find_scalings(position))
    in_norms = {node for _, x, root in scalings for node in between(x, root, position)}
    rows = {x for _, x, _ in scalings} | {first_input(node) for node in position if is_op(node, *NORMS)}
    results: set[Node] = set()  # the outputs of linears and norms, and of ops that may become their epilogues
    for node in position:
        if _is_linear(node) or node.target is ROUTED or is_op(node, *NORMS) or node in in_norms:
            results.add(node)
        elif node.users and node not in frozen and is_pointwise(node) and not is_op(node, aten.clone):
            if _follows_experts(node) and (hoisted := _hoist_before_moves(node, results, in_norms, frozen)):
                results.update(hoisted)
            elif not results.isdisjoint(node.all_input_nodes):
                results.add(node)
            elif not (node in rows and is_op(node, aten.add)):  # a residual add is fused into the norm after it
                results.update(_hoist_before_moves(node, results, in_norms, frozen))
    inputs: dict[Node, list[Node]] = defaultdict(list)
    linears = with_adapters([match for match in find_linears(graph, ()) if isinstance(match, Linear)], frozen)
    # An adapter keeps its own cast of the input, which its kernel skips, and follows the linear that it adapts.
    adapted = {node: match for match in linears for node in match.steps}
    for linear in filter(_is_linear, graph.nodes):
        match = adapted.get(linear)
        if match is None or all(linear not in (each.down.root, each.up.root) for each in match.adapters):
            x, shared = first_input(linear), _shared_input(linear, inputs, frozen)
            for reader in match.steps if match else [linear]:
                reader.replace_input_with(x, shared)


def _follows_experts(node: Node) -> bool:
    """Returns whether an input is a reshape of the experts' result, or of a few pointwise ops on it."""
    nodes = [before_reshapes(side) for side in operands_of(node) if is_op(side, *_RESHAPES)]
    for _ in range(_MAX_MOVES):
        if any(each.target is ROUTED for each in nodes):
            return True
        nodes = list({before_reshapes(side) for each in nodes if is_pointwise(each) for side in operands_of(each)})
    return False


def _is_linear(node: Node) -> bool:
    return is_op(node, aten.linear) or (
        is_op(node, aten.matmul) and rank(weight := arguments(node)["other"]) == 2 and is_parameter(weight)
    )


def moves_before(node: Node, frozen: Container[Node]) -> list[Node]:
    """Returns the chain of views and copies that ends at `node`, earliest first."""
    moves: list[Node] = []
    while len(moves) < _MAX_MOVES and is_op(node, aten.permute, *_RESHAPES, *_COPIES) and node not in frozen:
        if dtype(first_input(node)) != dtype(node) or first_input(node) in frozen:
            break
        moves.insert(0, node)
        node = first_input(node)
    return moves


def _shared_input(linear: Node, inputs: dict[Node, list[Node]], frozen: Container[Node]) -> Node:
    """Returns a linear's input without a needless copy, or an identical tensor that an earlier linear reads."""
    x = first_input(linear)
    moves = moves_before(x, frozen)
    if any(is_op(move, aten.clone) for move in moves) and all(is_op(move, aten.permute, *_COPIES) for move in moves):
        source, order = first_input(moves[0]), list(range(rank(x)))
        for move in (move for move in moves if is_op(move, aten.permute)):
            order = [order[axis] for axis in arguments(move)["dims"]]
        if order == sorted(order):
            x = source
    source = x
    # Each block of a diffusion transformer applies the same activation to the time step's embedding.
    while _is_unary(source) or is_op(source, aten.permute, aten.slice, *_RESHAPES, *_COPIES):
        source = first_input(source)
    twin = next((other for other in inputs[source] if is_repeat(other, x, frozen)), None)
    inputs[source] += [x] * (twin is None)
    return twin or x


def _is_unary(node: Node) -> bool:
    return is_cast(node) or (len(node.all_input_nodes) == 1 and is_op(node, *POINTWISE))


def _hoist_before_moves(node: Node, results: set[Node], in_norms: set[Node], frozen: Container[Node]) -> list[Node]:
    """Rewrites `f(move(y), z)` as `move(f(y, z'))`, or moves the views ahead of y's linear. Returns the new nodes."""
    for side in operands_of(node):
        moves = moves_before(side, frozen)
        if not moves or first_input(moves[0]) not in results or shape(side) != shape(node):
            continue
        if not all(is_pointwise(user) and user not in in_norms for user in side.users):
            continue
        if any(len([user for user in each.users if user.users]) > 1 for each in moves[:-1]):
            continue
        if hoisted := _hoisted(node, moves, frozen):
            return [hoisted]
        if sunk := _move_input_instead(moves, frozen):
            return [sunk, node]
    return []


def _hoisted(node: Node, moves: list[Node], frozen: Container[Node]) -> Node | None:
    new, source, unmoved = Builder(node), first_input(moves[0]), {}
    for side in (side for side in node.all_input_nodes if shape(side)):
        if (before := source if side is moves[-1] else _undo_moves(side, moves, new, frozen)) is None:
            return None
        unmoved[side] = before
    hoisted = result = new.again(node, unmoved)
    for move in moves:
        result = _reapply_move(move, result, new)
    node.replace_all_uses_with(new.with_strides_of(result, node))
    node.graph.erase_node(node)
    return hoisted


def _undo_moves(node: Node, moves: list[Node], new: Builder, frozen: Container[Node]) -> Node | None:
    """Returns `node` with the inverse of `moves` applied, or None if a kernel could not read that without a copy."""
    theirs = moves_before(node, frozen)
    if len(theirs) >= len(moves) and all(map(_is_alike, moves, theirs[-len(moves) :])):
        return first_input(theirs[-len(moves)])
    if node in frozen:
        return None
    for move in reversed(moves):
        before, node = first_input(move), new.padded(node, rank(move))
        if is_op(move, aten.permute):
            node = new.permute(node, inverse(arguments(move)["dims"]))
        elif is_op(move, *_RESHAPES):
            varying = next((axis for axis, size in enumerate(shape(node)) if size != 1), rank(node))
            if shape(node) == shape(move) and memory_order(value(node)) == list(range(rank(node))):
                node = new.call(aten.reshape.default, node, [new.size_of(before, a) for a in range(rank(before))])
            elif shape(node)[varying:] == shape(move)[varying:] and math.prod(shape(node)) in (1, shape(before)[-1]):
                node = new.call(aten.reshape.default, node, [-1])
            else:
                return None
    is_row = all(size == 1 for size in shape(node)[:-1])
    is_even = shape(node) == shape(first_input(moves[0])) and memory_order(value(node)) == list(range(rank(node)))
    return node if is_row or is_even else None


def _is_alike(move: Node, other: Node) -> bool:
    if is_op(move, aten.permute) or is_op(other, aten.permute):
        return (move.target, move.args[1:], shape(move)) == (other.target, other.args[1:], shape(other))
    return (shape(move), shape(first_input(move))) == (shape(other), shape(first_input(other)))


def _move_input_instead(moves: list[Node], frozen: Container[Node]) -> Node | None:
    """Applies `moves` to a linear's input instead of its output.

    This needs a copy, so it is done only if the input is a fresh copy anyway: Inductor merges the two into one.
    """
    linear, new = first_input(moves[0]), Builder(moves[-1])
    if not _is_linear(linear) or len(linear.users) > 1 or any(s in frozen for s in linear.all_input_nodes):
        return None
    if linear.meta.get("under_autocast") or moves[-1].meta.get("under_autocast"):
        return None
    if not all(value(user).is_contiguous() for user in moves[-1].users):  # the rewrite makes them contiguous
        return None
    x = first_input(linear)
    if not any(is_op(move, aten.reshape, *_COPIES) for move in moves_before(x, frozen)):
        return None
    for move in moves:
        keeps_last = arguments(move)["dims"][-1] == rank(move) - 1 if is_op(move, aten.permute) else True
        if not keeps_last or shape(move)[-1:] != shape(linear)[-1:]:
            return None
        x = _reapply_move(move, x, new, width=value(x).shape[-1])
    x = new.call(aten.clone.default, x, memory_format=torch.contiguous_format)
    at_linear = Builder(moves[-1], origin=linear)
    moved = at_linear.again(linear, {first_input(linear): x}, traced=new.empty_like(moves[-1]))
    moves[-1].replace_all_uses_with(moved)
    return moved


def _reapply_move(move: Node, x: Node, new: Builder, width: int | None = None) -> Node:
    if is_op(move, aten.permute):
        return new.permute(x, arguments(move)["dims"])
    if is_op(move, *_COPIES):
        return new.call(aten.clone.default, x, memory_format=torch.contiguous_format)
    sizes = [new.size_of(move, axis) for axis in range(rank(move))]
    return new.call(aten.reshape.default, x, sizes if width is None else [*sizes[:-1], int(width)])
