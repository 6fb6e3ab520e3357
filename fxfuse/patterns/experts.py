"""Finds routed experts: products in which each row selects its weight from a stack, by the index of a top score."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from fxfuse.ir.routed import ROUTED
from fxfuse.patterns.nodes import (
    RESHAPES,
    Miss,
    arguments,
    aten,
    dtype,
    first_input,
    is_cast,
    is_getitem,
    is_op,
    is_parameter,
    only_user,
    rank,
    shape,
    swaps_last_axes,
    value,
    why_unsupported,
)
from fxfuse.patterns.projections import Linear
from fxfuse.private import GROUPED_MM, OpOverload

# Outside bfloat16, a traced `grouped_mm` of transformers is an op of its own, with the same arguments and meaning.
_OTHER_GROUPED_MM = "transformers::grouped_mm_fallback"
TOP_SCORES = (aten.topk.default, aten.max.dim)  # each gives values and their indices
_SELECTIONS = (aten.index, aten.index_select, aten.gather)


@dataclass(frozen=True, kw_only=True)
class Routed(Linear):
    """A call of `ROUTED`. The weight is [experts, out, in], and the bias [experts, out]."""

    ids: Node
    gates: Node | None
    repeats: bool
    dtype: torch.dtype = field(compare=False)


def as_routed(node: Node) -> Routed:
    return Routed(node, **arguments(node))


@dataclass(frozen=True)
class Selected:
    """`bmm(weights[ids], rows[:, :, None])` or its transpose, which copies a weight for each row.

    `axis` is the one of size 1. `root` and `rows` lack it if the graph adds it only for the `product`.
    """

    root: Node
    product: Node
    selection: Node
    rows: Node
    axis: int
    transposed: bool  # the weights are [experts, in, out]


def selects_weights(matmul: Node) -> bool:
    """Returns whether a factor is selected from a table, which is the least that `as_selected` needs."""
    return any(selected_rows(_before_swap(side)) for side in matmul.all_input_nodes)


def _before_swap(node: Node) -> Node:
    return first_input(node) if swaps_last_axes(node) else node


def as_selected(product: Node, frozen: Container[Node]) -> Selected | None:
    """`product` is any matmul."""
    left, right = sides = arguments(product).values()
    if {rank(left), rank(right)} != {3} or shape(left)[0] != shape(right)[0] or why_unsupported(product, *sides):
        return None
    for weights, rows, axis in ((left, right, 2), (right, left, 1)):
        found = selected_rows(selection := _before_swap(weights))
        if (
            not found
            or shape(rows)[axis] != 1
            or not is_stack(found[0])
            or any(n in frozen for n in (*found, selection))
        ):
            continue
        if is_op(rows, aten.unsqueeze) and arguments(rows)["dim"] % 3 == axis:
            rows = first_input(rows)
        user = only_user(product)
        root = (
            user
            if is_op(user, aten.squeeze) and shape(user) == (shape(product)[0], shape(product)[3 - axis])
            else product
        )
        return Selected(root, product, selection, rows, axis, transposed=(selection is weights) == (axis == 1))
    return None


def find_experts(graph: Graph, *, is_enabled: bool) -> Iterator[Routed | Miss]:
    """Also yields a miss for each such product that has not become a `ROUTED`."""
    for node in graph.nodes:
        if node.target is ROUTED:
            yield as_routed(node)
        elif not multiplies_by_experts(node):
            continue
        elif not is_enabled:
            yield Miss(node, "experts", "the rule 'experts' is disabled", "declined")
        elif reason := why_unsupported(node):
            yield Miss(node, "experts", reason, "declined")
        elif is_grouped_product(node):
            yield Miss(node, "experts", "its rows are not just sorted by expert, computed one by one and put back")
        else:
            yield Miss(node, "experts", "it does not multiply single rows by weights that one list of ids selects")


def is_grouped_product(node: Node) -> bool:
    return is_op(node, GROUPED_MM) or (isinstance(node.target, OpOverload) and node.target.name() == _OTHER_GROUPED_MM)


def is_stack(node: Node) -> bool:
    """Returns whether the node has the shape of a stack of weights that the kernels can take."""
    return rank(node) == 3 and all(isinstance(n, int) and n for n in shape(node))


def selected_rows(node: Node) -> tuple[Node, Node] | None:
    """If the node is `table[ids]` for a vector of integers, returns the table and the ids."""
    if is_op(node, aten.index_select) and arguments(node)["dim"] % max(rank(node), 1) == 0:
        table, ids = arguments(node)["self"], arguments(node)["index"]
    elif node.target is aten.index.Tensor and len(indices := arguments(node)["indices"]) == 1:
        table, (ids,) = arguments(node)["self"], indices
    else:
        return None
    is_beside = value(table).device == value(ids).device
    return (table, ids) if is_beside and rank(ids) == 1 and dtype(ids) in (torch.int64, torch.int32) else None


def before_reshapes(node: Node) -> Node:
    """Returns the tensor of which the node is a reshape, or the node itself."""
    while is_op(node, *RESHAPES) and dtype(first_input(node)) == dtype(node):
        node = first_input(node)
    return node


def is_below(ids: Node, limit: object) -> bool:
    """Returns whether all ids provably lie in `range(limit)`, as the indices of the top scores among as many do."""
    ids = before_reshapes(ids)
    if ids.meta.get("is_written"):
        return False
    if is_op(ids, aten.cat):
        return all(is_below(part, limit) for part in ids.all_input_nodes)
    if not is_getitem(ids) or ids.args[1] != 1 or (top := first_input(ids)).target not in TOP_SCORES:
        return False
    width = shape(first_input(top))[arguments(top)["dim"] :][:1]
    return all(isinstance(size, int) and isinstance(limit, int) and size <= limit for size in width or (1,))


def multiplies_by_experts(node: Node) -> bool:
    def selects(source: Node) -> bool:
        while is_cast(source) or is_op(source, aten.permute, aten.slice, aten.clone, *RESHAPES):
            source = first_input(source)
        return is_op(source, *_SELECTIONS) and is_parameter(first_input(source))

    is_product = is_op(node, aten.matmul, aten.bmm, aten.baddbmm, aten.einsum)
    return is_grouped_product(node) or (is_product and any(map(selects, node.all_input_nodes)))
