"""Makes gradient clipping and GradScaler's inf check cover the whole model, and not one rank's parts."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fxfuse.sharding.coordination import gather_tensors
from fxfuse.sharding.plan import Split
from fxfuse.sharding.state import Ranks, find_shards, parameters_of
from fxfuse.sharding.state_checks import check_copies


def total_norm(
    stock: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Wraps `get_total_norm`. That takes a norm of norms, so each shard is replaced by its whole tensor's norm."""
    tensors, order = [tensors] if isinstance(tensors, Tensor) else list(tensors), float(norm_type)
    own: dict[Ranks, dict[int, Tensor]] = defaultdict(dict)
    for place, (split, ranks) in find_shards(tensors).items():
        own[ranks][place] = _own_norm(tensors[place], split, ranks.rank, order)
    if not own:
        check_copies(tensors)
        return stock(tensors, norm_type, error_if_nonfinite, foreach)
    for ranks, norms in own.items():
        gathered = gather_tensors(torch.stack([norm.to(ranks.device) for norm in norms.values()]), ranks)
        for place, whole in zip(norms, vector_norm(gathered, order, 0) if order else gathered.sum(0), strict=True):
            tensors[place] = whole.to(tensors[place].real.dtype)
    total = stock(tensors, order, False, foreach)
    for ranks in own:  # the gradients that all ranks hold may differ in their last bits
        total = gather_tensors(total, ranks).amax()
    if error_if_nonfinite:
        stock(total, order, True)
    return total


def _own_norm(part: Tensor, split: Split, rank: int, order: float) -> Tensor:
    """Returns the norm of a rank's shard. A row that several ranks hold counts only on the first of them."""
    if hasattr(part, "device_mesh"):
        raise ValueError("cannot take the total norm of a weight that both fxfuse.shard and FSDP have split")
    if split.overlaps:
        earlier = {row for before in range(rank) for row in split.rows(before)}
        counted = [place for place, row in enumerate(split.rows(rank)) if row not in earlier]
        part = part.view(split.local_shape).index_select(
            split.axis, torch.tensor(counted, dtype=torch.long, device=part.device)
        )
    part = part if part.numel() else part.new_full((), math.inf if order < 0 else 0)
    return vector_norm(part, order, dtype=torch.promote_types(part.dtype, torch.float32))


def unscale_gradients(stock: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps GradScaler's inf check, so that all ranks skip a step and lower the scale if one has overflowed."""
    found_inf = stock(scaler, optimizer, *args, **kwargs)
    for ranks in dict.fromkeys(ranks for _, ranks in find_shards(parameters_of(optimizer)).values()):
        for flag in found_inf.values():
            flag.copy_(gather_tensors(flag, ranks).amax())
    return found_inf
