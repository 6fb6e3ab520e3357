"""The state of a sharded model. It is stored on the modules, so it survives copying, wrapping and pipeline splits."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fxfuse.compat import picklable
from fxfuse.private.distributed import buffer_table, is_persistent, parameter_table
from fxfuse.reports.remarks import Remark
from fxfuse.sharding.plan import Split, joined, owner_of

_MARK = "_fxfuse_shard"
_shards: weakref.WeakSet[Shard] = weakref.WeakSet()  # of all models in this process


@picklable
@dataclass(frozen=True)
class Ranks:
    """This process's place in a tensor-parallel group. The group is given by its name, which can be pickled."""

    group: str
    rank: int
    size: int
    device_type: str
    device_index: int | None = None  # None stands for the thread's current device

    @property
    def device(self) -> torch.device:
        if self.device_index is None:
            return torch.empty(0, device=self.device_type).device
        return torch.device(self.device_type, self.device_index)

    def on_device_of(self, tensor: Tensor) -> Ranks:
        return replace(self, device_index=tensor.device.index) if tensor.device.type == self.device_type else self


@picklable
@dataclass(eq=False)
class Shard:
    """The sharding state of one `module`: its tensors' `splits`, and the unsharded values of changed `attributes`."""

    ranks: Ranks
    module: Module | None = None  # a pickle of version 0.1.0 lacks this
    splits: dict[str, Split] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)

    def __post_init__(self) -> None:
        _shards.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also patches the other libraries, because a process may get its first sharded model from a pickle."""
        from fxfuse.sharding.patches import patch_libraries

        vars(self).update(state)
        _shards.add(self)
        patch_libraries()


def shard_of(module: Module) -> Shard | None:
    return vars(module).get(_MARK)


def mark(module: Module, ranks: Ranks) -> Shard:
    return shard_of(module) or vars(module).setdefault(_MARK, Shard(replace(ranks, device_index=None), module))


def ranks_of(model: Module) -> Ranks | None:
    """Returns the model's `Ranks`, or None. Its device is the weights', since a new thread's current one may differ."""
    found = {shard.ranks for module in model.modules() if (shard := shard_of(module))}
    if len(found) > 1:
        raise ValueError("parts of the model are sharded over different meshes; handle each part by itself")
    for ranks in found:
        return next((ranks.on_device_of(p) for p in model.parameters() if p.device.type == ranks.device_type), ranks)
    return None


def find_shards(tensors: Sequence[Tensor]) -> dict[int, tuple[Split, Ranks]]:
    """Maps the position of each tensor that is a sharded weight of any model, or its gradient, to its split."""
    if any(shard.module is None for shard in list(_shards)):
        for module in gc.get_objects():
            if issubclass(type(module), Module) and (shard := shard_of(module)):
                shard.module = module
    known: dict[Hashable, tuple[Split, Ranks]] = {}
    for shard in (shard for shard in list(_shards) if shard.ranks.size > 1):
        for name, split in shard.splits.items():
            if (weight := getattr(shard.module, name, None)) is not None:
                held = [weight, weight.grad] if weight.is_leaf and weight.grad is not None else [weight]
                known |= dict.fromkeys(map(identity, held), (split, shard.ranks.on_device_of(weight)))
    return {place: known[key] for place, key in enumerate(map(identity, tensors)) if key in known}


def all_splits() -> Iterator[tuple[Split, Ranks]]:
    """Yields the split of each sharded weight in this process."""
    for shard in list(_shards):
        yield from ((split, shard.ranks) for split in shard.splits.values() if shard.ranks.size > 1)


def identity(tensor: Tensor) -> Hashable:
    """Returns a key for the tensor's memory, which is the same for its `detach()`, `data` and `flatten()`."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    return (tensor.device, tensor.data_ptr(), tensor.numel()) if is_plain else id(tensor)


def split_of(model: Module, name: str) -> Split | None:
    module, own = owner_of(model, name)
    shard = shard_of(module)
    return shard.splits.get(own) if shard else None


def remarks_on(model: Module) -> Iterator[Remark]:
    for path, module in model.named_modules():
        for remark in shard.remarks if (shard := shard_of(module)) else ():
            yield replace(remark, module=joined(path, remark.module).rstrip("."))


def saved_tensors(model: Module) -> dict[str, Tensor]:
    """Returns the tensors that `state_dict` would, but without making a dequantised copy of each freed weight."""
    found: dict[str, Tensor] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        own = parameter_table(module) | {n: t for n, t in buffer_table(module).items() if is_persistent(module, n)}
        found |= {joined(path, name): tensor for name, tensor in own.items() if tensor is not None}
    return found


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Returns the optimiser's parameters, in the order in which its `state_dict` numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
