"""The ids on which the tuner checks and times the experts' kernels."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def random_ids(ids: Tensor, experts: int, random_like: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns ids that are spread over all experts, as a warm-up's are not. A token's own ids differ if they can."""
    scores = random_like(ids.new_empty((len(ids), max(experts, ids.shape[1])), dtype=torch.float32))
    return torch.empty_like(ids).copy_(scores.topk(ids.shape[1]).indices % experts)
