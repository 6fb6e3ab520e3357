"""Records calls of a model as one ATen graph, together with the module calls that each node lies in.

Dynamo's graphs would not do: they end at each graph break, identical layers share them, and they do not show which
tensors a module was given.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.nn import Module

from fxfuse import private
from fxfuse.frontend.breaks import LIBRARY_FOLDERS
from fxfuse.patterns.effects import written_by
from fxfuse.patterns.nodes import arguments, aten, first_input, is_op, value
from fxfuse.private.distributed import TorchDispatchMode, run_op
from fxfuse.sharding.linears import form_of, product
from fxfuse.sharding.plan import Form, Place, joined

_SLICINGS = (aten.slice, aten.narrow, aten.chunk, aten.split, aten.split_with_sizes, aten.tensor_split)


@dataclass(eq=False)
class Call:
    path: str
    is_training: bool
    inputs: dict[Place, Node]
    outputs: set[Node] = field(default_factory=set)
    form: Form | None = None  # if the call is one linear node


def after_write(*_: Any) -> None:
    """Marks, as a node's target, that a tensor's memory has been written through another view."""


class Recorder(TorchDispatchMode):
    """Records ops into an FX graph. It runs below autograd, so `linear`, `softmax` and SDPA stay single ops.

    A node's meta has its `shape`, the module `calls` around it and its `source`. A placeholder's has the `name` of a
    tensor that the model holds, or the `input` that it was.
    """

    def __init__(self) -> None:
        super().__init__()
        self.graph, self.calls = Graph(), list[Call]()
        self.names: dict[int, str] = {}
        self.inputs: dict[int, Hashable] = {}
        self._stack: tuple[Call, ...] = ()
        self._nodes: dict[int, tuple[Node, Node | None]] = {}  # by tensor id: its node, and the last write it reflects
        self._writes: dict[Hashable, Node] = {}
        self._is_muted = False

    def watch(self, model: Module) -> None:
        """Wraps each module's `forward` to record its calls. This is never undone, so pass a copy of the model."""
        self.names = {id(tensor): name for name, tensor in reversed(list(stored(model)))}
        for path, module in model.named_modules():
            forward = functools.partial(self.enter, path, module, module.forward, "forward" in vars(module))
            vars(module)["forward"] = functools.update_wrapper(forward, module.forward, updated=())

    def enter(self, path: str, module: Module, forward: Any, is_replaced: bool, /, *args: Any, **kwargs: Any) -> Any:
        inputs = {place: self.node_of(tensor) for place, tensor in tensor_arguments(args, kwargs)}
        call, outer, start = Call(path, module.training, inputs), self._stack, self.last
        self.calls.append(call)
        self._stack = (*outer, call)
        try:
            output = self.run(call, module, forward, args, kwargs)
        finally:
            self._stack = outer
        if len(args) == 1 == len(inputs) and not kwargs and isinstance(output, Tensor) and not is_replaced:
            output = self.as_linear(call, module, args[0], output, start)
        call.outputs = {self.node_of(t) for t in private.tree_leaves(output) if isinstance(t, Tensor)}
        return output

    def run(self, call: Call, module: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def as_linear(self, call: Call, module: Module, x: Tensor, output: Tensor, start: Node | None) -> Tensor:
        """If the module's call was a linear, replaces its nodes with one `linear` whose meta holds the `call`."""
        if next(module.children(), None) is not None:
            return output
        made = self.since(start)
        if (form := form_of(module, self.node_of(x), self.node_of(output), made)) is None:
            return output
        self.erase(made)
        call.form, output = form, product(x, module, form)
        with self.muted():
            self.node_of(output).meta.update(call=call, result=output.clone())
        return output

    @property
    def last(self) -> Node | None:
        return next((node for node in reversed(self.graph.nodes) if node.op != "placeholder"), None)

    def since(self, start: Node | None) -> list[Node]:
        """Returns the nodes recorded after `start`, the latest first."""
        made = []
        for node in reversed(self.graph.nodes):
            if node is start or node.op == "placeholder":
                break
            made.append(node)
        return made

    def erase(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._nodes.pop(id(value(node)), None)
            self.graph.erase_node(node)
        self._writes = {storage: node for storage, node in self._writes.items() if node not in nodes}

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        before, self._is_muted = self._is_muted, True
        try:
            yield
        finally:
            self._is_muted = before

    def node_of(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._nodes:
            with self.graph.inserting_before():
                node = self.graph.placeholder("tensor")
            node.meta.update(name=self.names.get(id(tensor)), input=self.inputs.get(id(tensor)), calls=(), source="")
            node.meta.update(val=tensor, shape=tuple(tensor.shape), is_parameter=isinstance(tensor, torch.nn.Parameter))
            self._nodes[id(tensor)] = node, None
        node, seen = self._nodes[id(tensor)]
        if (write := self._writes.get(_storage(tensor))) is not seen and write is not None:
            return self.add(after_write, (node, write), {}, tensor)
        return node

    def add(self, target: Any, args: Any, kwargs: Any, result: Any) -> Node:
        node = self.graph.call_function(target, tuple(args), dict(kwargs))
        first = next((each for each in private.tree_leaves(result) if isinstance(each, Tensor)), None)
        node.meta.update(val=result, shape=() if first is None else tuple(first.shape))
        node.meta.update(calls=self._stack, source=_source())
        if isinstance(result, Tensor):
            self.bind(result, node)
        return node

    def bind(self, tensor: Tensor, node: Node) -> None:
        self._nodes[id(tensor)] = node, self._writes.get(_storage(tensor))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = run_op(op, args, kwargs)
        is_no_op = args and result is args[0] and not private.schema(op).is_mutable
        if self._is_muted or is_no_op or op.namespace in ("prim", "profiler") or op.name().startswith("aten::is_"):
            return result
        args, kwargs = map_aggregate((args, kwargs), lambda x: self.node_of(x) if isinstance(x, Tensor) else x)
        if op.overloadpacket in (*_SLICINGS, aten.unbind):
            self._add_pieces(op, args, kwargs, result)
            return result
        node = self.add(op, args, kwargs, result)
        for place, each in enumerate(result if isinstance(result, tuple | list) else ()):
            if isinstance(each, Tensor):
                self.add(operator.getitem, (node, place), {}, each)
        for target in written_by(node):
            self._add_write(target, node)
        return result

    def _add_pieces(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Records each result of a slicing op as a `slice` with plain bounds, or as a `select`."""
        names = [argument.name for argument in private.schema(op).arguments]
        named = dict(zip(names, args, strict=False)) | dict(kwargs)
        source, axis = args[0], named.get("dim", 0) % len(args[0].meta["shape"])
        step = named.get("step", 1)
        start = slice(named.get("start"), None).indices(source.meta["shape"][axis])[0]
        for place, piece in enumerate([result] if isinstance(result, Tensor) else result):
            if op.overloadpacket is aten.unbind:
                self.add(aten.select.int, (source, axis, place), {}, piece)
                continue
            stop = min(start + piece.shape[axis] * step, source.meta["shape"][axis])
            self.add(aten.slice.Tensor, (source, axis, start, stop, step), {}, piece)
            start = stop

    def _add_write(self, target: Node, write: Node) -> None:
        """Records a write, so that after `x[a:b] = y` each reader of x reads a node that depends on y."""
        self._writes[_storage(value(target))] = write
        self.bind(value(target), write)
        while is_op(target, aten.slice, aten.select, aten.alias):
            base, (_, *place) = first_input(target), arguments(target).values()
            if is_op(target, aten.alias):
                self.bind(value(base), write)
            else:
                scatter = aten.slice_scatter if is_op(target, aten.slice) else aten.select_scatter
                write = self.add(scatter.default, (self._nodes[id(value(base))][0], write, *place), {}, value(base))
            target = base


def stored(model: Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the model's parameters, buffers and plain tensor attributes, under each of their names."""
    for path, module in model.named_modules():
        plain = [(name, each) for name, each in vars(module).items() if isinstance(each, Tensor)]
        options: Any = {"recurse": False, "remove_duplicate": False}
        for name, tensor in (*module.named_parameters(**options), *module.named_buffers(**options), *plain):
            yield joined(path, name), tensor


def tensor_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[Place, Tensor]]:
    given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    for key, argument in given:
        if isinstance(argument, Tensor):
            yield (key,), argument
        elif type(argument) is tuple:
            yield from (((key, place), each) for place, each in enumerate(argument) if isinstance(each, Tensor))


def _storage(tensor: Tensor) -> Hashable:
    return private.storage_of(tensor) if tensor.layout == torch.strided else id(tensor)


def _source() -> str:
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
