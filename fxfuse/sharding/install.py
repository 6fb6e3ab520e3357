"""Installs a plan's forwards and attributes on a model's module instances. Their classes are unchanged."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from fxfuse.compat import picklable
from fxfuse.frontend.optimized import OptimizedForward
from fxfuse.sharding.forwards import Scope, SplitLinear, Surrounded, set_attribute
from fxfuse.sharding.plan import Plan, Split, owner_of
from fxfuse.sharding.state import Ranks, mark, shard_of
from fxfuse.sharding.state_checks import check_is_own_part

# Where torch's and transformers' linears keep their sizes, for adapters and for `repr`.
_WIDTHS = {"rows": ("in_features", "nx"), "columns": ("out_features", "nf")}


def install(model: Module, plan: Plan, ranks: Ranks) -> None:
    scopes: dict[str | None, Scope] = defaultdict(Scope)
    for (path, names), value in plan.attributes.items():
        module = model.get_submodule(path)
        mark(module, ranks).attributes.setdefault(names[0], vars(module)[names[0]])
        set_attribute(module, names, value)
    for path, projection in plan.projections.items():
        scope = None if projection.scope is None else scopes[projection.scope]
        split_linear(SplitLinear(model.get_submodule(path), path, projection, ranks.group, scope))
    for path, around in plan.surroundings.items():
        surround(
            model.get_submodule(path),
            ranks,
            cuts=around.cuts,
            summed=[(*owner_of(model, name), plan.splits.get(name)) for name in around.summed],
            sizes=around.sizes,
            scope=scopes[path] if around.is_scope else None,
            watched=[model.get_submodule(each) for each in around.watched],
        )


def surround(module: Module, ranks: Ranks, **settings: Any) -> None:
    surrounded = Surrounded(module, ranks.rank, ranks.group, **settings)
    surrounded.replaced = _set_forward(module, surrounded)


def keep_split(module: Module, name: str, split: Split, ranks: Ranks) -> None:
    splits = mark(module, ranks).splits
    if not splits:
        module.register_load_state_dict_pre_hook(_take_parts)
    splits[name] = split


@picklable
def _take_parts(module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook that takes this rank's shard of any whole tensor, as when PEFT loads an adapter."""
    if (shard := shard_of(module)) is not None:
        for name, split in shard.splits.items():
            if getattr(given := state.get(prefix + name), "shape", None) == split.shape:
                state[prefix + name] = split.take(given, shard.ranks.rank)
            else:
                check_is_own_part(given, split, shard.ranks, prefix + name)


def split_linear(forward: SplitLinear) -> None:
    module, projection = forward.module, forward.projection
    _set_forward(module, forward)
    axis = int((projection.by == "rows") != projection.form.transposed)
    for name in _WIDTHS[projection.by]:
        if name in vars(module):
            vars(module)[name] = getattr(module, projection.form.weight).shape[axis]


def _set_forward(module: Module, forward: Callable[..., Any]) -> Callable[..., Any] | None:
    """Sets `forward` beneath the override from `optimize`, so that `restore` keeps it. Returns the one it replaced."""
    before = vars(module).get("forward")
    if isinstance(before, OptimizedForward):
        before.replaced, replaced = forward, before.replaced
        return replaced
    vars(module)["forward"] = forward
    return before


@picklable
class _SamplesAlike:
    """Pickles of version 0.1.0 have this as the model's `_get_logits_processor`. `patches.py` now does its work."""

    model: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.model)._get_logits_processor(self.model, *args, **kwargs)
