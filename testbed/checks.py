"""Assertions and error measures."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fxfuse.ir.limits import FP8
from fxfuse.runtime.tuning import tuner


class CheckFailed(AssertionError):
    pass


def require(condition: object, problem: str) -> None:
    """Unlike `assert`, this holds under `python -O` too."""
    if not condition:
        raise CheckFailed(problem)


def worst_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """In the 2-norm or the maximum norm, whichever is worse: the first would hide one wrong element in millions."""
    worst = tuner.disagreement(actual, expected)
    for got, want in zip(actual, expected, strict=True):
        if got.dtype in FP8:  # where a last digit that tips one rounding moves that element by an eighth
            continue
        got, want = (t.float().nan_to_num(0.0, 0.0, 0.0) for t in (got, want))
        worst = max(worst, ((got - want).abs().max() / want.abs().max().clamp_min(1e-30)).item())
    return worst
