"""How the ranks exchange values and errors outside of the model's `forward`."""

from __future__ import annotations

import contextlib
import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fxfuse.private.distributed import group_named, store_of
from fxfuse.sharding.plan import Split
from fxfuse.sharding.state import Ranks

_ERRORS = (FileNotFoundError, OSError, ValueError, TypeError, RuntimeError)


def gather_objects(value: Any, ranks: Ranks) -> list[Any]:
    values: list[Any] = [None] * ranks.size
    with torch.device("cpu"), _on_own_device(ranks):
        dist.all_gather_object(values, value, group=group_named(ranks.group))
    return values


def _on_own_device(ranks: Ranks) -> contextlib.AbstractContextManager[Any]:
    """Makes the rank's device current, since NCCL sends objects through it. A new thread starts on device 0."""
    if ranks.device_index is None:
        return contextlib.nullcontext()
    return torch.get_device_module(ranks.device_type).device(ranks.device_index)


def can_be_captured(ranks: Ranks) -> bool:
    """Returns whether a CUDA graph can hold the group's collectives. Those of other backends run on the host."""
    return ranks.device_type == "cuda" and "nccl" in dist.get_backend_config(group_named(ranks.group))


def barrier(ranks: Ranks) -> None:
    gather_objects(None, ranks)


def gather_tensors(tensor: Tensor, ranks: Ranks) -> Tensor:
    own = tensor.to(ranks.device).contiguous()
    tensors = [torch.empty_like(own) for _ in range(ranks.size)]
    dist.all_gather(tensors, own, group=group_named(ranks.group))
    return torch.stack(tensors).to(tensor.device)


def broadcast(tensor: Tensor, ranks: Ranks) -> Tensor:
    """Returns a copy of rank 0's tensor on every rank."""
    copy = tensor.to(ranks.device, copy=True).contiguous()
    dist.broadcast(copy, group=group_named(ranks.group), group_src=0)
    return copy.to(tensor.device)


def gather_whole(part: Tensor, split: Split, ranks: Ranks) -> Tensor | None:
    """Gathers the shards of a tensor. Returns the whole tensor on the CPU of rank 0, and None on the other ranks."""
    own = part.detach().to(ranks.device).contiguous()
    parts = [torch.empty_like(own) for _ in range(ranks.size)] if ranks.rank == 0 else None
    dist.gather(own, parts, group=group_named(ranks.group), group_dst=0)
    if parts is None:
        return None
    whole = torch.empty(split.shape, dtype=own.dtype, device="cpu")
    for rank, each in enumerate(parts):
        split.put(whole, each, rank)
    return whole


@contextlib.contextmanager
def all_or_none(ranks: Ranks | None) -> Iterator[None]:
    """Raises on all ranks if the block raises on any, so that none hangs. The block must run no collective."""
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
    """Gives all ranks rank 0's random state, because replicated tensors must see the same random numbers."""
    with _on_own_device(ranks):
        on_host, *on_device = gather_objects(rng_states(ranks), ranks)[0]
        torch.set_rng_state(on_host)
        for state in on_device:
            torch.get_device_module(ranks.device_type).set_rng_state(state)


def rng_states(ranks: Ranks) -> list[Tensor]:
    if ranks.device_type == "cpu":
        return [torch.get_rng_state()]
    with _on_own_device(ranks):
        return [torch.get_rng_state(), torch.get_device_module(ranks.device_type).get_rng_state()]


def all_arrive(ranks: Ranks, seconds: float) -> bool:
    """Returns whether every rank calls this within `seconds`. All that call it get the same answer."""
    # It goes through the group's store, because a collective that some rank never joins cannot be cancelled.
    store, deadline = store_of(ranks.group), time.monotonic() + seconds
    outcome = next(key for n in itertools.count() if not store.check([key := f"fxfuse/rendezvous/{n}"]))
    is_last = store.add(f"{outcome}/arrived", 1) == ranks.size
    while not (is_last or store.check([outcome]) or time.monotonic() > deadline):
        time.sleep(0.01)
    return store.compare_set(outcome, "", "complete" if is_last else "timed out") == b"complete"


def exchange_first(ranks: Ranks, key: str, value: Any) -> Any:
    """Posts a JSON `value`, and returns that of the first rank to post under `key`. It waits for no other rank."""
    return json.loads(store_of(ranks.group).compare_set(f"fxfuse/{key}", "", json.dumps(value)))


def withdraw(ranks: Ranks, key: str) -> None:
    """Deletes what was posted under `key`, so that the store does not grow with each call."""
    store_of(ranks.group).delete_key(f"fxfuse/{key}")
