"""Fills a model from a checkpoint. Everything is checked on all ranks before any weight changes."""

from __future__ import annotations

import copy
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter

from fxfuse.integrations.parts import derives_from
from fxfuse.optimized import optimization_of
from fxfuse.precision.freeing import put_quantised
from fxfuse.precision.quantised import FORMATS, is_freed, note_peaks
from fxfuse.release import weights_to_free
from fxfuse.sharding.files import Files
from fxfuse.sharding.plan import Split, joined
from fxfuse.sharding.rounding import peaks, summed_axis_in
from fxfuse.sharding.state import Ranks, ranks_of, shard_of, split_of
from fxfuse.sharding.together import together
from fxfuse.sharding.tracing import stored
from fxfuse.torch_private.distributed import buffer_table, child_table, group_named, is_persistent, parameter_table
from fxfuse.unloaded import lift_guards

KEYS = "_fxfuse_keys"  # on a loaded model: the checkpoint's key for each name, under which `save` writes it back
_UNSET = -(2**7) + 3  # fits every signed dtype


@dataclass(frozen=True)
class Held:
    """One tensor of a model, under all its `names`."""

    tensor: Tensor
    names: list[str]
    split: Split | None
    is_saved: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape) if self.split is None else self.split.shape


def saved_tensors(model: Module) -> dict[str, Tensor]:
    """What `state_dict` holds. That would make a copy in full precision of each weight that was freed."""
    found: dict[str, Tensor] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        own = parameter_table(module) | {n: t for n, t in buffer_table(module).items() if is_persistent(module, n)}
        found |= {joined(path, name): tensor for name, tensor in own.items() if tensor is not None}
    return found


def tensors_of(model: Module) -> Iterator[Held]:
    saved = saved_tensors(model)
    named, names = {**saved, **dict(stored(model))}, defaultdict(list)
    for name, tensor in named.items():
        if hasattr(tensor, "device_mesh"):
            raise ValueError(f"{name} is a DTensor; torch.distributed.checkpoint loads and saves those")
        names[id(tensor)].append(name)
    for same in names.values():
        yield Held(named[same[0]], same, split_of(model, same[0]), any(name in saved for name in same))


def load(model: Module, path: str | os.PathLike[str]) -> None:
    ranks = ranks_of(model)
    rank, device = (ranks.rank, ranks.device) if ranks else (0, torch.get_default_device())
    device = torch.device("cpu") if device.type == "meta" else device
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        with together(ranks):
            readers, keys = _readers(model, Files(path), rank)
            axes = weights_to_free(model) if any(held.tensor.is_meta for held, _ in readers) else {}
        try:
            # A rank holds one tensor at a time beside the model. Those that a failure cannot take back come last.
            for held, read in sorted(readers, key=lambda reader: not reader[0].tensor.is_meta):
                _fill(model, held, read, device, axes.get(held.names[0]), ranks)
        except BaseException:
            for held, _ in readers:
                _put(model, held, held.tensor)
            raise
    vars(model)[KEYS] = keys
    lift_guards(model)


def _fill(
    model: Module,
    held: Held,
    read: Callable[[], Tensor],
    device: torch.device,
    channels: int | None,
    ranks: Ranks | None,
) -> None:
    """A weight with an axis of output `channels` is quantised as it arrives."""
    old, axis = held.tensor, summed_axis_in(model, held.names[0])
    with together(ranks):
        new = values = read().to(device if old.is_meta else old.device, old.dtype)
        if not old.is_meta:
            new = old if is_freed(old) else old.copy_(values)
        elif isinstance(old, Parameter):
            new = Parameter(values, old.requires_grad)
            vars(new).update(vars(old))
    if ranks is not None and axis is not None:
        whole = (own := peaks(values, axis)).to(ranks.device, copy=True)
        dist.all_reduce(whole, dist.ReduceOp.MAX, group_named(ranks.group))
        note_peaks(values if is_freed(old) else new, own, whole)
    with together(ranks):
        if is_freed(old):
            put_quantised(model, held.names[0], values, old.axis, old.codes.dtype)  # type: ignore[attr-defined]
        elif channels is not None and (optimization := optimization_of(model)):
            put_quantised(model, held.names[0], new, channels, FORMATS[str(optimization.options.precision)])
        else:
            _put(model, held, new)


def _put(model: Module, held: Held, tensor: Tensor) -> None:
    for name in held.names:
        owner, _, own = name.rpartition(".")
        setattr(model.get_submodule(owner), own, tensor)


def _readers(model: Module, files: Files, rank: int) -> tuple[list[tuple[Held, Callable[[], Tensor]]], dict[str, str]]:
    """How to get this rank's part of each tensor, and the keys of those that are read as they lie."""
    keys, converted = _sources(model, files)
    readers: list[tuple[Held, Callable[[], Tensor]]] = []
    missing, misshapen, used = [], [], {}
    for held in tensors_of(model):
        name = next((name for name in held.names if name in keys or name in converted), None) if held.is_saved else None
        if name is None:
            if held.is_saved and isinstance(held.tensor, Parameter):
                missing.append(held.names[0])
            elif held.tensor.is_meta and (whole := _computed(model, held)) is not None:
                readers.append((held, functools.partial(_part, whole.clone, held.split, rank)))
            elif held.tensor.is_meta and not held.is_saved:
                raise ValueError(
                    f"{held.names[0]} is on the meta device, and checkpoints do not hold it; "
                    "give it its values before loading, or make it a persistent buffer"
                )
            elif held.tensor.is_meta or (held.is_saved and not derives_from(model, "PreTrainedModel")):
                missing.append(held.names[0])
            continue
        if name in keys:
            shape, used[name] = files.shapes[keys[name]], keys[name]
            readers.append((held, functools.partial(files.read, keys[name], held.split, rank)))
        else:
            shape, make = converted[name]
            readers.append((held, functools.partial(_part, make, held.split, rank)))
        if shape != held.shape:
            misshapen.append(f"{name} as {list(shape)} where the model needs {list(held.shape)}")
    problems = [f"{verb} {_some(found)}" for verb, found in (("lacks", missing), ("has", misshapen)) if found]
    if problems:
        raise ValueError(f"the checkpoint {files.path} {'; it '.join(problems)}")
    return readers, {} if converted else used


def _sources(model: Module, files: Files) -> tuple[dict[str, str], dict[str, tuple[Any, Callable[[], Tensor]]]]:
    if not derives_from(model, "PreTrainedModel"):
        return {key: key for key in files.shapes}, {}
    from fxfuse.integrations.weights import renamed

    keys, conversions = renamed(model, files.shapes, saved_tensors(model))
    converted = {
        name: (tuple(shell.shape), functools.partial(lambda convert, name: convert(files.read)[name], convert, name))
        for convert in conversions
        for name, shell in convert(lambda key: torch.empty(files.shapes[key], device="meta")).items()
    }
    return keys, converted  # type: ignore[return-value]


def _part(make: Callable[[], Tensor], split: Split | None, rank: int) -> Tensor:
    return make().contiguous() if split is None else split.take(make(), rank)


def _computed(model: Module, held: Held) -> Tensor | None:
    """A whole buffer as transformers computes it, which it does on a copy of the module that has no weights."""
    path, _, name = held.names[0].rpartition(".")
    around = [model.get_submodule(".".join(path.split(".")[:depth])) for depth in range(path.count(".") + 2)]
    if not (owners := [module for module in around if derives_from(module, "PreTrainedModel")]):
        return None
    from fxfuse.integrations.weights import fill_buffers

    shell = _hollow(module := model.get_submodule(path))
    vars(shell).update(shard.attributes if (shard := shard_of(module)) else {})
    for own, buffer in buffer_table(module).items():
        if buffer is not None:
            split = split_of(model, joined(path, own))
            buffer_table(shell)[own] = torch.full(split.shape if split else buffer.shape, _UNSET).to(buffer.dtype)
    unset = getattr(shell, name).clone()
    fill_buffers(owners[-1], shell)
    filled = getattr(shell, name)
    return None if filled.is_meta or (filled.numel() and _is_untouched(filled, unset)) else filled


def _is_untouched(filled: Tensor, unset: Tensor) -> bool:
    return not unset.is_meta and torch.equal(filled, unset)


def _hollow(module: Module) -> Module:
    shell = object.__new__(type(module))
    vars(shell).update(
        {name: copy.copy(each) if isinstance(each, dict | set) else each for name, each in vars(module).items()}
    )
    for table in (parameter_table(shell), buffer_table(shell)):
        for name, tensor in table.items():
            table[name] = None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    child_table(shell).update({name: _hollow(child) for name, child in module.named_children()})
    return shell


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
