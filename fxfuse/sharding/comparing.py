"""Compares values between ranks, for the checks that warn of misuse.

No check runs a collective, because Dynamo leaves the checks out of a graph, and so one rank may skip a check that
another makes. The values go through the process group's store instead.
"""

from __future__ import annotations

import hashlib
import warnings
from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor

from fxfuse.private.distributed import collective_count
from fxfuse.sharding.coordination import exchange_first, withdraw
from fxfuse.sharding.state import Ranks

_KEPT_POSTS = 64
_posts: dict[str, deque[str]] = defaultdict(deque)  # the latest keys in each group's store


def first_value(ranks: Ranks, topic: str, value: Any) -> Any:
    """Returns the first value that any rank posted on `topic` at this point of the run."""
    # The count of collectives pairs the posts up, even if a rank has skipped some.
    posts, point = _posts[ranks.group], f"{topic}/{collective_count(ranks.group)}/"
    earlier = max((int(key.removeprefix(point)) for key in posts if key.startswith(point)), default=0)
    posts.append(f"{point}{earlier + 1}")
    if len(posts) > _KEPT_POSTS:
        withdraw(ranks, posts.popleft())
    return exchange_first(ranks, posts[-1], value)


def is_capturing(ranks: Ranks) -> bool:
    return ranks.device_type == "cuda" and torch.cuda.is_current_stream_capturing()


def has_values(x: Any) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not (x.is_meta or x.is_nested)


def sample(x: Tensor) -> list[float]:
    return x.detach().flatten()[:: x.numel() // 61 + 1].float().tolist()


def digest(*tensors: Tensor) -> str:
    return hashlib.sha256(b"".join(each.numpy(force=True).tobytes() for each in tensors)).hexdigest()


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
