"""Handles graphs from `torch.export` and `symbolic_trace`, which hold their own weights and have no guards."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from fxfuse.private import frames, tracing, tree_flatten, tree_leaves, tree_unflatten
from fxfuse.private.subclasses import kind_of
from fxfuse.reports.remarks import UnfusedWarning


class UnlikeExampleError(ValueError):
    """Raised when a call differs from the example inputs that the graph was rewritten for."""


class Standalone:
    """Retraces a module as `traced`, a flat ATen function of its inputs and weights. `finish` rebuilds the module."""

    def __init__(self, gm: GraphModule, inputs: Sequence[Any]) -> None:
        self.gm, self.inputs = gm, list(inputs)
        self.state = dict(gm.named_parameters(remove_duplicate=False)) | dict(gm.named_buffers(remove_duplicate=False))
        self.flat_inputs = [*_tensors(self.inputs), *self.state.values()]
        self.traced, self.output_structure, self.sizes_fit = tracing.retrace_module(gm, self.inputs, self.state)

    def finish(self) -> GraphModule:
        graph, module = Graph(), GraphModule(torch.nn.Module(), Graph())
        placeholders = [graph.node_copy(node) for node in self.gm.graph.find_nodes(op="placeholder")]
        graph.call_function(_guard(self.gm, self.inputs, self.sizes_fit), tuple(placeholders))
        grad_mode = graph.call_function(torch.is_grad_enabled)

        flat: list[Node] = []
        for placeholder, example in zip(placeholders, self.inputs, strict=True):
            if isinstance(example, Tensor):
                flat.append(placeholder)
            elif count := len(_tensors(example)):
                tensors = graph.call_function(_tensors, (placeholder,))
                flat.extend(graph.call_function(operator.getitem, (tensors, index)) for index in range(count))
        flat.extend(graph.create_node("get_attr", name) for name in self.state)

        copies = dict(zip(self.traced.graph.find_nodes(op="placeholder"), flat, strict=True))
        for node in self.traced.graph.nodes:
            if node.op == "get_attr":
                name = f"_fxfuse{node.target}"
                module.__dict__[name] = getattr(self.traced, str(node.target))
                copies[node] = graph.create_node("get_attr", name)
            elif node.op == "output":
                graph.output(tree_unflatten(map_arg(node.args[0], copies.__getitem__), self.output_structure))
            elif tracing.leaves_no_grad(node):
                copies[node] = graph.call_function(node.target, (grad_mode,))
            elif node.meta.get("is_for_backward"):
                copies[node] = graph.call_function(_copy_if, (grad_mode, node.target, copies[node.all_input_nodes[0]]))
            elif node.op != "placeholder":
                copies[node] = graph.node_copy(node, copies.__getitem__)
        module.graph = graph
        tracing.adopt(module, self.gm)
        module.forward = _with_fallback(module, self.gm)  # type: ignore[method-assign]
        return module


def _copy_if(needs_gradients: bool, copy: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    return copy(tensor) if needs_gradients else tensor


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _guard(gm: GraphModule, examples: list[Any], sizes_fit: Callable[[Sequence[Tensor]], bool]) -> Callable[..., None]:
    """Returns a function that raises `UnlikeExampleError` if a call breaks an assumption of the trace."""

    def facts(inputs: Sequence[Any]) -> tuple[Any, ...]:
        leaves, structure = tree_flatten(list(inputs))
        return (
            structure,
            [
                (leaf.dtype, leaf.device, leaf.dim(), kind_of(leaf)) if isinstance(leaf, Tensor) else leaf
                for leaf in leaves
            ],
            [(t.dtype, t.device, t.shape, t.stride(), kind_of(t)) for t in (*gm.parameters(), *gm.buffers())],
            [module.training for module in gm.modules()],
            [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")],
        )

    expected = facts(examples)

    @torch.compiler.allow_in_graph
    def check_inputs(*inputs: Any) -> None:
        if frames.is_transformed():
            raise UnlikeExampleError("a function transform such as vmap is active, which must see each op")
        if facts(inputs) != expected or not sizes_fit(_tensors(inputs)):
            raise UnlikeExampleError(
                "the dtypes, devices, strides, fixed sizes or modes of this call differ from those that "
                "fxfuse.rewrite saw; rewrite the graph again with these inputs"
            )

    return check_inputs


def _with_fallback(module: GraphModule, original: GraphModule) -> Callable[..., Any]:
    fused = module.forward

    @functools.wraps(fused)
    def forward(*args: Any, **kwargs: Any) -> Any:
        try:
            return fused(*args, **kwargs)
        except UnlikeExampleError as error:
            reason = str(error)
        result = original(*args, **kwargs)
        warnings.warn(f"fxfuse runs this call unfused: {reason}", UnfusedWarning, stacklevel=2)
        return result

    return forward
