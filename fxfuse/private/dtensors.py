"""Handles DTensors in a Dynamo graph. A re-trace keeps each DTensor op opaque, and traces the plain ops between."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fxfuse.private.names import find

pytree = find("torch.utils._pytree")
proxy_tensor = find("torch.fx.experimental.proxy_tensor")

_WRITES = ("setitem", "iadd", "isub", "imul", "itruediv")


def is_dtensor(value: object) -> bool:
    """Returns whether `value` is a DTensor, without the slow import of that class."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and type(value) is module.DTensor


def uses_dtensor(node: Node) -> bool:
    values = pytree.tree_leaves([each.meta.get("example_value") for each in (node, *node.all_input_nodes)])
    return node.op in ("call_function", "call_method") and any(map(is_dtensor, values))


def writes_to_dtensor(graph: Graph) -> bool:
    """Returns whether `graph` writes to a DTensor in place, which the passes would not see."""
    return any(
        _name(node).partition(".")[0].endswith("_") or _name(node) in _WRITES or "out" in node.kwargs
        for node in filter(uses_dtensor, graph.nodes)
    )


def recorded(node: Node, values: Sequence[Any]) -> Any:
    """Adds a DTensor op to the current trace as an opaque call, and returns plain tensors shaped like its results."""
    # The op does not run, since DTensor keeps state between calls, such as the mask of a split embedding.
    target, arguments, sources = node.target, (node.args, node.kwargs), node.all_input_nodes

    def on_dtensors(*given: Any) -> Any:
        args, kwargs = map_arg(arguments, dict(zip(sources, given, strict=True)).__getitem__)
        return target(*args, **kwargs) if callable(target) else getattr(args[0], target)(*args[1:], **kwargs)

    vars(on_dtensors)["may_return_a_view"] = True
    tracer = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    _, proxies, _ = proxy_tensor._fetch_proxies_and_all_constant_flag(tuple(values), tracer)
    with torch._C.DisableTorchFunction(), proxy_tensor.disable_proxy_modes_tracing():
        result = pytree.tree_map_only(torch.Tensor, _plain, node.meta.get("example_value"))
        proxy = tracer.create_proxy("call_function", on_dtensors, tuple(proxies), {})
        return proxy_tensor.track_tensor_tree(result, proxy, constant=None, tracer=tracer)


def _plain(example: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)


def local_weights(graph: Graph) -> list[Node]:
    """Returns the `to_local` calls on inputs. They are traced first, or they would separate linears that could fuse."""
    return [
        node
        for node in filter(uses_dtensor, graph.nodes)
        if _name(node).endswith("to_local") and [source.op for source in node.all_input_nodes] == ["placeholder"]
    ]


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))
