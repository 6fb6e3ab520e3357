"""The tensors that the tuner runs candidates on, in place of the user's."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fxfuse.ir.specs import AttentionSpec, MatmulSpec, Spec


def scratch(spec: Spec, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Random activations, because a warm-up's zeros would hide a wrong index. Weights and masks are only read."""
    count = spec.inputs if isinstance(spec, MatmulSpec) else 3 if isinstance(spec, AttentionSpec) else 1
    generator = torch.Generator(tensors[0].device).manual_seed(0)
    fresh = [torch.empty_like(t).normal_(generator=generator) if t.is_floating_point() else t for t in tensors[:count]]
    return [*fresh, *tensors[count:]]
