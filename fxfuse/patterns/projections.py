"""Linear layers: `x @ weight.T + bias`, with the weight in either layout."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass

from torch.fx import Graph, Node

from fxfuse.patterns.nodes import Miss, arguments, aten, is_op, rank, shape, why_unsupported


@dataclass(frozen=True)
class Linear:
    root: Node
    x: Node
    weight: Node
    bias: Node | None = None
    transposed: bool = False  # the weight is [in, out]

    @property
    def nodes(self) -> frozenset[Node]:
        return frozenset([self.root])


def find_linears(graph: Graph, taken: Container[Node]) -> Iterator[Linear | Miss]:
    for node in graph.nodes:
        if is_op(node, aten.linear):
            named = arguments(node)
            yield _checked(Linear(node, named["input"], named["weight"], named["bias"]))
        elif is_op(node, aten.matmul) and node not in taken:
            x, weight = arguments(node).values()
            # Kernels are compiled for a weight's sizes, so a factor that grows with the batch is not a weight.
            if rank(weight) == 2 and all(isinstance(size, int) for size in shape(weight)):
                yield _checked(Linear(node, x, weight, transposed=True))


def _checked(linear: Linear) -> Linear | Miss:
    if reason := why_unsupported(linear.root, linear.x, linear.weight):
        return Miss(linear.root, "projection", reason, "declined")
    if rank(linear.weight) != 2:
        return Miss(linear.root, "projection", "the weight is a vector", "declined")
    if linear.bias is not None and shape(linear.bias) != shape(linear.root)[-1:]:
        return Miss(linear.root, "projection", "the bias is not one number for each output", "declined")
    return linear
