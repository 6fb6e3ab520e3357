"""Plans the sharding of a model and applies it, on all ranks or on none."""

from __future__ import annotations

import hashlib
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fxfuse.integrations.parts import is_custom
from fxfuse.integrations.quantised_tensors import quantised_parameters
from fxfuse.reports.report import Report
from fxfuse.sharding.adapters import adopt_earlier
from fxfuse.sharding.call_checks import check_calls, checks_for
from fxfuse.sharding.coordination import all_or_none, gather_objects, sync_rng
from fxfuse.sharding.head import split_heads
from fxfuse.sharding.install import install, keep_split
from fxfuse.sharding.patches import patch_libraries
from fxfuse.sharding.plan import joined, owner_of
from fxfuse.sharding.planner import make_plan
from fxfuse.sharding.rounding import part_of, peaks, summed_axis
from fxfuse.sharding.state import Ranks, mark, shard_of
from fxfuse.sharding.tracing import stored
from fxfuse.weights.meta_device import guard_until_loaded
from fxfuse.weights.quantised import is_freed, note_peaks

log = logging.getLogger("fxfuse")
_BRANCHES = (
    "the model branches on the values of tensors, and fxfuse.shard saw only the branches that these inputs take. "
    "If another branch does something else with a block's heads or channels, its result is wrong"
)


def shard(model: Module, mesh: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    ranks = _ranks_in(mesh)
    with all_or_none(ranks), torch.inference_mode(False):
        _check_is_whole(model)
        patch_libraries()
        plan = make_plan(model, ranks.size, args, kwargs)
        checks = checks_for(model, plan.inner, args, kwargs)
        if plan.projections and plan.branches_on_values and any(map(is_custom, model.modules())):
            warnings.warn(_BRANCHES, stacklevel=3)
        tensors = dict(stored(model))
        parts = {name: part_of(tensors[name], split, ranks.rank) for name, split in plan.splits.items()}
        noted = {}
        for path, projection in plan.projections.items():
            whole = tensors[name := joined(path, projection.form.weight)]
            if (axis := summed_axis(projection, projection.form.weight)) is not None and _has_plain_values(whole):
                noted[name] = peaks(parts[name], axis), peaks(whole, axis)
        digests = {"its plan": _digest((plan.splits, plan.projections, plan.surroundings, plan.attributes))}
        digests |= {name: _sample(parameter) for name, parameter in model.named_parameters()}
    theirs = gather_objects(digests, ranks)
    for name in [*theirs[0]][::-1]:
        if odd := [rank for rank, each in enumerate(theirs) if each.get(name) != theirs[0][name]]:
            raise ValueError(f"the model differs between ranks 0 and {odd[0]} in {name}; build or load it alike on all")
    sync_rng(ranks)

    splits = {id(tensors[name]): split for name, split in plan.splits.items()}
    for name, tensor in tensors.items():
        if split := splits.get(id(tensor)):
            keep_split(*owner_of(model, name), split, ranks)
    for name, part in parts.items():
        tensor = tensors[name]
        if is_freed(tensor):
            module, attribute = owner_of(model, name)
            module.register_parameter(attribute, torch.nn.Parameter(part, requires_grad=False))
            continue
        if name in noted:
            note_peaks(tensor, *noted[name])
        gradient, tensor.grad, tensor.data = tensor.grad, None, part
        tensor.grad = None if gradient is None else plan.splits[name].take(gradient, ranks.rank)
    install(model, plan, ranks)
    adopt_earlier(model)
    if plan.projections:
        check_calls(model, checks)
        split_heads(model, ranks)
    mark(model, ranks).remarks = plan.remarks
    guard_until_loaded(model)
    if plan.remarks and ranks.rank == 0:
        log.warning("%s", Report(plan.remarks))


def _ranks_in(mesh: Any) -> Ranks:
    if not isinstance(mesh, torch.distributed.device_mesh.DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, as from init_device_mesh, not {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"mesh has {mesh.ndim} dimensions; pass the one for tensor parallelism, such as mesh['tp']")
    if mesh.get_coordinate() is None:
        raise ValueError("this rank is not in the mesh")
    group = mesh.get_group()
    return Ranks(group.group_name, group.rank(), group.size(), mesh.device_type)


def _check_is_whole(model: Module) -> None:
    for path, module in model.named_modules():
        if shard_of(module) is not None:
            raise ValueError(f"{path or 'the model'} is already sharded")
        if isinstance(module, torch.nn.parallel.DistributedDataParallel) or hasattr(module, "_hf_hook"):
            raise ValueError(f"{path or 'the model'} is already spread by DDP or a device_map; shard the plain model")
    for name, library in quantised_parameters(model):
        raise ValueError(f"{name} is quantised by {library}; shard the model while its weights are plain")
    for name, parameter in model.named_parameters():
        if type(parameter) is not torch.nn.Parameter and not is_freed(parameter):
            raise ValueError(f"{name} is a {type(parameter).__name__}; shard the model while its weights are plain")


def _has_plain_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or is_freed(tensor))


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _sample(parameter: Tensor) -> str:
    """Hashes a few values of `parameter`, enough to notice weights that each rank initialised differently."""
    flat = getattr(parameter, "scales", parameter).detach().flatten()
    values = [] if flat.is_meta else flat[:: len(flat) // 16 + 1].tolist()
    return _digest((parameter.shape, parameter.dtype, values))
