"""Warns of the uses of a sharded model that would not give one process's results.

No check here runs a collective, because Dynamo leaves the checks out of a graph, and so one rank may skip a check that
another makes. The ranks compare values through the process group's store instead.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import math
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, optim
from torch.nn import Module

from fxfuse.compat import picklable
from fxfuse.integrations.parts import derives_from, is_custom, is_stock
from fxfuse.private import forward_hooks, frames, tree_leaves
from fxfuse.private.distributed import collective_count, group_named, has_forward_hooks
from fxfuse.sharding.coordination import exchange_first, rng_states, withdraw
from fxfuse.sharding.plan import Split, joined
from fxfuse.sharding.state import Ranks, all_splits, find_shards, parameters_of, ranks_of, shard_of
from fxfuse.sharding.tracing import tensor_arguments

CHECKS = "_fxfuse_checks"
_ELEMENTWISE = (
    *(optim.SGD, optim.ASGD, optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam),  # AdamW is an Adam
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop),
)
# The fast loop of `generate`, which only some ranks may run, passes these in other shapes than the stock loop.
_ANY_SHAPE = ("attention_mask", "position_ids")
_KEPT_POSTS = 64
_posts: dict[str, deque[str]] = defaultdict(deque)  # the latest keys in each group's store
_compared_at: dict[str, int] = {}  # each group's count of collectives when its inputs were last compared
_steps: weakref.WeakKeyDictionary[optim.Optimizer, int] = weakref.WeakKeyDictionary()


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
    for inner in model.modules():  # users call a backbone directly, and PEFT skips the hooks of the model around it
        if inner is not model and derives_from(inner, "PreTrainedModel"):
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
    checks.rng = _digest(*rng_states(ranks)) if ranks else None


@picklable
def _after_call(model: Module, args: Any, output: Any) -> None:
    if torch.compiler.is_dynamo_compiling() or (before := vars(model)[CHECKS].rng) is None:
        return
    ranks, vars(model)[CHECKS].rng = ranks_of(model), None
    if ranks and _digest(*rng_states(ranks)) != before != _first_value(ranks, "rng", before):
        _warn(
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
        _warn(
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
        _warn("output_attentions gives each rank of a sharded model the weights of its own heads only")
    for path, module in checks.inner.items():
        if has_forward_hooks(module) and not all(map(is_stock, forward_hooks([module]))):
            _warn(f"{path} is inside a block that fxfuse.shard has split, so its hook sees only this rank's channels")


def compare_inputs(model: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Ranks | None:
    """Warns if the ranks' inputs differ. Returns the model's ranks, or None if they cannot be compared now."""
    ranks = next((shard.ranks for shard in map(shard_of, model.modules()) if shard and shard.splits), None)
    if ranks is None or ranks.size == 1 or not dist.is_initialized() or _is_capturing(ranks) or frames.is_transformed():
        return None
    count = collective_count(ranks.group)
    if count and _compared_at.get(ranks.group) == count:  # a module around this one has just compared them
        return ranks
    _compared_at[ranks.group] = count
    own = {
        "/".join(map(str, place)): [f"{list(x.shape)} {x.dtype}", _sample(x) if x.is_floating_point() else _digest(x)]
        for place, x in tensor_arguments(args, kwargs)
        if _has_values(x)
    }
    for name, theirs in _first_value(ranks, f"inputs/{type(model).__name__}", own).items():
        if _differ(name, own.get(name, theirs), theirs):
            _warn(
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


def check_step(optimizer: optim.Optimizer, *_: Any) -> None:
    """An optimiser pre-hook that warns of steps that would differ from those of the unsharded model."""
    if torch.compiler.is_dynamo_compiling():
        return
    _steps[optimizer] = step = _steps.get(optimizer, 0) + 1
    if not _is_due(step) or not (parts := find_shards(parameters := parameters_of(optimizer))):
        return
    if not isinstance(optimizer, _ELEMENTWISE):
        _warn(
            f"{type(optimizer).__name__} sees only this rank's part of each weight that fxfuse.shard has split. Unless "
            "it updates each element by itself, as Adam does, its steps are not those of one process"
        )
    place, (split, ranks) = next(iter(parts.items()))
    if _is_capturing(ranks):
        return
    for state in optimizer.state.get(parameters[place], {}).values() if step == 1 else ():
        check_is_own_part(state, split, ranks, f"the state of {type(optimizer).__name__}")
    whole: list[Any] = [p.grad for place, p in enumerate(parameters) if place not in parts and _has_values(p.grad)]
    if _norms_differ(whole, ranks, "gradients"):
        _warn(
            "the weights that all ranks of a sharded model hold have different gradients on each, so they drift apart. "
            "Give all ranks the same batch, and clip with torch.nn.utils.clip_grad_norm_ or get_total_norm"
        )


def check_copies(tensors: Sequence[Tensor]) -> None:
    """Warns if `tensors`, whose total norm is being taken, seem to hold copies of shards."""
    sizes = {tensor.numel() for tensor in tensors}
    for ranks in {ranks for split, ranks in all_splits() if math.prod(split.local_shape) in sizes}:
        if not _is_capturing(ranks) and _norms_differ(list(filter(_has_values, tensors)), ranks, "norm"):
            _warn(
                "the total norm differs between the ranks of a sharded model, since copies of its gradients hold one "
                "rank's parts; pass the model's own parameters or their .grad"
            )


def _norms_differ(tensors: Sequence[Tensor], ranks: Ranks, topic: str) -> bool:
    norm = math.hypot(*(torch.linalg.vector_norm(tensor.float()).item() for tensor in tensors))
    return abs(norm - _first_value(ranks, topic, norm)) > 2e-3 * norm  # more than half precision's rounding explains


def checking_planner(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `set_up_planner` of `torch.distributed.checkpoint`, which takes every plain tensor for a replica."""

    @functools.wraps(stock)  # torch reads the signature
    def set_up_planner(planner: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if find_shards([leaf for leaf in tree_leaves(state_dict) if isinstance(leaf, Tensor)]):
            _warn(
                "torch.distributed.checkpoint keeps only one rank's parts of a model that fxfuse.shard has split, "
                "unless each rank uses its own keys or folder; use fxfuse.save and fxfuse.load"
            )
        return stock(planner, state_dict, *args, **kwargs)

    return set_up_planner


def check_is_own_part(part: Any, split: Split, ranks: Ranks, name: str) -> None:
    """Warns if ranks that hold different rows were given the same values, as from a file that one rank saved."""
    if not (dist.is_initialized() and _has_values(part) and part.shape == split.local_shape):
        return
    if len(set(sample := _sample(part))) < 8:  # constant shards, such as a new adapter's, may rightly be equal
        return
    rows = [list(run) for run in split.runs[ranks.rank]]
    if exchange_first(ranks, f"part/{_digest(torch.tensor(sample, device='cpu'))}", rows) != rows:
        _warn(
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


def _first_value(ranks: Ranks, topic: str, value: Any) -> Any:
    """Returns the first value that any rank posted on `topic` at this point of the run."""
    # The count of collectives pairs the posts up, even if a rank has skipped some.
    posts, point = _posts[ranks.group], f"{topic}/{collective_count(ranks.group)}/"
    earlier = max((int(key.removeprefix(point)) for key in posts if key.startswith(point)), default=0)
    posts.append(f"{point}{earlier + 1}")
    if len(posts) > _KEPT_POSTS:
        withdraw(ranks, posts.popleft())
    return exchange_first(ranks, posts[-1], value)


def _is_capturing(ranks: Ranks) -> bool:
    return ranks.device_type == "cuda" and torch.cuda.is_current_stream_capturing()


def _has_values(x: Any) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not (x.is_meta or x.is_nested)


def _sample(x: Tensor) -> list[float]:
    return x.detach().flatten()[:: x.numel() // 61 + 1].float().tolist()


def _digest(*tensors: Tensor) -> str:
    return hashlib.sha256(b"".join(each.numpy(force=True).tobytes() for each in tensors)).hexdigest()


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
