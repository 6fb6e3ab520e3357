"""Retraces a graph to ATen ops and runs the pipeline on the copy, falling back to the original on failure."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxfuse import private
from fxfuse.ir.quantisation import DEQUANTISE
from fxfuse.ir.recipe import FP8Recipe
from fxfuse.options import Options
from fxfuse.passes.checkpoints import fold_checkpoints, repeats_writes
from fxfuse.passes.lasting import carry_specs, fetch_inside
from fxfuse.passes.opaque import vmaps_hidden, writes_inside_vmap
from fxfuse.passes.pipeline import Outcome, fuse
from fxfuse.passes.standalone import Standalone
from fxfuse.patterns.nodes import aten, is_op
from fxfuse.private import dynamo, subclasses, tracing
from fxfuse.reports.remarks import Remark
from fxfuse.reports.text import summary
from fxfuse.weights.extra_inputs import ExtraInputs
from fxfuse.weights.quantised import is_freed
from fxfuse.weights.state import WeightState


def rewrite_graph(
    gm: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    weights: WeightState,
    *,
    guarded: bool,
    keeps_history: bool = False,
) -> tuple[GraphModule, Outcome]:
    """Returns a fused copy of `gm`, or `gm` unchanged. `guarded` means that Dynamo's guards fix the grad mode."""
    if subclasses.is_inside_dispatch():  # after a graph break, Dynamo also compiles the code of a subclass
        return gm, Outcome()
    options = options if guarded else replace(options, keep_logits=True)  # whatever calls the graph may read them
    from_dynamo = dynamo.is_from_dynamo(gm)
    trains = from_dynamo and dynamo.needs_gradients(gm)
    grad_mode = torch.is_grad_enabled() if trains else None if guarded else True
    leaves = private.tree_leaves([*inputs, *gm.parameters(), *gm.buffers()])
    if reason := tracing.why_untraceable(gm, leaves, guarded=guarded):
        return gm, Outcome([Remark("declined", "graph", "", "", reason)])
    try:
        finish: Callable[[], GraphModule]
        if from_dynamo:
            # A freed weight is a tensor subclass too, but the passes can unpack it.
            traced = tracing.retrace_dynamo(gm, inputs, lambda x: guarded and is_freed(x) and not x.requires_grad)
            finish = lambda: traced  # noqa: E731
        else:
            standalone = Standalone(gm, inputs)
            traced, inputs, finish = standalone.traced, standalone.flat_inputs, standalone.finish
        for node, example in zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True):
            node.meta["is_parameter"] = isinstance(example, torch.nn.Parameter) or _is_dequantised(node)
        if writes_inside_vmap(traced):
            return gm, Outcome([Remark("declined", "graph", "", "", "the graph writes to a tensor inside a vmap")])
        apart = _keep_apart(traced, inputs) if guarded else []
        with vmaps_hidden(traced):
            trains |= not from_dynamo and isinstance(options.precision, FP8Recipe)  # FP8 ops check in each call
            outcome = fuse(
                traced, options, weights, inputs, grad_mode=grad_mode, trains=trains, keeps_history=keeps_history
            )
        outcome.repeats_writes = trains and repeats_writes(traced.graph)
        if not guarded:
            carry_specs(traced, (use.op for use in outcome.uses), options)
        fold_checkpoints(traced)
        if outcome.extra_inputs and guarded:
            _drop_originals(traced, outcome.extra_inputs, len(inputs))
        elif outcome.extra_inputs:
            fetch_inside(traced, outcome.extra_inputs, checks_gradients=not from_dynamo and not trains)
        if not outcome.uses:
            outcome.extra_inputs = ExtraInputs()
        if from_dynamo and any(use.op.policy.differentiable for use in outcome.uses):  # it defines ops when traced
            with traced.graph.inserting_before(traced.graph.output_node()):
                traced.graph.call_function(dynamo.bypass_autograd_cache)
            traced.recompile()
        outcome.kept_apart = apart if outcome.uses else []
        return (finish() if outcome.uses else gm), outcome
    except Exception as error:
        if options.strict or dynamo.is_dynamo_signal(error):
            raise
        return gm, Outcome([Remark("failed", "graph", "", "", summary(error))])


def _is_dequantised(node: Node) -> bool:
    """Returns whether the node holds a weight's codes or scales, which their library need not make a parameter."""
    views = (user for user in node.users if is_op(user, aten.t, aten.view, aten.reshape, aten.detach))
    return any(user.target is DEQUANTISE for user in node.users) or any(map(_is_dequantised, views))


def _drop_originals(gm: GraphModule, extra_inputs: ExtraInputs, count: int) -> None:
    """Removes the unused originals of quantised weights from the graph's inputs.

    Inductor's CUDA graphs take the address even of an input that nothing reads, which counts as a write to it.
    """
    quantised = {place for place, _, _ in extra_inputs.weights}
    places = [place for place in range(count) if place not in extra_inputs.dropped]
    for place, node in zip(places, gm.graph.find_nodes(op="placeholder"), strict=False):
        if place in quantised and not node.users:
            gm.graph.erase_node(node)
            extra_inputs.dropped.add(place)
    gm.recompile()


def are_apart(inputs: Sequence[Any], places: Sequence[int]) -> bool:
    tensors = list(map(inputs.__getitem__, places))
    if set(map(type, tensors)) != {torch.Tensor}:  # a check that each call makes must be quick
        tensors = list(subclasses.plain_tensors(tensors))
    return private.count_storages(tensors) == len(tensors)


def _keep_apart(gm: GraphModule, inputs: Sequence[Any]) -> list[int]:
    """Marks the tensor inputs as not aliasing, and returns their indices, which the caller must check on each call.

    Otherwise a write to a KV cache would count as a write to every input.
    """
    nodes = gm.graph.find_nodes(op="placeholder")
    places = [
        place
        for place, (node, given) in enumerate(zip(nodes, inputs, strict=True))
        if isinstance(given, torch.Tensor) and not node.meta["is_parameter"]
    ]
    if not any(is_op(node, aten.index_copy_, aten.index_put_) for node in gm.graph.nodes) or not are_apart(
        inputs, places
    ):
        return []
    for place in places:
        nodes[place].meta["is_kept_apart"] = True
    return places
