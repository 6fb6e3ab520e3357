"""Traces an attention's q, k and v back through the ops that its kernel makes unnecessary."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fxfuse.patterns.nodes import (
    agree,
    arguments,
    aten,
    dtype,
    first_input,
    is_cast,
    is_op,
    only_user,
    rank,
    shape,
    sizes,
    swaps_last_axes,
    why_unsupported,
)
from fxfuse.patterns.pointwise import constant, is_pointwise, operands_of


@dataclass(frozen=True)
class Factor:
    source: Node
    transposed: bool = False  # the source is [..., head size, length]
    unfolded: tuple[Any, ...] = ()  # (batch, heads), if the source has those two folded into its first axis
    scale: float = 1.0
    nodes: frozenset[Node] = frozenset()

    @property
    def shape(self) -> tuple[Any, ...]:
        *batch, rows, columns = sizes(self.source)
        return (*(self.unfolded or batch), *((columns, rows) if self.transposed else (rows, columns)))

    @property
    def heads(self) -> tuple[Any, ...]:
        return (1, *self.shape)[-3:-2]


def peel(factor: Factor, own: frozenset[Node], *, scales: bool, heads: bool) -> Factor:
    """Traces `factor` back over transposes, upcasts, constant scales, and the folding or repetition of heads."""
    while all(user in own or user in factor.nodes for user in factor.source.users):
        node, steps = factor.source, [factor.source]
        if swaps_last_axes(node):
            factor = replace(factor, transposed=not factor.transposed)
        elif scales and (scale := _constant_factor(node)) is not None:
            factor = replace(factor, scale=factor.scale * scale)
        elif factor.unfolded and is_batch_head_reshape(node) and agree(sizes(first_input(node))[:-2], factor.unfolded):
            factor = replace(factor, unfolded=())
        elif heads and (repeated := _repeated_heads(node)):
            steps = repeated
        elif not (is_op(node, aten.contiguous, aten.clone) or _is_widening(node)):
            break
        factor = replace(factor, source=first_input(steps[-1]), nodes=factor.nodes.union(steps))
    return factor


def is_batch_head_reshape(node: Node) -> bool:
    """Returns whether the node reshapes between [batch, heads, m, n] and [batch * heads, m, n]."""
    if not is_op(node, aten.view, aten.reshape, aten.flatten, aten.unflatten):
        return False
    source = first_input(node)
    return {rank(source), rank(node)} == {3, 4} and agree(sizes(source)[-2:], sizes(node)[-2:])


def _is_widening(node: Node) -> bool:
    return is_cast(node) and dtype(node) == torch.float32 and why_unsupported(first_input(node)) is None


def _constant_factor(node: Node) -> float | None:
    if not (is_op(node, aten.mul, aten.div) and is_pointwise(node)) or operands_of(node) != [node.args[0]]:
        return None
    x, factor = operands_of(node)[0], constant(node.args[1])
    if not factor or not math.isfinite(factor) or (shape(x), dtype(x)) != (shape(node), dtype(node)):
        return None
    return factor if is_op(node, aten.mul) else 1 / factor


def _repeated_heads(node: Node) -> list[Node]:
    """Returns the nodes, last first, that repeat each head as GQA's `repeat_kv` does, or [] if `node` does not."""
    if not operands_of(node):
        return []
    source, steps = first_input(node), [node]
    if is_op(node, aten.repeat_interleave):
        named = arguments(node)
        repeats = isinstance(named.get("repeats"), int) and named["dim"] in (1, -3)
    elif is_op(node, aten.reshape, aten.view, aten.flatten) and is_op(source, aten.expand) and rank(source) == 5:
        unsqueezed = first_input(source)
        repeats = is_op(unsqueezed, aten.unsqueeze) and arguments(unsqueezed)["dim"] in (2, -3)
        repeats = repeats and all(map(only_user, (source, unsqueezed)))
        repeats = repeats and shape(source)[:2] + shape(source)[3:] == shape(first_input(unsqueezed))
        steps += [source, unsqueezed]
    else:
        repeats = is_op(node, aten.expand)
    if not repeats:
        return []
    before, after = shape(first_input(steps[-1])), shape(node)
    return steps if len(before) == len(after) == 4 and (before[0], *before[2:]) == (after[0], *after[2:]) else []
