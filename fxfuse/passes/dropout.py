"""Rewrites dropout as a product with a mask. The mask is an ordinary operand, so forward and backward share it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from fxfuse.passes.edit import Builder
from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, memory_order, rank, shape, value

# The bit patterns of the positive normal fp32 numbers, which pass through a kernel's loads unchanged.
_SEEDS = (0x0080_0000, 0x7F80_0000)


def decompose_dropouts(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.dropout.default):
        x, rate, new = first_input(node), arguments(node)["p"], Builder(node)
        if isinstance(rate, float) and 0 < rate < 1 and arguments(node)["train"] and dtype(x).is_floating_point:
            sizes = [new.size_of(x, axis) for axis in range(rank(x))]
            kept = new.call(aten.mul.Tensor, x, mask(new, sizes, memory_order(value(x)), 1 - rate))
            node.replace_all_uses_with(new.call(aten.mul.Tensor, kept, 1 / (1 - rate)))
            graph.erase_node(node)


def mask(new: Builder, sizes: Sequence[Node | int], order: Sequence[int], chance: float) -> Node:
    """Adds a node that draws a keep mask. On the CPU it equals torch's for a tensor with this memory `order`."""
    empty = new.call(aten.empty_permuted.default, sizes, order, dtype=torch.bool, device=value(new.origin).device)
    return new.call(aten.bernoulli.p, empty, chance)


def hashes_masks(device: torch.device) -> bool:
    """Returns whether attention on `device` hashes its dropout mask from per-query seeds, instead of storing it.

    On the CPU, where torch stores the scores too, a stored mask lets a run be compared with eager's step by step.
    """
    return device.type != "cpu"


def seeds(new: Builder, sizes: Sequence[Node | int]) -> Node:
    bits = new.call(aten.randint.low, *_SEEDS, [*sizes, 1], dtype=torch.int32, device=value(new.origin).device)
    return new.call(aten.view.dtype, bits, torch.float32)


def is_private_mask(node: Node) -> bool:
    """Returns whether the node is a full-size dropout mask with one user, which may therefore draw it differently."""
    if node.target is not aten.bernoulli.p or dtype(node) != torch.bool or len(node.users) != 1:
        return False
    return shape(node) == shape(next(iter(node.users)))
