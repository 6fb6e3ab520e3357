"""Re-traces a graph to ATen, runs the pipeline on the copy, and falls back to the graph as it came."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxfuse import torch_private
from fxfuse.journal import Journal
from fxfuse.options import Options
from fxfuse.passes.checkpoints import fold_checkpoints
from fxfuse.passes.opaque import vmaps_hidden, writes_inside_vmap
from fxfuse.passes.pipeline import Outcome, fuse
from fxfuse.passes.standalone import Standalone
from fxfuse.patterns.nodes import aten, is_op
from fxfuse.remarks import Remark, summary

SHARES_MEMORY = Remark("declined", "graph", "", "", "its inputs share memory, which they did not when it was compiled")


def rewrite_graph(
    gm: GraphModule, inputs: Sequence[Any], options: Options, journal: Journal, *, guarded: bool
) -> tuple[GraphModule, Outcome]:
    """`gm` itself is never changed. Dynamo's guards tie a `guarded` graph to the grad mode of its trace."""
    from_dynamo = torch_private.is_from_dynamo(gm)
    trains = from_dynamo and torch_private.needs_gradients(gm)
    grad_mode = torch.is_grad_enabled() if trains else None if guarded else True
    if reason := torch_private.why_untraceable(gm, torch_private.tree_leaves(list(inputs))):
        return gm, Outcome([Remark("declined", "graph", "", "", reason)])
    try:
        finish: Callable[[], GraphModule]
        if from_dynamo:
            traced = torch_private.retrace_dynamo(gm, inputs)
            finish = lambda: traced  # noqa: E731
        else:
            standalone = Standalone(gm, inputs)
            traced, inputs, finish = standalone.traced, standalone.flat_inputs, standalone.finish
        for node, example in zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True):
            node.meta["is_parameter"] = isinstance(example, torch.nn.Parameter)
        if writes_inside_vmap(traced):
            return gm, Outcome([Remark("declined", "graph", "", "", "the graph writes to a tensor inside a vmap")])
        apart = _keep_apart(traced, inputs) if guarded else []
        with vmaps_hidden(traced):
            outcome = fuse(traced, options, journal, grad_mode=grad_mode)
        fold_checkpoints(traced)
        outcome.trains = trains
        if from_dynamo and grad_mode is not None:  # a differentiable op defines its parts as it is traced
            with traced.graph.inserting_before(traced.graph.output_node()):
                traced.graph.call_function(torch_private.bypass_autograd_cache)
            traced.recompile()
        outcome.kept_apart = apart if outcome.uses else []
        return (finish() if outcome.uses else gm), outcome
    except Exception as error:
        if options.strict or torch_private.is_dynamo_signal(error):
            raise
        return gm, Outcome([Remark("failed", "graph", "", "", summary(error))])


def while_apart(
    fused: Callable[..., Any], original: Callable[..., Any], places: Sequence[int], journal: Journal
) -> Callable[..., Any]:
    """Runs `fused` in each call whose inputs at `places` share no memory, as those of the trace did not."""

    def run(*inputs: Any) -> Any:
        if _are_apart(inputs, places):
            return fused(*inputs)
        journal.note([SHARES_MEMORY])
        return original(*inputs)

    return run if places else fused


def _are_apart(inputs: Sequence[Any], places: Sequence[int]) -> bool:
    return torch_private.count_storages(map(inputs.__getitem__, places)) == len(places)


def _keep_apart(gm: GraphModule, inputs: Sequence[Any]) -> list[int]:
    """A write to a cache would otherwise count as a write to all inputs. The caller must check each call."""
    nodes = gm.graph.find_nodes(op="placeholder")
    places = [
        i for i, node in enumerate(nodes) if isinstance(inputs[i], torch.Tensor) and not node.meta["is_parameter"]
    ]
    if not any(is_op(node, aten.index_copy_, aten.index_put_) for node in gm.graph.nodes) or not _are_apart(
        inputs, places
    ):
        return []
    for place in places:
        nodes[place].meta["is_kept_apart"] = True
    return places
