"""The experts' products under autograd. Each is an op of its own, since the epilogue's derivative reads its result."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fxfuse.codegen.autograd import Forward, Gradients, differentiate
from fxfuse.codegen.experts.spec import ExpertsSpec, GradientSpec, unchanged
from fxfuse.codegen.experts.vendor import in_steps
from fxfuse.codegen.kernel import Run, kernel_for


def experts(run: Run, spec: ExpertsSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    def multiply(x: Tensor, ids: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
        forward = functools.partial(_forward, run, spec)
        return [differentiate(forward, [x.to(spec.dtype), ids, weight])[0] for weight in weights]

    return in_steps(spec, tensors, multiply, lambda row, given: kernel_for(row).differentiable(run, given))


def _forward(run: Run, spec: ExpertsSpec, tensors: Sequence[Tensor], wanted: list[int]) -> Forward:
    x, ids, weight = tensors
    count, dtype, repeats = weight.shape[0], spec.dtype, spec.repeats
    # In fp16, a product would overflow before it is scaled, and its gradient would underflow after.
    is_wide = spec.scaled and dtype == torch.float16

    def backward(saved: Sequence[Tensor], given: Gradients) -> dict[int, Tensor]:
        (x, ids, weight), (gradient,), found = saved, given, {}
        assert gradient is not None
        if 0 in wanted:
            of_x = ExpertsSpec(
                torch.bfloat16 if is_wide else dtype, unchanged(dtype), sums="plain" if repeats else None
            )
            (found[0],) = run(of_x, [gradient, ids, weight.mT])
        if 2 in wanted:
            (found[2],) = run(GradientSpec(dtype, count, repeats), [gradient, x, ids])
        return found

    outputs = run(ExpertsSpec(dtype, unchanged(torch.float32 if is_wide else dtype), repeats), tensors)
    return Forward(outputs, [x if 2 in wanted else None, ids, weight if 0 in wanted else None], backward)
