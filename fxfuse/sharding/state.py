"""What a sharded model remembers. It lies on the modules, so it follows them into copies, wrappers and stages."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn import Module

from fxfuse.remarks import Remark
from fxfuse.sharding.plan import Split, joined

_MARK = "_fxfuse_shard"


@dataclass(frozen=True)
class Ranks:
    """This process among those that share a model. The process group goes by its name, which pickles."""

    group: str
    rank: int
    size: int
    device_type: str

    @property
    def device(self) -> torch.device:
        return torch.empty(0, device=self.device_type).device


@dataclass
class Shard:
    """Of one module: the `splits` of its own tensors, and the `attributes` that it had when it was whole."""

    ranks: Ranks
    splits: dict[str, Split] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)


def shard_of(module: Module) -> Shard | None:
    return vars(module).get(_MARK)


def mark(module: Module, ranks: Ranks) -> Shard:
    return vars(module).setdefault(_MARK, Shard(ranks))


def ranks_of(model: Module) -> Ranks | None:
    found = {shard.ranks for module in model.modules() if (shard := shard_of(module))}
    if len(found) > 1:
        raise ValueError("parts of the model are sharded over different meshes; handle each part by itself")
    return next(iter(found), None)


def split_of(model: Module, name: str) -> Split | None:
    path, _, own = name.rpartition(".")
    shard = shard_of(model.get_submodule(path))
    return shard.splits.get(own) if shard else None


def remarks_on(model: Module) -> Iterator[Remark]:
    for path, module in model.named_modules():
        for remark in shard.remarks if (shard := shard_of(module)) else ():
            yield replace(remark, module=joined(path, remark.module).rstrip("."))
