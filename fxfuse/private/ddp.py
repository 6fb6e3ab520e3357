"""Takes over from Dynamo's DDPOptimizer, which cuts a graph into buckets before a backend has seen it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module


def optimizer_of(backend: Any) -> Any:
    """The DDPOptimizer, if `backend` is the one that Dynamo puts in the place of the user's."""
    owner = getattr(backend, "__self__", None)
    return owner if hasattr(owner, "bucket_bytes_cap") else None


def take_over_buckets() -> tuple[int, int] | None:
    """In a backend: the bytes of DDP's first bucket and of each later one, or None if the graph needs no cuts.

    A backend that has been given a piece does not return from here. Dynamo traces again, and gives it the whole graph.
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
    """Whether DDP all-reduces a gradient for it."""
    return isinstance(value, torch.nn.Parameter) and value.requires_grad and not getattr(value, "_ddp_ignored", False)


def traced_value(node: Node) -> Any:
    """In Dynamo's graph or in an ATen one."""
    return node.meta.get("val", node.meta.get("example_value"))


def split(gm: GraphModule, pieces: Mapping[Node, int]) -> GraphModule:
    """A graph that calls one submodule for each piece."""
    from torch._dynamo.backends.distributed import propagate_dynamo_source, propagate_metadata

    for node in gm.graph.nodes:  # by which `split_module` hands each piece the sizes of its inputs
        if (value := traced_value(node)) is not None:
            node.meta["example_value"] = value
    made = split_module(gm, gm, pieces.__getitem__, keep_original_order=True)
    propagate_dynamo_source(gm, made)
    propagate_metadata(gm, made)
    return made


def compile_pieces(gm: GraphModule, inputs: Sequence[Any], compiler: Callable[..., Any]) -> Callable[..., Any]:
    """For a graph from `split`. Each piece is compiled for the strides that the compiled ones before it return."""
    from torch._dynamo.backends.distributed import SubmodCompiler

    with torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing():
        SubmodCompiler(gm, compiler, torch._guards.TracingContext.get().fake_mode).run(*inputs)  # type: ignore[arg-type]
    gm.recompile()
    return gm.forward
