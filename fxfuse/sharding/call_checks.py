"""Warns of the calls of a sharded model that would not give one process's results."""

from __future__ import annotations

import enum
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from fxfuse.compat import picklable
from fxfuse.integrations.parts import derives_from, is_custom, is_stock
from fxfuse.private import forward_hooks, frames
from fxfuse.private.distributed import collective_count, has_forward_hooks
from fxfuse.sharding.comparing import digest, first_value, has_values, is_capturing, sample, warn
from fxfuse.sharding.coordination import rng_states
from fxfuse.sharding.plan import joined
from fxfuse.sharding.state import Ranks, ranks_of, shard_of
from fxfuse.sharding.tracing import tensor_arguments

CHECKS = "_fxfuse_checks"
# The fast loop of `generate`, which only some ranks may run, passes these in other shapes than the stock loop.
_ANY_SHAPE = ("attention_mask", "position_ids")
_compared_at: dict[str, int] = {}  # each group's count of collectives when its inputs were last compared


@picklable
@dataclass(eq=False, repr=False)
class CallChecks:
    """The state that a sharded model's hooks check each call against."""

    inner: Mapping[str, Module] = field(default_factory=dict)  # the modules whose input or output is split
    arguments: Mapping[str, Any] | None = None  # the flags among the traced call's arguments
    attributes: Sequence[tuple[str, Module, str, Any]] = ()  # module flags: path, module, name and traced value
    rng: str | None = None  # the random state before the current call


def checks_for(model: Module, inner: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallChecks:
    """Records the flags to check calls against. Library modules are skipped, since the traces cover their paths."""
    attributes = [
        (path, module, name, value)
        for path, module in model.named_modules()
        if is_custom(module)
        for name, value in vars(module).items()
        if isinstance(value, bool | str) and name != "training" and not name.startswith("_")
    ]
    arguments = _flags(model, args, kwargs) if is_custom(model) and (args or kwargs) else None
    return CallChecks({path: model.get_submodule(path) for path in inner}, arguments, attributes)


def check_calls(model: Module, checks: CallChecks) -> None:
    vars(model)[CHECKS] = checks
    model.register_forward_pre_hook(_before_call, with_kwargs=True)
    model.register_forward_hook(_after_call)
    for inner in model.modules():  # users also call a backbone directly
        is_checked = any(hook in (_before_call, _before_inner_call) for hook in forward_hooks([inner]))
        if derives_from(inner, "PreTrainedModel") and not is_checked:
            inner.register_forward_pre_hook(_before_inner_call, with_kwargs=True)


@picklable
def _before_inner_call(model: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if not (torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()):
        compare_inputs(model, args, kwargs)


@picklable
def _before_call(model: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return
    checks = vars(model)[CHECKS]
    _check_flags(model, checks, args, kwargs)
    _check_observers(model, checks, kwargs)
    ranks = compare_inputs(model, args, kwargs) and ranks_of(model)
    checks.rng = digest(*rng_states(ranks)) if ranks else None


@picklable
def _after_call(model: Module, args: Any, output: Any) -> None:
    if torch.compiler.is_dynamo_compiling() or (before := vars(model)[CHECKS].rng) is None:
        return
    ranks, vars(model)[CHECKS].rng = ranks_of(model), None
    if ranks and digest(*rng_states(ranks)) != before != first_value(ranks, "rng", before):
        warn(
            "the ranks of a sharded model drew different random numbers, as for dropout, so its results are wrong; "
            "use one seed for all ranks of the mesh"
        )


def _check_flags(model: Module, checks: CallChecks, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    changed = [
        joined(path, name) for path, owner, name, was in checks.attributes if _flag(vars(owner).get(name)) != was
    ]
    if checks.arguments is not None:
        given = _flags(model, args, kwargs)
        changed += [name for name in {**checks.arguments, **given} if given.get(name) != checks.arguments.get(name)]
    if changed:
        warn(
            f"{changed[0]} is not what it was in the call that fxfuse.shard traced. If that makes a block do something "
            "else with its heads or channels, the result is wrong; shard the model with the value that you use"
        )


def _flags(model: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    try:
        bound = inspect.signature(type(model).forward).bind(model, *args, **kwargs)
    except TypeError:  # the call itself will raise it
        return {}
    bound.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            named |= {f"{name}[{place}]": each for place, each in enumerate(value)}
        else:
            named |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return {name: _flag(each) for name, each in named.items()}


def _flag(value: Any) -> Any:
    """Returns a value that could select a branch unchanged, and `...` for any other, as only its presence matters."""
    return value if isinstance(value, int | str | enum.Enum | None) else ...


def _check_observers(model: Module, checks: CallChecks, kwargs: Mapping[str, Any]) -> None:
    if kwargs.get("output_attentions", getattr(getattr(model, "config", None), "output_attentions", False)):
        warn("output_attentions gives each rank of a sharded model the weights of its own heads only")
    for path, module in checks.inner.items():
        if has_forward_hooks(module) and not all(map(is_stock, forward_hooks([module]))):
            warn(f"{path} is inside a block that fxfuse.shard has split, so its hook sees only this rank's channels")


def compare_inputs(model: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Ranks | None:
    """Warns if the ranks' inputs differ. Returns the model's ranks, or None if they cannot be compared now."""
    ranks = next((shard.ranks for shard in map(shard_of, model.modules()) if shard and shard.splits), None)
    if ranks is None or ranks.size == 1 or not dist.is_initialized() or is_capturing(ranks) or frames.is_transformed():
        return None
    count = collective_count(ranks.group)
    if count and _compared_at.get(ranks.group) == count:  # a module around this one has just compared them
        return ranks
    _compared_at[ranks.group] = count
    own = {
        "/".join(map(str, place)): [f"{list(x.shape)} {x.dtype}", sample(x) if x.is_floating_point() else digest(x)]
        for place, x in tensor_arguments(args, kwargs)
        if has_values(x)
    }
    for name, theirs in first_value(ranks, f"inputs/{type(model).__name__}", own).items():
        if _differ(name, own.get(name, theirs), theirs):
            warn(
                f"the ranks of a sharded model were given different inputs (argument {name}), so its results are "
                "wrong; give all ranks of the mesh the same batch, with no DistributedSampler among them"
            )
    return ranks


def _differ(name: str, ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    (kind, values), (their_kind, their_values) = ours, theirs
    if kind != their_kind:
        return not name.startswith(_ANY_SHAPE)
    # Floats may be the activations of an earlier stage, which each rank has rounded in its own way.
    return values != their_values and (
        isinstance(values, str) or math.dist(values, their_values) > 0.1 * math.hypot(*values)
    )
