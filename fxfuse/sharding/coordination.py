"""Steps that all ranks finish, or that all of them fail."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from fxfuse.sharding.state import Ranks
from fxfuse.torch_private.distributed import group_named

_ERRORS = (FileNotFoundError, OSError, ValueError, TypeError, RuntimeError)


def gather_objects(value: Any, ranks: Ranks) -> list[Any]:
    values: list[Any] = [None] * ranks.size
    with torch.device("cpu"):
        dist.all_gather_object(values, value, group=group_named(ranks.group))
    return values


@contextlib.contextmanager
def all_or_none(ranks: Ranks | None) -> Iterator[None]:
    """An error inside on any rank is raised on all, so that none waits for one that has left. No collective inside."""
    if ranks is None:
        yield
        return
    try:
        yield
    except Exception as error:
        gather_objects((next((kind for kind in _ERRORS if isinstance(error, kind)), RuntimeError), str(error)), ranks)
        raise
    for rank, failure in enumerate(gather_objects(None, ranks)):
        if failure is not None:
            raise failure[0](f"on rank {rank}: {failure[1]}")


def sync_rng(ranks: Ranks) -> None:
    """Gives all ranks the first one's random state. Tensors that all of them hold must see the same draws."""
    device = torch.get_device_module(ranks.device_type) if ranks.device_type != "cpu" else None
    on_host, on_device = gather_objects((torch.get_rng_state(), device and device.get_rng_state()), ranks)[0]
    torch.set_rng_state(on_host)
    if device is not None:
        device.set_rng_state(on_device)
