"""Tells the kinds of tensor subclass apart, and watches what a call on a wrapper subclass does.

Dynamo inlines the `__torch_function__` of a subclass that holds its own data, so the graph must not run it again. A
wrapper subclass, which holds other tensors and has a `__torch_dispatch__`, stays in the graph.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fxfuse.private import FakeTensor, OpOverload, formula, tree_leaves, tree_map
from fxfuse.private.names import find

TorchDispatchMode: Any = find("torch.utils._python_dispatch.TorchDispatchMode")
_is_traceable = find("torch.utils._python_dispatch.is_traceable_wrapper_subclass")
_NO_OVERRIDE = find("torch._C._disabled_torch_function_impl")
_FunctionalTensor: Any = find("torch._subclasses.functional_tensor.FunctionalTensor")  # a tensor under AOTAutograd
_PLAIN = (Tensor, torch.nn.Parameter, FakeTensor)


def is_subclass(value: object) -> bool:
    return isinstance(value, Tensor) and type(value) not in _PLAIN


def is_wrapper(value: object) -> bool:
    """Returns whether `value` is a subclass that declares its inner tensors, with `__tensor_flatten__`."""
    return is_subclass(value) and bool(_is_traceable(value))


def overrides_functions(value: object) -> bool:
    """Returns whether `value` holds its own data, and has a `__torch_function__`."""
    return is_subclass(value) and not is_wrapper(value) and type(value).__torch_function__ is not _NO_OVERRIDE  # type: ignore[attr-defined]


def is_overriding_wrapper(value: object) -> bool:
    return is_wrapper(value) and type(value).__torch_function__ is not _NO_OVERRIDE  # type: ignore[attr-defined]


def hides_its_tensors(value: object) -> bool:
    """Returns whether `value` has a `__torch_dispatch__`, but does not declare its inner tensors."""
    return (
        is_subclass(value) and not is_wrapper(value) and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]
    )


def is_dtensor(value: object) -> bool:
    """Returns whether `value` is a DTensor, without the slow import of that class."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and type(value) is module.DTensor


def is_inside_dispatch() -> bool:
    """Returns whether this code runs inside a `__torch_dispatch__`, where no tracer sees an op before its dispatch."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.PreDispatch)


def example_values(gm: GraphModule) -> list[Any]:
    return tree_leaves([node.meta.get("example_value") for node in gm.graph.nodes])


def plain_tensors(values: Any) -> Iterator[Tensor]:
    """Yields the tensors among `values`, with the inner tensors of a wrapper in its place."""
    for leaf in tree_leaves(values):
        if is_wrapper(leaf):
            yield from plain_tensors([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        elif isinstance(leaf, Tensor):
            yield leaf


def inner_paths(value: Any, prefix: str = "") -> Iterator[str]:
    """Yields the dotted attribute names of a wrapper's plain tensors."""
    for name in value.__tensor_flatten__()[0]:
        if is_wrapper(inner := getattr(value, name)):
            yield from inner_paths(inner, f"{prefix}{name}.")
        elif isinstance(inner, Tensor):
            yield prefix + name


def kind_of(value: Tensor) -> Any:
    """Returns what sets the ops on `value` apart from those on a plain tensor, or None. It has no sizes."""
    if is_wrapper(value):
        return type(value), value.__tensor_flatten__()  # type: ignore[attr-defined]
    is_own = not isinstance(value, _FunctionalTensor) and (overrides_functions(value) or hides_its_tensors(value))
    return type(value) if is_own else None


def form_of(value: Any) -> Any:
    """Returns all that the code of a subclass can learn of a fake value. Two forms can be compared, but not hashed."""
    if not isinstance(value, Tensor):
        return type(value), formula(value)
    layout = ([*map(formula, (*value.shape, *value.stride()))], value.dtype, value.device, value.requires_grad)
    if not is_wrapper(value):
        return layout
    names, context = value.__tensor_flatten__()  # type: ignore[attr-defined]
    return type(value), layout, context, [(name, form_of(getattr(value, name))) for name in names]


def without_overrides(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a graph into which Dynamo has inlined a `__torch_function__`, which torch 2.11 would run a second time."""

    def run(*args: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args)

    return run


def with_overrides_of_wrappers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: call_with_overrides(function, args)


def call_with_overrides(function: Callable[..., Any], values: Iterable[Any]) -> Any:
    """Calls `function` so that the `__torch_function__` of a wrapper applies, and that of no other subclass does."""
    with torch._C.DisableTorchFunctionSubclass():
        plain = [each.as_subclass(Tensor) if overrides_functions(each) else each for each in values]
    with torch._C._EnableTorchFunction():
        return function(*plain)


@contextlib.contextmanager
def no_function_modes() -> Iterator[None]:
    """Turns off the tracer's modes. `DisableTorchFunction` would turn off the subclasses too."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


class IntegerProducts(TorchDispatchMode):
    """Pads an int8 matmul of up to 16 rows, which CUDA refuses. A library can catch that error, but not in a trace."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (*_PLAIN, _FunctionalTensor) for kind in types):
            return NotImplemented
        if op.name() == "out_dtype" and args[:2] == (torch.ops.aten.mm.default, torch.int32) and args[2].shape[0] <= 16:
            rows = args[2].shape[0]
            return op(*args[:2], torch.ops.aten.constant_pad_nd.default(args[2], [0, 0, 0, 32 - rows]), args[3])[:rows]
        return op(*args, **(kwargs or {}))


class Watcher(TorchDispatchMode):
    """Notes the ops on plain tensors that the calls in its block come down to, and the tensors that they write."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.written: list[Tensor] = []
        self._nodes: dict[int, Node] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # `out_dtype` is a higher-order op that only widens the result of a plain one.
        target, given = (args[0], args[2:]) if op.name() == "out_dtype" else (op, args)
        if not isinstance(target, OpOverload):
            self.written += plain_tensors((args, kwargs))  # a higher-order op does not say what it writes
        elif op is target and op._schema.is_mutable:
            named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
            names = (each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write)
            self.written += plain_tensors(list(map(named.get, names)))
        if any(kind not in _PLAIN for kind in types):
            return NotImplemented  # the subclass goes first, and its own ops come here
        result = op(*args, **kwargs)
        if getattr(op, "namespace", None) != "prim":  # such as the query of a fake tensor's device
            step = self.graph.create_node("call_function", target)
            step.args, step.kwargs = tree_map(self._node, (tuple(given), kwargs))  # `create_node` warns of a `SymInt`
            step.meta["val"] = result
            self._nodes[id(result)] = step
        return result

    def _node(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in self._nodes:
            self._nodes[id(value)] = self.graph.placeholder("held")
            self._nodes[id(value)].meta["val"] = value
        return self._nodes[id(value)] if isinstance(value, Tensor) else value
