"""Finds the frames between graph breaks that would compile again for each input, and gain little from it."""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor, nn
from torch.fx import GraphModule

from fxfuse.private.frames import Frame

PIECE_BY_PIECE = (
    "a loop attends to pieces whose lengths come from a tensor, so it runs in Python, and all pieces share one graph"
)
_ATTENTIONS = ("scaled_dot_product_attention", "softmax")


def count_pieces(frame: Frame) -> int:
    """Returns how many lengths, or pieces of each split tensor, the frame gets from a graph break. Else it gives 0."""
    if type(result := frame.resumed_with) not in (list, tuple):
        return 0
    if all(type(each) is int for each in result):
        return len(result)
    return len(result[0]) if type(result[0]) is tuple and all(type(each) is Tensor for each in result[0]) else 0


def attends_piece_by_piece(gm: GraphModule, count: int) -> bool:
    """Returns whether `gm` has `count` attentions, and concatenates as many tensors."""
    names = {node: getattr(node.target, "__name__", node.target) for node in gm.graph.nodes}
    joined = [len(node.all_input_nodes) for node, name in names.items() if name == "cat"]
    return sum(name in _ATTENTIONS for name in names.values()) == count and count in joined


class IdleFrames:
    """The frames whose graph fused nothing, in functions that fuse nothing after a graph break either."""

    def __init__(self) -> None:
        self._signatures: set[Hashable] = set()
        self._fusing: set[Hashable] = set()

    def record(self, frame: Frame, *, fuses: bool) -> None:
        if fuses:
            self._fusing.add(frame.function)
        else:
            self._signatures.add(_signature(frame))

    def __contains__(self, frame: Frame) -> bool:
        return frame.function not in self._fusing and _signature(frame) in self._signatures


def _signature(frame: Frame) -> Hashable:
    """Returns a key that is equal for calls that differ only in sizes and numbers, and so likely take one path."""

    def kind(argument: object) -> object:
        if isinstance(argument, Tensor):
            return argument.dim(), argument.dtype, argument.device
        if isinstance(argument, nn.Module):
            return id(argument), vars(argument).get("training")  # one that is being built has none yet
        return argument if isinstance(argument, bool) else type(argument)

    return frame.code, tuple(map(kind, frame.arguments))
