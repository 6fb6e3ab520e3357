"""Takes over from Dynamo's DDPOptimizer, which cuts a graph into buckets before a backend has seen it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module


def optimizer_of(backend: Any) -> Any:
    """Returns the DDPOptimizer if `backend` is Dynamo's DDP wrapper around the user's backend, or else None."""
    owner = getattr(backend, "__self__", None)
    return owner if hasattr(owner, "bucket_bytes_cap") else None


def take_over_buckets() -> tuple[int, int] | None:
    """Returns the bytes of DDP's first bucket and of each later one, or None if the graph needs no cuts.

    Call it from a backend. If that was given only a piece, this raises, and Dynamo restarts with the whole graph.
    """
    translator = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    if translator is None or (optimizer := optimizer_of(translator.output.compiler_fn)) is None:
        return None
    if len(optimizer.buckets) > 1:
        optimizer.fxfuse_caps = optimizer.first_bucket_cap, optimizer.bucket_bytes_cap
        optimizer.first_bucket_cap = optimizer.bucket_bytes_cap = sys.maxsize
        raise torch._dynamo.exc.TensorifyScalarRestartAnalysis  # the one restart that a backend may ask for
    return getattr(optimizer, "fxfuse_caps", None)


def is_reduced(value: Any) -> bool:
    """Returns whether DDP all-reduces the gradient of `value`."""
    return isinstance(value, torch.nn.Parameter) and value.requires_grad and not getattr(value, "_ddp_ignored", False)


def traced_value(node: Node) -> Any:
    """Returns a node's example value, whether it is in a Dynamo graph or an ATen one."""
    return node.meta.get("val", node.meta.get("example_value"))


def split(gm: GraphModule, pieces: Mapping[Node, int]) -> GraphModule:
    """Returns a graph that calls one submodule for each piece. `pieces` gives each node's piece number."""
    from torch._dynamo.backends.distributed import propagate_dynamo_source, propagate_metadata

    for node in gm.graph.nodes:  # `split_module` reads this to pass each piece the sizes of its inputs
        if (value := traced_value(node)) is not None:
            node.meta["example_value"] = value
    made = split_module(gm, gm, pieces.__getitem__, keep_original_order=True)
    propagate_dynamo_source(gm, made)
    propagate_metadata(gm, made)
    return made


def compile_pieces(gm: GraphModule, inputs: Sequence[Any], compiler: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles each piece of a graph from `split`, for the strides that the compiled pieces before it return."""
    from torch._dynamo.backends.distributed import SubmodCompiler

    with torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing():
        SubmodCompiler(gm, compiler, torch._guards.TracingContext.get().fake_mode).run(*inputs)  # type: ignore[arg-type]
    gm.recompile()
    return gm.forward
