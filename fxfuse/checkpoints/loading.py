"""Fills a model from a checkpoint. Everything is checked on all ranks before any weight changes."""

from __future__ import annotations

import copy
import functools
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter

from fxfuse.checkpoints.checks import (
    DEQUANTISE,
    are_equal,
    check_casts,
    check_scales_are_tensors,
    check_unused,
    some,
    warn_unused,
)
from fxfuse.checkpoints.files import Files
from fxfuse.checkpoints.sources import Source, part, sources_of
from fxfuse.frontend.optimized import optimization_of
from fxfuse.integrations.freeing import weights_to_free
from fxfuse.integrations.parts import derives_from
from fxfuse.private import child_table
from fxfuse.private.distributed import buffer_table, group_named, parameter_table
from fxfuse.sharding.coordination import all_or_none
from fxfuse.sharding.plan import Split, joined, owner_of
from fxfuse.sharding.rounding import peaks, summed_axis_in
from fxfuse.sharding.state import Ranks, ranks_of, saved_tensors, shard_of, split_of
from fxfuse.sharding.tracing import stored
from fxfuse.weights.freeing import put_quantised
from fxfuse.weights.meta_device import remove_guards
from fxfuse.weights.quantised import FORMATS, is_freed, note_peaks

KEYS = "_fxfuse_keys"  # an attribute of a loaded model: the checkpoint's key for each name, which `save` reuses
_UNSET = -(2**7) + 3  # marks a buffer as not yet computed, and fits every signed dtype


@dataclass(frozen=True)
class ModelTensor:
    """One tensor of a model, with all the `names` under which it is tied."""

    tensor: Tensor
    names: list[str]
    split: Split | None
    is_saved: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape) if self.split is None else self.split.shape


@dataclass(frozen=True)
class _Reader:
    """Reads this rank's shard of one tensor. If it `is_untied`, the result becomes a new tensor of its own."""

    entry: ModelTensor
    read: Callable[[], Tensor]
    dtype: torch.dtype
    is_untied: bool = False

    @property
    def is_new(self) -> bool:
        return self.is_untied or self.entry.tensor.is_meta


def tensors_of(model: Module) -> Iterator[ModelTensor]:
    saved = saved_tensors(model)
    named, names = {**saved, **dict(stored(model))}, defaultdict(list)
    for name, tensor in named.items():
        if hasattr(tensor, "device_mesh"):
            raise ValueError(f"{name} is a DTensor; torch.distributed.checkpoint loads and saves those")
        names[id(tensor)].append(name)
    for same in names.values():
        yield ModelTensor(named[same[0]], same, split_of(model, same[0]), any(name in saved for name in same))


def load(model: Module, path: str | os.PathLike[str]) -> None:
    ranks = ranks_of(model)
    rank, device = (ranks.rank, ranks.device) if ranks else (0, torch.get_default_device())
    device = torch.device("cpu") if device.type == "meta" else device
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        with all_or_none(ranks):
            check_scales_are_tensors(model, "open the checkpoint with from_pretrained, or call load_state_dict")
            is_pretrained = derives_from(model, "PreTrainedModel")
            files, generation = Files(path, has_config=is_pretrained), None
            if is_pretrained:
                from fxfuse.integrations import weights

                if method := weights.quantisation(model, files.config):
                    raise ValueError(f"the quantization_config of {files.path} names {method}; {DEQUANTISE}")
                if files.config("adapter_config.json") is not None:
                    warnings.warn(f"the adapter in {files.path} is not loaded; PEFT loads it", stacklevel=3)
                generation = weights.generation_config(model, files.config)
            readers, keys = _readers(model, files, rank)
            axes = weights_to_free(model) if any(reader.entry.tensor.is_meta for reader in readers) else {}
        try:
            # Tensors are read one at a time. In-place writes come last, because a failure cannot undo them.
            for reader in sorted(readers, key=lambda reader: not reader.is_new):
                _fill(model, reader, device, axes.get(reader.entry.names[0]), ranks)
        except BaseException:
            for reader in readers:
                _put(model, reader.entry, reader.entry.tensor)
            raise
    if generation is not None:
        vars(model)["generation_config"] = generation
    for name in (name for reader in readers if is_pretrained and reader.is_untied for name in reader.entry.names):
        weights.tied_copies(model).pop(name, None)
    vars(model)[KEYS] = keys
    remove_guards(model)


def _fill(model: Module, reader: _Reader, device: torch.device, channels: int | None, ranks: Ranks | None) -> None:
    """Reads one tensor into the model. If `channels` gives its output axis, it is quantised as it arrives."""
    entry = reader.entry
    old, axis = entry.tensor, summed_axis_in(model, entry.names[0])
    with all_or_none(ranks):
        new = values = _cast(reader, device if old.is_meta else old.device)
        if not reader.is_new:
            new = old if is_freed(old) else _overwritten(old, values)
        elif isinstance(old, Parameter):
            new = Parameter(values, old.requires_grad)
            vars(new).update(vars(old))
    if ranks is not None and axis is not None:
        whole = (own := peaks(values, axis)).to(ranks.device, copy=True)
        dist.all_reduce(whole, dist.ReduceOp.MAX, group_named(ranks.group))
        note_peaks(values if is_freed(old) else new, own, whole)
    with all_or_none(ranks):
        if is_freed(old):
            put_quantised(model, entry.names[0], values, old.axis, old.codes.dtype)  # type: ignore[attr-defined]
        elif channels is not None and (optimization := optimization_of(model)):
            put_quantised(model, entry.names[0], new, channels, FORMATS[str(optimization.options.precision)])
        else:
            _put(model, entry, new)


def _cast(reader: _Reader, device: torch.device) -> Tensor:
    values = (read := reader.read()).to(device, reader.dtype)
    is_narrowed = values.dtype == torch.float16 != read.dtype and isinstance(reader.entry.tensor, Parameter)
    if is_narrowed and values.isinf().any() and read.float().isfinite().all():
        warnings.warn(f"{reader.entry.names[0]} overflows float16; use bfloat16 or float32", stacklevel=1)
    return values


def _overwritten(tensor: Tensor, values: Tensor) -> Tensor:
    """Writes `values` into `tensor`, which stays the same object even with a new dtype: an optimiser may hold it."""
    if tensor.dtype == values.dtype:
        return tensor.copy_(values)
    gradient, tensor.grad, tensor.data = tensor.grad, None, values
    tensor.grad = None if gradient is None else gradient.to(values.dtype)
    return tensor


def _put(model: Module, entry: ModelTensor, tensor: Tensor) -> None:
    for name in entry.names:
        setattr(*owner_of(model, name), tensor)


def _readers(model: Module, files: Files, rank: int) -> tuple[list[_Reader], dict[str, str]]:
    """Checks the checkpoint, and returns its readers and each name's key. The keys are empty if any is converted."""
    saved = saved_tensors(model)
    sources = sources_of(model, files, saved)
    targets = {key: saved[name] for name, source in sources.items() for key in source.keys}
    unused = sorted(files.shapes.keys() - targets.keys())
    if is_pretrained := derives_from(model, "PreTrainedModel"):
        from fxfuse.integrations import weights

        unused = sorted(weights.unexpected(model, unused))
    check_unused(files, targets, unused)
    check_casts(files, targets, unused)
    copies = {name: place for place, name in enumerate(weights.tied_copies(model) if is_pretrained else ())}
    readers: list[_Reader] = []
    missing, misshapen, used = [], [], {}
    for entry in (tensors := list(tensors_of(model))):
        # The original of a tied weight comes before its copies.
        found = sorted((name for name in entry.names if name in sources), key=lambda name: copies.get(name, -1))
        dtype = entry.tensor.dtype
        if odd := [name for name in found if sources[name].shape != entry.shape]:
            misshapen.append(f"{odd[0]} as {list(sources[odd[0]].shape)} where the model needs {list(entry.shape)}")
        elif found:
            dtype = weights.loaded_dtype(model, found[0], dtype) if is_pretrained else dtype
            for name, names in _ties(model, entry, {name: sources[name] for name in found}, dtype).items():
                read, used[name] = functools.partial(sources[name].read, entry.split, rank), sources[name].keys[0]
                readers.append(_Reader(replace(entry, names=names), read, dtype, is_untied=name != found[0]))
        elif entry.is_saved and isinstance(entry.tensor, Parameter):
            missing.append(entry.names[0])
        elif entry.tensor.is_meta and (whole := _computed(model, entry)) is not None:
            readers.append(_Reader(entry, functools.partial(part, whole.clone, entry.split, rank), dtype))
        elif entry.tensor.is_meta and not entry.is_saved:
            raise ValueError(
                f"{entry.names[0]} is on the meta device, and checkpoints do not hold it; "
                "give it its values before loading, or make it a persistent buffer"
            )
        elif entry.tensor.is_meta or (entry.is_saved and not is_pretrained):
            missing.append(entry.names[0])
    problems = [f"{verb} {some(found)}" for verb, found in (("lacks", missing), ("has", misshapen)) if found]
    if problems:
        spare = [f"{key} ({files.dtypes[key]})" for key in unused]
        problems += [f"has {some(spare)}, for which the model has no place"] if spare else []
        raise ValueError(f"the checkpoint {files.path} {'; it '.join(problems)}")
    warn_unused(files, unused)
    buffers = [entry.names[0] for entry in tensors if entry.is_saved and sources.keys().isdisjoint(entry.names)]
    if is_pretrained and (buffers := sorted(weights.missing(model, buffers))):
        warnings.warn(
            f"the checkpoint {files.path} lacks the buffers {some(buffers)}, so they are not loaded", stacklevel=1
        )
    return readers, {} if any(source.convert for source in sources.values()) else used


def _ties(model: Module, entry: ModelTensor, sources: Mapping[str, Source], dtype: torch.dtype) -> dict[str, list[str]]:
    """Maps each name to read to the tied names that get its values.

    A name whose values differ from the first's is untied. Whole tensors are compared, so that all ranks decide alike.
    """

    def slot(name: str) -> tuple[int, str]:
        module, attribute = owner_of(model, name)
        return id(module), attribute

    first, *others = sources
    untied: dict[str, list[str]] = {}
    holders = {slot(first): first}  # a module that the model holds twice has one slot under two names
    for name in others:
        holder = holders.get(slot(name), first)
        if not are_equal(sources[holder].read().to(dtype), sources[name].read().to(dtype)):
            found = f"the checkpoint {sources[name].files.path} has different values for {holder} and {name}"
            if slot(name) in holders:
                raise ValueError(f"{found}, which belong to one module in the model")
            warnings.warn(f"{found}, so they are no longer tied", stacklevel=1)
            untied[name] = [each for each in entry.names if slot(each) == slot(name)]
        holders.setdefault(slot(name), name)
    return {first: [name for name in entry.names if not any(name in names for names in untied.values())]} | untied


def _computed(model: Module, entry: ModelTensor) -> Tensor | None:
    """Returns an unsharded buffer as transformers initialises it on a weightless copy of its module, or None."""
    path, _, name = entry.names[0].rpartition(".")
    around = [model.get_submodule(".".join(path.split(".")[:depth])) for depth in range(path.count(".") + 2)]
    if not (owners := [module for module in around if derives_from(module, "PreTrainedModel")]):
        return None
    from fxfuse.integrations.weights import fill_buffers

    shell = _weightless_copy(module := model.get_submodule(path))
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


def _weightless_copy(module: Module) -> Module:
    shell = object.__new__(type(module))
    vars(shell).update(
        {name: copy.copy(each) if isinstance(each, dict | set) else each for name, each in vars(module).items()}
    )
    for table in (parameter_table(shell), buffer_table(shell)):
        for name, tensor in table.items():
            table[name] = None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    child_table(shell).update({name: _weightless_copy(child) for name, child in module.named_children()})
    return shell
