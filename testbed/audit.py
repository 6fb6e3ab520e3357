"""Reads a rewritten graph for what a fully fused one would not have. It shares no matching with the patterns."""

from __future__ import annotations

import contextlib
import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.fx import Graph, GraphModule, Node

from fxfuse.passes import capture
from fxfuse.patterns.origin import module_of, source_of
from fxfuse.private import tree_leaves

_LEFT = {
    "a product": "linear addmm baddbmm matmul mm bmm einsum tensordot _transformer_encoder_layer_fwd",
    "the experts' product": "_grouped_mm grouped_mm_fallback routed",
    "a softmax": "softmax",
    "an attention": "scaled_dot_product_attention _native_multi_head_attention",
    "a norm": "layer_norm rms_norm group_norm instance_norm var std var_mean std_mean rsqrt linalg_vector_norm norm",
}
_HEAVY = {op: what for what, ops in _LEFT.items() for op in ops.split()}
_ACTIVATIONS = {"gelu", "silu", "relu", "relu6", "tanh", "sigmoid", "erf", "elu", "selu", "mish", "softplus", "prelu"}
_ACTIVATIONS |= {"leaky_relu", "hardswish", "glu"}
_MIXERS = {"conv1d", "conv2d", "conv3d", "convolution", "cumsum"}  # which a state-space or linear attention layer has
_WITH_EPILOGUE = ("matmul_", "row_", "experts_", "convolution_")
_ROUTING = {"topk", "_grouped_mm", "grouped_mm_fallback", "one_hot", "histc"}


@dataclass(frozen=True)
class Leftover:
    module: str
    source: str
    what: str


@contextlib.contextmanager
def rewritten_graphs() -> Iterator[list[GraphModule]]:
    """Collects each ATen graph that the passes edit meanwhile, with the uses of its kernels in `meta`."""
    graphs: list[GraphModule] = []
    fuse = capture.fuse

    def spy(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        outcome = fuse(gm, *args, **kwargs)
        specs = {use.op.overload: use.op.spec for use in outcome.uses}
        for node in gm.graph.nodes:
            node.meta["spec"] = specs.get(node.target)
        gm.meta["uses"] = outcome.uses
        graphs.append(gm)
        return outcome

    with mock.patch.object(capture, "fuse", spy):
        yield graphs


def leftovers(graph: Graph, paths: Mapping[int, str], *, layers_only: bool = True) -> Iterator[Leftover]:
    """A layer is a numbered submodule."""
    readers: dict[tuple[object, ...], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        module = module_of(node, paths)
        if layers_only and not _layer(module):
            continue
        if what := _fault(node):
            yield Leftover(module, source_of(node), what)
        if (spec := node.meta["spec"]) and spec.linears(tensors := tree_leaves(node.args)):
            readers[(*(spec.split(tensors).prologue or tensors[:1]), _layer(module))].append(node)
    for first, *others in readers.values():
        for node in others:
            if not _depends_on(node, first):
                yield Leftover(module_of(node, paths), source_of(node), "sibling projections have a launch each")


def traits(graph: Graph, paths: Mapping[int, str], *, whole: bool) -> set[str]:
    """What the layers hold: `attention`, `other mixing` and `routing`. A `whole` graph is the model's only one."""
    names = {_name(node) for node in graph.nodes if _layer(module_of(node, paths))}
    attends = any(name.startswith("attention_") or _HEAVY.get(name) in ("an attention", "a softmax") for name in names)
    everywhere = set(map(_name, graph.nodes))  # after a graph break, a node knows no layer
    routes = any(name in _ROUTING or name.startswith("experts_") for name in (names if whole else everywhere))
    mixes = any(name in _MIXERS or name.startswith("convolution_") for name in names)
    present = {"attention": attends, "other mixing": mixes, "routing": routes}
    return {trait for trait, found in present.items() if found}


def _fault(node: Node) -> str | None:
    name = _name(node).removesuffix("_")
    if name in _HEAVY:
        # A rotary table's outer product of frequencies and positions is no linear.
        is_outer = _HEAVY[name] == "a product" and node.all_input_nodes[0].meta["val"].shape[-1:] == (1,)
        return None if is_outer else f"{_HEAVY[name]} is left to torch"
    if name in _ACTIVATIONS and _follows_kernel(node):
        return "an activation has a launch of its own"
    if name in ("add", "addcmul") and len(node.all_input_nodes) > 1 and _follows_kernel(node, _WITH_EPILOGUE):
        return "a bias or residual add has a launch of its own"
    return None


def _follows_kernel(node: Node, kinds: tuple[str, ...] = (*_WITH_EPILOGUE, "attention_")) -> bool:
    """Through views, copies, casts and scalings alone."""
    for source in node.all_input_nodes:
        if _name(source).startswith(kinds):
            return True
        returns = getattr(getattr(source.target, "_schema", None), "returns", ())
        moves = source.target is operator.getitem or any(result.alias_info for result in returns)
        tensors = [each for each in source.all_input_nodes if isinstance(each.meta.get("val"), torch.Tensor)]
        scales = _name(source) in ("mul", "div") and sum(each.meta["val"].dim() > 1 for each in tensors) == 1
        if (moves or scales or _name(source) == "clone") and _follows_kernel(source, kinds):
            return True
    return False


def _depends_on(node: Node, earlier: Node) -> bool:
    reached = {earlier}
    while earlier is not node:
        earlier = earlier.next
        if not reached.isdisjoint(earlier.all_input_nodes):
            reached.add(earlier)
    return node in reached


def _layer(module: str) -> str:
    found = re.match(r"(.*?\.)?\d+(?=\.|$)", module)
    return found[0] if found else ""


def _name(node: Node) -> str:
    packet = getattr(node.target, "overloadpacket", None)
    return "" if packet is None else packet.__name__
