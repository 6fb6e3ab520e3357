"""Warns when an optimiser, a norm or a checkpoint takes one rank's shards for the whole model."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, optim
from torch.nn import Module

from fxfuse.private import tree_leaves
from fxfuse.private.distributed import group_named
from fxfuse.sharding.comparing import digest, first_value, has_values, is_capturing, sample, warn
from fxfuse.sharding.coordination import exchange_first
from fxfuse.sharding.plan import Split
from fxfuse.sharding.state import Ranks, all_splits, find_shards, parameters_of, ranks_of

_ELEMENTWISE = (
    *(optim.SGD, optim.ASGD, optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam),  # AdamW is an Adam
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop),
)
_steps: weakref.WeakKeyDictionary[optim.Optimizer, int] = weakref.WeakKeyDictionary()


def check_step(optimizer: optim.Optimizer, *_: Any) -> None:
    """An optimiser pre-hook that warns of steps that would differ from those of the unsharded model."""
    if torch.compiler.is_dynamo_compiling():
        return
    _steps[optimizer] = step = _steps.get(optimizer, 0) + 1
    if not _is_due(step) or not (parts := find_shards(parameters := parameters_of(optimizer))):
        return
    if not isinstance(optimizer, _ELEMENTWISE):
        warn(
            f"{type(optimizer).__name__} sees only this rank's part of each weight that fxfuse.shard has split. Unless "
            "it updates each element by itself, as Adam does, its steps are not those of one process"
        )
    place, (split, ranks) = next(iter(parts.items()))
    if is_capturing(ranks):
        return
    for state in optimizer.state.get(parameters[place], {}).values() if step == 1 else ():
        check_is_own_part(state, split, ranks, f"the state of {type(optimizer).__name__}")
    whole: list[Any] = [p.grad for place, p in enumerate(parameters) if place not in parts and has_values(p.grad)]
    if _norms_differ(whole, ranks, "gradients"):
        warn(
            "the weights that all ranks of a sharded model hold have different gradients on each, so they drift apart. "
            "Give all ranks the same batch, and clip with torch.nn.utils.clip_grad_norm_ or get_total_norm"
        )


def check_copies(tensors: Sequence[Tensor]) -> None:
    """Warns if `tensors`, whose total norm is being taken, seem to hold copies of shards."""
    sizes = {tensor.numel() for tensor in tensors}
    for ranks in {ranks for split, ranks in all_splits() if math.prod(split.local_shape) in sizes}:
        if not is_capturing(ranks) and _norms_differ(list(filter(has_values, tensors)), ranks, "norm"):
            warn(
                "the total norm differs between the ranks of a sharded model, since copies of its gradients hold one "
                "rank's parts; pass the model's own parameters or their .grad"
            )


def _norms_differ(tensors: Sequence[Tensor], ranks: Ranks, topic: str) -> bool:
    norm = math.hypot(*(torch.linalg.vector_norm(tensor.float()).item() for tensor in tensors))
    return abs(norm - first_value(ranks, topic, norm)) > 2e-3 * norm  # more than half precision's rounding explains


def checking_planner(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `set_up_planner` of `torch.distributed.checkpoint`, which takes every plain tensor for a replica."""

    @functools.wraps(stock)  # torch reads the signature
    def set_up_planner(planner: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if find_shards([leaf for leaf in tree_leaves(state_dict) if isinstance(leaf, Tensor)]):
            warn(
                "torch.distributed.checkpoint keeps only one rank's parts of a model that fxfuse.shard has split, "
                "unless each rank uses its own keys or folder; use fxfuse.save and fxfuse.load"
            )
        return stock(planner, state_dict, *args, **kwargs)

    return set_up_planner


def check_is_own_part(part: Any, split: Split, ranks: Ranks, name: str) -> None:
    """Warns if ranks that hold different rows were given the same values, as from a file that one rank saved."""
    if not (dist.is_initialized() and has_values(part) and part.shape == split.local_shape):
        return
    if len(set(values := sample(part))) < 8:  # constant shards, such as a new adapter's, may rightly be equal
        return
    rows = [list(run) for run in split.runs[ranks.rank]]
    if exchange_first(ranks, f"part/{digest(torch.tensor(values, device='cpu'))}", rows) != rows:
        warn(
            f"two ranks of a sharded model loaded the same values for their different parts of {name}. A state_dict "
            "holds one rank's parts: save one for each rank, or save the whole model with fxfuse.save"
        )


def refuse_data_parallel(parent: Module, name: str, child: Module | None) -> None:
    """A module registration hook that refuses DDP across a mesh, since it would overwrite all shards with rank 0's."""
    if isinstance(parent, torch.nn.parallel.DistributedDataParallel) and child and (ranks := ranks_of(child)):
        replicas, mesh = (dist.get_process_group_ranks(g) for g in (parent.process_group, group_named(ranks.group)))
        if len(set(replicas) & set(mesh)) > 1:
            raise ValueError(
                "DistributedDataParallel cannot span ranks among which fxfuse.shard has split the model, since they "
                "hold different weights; train it without DDP or accelerate's prepare, or pass a group across meshes"
            )


def _is_due(count: int) -> bool:
    """Returns whether `count` is a power of two. Checks of steps are this rare because each reads many gradients."""
    return count.bit_count() == 1
