"""The torch.compile backend. `torch.compile(model, backend="fxfuse")` finds it through an entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

from torch.fx import GraphModule

from fxfuse import torch_private
from fxfuse.journal import Journal
from fxfuse.options import Options
from fxfuse.packing import pack
from fxfuse.passes.capture import rewrite_graph, while_apart
from fxfuse.passes.checkpoints import run_eagerly
from fxfuse.remarks import Remark, summary
from fxfuse.replay.replayer import with_cuda_graphs


@dataclass(eq=False)
class Compiler:
    """Fuses each graph that Dynamo captures, and hands the rest of it on."""

    options: Options
    journal: Journal
    inductor_settings: Mapping[str, Any] = field(default_factory=dict)
    entry: CodeType | None = None  # of the function through which `optimize` calls a model

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        fused, outcome = rewrite_graph(gm, example_inputs, self.options, self.journal, guarded=True)
        # A replay would overwrite what the last call has saved for its backward pass.
        options = replace(self.options, cuda_graphs=False) if outcome.trains else self.options
        replayed = with_cuda_graphs(gm, fused, options, self.journal, self.entry)
        if self.options.compiler == "eager":
            compiled = run_eagerly(fused)
        else:
            try:
                compiled = torch_private.inductor(fused, example_inputs, self.inductor_settings)
            except Exception as error:
                if self.options.strict or torch_private.is_dynamo_signal(error):
                    raise
                failure = Remark("failed", "graph", "", "", f"Inductor raised {summary(error)}")
                compiled, outcome.remarks, outcome.uses = run_eagerly(gm), [failure], []
        if self.options.pack_weights and outcome.uses:
            outcome.remarks += pack(fused, example_inputs, outcome.uses, self.journal.model, strict=self.options.strict)
        compiled = while_apart(compiled, run_eagerly(gm), outcome.kept_apart, self.journal)
        # Only now, because Dynamo may have restarted on this graph.
        self.journal.add_graph(outcome.remarks, outcome.uses)
        compiled = self.journal.watched(compiled)
        return replayed(compiled) if outcome.uses else compiled


def backend(
    gm: GraphModule, example_inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` are fxfuse's own. `mode` is one of torch.compile's, and goes to Inductor with its CUDA graphs."""
    settings = torch_private.inductor_settings(mode)
    parsed = Options.parse({"cuda_graphs": False, **(options or {})})
    compiler = Compiler(
        replace(parsed, cuda_graphs=False) if settings.get("triton.cudagraphs") else parsed, Journal(), settings
    )
    return compiler(gm, example_inputs)
