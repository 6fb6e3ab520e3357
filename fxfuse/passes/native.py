"""Decomposes the fast-path ops in which `torch.nn` runs a whole attention or encoder layer at inference."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from fxfuse.passes.edit import Builder
from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, is_getitem, is_op, rank, value
from fxfuse.private import ENCODER_LAYER, NATIVE_ATTENTION

_PADDING = 1  # the `mask_type` of a [batch, keys] mask


def decompose_native_ops(graph: Graph) -> None:
    for node in list(graph.nodes):
        if is_op(node, ENCODER_LAYER):
            node.replace_all_uses_with(_encoder_layer(node))
            graph.erase_node(node)
        elif is_op(node, NATIVE_ATTENTION) and all(map(is_getitem, node.users)):
            named = arguments(node)
            wants_weights = any(user.users and user.args[1] != 0 for user in node.users)
            if not wants_weights and named["query"] is named["key"] is named["value"]:
                result = _attention(Builder(node), named["query"], named["num_head"], named)
                for user in list(node.users):
                    user.replace_all_uses_with(result)


def may_drop_padding(graph: Graph) -> bool:
    """Returns whether a Dynamo graph has a layer with a padding mask, for which `zero_padding` needs the model."""
    layers = (node for node in graph.nodes if getattr(node.target, "__name__", None) == ENCODER_LAYER.__name__)
    return any(node.args[-1] == _PADDING for node in layers)


def zero_padding(graph: Graph, model: torch.nn.Module | None) -> None:
    """Zeroes right-padded tokens after an `nn.TransformerEncoder`. Eager mode does that, but the trace does not."""
    layers = graph.find_nodes(op="call_function", target=ENCODER_LAYER.default)
    modules: Iterable[Any] = model.modules() if layers and model is not None else ()
    stacks = [
        m
        for m in modules
        if type(m).forward is torch.nn.TransformerEncoder.forward and getattr(m, "use_nested_tensor", False)
    ]
    last_layers = {str(id(stack.layers[-1])): str(id(stack)) for stack in stacks}
    for node in layers:
        *outer, layer = ["", *(key.partition("@")[0] for key in node.meta.get("nn_module_stack", ()))]
        if layer not in last_layers or arguments(node)["mask_type"] != _PADDING:
            continue
        if (outer[-1] or str(id(model))) != last_layers[layer]:  # the model itself is not on the stack
            continue
        users, new = list(node.users), Builder(node.next, origin=node)
        padding = new.call(aten.ne.Scalar, arguments(node)["mask"], 0)
        before, after = (new.call(aten.slice.Tensor, padding, 1, *ends) for ends in ((None, -1), (1, None)))
        is_on_the_right = new.call(aten.all.default, new.call(aten.le.Tensor, before, after))
        dropped = new.call(aten.unsqueeze.default, new.call(aten.logical_and.default, padding, is_on_the_right), -1)
        zeroed = new.call(aten.masked_fill.Scalar, node, dropped, 0.0)
        for user in users:
            user.replace_input_with(node, zeroed)


def _encoder_layer(node: Node) -> Node:
    named, new = arguments(node), Builder(node)

    def norm(x: Node, number: int) -> Node:
        weights = named[f"norm_weight_{number}"], named[f"norm_bias_{number}"]
        return new.call(aten.layer_norm.default, x, [named["embed_dim"]], *weights, named["eps"])

    def attention(x: Node) -> Node:
        return _attention(new, x, named["num_heads"], named)

    def mlp(x: Node) -> Node:
        x = new.call(aten.linear.default, x, named["ffn_weight_1"], named["ffn_bias_1"])
        if named["use_gelu"]:  # on a GPU the op uses cuBLASLt's GELU, which is the tanh approximation
            x = new.call(aten.gelu.default, x, approximate="tanh" if value(x).is_cuda else "none")
        else:
            x = new.call(aten.relu.default, x)
        return new.call(aten.linear.default, x, named["ffn_weight_2"], named["ffn_bias_2"])

    x = named["src"]
    for number, step in enumerate((attention, mlp), 1):
        x = new.call(aten.add.Tensor, step(norm(x, number) if named["norm_first"] else x), x)
        x = x if named["norm_first"] else norm(x, number)
    return x


def _attention(new: Builder, x: Node, heads: int, named: dict[str, Any]) -> Node:
    """Builds the attention of a fast-path op, which masks wherever the mask is nonzero. Fully masked rows give NaN."""
    packed = new.call(aten.linear.default, x, named["qkv_weight"], named["qkv_bias"])
    packed = new.permute(new.call(aten.unflatten.int, packed, -1, [3, heads, -1]), [2, 0, 3, 1, 4])
    q, k, v = (new.call(aten.select.int, packed, 0, index) for index in range(3))
    q = new.call(aten.mul.Tensor, q, 1 / math.sqrt(named["embed_dim"] // heads))
    scores = new.call(aten.matmul.default, q, new.swap_last_axes(k))
    if (mask := named["mask"]) is not None:
        while is_op(mask, aten.expand) and rank(first_input(mask)) == rank(mask):
            mask = first_input(mask)
        mask = mask if dtype(mask) == torch.bool else new.call(aten.ne.Scalar, mask, 0)
        if named["mask_type"] == _PADDING and rank(mask) == 2:
            mask = new.call(aten.unsqueeze.default, new.call(aten.unsqueeze.default, mask, 1), 1)
        scores = new.call(aten.masked_fill.Scalar, scores, mask, -math.inf)
    mixed = new.call(aten.matmul.default, new.call(aten.softmax.int, scores, -1), v)
    merged = new.flatten(new.permute(mixed, [0, 2, 1, 3]), 2, 2)
    return new.call(aten.linear.default, merged, named["proj_weight"], named["proj_bias"])
