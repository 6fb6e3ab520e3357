"""Gathers a sharded model's `state_dict`, for the `save_pretrained` of other libraries."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from fxfuse.integrations.parts import derives_from
from fxfuse.sharding.coordination import all_arrive, all_or_none, gather_whole
from fxfuse.sharding.plan import Split
from fxfuse.sharding.state import Ranks, find_shards, identity, saved_tensors, split_of
from fxfuse.weights.meta_device import check_loaded

RENDEZVOUS_SECONDS = 20.0


def save_pretrained(stock: Callable[..., Any], model: Module, ranks: Ranks, *args: Any, **kwargs: Any) -> Any:
    """Wraps a library's `save_pretrained`, which reads the model's `state_dict` unless it is given one."""
    if kwargs.get("path_initial_model_for_weight_conversion"):  # it would load an adapter on the first rank alone
        raise ValueError("PEFT cannot convert the adapter of a sharded model; save it, and convert it in one process")
    given = next((each for each in (*args, kwargs.get("state_dict")) if isinstance(each, Mapping)), None)

    def write(whole: Mapping[str, Any]) -> Any:
        def replaced(argument: Any) -> Any:
            return whole if given is not None and argument is given else argument

        return stock(model, *map(replaced, args), **{name: replaced(each) for name, each in kwargs.items()})

    return with_whole_state(model, model.state_dict() if given is None else given, ranks, write)


def with_whole_state(model: Module, state: Mapping[str, Any], ranks: Ranks, write: Callable[..., Any]) -> Any:
    """Gathers the parts in `state`, and calls `write` with the result on the first rank.

    During that call `model.state_dict()` gives the result too. A `state` that holds no part needs no other rank.
    """
    if not (parts := shards_in(model, state)):
        return write(state)
    check_loaded(model)
    if not all_arrive(ranks, RENDEZVOUS_SECONDS):
        raise RuntimeError(
            f"fxfuse.shard has split this model among {ranks.size} ranks, so saving it needs all of them, but not all "
            f"came within {RENDEZVOUS_SECONDS:g} s. Call save_pretrained, Trainer.save_model or fxfuse.save on every "
            "rank, after a barrier if some may be late; only the first rank writes"
        )
    whole = gather_shards(state, parts, ranks)
    with all_or_none(ranks):
        if ranks.rank != 0:
            return None
        vars(model)["state_dict"] = lambda **_: dict(whole)
        try:
            return write(whole)
        finally:
            del vars(model)["state_dict"]


def shards_in(model: Any, state: Mapping[str, Any]) -> dict[str, Split]:
    """Returns the split of each shard in `state`. It matches by name, or by memory if a wrapper renamed the tensor."""
    tensors = {name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}
    splits = {list(tensors)[place]: split for place, (split, _) in find_shards(list(tensors.values())).items()}
    splits |= {name: split for name in saved_tensors(model) if (split := split_of(model, name))}
    parts = {name: splits[name] for name, t in tensors.items() if name in splits and t.shape != splits[name].shape}
    if is_peft_model(model):  # PEFT saves biases and the tensors that bear an adapter's name, but no weight of the base
        return {n: s for n, s in parts.items() if len(s.shape) == 1 or model.peft_config.keys() & set(n.split("."))}
    return parts


def gather_shards(state: Mapping[str, Any], parts: Mapping[str, Split], ranks: Ranks) -> dict[str, Any]:
    """Returns `state` with its shards gathered on rank 0. A tied weight is gathered once, so that it stays tied."""
    result, wholes = dict(state), {}
    for name, split in parts.items():
        if (key := identity(state[name])) not in wholes:
            wholes[key] = gather_whole(state[name], split, ranks)
        result[name] = wholes[key]
    return result


def is_peft_model(model: Module) -> bool:
    return hasattr(model, "peft_config") and not derives_from(model, "PreTrainedModel")
