"""Gives the result of `rewrite` ops that mean the same in another process, and has it fetch its quantised weights."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fxfuse import private
from fxfuse.options import Options
from fxfuse.passes.standalone import UnlikeExampleError
from fxfuse.patterns.nodes import value
from fxfuse.runtime.ops import Op
from fxfuse.runtime.saved import ops as saved
from fxfuse.runtime.saved.records import Argument, SavedCall
from fxfuse.weights.exported import exported_extras
from fxfuse.weights.extra_inputs import ExtraInputs


def carry_specs(gm: GraphModule, ops: Iterable[Op], options: Options) -> None:
    """Replaces each of `ops` with the op that takes its spec as an argument."""
    by_overload = {op.overload: op for op in ops}
    for node in gm.graph.nodes:
        if node.op == "call_function" and (op := by_overload.get(node.target)):
            tensors = [value(each) for each in private.tree_leaves(node.args)]
            call = SavedCall(op.spec, replace(op.policy, kernels=options.kernels), *_arguments(tensors))
            node.target = saved.overload_for(op.spec)
            node.args = (*node.args, saved.text_of(call))
        elif node.op == "call_function":
            node.target = saved.LASTING.get(node.target, node.target)
    gm.recompile()


def _arguments(tensors: Sequence[Tensor]) -> tuple[tuple[Argument, ...], tuple[int | None, ...]]:
    hints = {private.formula(size): private.hint(size) for tensor in tensors for size in tensor.shape}
    places = {size: ~place for place, size in enumerate(size for size in hints if not isinstance(size, int))}
    shapes = (tuple(places.get(size, size) for size in map(private.formula, tensor.shape)) for tensor in tensors)
    arguments = tuple(Argument(tensor.dtype, shape) for tensor, shape in zip(tensors, shapes, strict=True))
    return arguments, tuple(hints[size] for size in places)


def fetch_inside(gm: GraphModule, extra_inputs: ExtraInputs, *, checks_gradients: bool) -> None:
    """Makes the graph fetch its quantised weights and amaxes itself, since `rewrite` must keep its signature."""

    @torch.compiler.disable
    def fetch_quantised(*inputs: Any) -> list[Tensor]:
        if torch.compiler.is_exporting():
            return exported_extras(extra_inputs, inputs)
        if (
            checks_gradients
            and torch.is_grad_enabled()
            and any(getattr(each, "requires_grad", False) for each in inputs)
        ):
            raise UnlikeExampleError("it needs gradients, and was rewritten in lower precision for inference")
        return extra_inputs.extras(inputs)

    nodes = gm.graph.find_nodes(op="placeholder")
    count = len(nodes) - 2 * len(extra_inputs.weights) - bool(extra_inputs.scaled)
    with gm.graph.inserting_before(nodes[-1].next):
        fetched = gm.graph.call_function(fetch_quantised, tuple(nodes[:count]))
        parts = [gm.graph.call_function(operator.getitem, (fetched, index)) for index in range(len(nodes) - count)]
    for node, part in zip(nodes[count:], parts, strict=True):
        node.replace_all_uses_with(part)
        gm.graph.erase_node(node)
    gm.recompile()
