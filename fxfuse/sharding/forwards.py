"""The replacements for `forward` in a sharded model.

All collectives are here, in Python that Dynamo traces. So a rank exchanges the same tensors in the same order whether
it runs fused, unfused or is still tuning, and the ranks need not agree on any decision of the compiler.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from fxfuse.compat import picklable
from fxfuse.private.distributed import has_forward_hooks, parameter_table, temporarily
from fxfuse.sharding.collectives import needs_gradient, reduce_gradient, reduce_output, reduce_shard_gradient
from fxfuse.sharding.literals import Resizing
from fxfuse.sharding.plan import Cut, Projection, Sizes, Split


@picklable
class Scope:
    """The state through which linears share an all-reduce, during one call of the module around them."""

    is_open: bool
    may_defer: bool
    given: Tensor | None
    shared: Tensor | None
    term: Tensor | None
    bias: Tensor | None

    def __init__(self) -> None:
        _reset(self, False, False)


def _reset(scope: Scope, is_open: bool, may_defer: bool) -> None:
    scope.is_open, scope.may_defer = is_open, may_defer
    scope.given = scope.shared = scope.term = scope.bias = None


def _keep_input(scope: Scope, x: Tensor, copy: Tensor) -> None:
    scope.given, scope.shared = x, copy


def _keep_term(scope: Scope, term: Tensor | None, bias: Tensor | None) -> None:
    scope.term, scope.bias = term, bias


def _swap(owner: Module, name: str, tensor: Tensor) -> None:
    parameter_table(owner)[name] = tensor


@picklable
@dataclass(eq=False, repr=False)
class SplitLinear:
    module: Module
    path: str
    projection: Projection
    group: str
    scope: Scope | None = None

    def __call__(self, input: Tensor) -> Tensor:
        module, form = self.module, self.projection.form
        weight, bias = getattr(module, form.weight), None if form.bias is None else getattr(module, form.bias)
        if weight.is_meta:
            raise RuntimeError(f"the weight of {self.path} is still on the meta device; fill it with fxfuse.load")
        weight = weight.t() if form.transposed else weight
        if self.projection.by == "columns":
            return F.linear(self._prepare_input(input), weight, bias)
        return self._reduce(F.linear(input, weight), bias)

    def _prepare_input(self, x: Tensor) -> Tensor:
        """Returns `x` with its gradient all-reduced. Linears with one input share that all-reduce, and can fuse."""
        scope = self.scope
        if scope is None or not needs_gradient(x) or not scope.is_open:
            return reduce_gradient(x, self.group)
        if scope.shared is not None and scope.given is x:
            return scope.shared
        copy = reduce_gradient(x, self.group)
        temporarily(_keep_input, scope, x, copy)
        return copy

    def _reduce(self, term: Tensor, bias: Tensor | None) -> Tensor:
        scope = self.scope
        if scope is not None and self.projection.defers and scope.may_defer and scope.term is None:
            temporarily(_keep_term, scope, term, bias)
            return torch.zeros(term.shape, dtype=term.dtype, device=term.device)
        if scope is not None and self.projection.collects and scope.term is not None:
            term = term + scope.term
            bias = bias if scope.bias is None else scope.bias if bias is None else bias + scope.bias
            temporarily(_keep_term, scope, None, None)
        total = reduce_output(term, self.group)
        return total if bias is None else total + bias.to(total.dtype)


@picklable
@dataclass(eq=False, repr=False)
class Surrounded:
    """Wraps a module's `forward` to apply its `Surroundings`. `replaced` is the instance's earlier one, if any."""

    module: Module
    rank: int
    group: str
    cuts: Sequence[Cut] = ()
    summed: Sequence[tuple[Module, str, Split | None]] = ()
    sizes: Sizes | None = None
    scope: Scope | None = None
    watched: Sequence[Module] = ()
    replaced: Callable[..., Any] | None = None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or types.MethodType(type(self.module).forward, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(self.cuts) > 0:
            args, kwargs = cut_arguments(self.cuts, args, kwargs, self.rank, self.group)
        # A partial sum cannot wait for a later all-reduce if dropout would act on it, or a hook would see it missing.
        may_defer = len(self.watched) > 0 and not any(m.training or has_forward_hooks(m) for m in self.watched)
        if not (may_defer or torch.is_grad_enabled()):
            return self._forward(args, kwargs)
        scope, swapped = self.scope, []
        for owner, name, split in self.summed:
            if needs_gradient(parameter := getattr(owner, name)):
                swapped.append((owner, name, parameter))
                temporarily(_swap, owner, name, reduce_shard_gradient(parameter, split, self.rank, self.group))
        if scope is not None:
            temporarily(_reset, scope, True, may_defer)
        try:
            output = self._forward(args, kwargs)
            if scope is not None and scope.term is not None:
                raise RuntimeError(f"{type(self.module).__name__} skipped a branch that it ran when it was sharded")
            return output
        finally:
            for owner, name, parameter in swapped:
                temporarily(_swap, owner, name, parameter)
            if scope is not None:
                temporarily(_reset, scope, False, False)

    def _forward(self, args: Any, kwargs: Any) -> Any:
        if self.sizes is None:
            return self._own(args, kwargs)
        with Resizing(self.sizes):
            return self._own(args, kwargs)

    def _own(self, args: Any, kwargs: Any) -> Any:
        if self.replaced is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.replaced(*args, **kwargs)


def split_forward(module: Module) -> SplitLinear | None:
    forward = vars(module).get("forward")
    while forward is not None and not isinstance(forward, SplitLinear):
        forward = getattr(forward, "replaced", None)
    return forward


def cut_arguments(
    cuts: Sequence[Cut], args: Sequence[Any], kwargs: Mapping[str, Any], rank: int, group: str | None
) -> tuple[Any, Any]:
    positional, named = list(args), dict(kwargs)
    for cut in cuts:
        key = cut.place[0]
        if isinstance(key, int) and key < len(positional):
            positional[key] = _cut(positional[key], cut, cut.place[1:], rank, group)
        elif isinstance(key, str) and key in named:
            named[key] = _cut(named[key], cut, cut.place[1:], rank, group)
    return tuple(positional), named


def _cut(x: Any, cut: Cut, within: Sequence[Any], rank: int, group: str | None) -> Any:
    if within and isinstance(x, tuple):
        return tuple(_cut(each, cut, (), rank, group) if place == within[0] else each for place, each in enumerate(x))
    if not isinstance(x, Tensor):
        return x
    x = x if group is None else reduce_gradient(x, group)
    if cut.axis is None or x.dim() < -cut.axis or x.shape[cut.axis] == 1:
        return x
    start, stop = cut.runs[rank]
    return x.unflatten(cut.axis, (-1, cut.period)).narrow(cut.axis, start, stop - start).flatten(cut.axis - 1, cut.axis)


@picklable
class Overlay:
    """Wraps an object that modules share, such as a config, so that one module can override some of its fields."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        if name == "_original" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._original, name)


def set_attribute(module: Module, names: Sequence[str], value: Any) -> None:
    own = vars(module)
    if len(names) == 1:
        own[names[0]] = value
        return
    if not isinstance(own[names[0]], Overlay):
        own[names[0]] = Overlay(own[names[0]])
    setattr(own[names[0]], names[1], value)
