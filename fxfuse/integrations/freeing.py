"""Finds the weights that `keep_weights=False` frees before the model's first call, so that none is held twice."""

from __future__ import annotations

import torch

from fxfuse.frontend.analysis import analyse
from fxfuse.frontend.optimized import optimization_of, unfused
from fxfuse.integrations.parts import derives_from


def weights_to_free(model: torch.nn.Module) -> dict[str, int]:
    """By name, each with the axis of its output channels. The model may be on the meta device.

    Empty where no inputs can be made up for a trace. The first call then shows which weights they are.
    """
    optimization = optimization_of(model)
    if optimization is None or not optimization.freeable or not derives_from(model, "PreTrainedModel"):
        return {}
    from fxfuse.integrations.inputs import made_up_inputs  # which imports transformers

    try:
        inputs = {name: tensor.to(next(model.parameters()).device) for name, tensor in made_up_inputs(model).items()}
        with unfused():
            found = analyse(model, (), inputs, optimization.options, dynamic=False)
    except Exception:  # made-up inputs may not suit the model, and nothing is lost by waiting for real ones
        return {}
    return {name: axis for name, axis in found.weights.unfreed.items() if name in optimization.freeable}
