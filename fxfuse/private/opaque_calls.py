"""Adds a call to the current trace as one node, where a trace through it would lose its meaning."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from fxfuse.private import OpOverload, storage_of, subclasses, tree_flatten, tree_leaves, tree_unflatten, version_of
from fxfuse.private.names import find

proxy_tensor = find("torch.fx.experimental.proxy_tensor")
is_fake = find("torch._subclasses.fake_tensor.is_fake")


@dataclass(frozen=True, eq=False)
class SubclassCall:
    """What a call on a wrapper subclass did on fake tensors. It is the `meta["subclass_call"]` of its node."""

    name: str
    kind: type
    steps: Sequence[Node]  # its ops on plain tensors, in a graph of their own
    writes: tuple[int, ...]  # the places of the arguments that it writes
    returns_view: bool

    def __str__(self) -> str:
        return f"{self.name} on the tensor subclass {self.kind.__name__}"

    def __deepcopy__(self, memo: Any) -> SubclassCall:
        return self


def subclass_call(node: Node) -> SubclassCall | None:
    return node.meta.get("subclass_call")


def recorded(target: Any, args: Any, kwargs: Any) -> Any:
    """Runs a call, and adds it to the trace as one node. For `vmap`, newer torch does so only under export."""
    with _as_one_node(args) as add:
        versions = [version_of(arg) for arg in args if isinstance(arg, Tensor)]
        result = target(*args, **kwargs)
        if versions != [version_of(arg) for arg in args if isinstance(arg, Tensor)]:
            raise RuntimeError("an autograd.Function writes to one of its inputs")
        add(target, kwargs, result)
    return result


@contextlib.contextmanager
def _as_one_node(args: Sequence[Any]) -> Iterator[Callable[[Any, Any, Any], Node]]:
    """Hides its block from the tracer, and yields a function that adds the node from a target, kwargs and result."""
    tracer = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    _, proxies, _ = proxy_tensor._fetch_proxies_and_all_constant_flag(tuple(args), tracer)
    for body in (arg for arg in args if isinstance(arg, GraphModule)):
        tracer.root.register_module(tracer.get_fresh_qualname("body"), body)  # type: ignore[union-attr]

    def add(target: Any, kwargs: Any, result: Any) -> Node:
        proxy = tracer.create_proxy("call_function", target, tuple(proxies), kwargs)
        _track(result, proxy, tracer)
        return proxy.node

    with subclasses.no_function_modes(), proxy_tensor.disable_proxy_modes_tracing():
        yield add


def _track(result: Any, proxy: Any, tracer: Any) -> None:
    """torch would note a wrapper's `detach()` as its value, which may lose its class, or reduce a partial DTensor."""
    if not any(map(subclasses.is_wrapper, tree_leaves(result))):
        proxy_tensor.track_tensor_tree(result, proxy, constant=None, tracer=tracer)
        return
    proxy.node.meta["val"] = result
    if isinstance(result, Tensor):
        proxy_tensor.track_tensor(result, proxy, constant=None, tracer=tracer)
    else:
        for key in result if isinstance(result, dict) else range(len(result)):
            _track(result[key], proxy[key], tracer)


class SubclassRecorder:
    """Records the calls on wrapper subclasses. Equal calls get one function, so that equal layers compile once."""

    def __init__(self) -> None:
        self._functions: list[tuple[Any, Callable[..., Any]]] = []

    @staticmethod
    def takes(node: Node, values: Sequence[Any]) -> bool:
        """Returns whether the node, whose inputs have `values`, reads a wrapper or makes one of plain tensors."""
        if not node.op.startswith("call_") or (_name(node) == "getitem" and isinstance(values[0], list | tuple)):
            return False
        if any(map(subclasses.is_wrapper, tree_leaves([values, _state(node)]))):
            return True
        made = tree_leaves(node.meta.get("example_value"))
        read = (source.meta.get("example_value") for source in node.all_input_nodes)
        return any(map(subclasses.is_wrapper, made)) and not any(map(subclasses.is_wrapper, read))

    def record(self, node: Node, values: Sequence[Any]) -> Any:
        leaves, structure = tree_flatten((list(values), _state(node)))
        function = self._function(node, leaves, structure)
        with _as_one_node(leaves) as add:
            before = _held(leaves)
            with subclasses.Watcher() as watcher:
                result = function(*leaves)
            steps = [step for step in watcher.graph.nodes if step.op != "placeholder"]
            if not steps and not _held(result):
                return result  # such as its shape
            if _held(leaves) != before:
                raise RuntimeError(f"{_name(node)} replaces the tensors inside a tensor subclass")
            kind = type(next(filter(subclasses.is_wrapper, tree_leaves([leaves, result]))))
            written = _storages(watcher.written)
            writes = tuple(place for place, leaf in enumerate(leaves) if _storages(leaf) & written)
            returns_view = bool(_storages(result) & _storages(leaves))
            add(function, {}, result).meta["subclass_call"] = SubclassCall(
                _name(node), kind, steps, writes, returns_view
            )
        return result

    def _function(self, node: Node, leaves: Sequence[Any], structure: Any) -> Callable[..., Any]:
        target: Any = _module(node) if node.op == "call_module" else node.target
        places: dict[Node, Any] = {source: _Place(number) for number, source in enumerate(node.all_input_nodes)}
        template = map_arg((node.args, node.kwargs), places.__getitem__)
        # The text tells 1 from 1.0 and True, which are equal.
        key = (target, template, repr(template), structure, list(map(subclasses.form_of, leaves)))
        if (known := next((function for other, function in self._functions if other == key), None)) is not None:
            return known

        def call(*given: Any) -> Any:
            values, state = tree_unflatten(list(given), structure)
            args, kwargs = map_aggregate(template, lambda each: values[each.number] if type(each) is _Place else each)
            if state:
                return torch.func.functional_call(target, state, tuple(args), dict(kwargs))
            return target(*args, **kwargs) if callable(target) else getattr(args[0], target)(*args[1:], **kwargs)

        @torch.compiler.allow_in_graph  # the result of `rewrite` may be compiled
        def call_on_subclass(*given: Any) -> Any:
            with subclasses.IntegerProducts() if _is_traced_on_gpu(given) else contextlib.nullcontext():
                return subclasses.call_with_overrides(call, given)

        self._functions.append((key, call_on_subclass))
        return call_on_subclass


@dataclass(frozen=True)
class _Place:
    number: int


def _is_traced_on_gpu(values: Sequence[Any]) -> bool:
    return any(is_fake(each) and each.is_cuda for each in values if isinstance(each, Tensor))


def _module(node: Node) -> Any:
    owner: Any = node.graph.owning_module
    return owner.get_submodule(node.target) if node.op == "call_module" else None


def _state(node: Node) -> dict[str, Tensor]:
    module = _module(node)
    return {} if module is None else dict(module.named_parameters()) | dict(module.named_buffers())


def _held(values: Any) -> list[int]:
    return list(map(id, subclasses.plain_tensors(values)))


def _storages(values: Any) -> set[Any]:
    return set(map(storage_of, subclasses.plain_tensors(values)))


def _name(node: Node) -> str:
    if isinstance(node.target, OpOverload):
        return str(node.target)
    return (
        type(_module(node)).__name__ if node.op == "call_module" else getattr(node.target, "__name__", str(node.target))
    )
