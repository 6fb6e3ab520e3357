"""Finds the weights that `keep_weights=False` can free before the model's first call, to keep peak memory low."""

from __future__ import annotations

import torch

from fxfuse.frontend.analysis import analyse
from fxfuse.frontend.optimized import optimization_of, unfused
from fxfuse.integrations.parts import derives_from


def weights_to_free(model: torch.nn.Module) -> dict[str, int]:
    """Traces `model`, which may be on the meta device, and maps each weight to free to its axis of output channels.

    The result is empty if no inputs can be made up. The weights are then found and freed in the first call.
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
