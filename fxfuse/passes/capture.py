"""Re-traces a graph to ATen, runs the pipeline on the copy, and falls back to the graph as it came."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxfuse import torch_private
from fxfuse.journal import Journal
from fxfuse.options import Options
from fxfuse.passes.pipeline import Outcome, fuse
from fxfuse.passes.standalone import Standalone
from fxfuse.remarks import Remark, summary

NEEDS_GRADIENTS = Remark(
    "declined", "graph", "", "", "it needs gradients; for inference, call the model under torch.no_grad()"
)


def rewrite_graph(
    gm: GraphModule, inputs: Sequence[Any], options: Options, journal: Journal, *, guarded: bool
) -> tuple[GraphModule, Outcome]:
    """`gm` itself is never changed. Dynamo's guards tie a `guarded` graph to the grad mode of its trace."""
    from_dynamo = torch_private.is_from_dynamo(gm)
    if from_dynamo and torch_private.needs_gradients(gm):
        # A re-trace would lose autograd.Function and gradient hooks.
        return gm, Outcome([NEEDS_GRADIENTS])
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
        outcome = fuse(traced, options, journal, differentiable=not guarded)
        return (finish() if outcome.uses else gm), outcome
    except Exception as error:
        if options.strict or torch_private.is_dynamo_signal(error):
            raise
        return gm, Outcome([Remark("failed", "graph", "", "", summary(error))])
