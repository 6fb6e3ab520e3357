"""The one `autograd.Function` through which every fused op is differentiated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse.codegen import recompute
from fxfuse.codegen.snapshot import SNAPSHOT
from fxfuse.private import base_of, formula
from fxfuse.private.backward import refuse_tangents
from fxfuse.private.batching import for_each_sample

Gradients = Sequence[Tensor | None]


class Forward(NamedTuple):
    """The result of a fused op's forward pass, with what its backward pass needs.

    `backward` takes the `saved` tensors and the outputs' gradients, and returns the inputs' gradients by index. It must
    not capture any tensor, or activation checkpointing could not free that tensor.
    """

    outputs: Sequence[Tensor]
    saved: Sequence[Tensor | None]
    backward: Callable[[Sequence[Any], Gradients], dict[int, Tensor]]
    constant: Sequence[Tensor] = ()  # outputs that depend on no input that requires grad


def differentiate(forward: Callable[[Sequence[Tensor], list[int]], Forward], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Runs `forward` under autograd. It gets the tensors and the indices of those that require grad."""
    return list(FusedOp.apply(forward, *tensors))


class FusedOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Forward], *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, saved, ctx.rule, constant = forward(
            tensors, [i for i, is_wanted in enumerate(ctx.needs_input_grad[1:]) if is_wanted]
        )
        ctx.kept = recompute.Saved()
        ctx.save_for_backward(*ctx.kept.packed(saved))
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        # `once_differentiable` would not raise if the incoming gradient does not require grad.
        if torch.is_grad_enabled():
            raise RuntimeError(
                "fxfuse's kernels have no second derivative (double backward), so create_graph=True cannot pass "
                "through them; call fxfuse.restore(model) first"
            )
        refuse_tangents(gradients)
        saved = ctx.saved_tensors

        def of_inputs(given: Gradients) -> Gradients:
            first = next((gradient for gradient in given if gradient is not None), None)
            found = {} if first is None else _unshared(ctx.rule(ctx.kept.unpacked(saved, first), given), given)
            return [found.get(place) for place in range(len(ctx.needs_input_grad) - 1)]

        return None, *for_each_sample(of_inputs, gradients)


def _unshared(found: dict[int, Tensor], given: Gradients) -> dict[int, Tensor]:
    """Copies each gradient that aliases another, since autograd may keep one as a `.grad` and add to it in place.

    Inductor drops a clone, which saves copying a residual's gradient; `private/backward.py` restores one that leaves
    the graph. A bias's gradient is small, so it gets a copy that Inductor keeps, even under the user's torch.compile.
    """
    taken, own = {id(base_of(gradient)) for gradient in given if gradient is not None}, dict(found)
    for place, gradient in found.items():
        if id(base_of(gradient)) in taken:
            is_vector = all(formula(size) == 1 for size in gradient.shape[:-1])
            own[place] = SNAPSHOT(gradient) if is_vector else gradient.clone()
        taken.add(id(base_of(gradient)))
    return own
