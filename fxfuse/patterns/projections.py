"""Finds linear layers: `x @ weight.T + bias`, with the weight in either layout."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from fxfuse.ir.limits import FLOATS
from fxfuse.ir.quantisation import DEQUANTISE, Quantisation
from fxfuse.patterns.nodes import (
    Miss,
    arguments,
    aten,
    dtype,
    first_input,
    is_cast,
    is_op,
    is_parameter,
    rank,
    shape,
    why_unsupported,
)

_OTHER_PRODUCTS = (aten.baddbmm, aten.einsum, aten.tensordot, aten.bilinear)


@dataclass(frozen=True)
class Adapter:
    """`up(down(x * mask) * inner) * outer * scale`, where `scale` has one element."""

    down: Linear
    up: Linear
    inner: float
    outer: float
    scale: Node | None
    mask: Node | None


@dataclass(frozen=True)
class Codes:
    """The quantised weight that `node` dequantises."""

    node: Node
    quantisation: Quantisation
    codes: Node
    scales: tuple[Node, ...]

    @classmethod
    def of(cls, weight: Node) -> Codes | None:
        if weight.target is not DEQUANTISE:
            return None
        codes, scales, name, *_ = arguments(weight).values()
        return cls(weight, Quantisation.named(name), codes, tuple(scales))


@dataclass(frozen=True)
class Linear:
    """With `adapters`, the root is their sum with the product, and `steps` are the nodes that lead to it."""

    root: Node
    x: Node
    weight: Node
    bias: Node | None = None
    transposed: bool = False  # the weight is [in, out]
    adapters: tuple[Adapter, ...] = ()
    steps: frozenset[Node] = frozenset()
    product: Node | None = None  # the step that multiplies by the weight, which may be narrower than the sum

    @property
    def product_dtype(self) -> torch.dtype:
        return dtype(self.product or self.root)

    @property
    def nodes(self) -> frozenset[Node]:
        return self.steps | {self.root}

    @property
    def quantised(self) -> Codes | None:
        """The codes that a kernel can read in place of the weight. It does so later, so nothing may write to them."""
        is_written = any(each.meta.get("is_written") for each in (self.weight, *self.weight.all_input_nodes))
        return None if self.transposed or is_written else Codes.of(self.weight)

    @property
    def sources(self) -> set[Node]:
        """The nodes that it reads."""
        return {source for node in self.nodes for source in node.all_input_nodes} - self.nodes

    @property
    def others(self) -> set[Node]:
        """Its tensors beside x: the weights, biases, scales and masks."""
        own = [(each.down.weight, each.up.weight, each.up.bias, each.scale, each.mask) for each in self.adapters]
        return {node for nodes in ((self.weight, self.bias), *own) for node in nodes if node is not None}


def find_linears(graph: Graph, taken: Container[Node]) -> Iterator[Linear | Miss]:
    for node in graph.nodes:
        if is_op(node, aten.linear):
            named = arguments(node)
            yield _checked(Linear(node, named["input"], _before_widening(named["weight"], node), named["bias"]))
        elif is_op(node, aten.matmul) and node not in taken:
            named = arguments(node)
            if _is_weight(named["other"]):
                yield _checked(Linear(node, named["self"], named["other"], transposed=True))
            elif any(map(is_parameter, node.all_input_nodes)):
                yield Miss(node, "projection", "the weight is a vector or a stack of matrices")
            elif rank(named["self"]) == 2 and _is_stored(named["self"]):
                yield Miss(node, "projection", "the weight is the left factor")
        elif is_op(node, *_OTHER_PRODUCTS) and node not in taken and any(map(is_parameter, node.all_input_nodes)):
            yield Miss(node, "projection", f"{node.target} does not multiply by one weight matrix")
        elif is_op(node, aten.addmm):
            yield Miss(node, "projection", "addmm scales its terms, or adds more than one number for each output")


def _before_widening(weight: Node, linear: Node) -> Node:
    """Looks through `weight.float()`, as before a router's linear. A kernel converts its weights as it reads them."""
    if not is_cast(weight) or not dtype(weight) == dtype(linear) == torch.float32:
        return weight
    source = first_input(weight)
    is_written = any(each.meta.get("is_written") for each in (source, weight))
    return source if dtype(source) in FLOATS and is_parameter(source) and not is_written else weight


def _is_stored(node: Node) -> bool:
    return (first_input(node) if is_op(node, aten.permute) else node).op in ("placeholder", "get_attr")


def _is_weight(node: Node) -> bool:
    """Returns whether a matrix can be a weight. Kernels specialise on its sizes, so a computed one must be static."""
    return rank(node) == 2 and (_is_stored(node) or all(isinstance(size, int) for size in shape(node)))


def _checked(linear: Linear) -> Linear | Miss:
    if reason := why_unsupported(linear.root, linear.x, linear.weight):
        return Miss(linear.root, "projection", reason, "declined")
    if rank(linear.weight) != 2:
        return Miss(linear.root, "projection", "the weight is a vector", "declined")
    if linear.bias is not None and shape(linear.bias) != shape(linear.root)[-1:]:
        return Miss(linear.root, "projection", "the bias is not one number for each output", "declined")
    return linear
