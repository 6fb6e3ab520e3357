"""Shards the LoRA adapters that PEFT adds after `shard`. Adapters that were there before are part of the plan."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch.nn import Module

from fxfuse.compat import picklable
from fxfuse.private import child_table
from fxfuse.sharding.call_checks import CHECKS, CallChecks, check_calls
from fxfuse.sharding.coordination import sync_rng
from fxfuse.sharding.forwards import SplitLinear, split_forward
from fxfuse.sharding.install import keep_split, split_linear, surround
from fxfuse.sharding.plan import Form, Projection, Split
from fxfuse.sharding.state import Ranks, shard_of

_REMEDY = "add it before fxfuse.shard"


def adopt_new_child(parent: Module, name: str, child: Module | None) -> None:
    """A module registration hook that prepares LoRA layers around sharded linears, and refuses other adapters."""
    # An unsharded adapter beside a sharded linear would add its term after the all-reduce.
    if child is None:
        return
    if CHECKS in vars(child) and CHECKS not in vars(parent) and type(parent).__module__.startswith("peft."):
        check_calls(parent, CallChecks(vars(child)[CHECKS].inner))  # PEFT calls `forward`, which skips the hooks
    if split_forward(child) and _is_lora(parent):
        vars(parent)["update_layer"] = _AddsSplit(parent, child)
    old = child_table(parent).get(name)
    if old is None or (forward := split_forward(old)) is None or _is_lora(child) or old not in child.modules():
        return
    if set(child.parameters()) - set(old.parameters()):
        raise ValueError(f"a {type(child).__name__} cannot wrap {forward.path}, which is split among ranks; {_REMEDY}")


def _is_lora(module: Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def adopt_earlier(model: Module) -> None:
    """Prepares the LoRA layers that existed before sharding, so that adapters added to them later are sharded."""
    for module in model.modules():
        if _is_lora(module) and split_forward(base := child_table(module)["base_layer"]):
            vars(module)["update_layer"] = _AddsSplit(module, base)


@picklable
@dataclass(eq=False, repr=False)
class _AddsSplit:
    """Overrides a LoRA layer's `update_layer`. Every rank initialises the whole adapter, and keeps its own shard."""

    layer: Any
    base: Module

    def __call__(self, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        layer, forward, shard = self.layer, split_forward(self.base), shard_of(self.base)
        assert forward is not None and shard is not None
        for config in (each for each in (*args, *kwargs.values()) if hasattr(each, "init_lora_weights")):
            if config.init_lora_weights not in (True, False, "gaussian") or config.use_dora:
                raise ValueError(f"this adapter needs the whole weight of {forward.path}, which is split; {_REMEDY}")
        form, by = forward.projection.form, forward.projection.by
        split = shard.splits.get(form.weight)
        if split is not None:
            layer.out_features, layer.in_features = split.shape[:: -1 if form.transposed else 1]
        sync_rng(shard.ranks)
        type(layer).update_layer(layer, adapter_name, *args, **kwargs)
        _split(layer.lora_A[adapter_name] if by == "rows" else layer.lora_B[adapter_name], forward, split, shard.ranks)


def _split(factor: Any, base: SplitLinear, split: Split | None, ranks: Ranks) -> None:
    """Shards the LoRA factor that touches the base linear's split axis, in the same way as the base weight."""
    by, summed = base.projection.by, []
    for name, parameter in factor.named_parameters():
        own = split and replace(split, shape=tuple(parameter.shape), axis=int(by == "rows"))
        if own is not None:
            parameter.data = own.take(parameter.detach(), ranks.rank)
            keep_split(factor, name, own, ranks)
        if own is None or own.overlaps:
            summed.append((factor, name, own))
    form = Form("weight", None if factor.bias is None else "bias", transposed=False)
    split_linear(SplitLinear(factor, base.path, Projection(by, form), ranks.group))
    if summed:
        surround(factor, ranks, summed=summed)
