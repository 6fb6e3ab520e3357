"""Tells which of a model's parameters hold another library's quantised codes."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import Tensor
from torch.nn import Module

from fxfuse.integrations.quantised.stored import class_name
from fxfuse.ir.limits import FP8


def with_hidden_scales(model: Module) -> Iterator[tuple[str, str]]:
    """Yields the name and the library of each parameter whose scales are no tensors of the model."""
    for name, parameter in model.named_parameters():
        if (library := class_name(parameter).partition(".")[0]) in ("torchao", "bitsandbytes"):
            yield name, library


def quantised_parameters(model: Module) -> Iterator[tuple[str, str]]:
    """Yields the name of each quantised parameter, and the library that has quantised it."""
    yield from with_hidden_scales(model)
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if parameter.dtype in FP8 and f"{name}_scale_inv" in parameters:
            yield name, "transformers"


def value_count(parameter: Tensor) -> int:
    """bitsandbytes gives a 4-bit weight the shape of its bytes."""
    return math.prod((getattr(parameter, "quant_state", None) or parameter).shape)


def stored_bytes(tensor: Tensor) -> int:
    """torchao gives a weight the dtype of its values."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.nbytes
    return sum(stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
