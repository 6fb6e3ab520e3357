"""Tells images from other inputs of shape `[batch, 3, height, width]`, such as three heads, by how they are used."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxfuse import private
from fxfuse.private import tracing
from fxfuse.private.ddp import traced_value

_CHANNELS, _MIN_SIZE = 3, 16
# Substrings of the names of the torch ops that work on two-dimensional windows.
_WINDOWS = ("conv2d", "conv3d", "convolution", "pool2d", "im2col", "pixel_unshuffle", "interpolate", "grid_sample")
# The search stops at these ops, because they return features and no longer the image.
_PRODUCTS = ("linear", "matmul", "addmm", "bmm", "einsum", "attention", "embedding")
_PATCHES_RANK = 6  # [batch, 3, rows, patch height, columns, patch width]


def candidates(arguments: Any) -> list[Tensor]:
    tensors = (leaf for leaf in private.tree_leaves(arguments) if type(leaf) is Tensor)
    return [t for t in tensors if t.dim() == 4 and t.shape[1] == _CHANNELS and min(t.shape[2:]) >= _MIN_SIZE]


def confirmed(tensors: Sequence[Tensor], gm: GraphModule, inputs: Sequence[Any]) -> list[Tensor]:
    """Returns those `tensors` that `gm` cuts into windows or patches, or whose channels it multiplies by a matrix."""
    nodes = dict(zip(map(id, inputs), gm.graph.find_nodes(op="placeholder"), strict=True))
    return [tensor for tensor in tensors if id(tensor) in nodes and _is_read_as_image(gm, {nodes[id(tensor)]})]


def _is_read_as_image(gm: GraphModule, holders: set[Node]) -> bool:
    for node in gm.graph.nodes:
        if not (read := [traced_value(source) for source in node.all_input_nodes if source in holders]):
            continue
        name, value = getattr(node.target, "__name__", str(node.target)), traced_value(node)
        if node.target is tracing.CHECKPOINT:
            body = getattr(gm, str(node.all_input_nodes[0].target))
            inside = zip(body.graph.find_nodes(op="placeholder"), node.args[1:], strict=False)
            if _is_read_as_image(body, {own for own, given in inside if given in holders}):
                return True
        elif any(part in name for part in _WINDOWS) or (name == "unfold" and node.op == "call_function"):
            return True
        elif any(part in name for part in _PRODUCTS):
            if any(isinstance(each, Tensor) and private.hint(each.shape[-1]) == _CHANNELS for each in read):
                return True
        elif isinstance(value, Tensor) and value.dim() >= _PATCHES_RANK:
            return True
        elif isinstance(value, Tensor | tuple | list) and not isinstance(value, torch.Size):
            holders.add(node)
    return False
