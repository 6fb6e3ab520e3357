"""Speeds up an optimised model's `generate`. Importing this package does not import transformers."""

from __future__ import annotations

import torch

from fxfuse.integrations.parts import derives_from


def install(model: torch.nn.Module) -> None:
    """Overrides `generate` on a transformers model, unless the instance has its own, as a Hub model may."""
    if not derives_from(model, "GenerationMixin"):
        return
    from fxfuse.integrations.generation.entry import AlreadyCompiled, OptimizedGenerate

    for name, kind in (("generate", OptimizedGenerate), ("get_compiled_call", AlreadyCompiled)):
        vars(model).setdefault(name, kind(model, name))
