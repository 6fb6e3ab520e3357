"""The torch.compile backend. `torch.compile(model, backend="fxfuse")` finds it through an entry point."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from fxfuse.frontend import abilities
from fxfuse.frontend.compile_log import CompileLog
from fxfuse.frontend.compiler import Compiler, check_precision
from fxfuse.options import Options
from fxfuse.passes.native import may_drop_padding
from fxfuse.private import dynamo

_KEEPS_PADDING = (
    "nn.TransformerEncoder returns zeros at right-padded positions if enable_nested_tensor is on, but under "
    "torch.compile they hold ordinary values; fxfuse.optimize keeps the zeros"
)


def backend(
    gm: GraphModule, example_inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles one graph. `options` are fxfuse's. `mode` is torch.compile's, for Inductor and its CUDA graphs."""
    parsed, _ = abilities.usable(Options.parse({"cuda_graphs": False, **(options or {})}))
    if parsed is None:
        return gm.forward
    settings = dynamo.inductor_settings(mode) if parsed.compiler == "inductor" else {}
    check_precision(parsed, example_inputs, has_model=False)
    dynamo.add_skipped_guards(gm, example_inputs)
    if may_drop_padding(gm.graph):
        warnings.warn(_KEEPS_PADDING, stacklevel=2)
    compiler = Compiler(
        replace(parsed, cuda_graphs=False) if settings.get("triton.cudagraphs") else parsed, CompileLog(), settings
    )
    return compiler(gm, example_inputs)
