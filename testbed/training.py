"""One seeded training step, and the comparison of its gradients, for the GPU check and the tests alike."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxfuse.runtime.accuracy import FP32_TOLERANCE, HALF_FACTOR, tensors_in


@dataclass(frozen=True)
class Stepped:
    output: Any
    gradients: dict[str, Tensor | None]


def step(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    autocast: torch.dtype | None = None,
    widen: bool = False,
    backward: bool = True,
    between: Callable[[], object] = lambda: None,
) -> Stepped:
    """Each output that has a gradient gets a fixed random one. With `widen`, the inputs become fp32."""

    def own(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point() and widen:
            return value.detach().float().requires_grad_(value.requires_grad)
        return copy.deepcopy(value)

    args, kwargs = list(map(own, args)), {name: own(value) for name, value in kwargs.items()}
    named = dict(model.named_parameters()) | dict(tensors_in(args, "input")) | dict(tensors_in(kwargs, "input"))
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast(next(iter(named.values())).device.type, autocast, enabled=autocast is not None):
        output = model(*args, **kwargs)
    between()
    if backward:
        results, generator = (
            [t for _, t in tensors_in(output) if t.requires_grad],
            torch.Generator("cpu").manual_seed(2),
        )
        drawn = (torch.randn(t.shape, generator=generator, device="cpu").bfloat16().to(t) for t in results)
        torch.autograd.backward(results, list(drawn))
    return Stepped(output, {name: tensor.grad for name, tensor in named.items()})


def wrong_gradients(actual: Stepped, untouched: Stepped, exact: Stepped | None = None) -> list[str]:
    """By the tolerances of `fxfuse.runtime.accuracy`. In half precision pass the step of an fp32 copy as `exact`.

    A gradient that is zero in exact arithmetic, such as that of the keys' bias, is only rounding noise. So an error
    under fp32's epsilon times the largest gradient of the step always passes.
    """
    truth = (exact or untouched).gradients
    largest = max(_norm(gradient) for gradient in truth.values() if gradient is not None)
    wrong = []
    for name, expected in untouched.gradients.items():
        got, true = actual.gradients[name], truth[name]
        if got is None or expected is None or true is None:
            wrong += [f"{name} has no gradient on one side"] * (got is not expected)
        elif (got.dtype, got.shape) != (expected.dtype, expected.shape) or not torch.equal(
            got.isfinite(), expected.isfinite()
        ):
            wrong.append(f"{name} differs in dtype or shape, or in where it is finite")
        else:
            noise = torch.finfo(torch.float32).eps * largest
            allowed = max(HALF_FACTOR * _norm(expected.float() - true), FP32_TOLERANCE * _norm(true), noise)
            if (error := _norm(got.float() - true)) > allowed:
                wrong.append(f"{name} is off by {error:.1e}, where {allowed:.1e} is allowed")
    return wrong


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.nan_to_num(0.0, 0.0, 0.0), dtype=torch.float64))
