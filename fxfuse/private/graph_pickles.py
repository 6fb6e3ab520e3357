"""Pickles a `GraphModule` as its nodes.

torch pickles the source, and traces that again on loading. The trace runs every call that has no input, such as a
switch of the grad mode, instead of recording it. And the pickle fails on the hooks and guards of an exported module.
"""

from __future__ import annotations

import inspect
import io
import operator
import pickle
import types
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.nn import Module

from fxfuse.private import OpOverload
from fxfuse.private.names import find

_Operators = find("torch._ops.OpOverloadPacket"), find("torch._ops.HigherOrderOperator"), OpOverload
_PyTreeCodeGen, _PyTreeInfo = find("torch.fx.graph._PyTreeCodeGen"), find("torch.fx.graph._PyTreeInfo")
TreeSpec, treespec_leaf = find("torch.utils._pytree.TreeSpec"), find("torch.utils._pytree.treespec_leaf")
_check_inputs_match = find("torch.export._unlift._check_inputs_match")


def as_state(gm: GraphModule, inputs: Sequence[Any]) -> dict[str, Any]:
    """Returns what `from_state` needs. Its tensors and modules are those of `gm`, for the caller's pickler to write."""
    children: dict[str, Any] = dict(gm._modules)
    if type(children.get("_guards_fn")).__name__ == "GuardsFn":
        children["_guards_fn"] = _traced_guards(children["_guards_fn"], inputs)
    graphs = {name: as_state(children.pop(name), ()) for name in list(children) if _is_graph(children[name])}
    read = (str(node.target) for node in gm.graph.find_nodes(op="get_attr"))
    info = getattr(gm.graph._codegen, "pytree_info", None)
    nodes = [(n.op, n.name, n.target, *_plain((n.args, n.kwargs)), _module_paths(n)) for n in gm.graph.nodes]
    _Pickler(file := io.BytesIO(), outside := list[Any]()).dump((nodes, info and tuple(info)))
    return {
        "nodes": file.getvalue(),
        "checksum": zlib.crc32(file.getvalue()),
        "outside": outside,
        "order": list(gm._modules),
        "modules": children,
        "graphs": graphs,
        "parameters": dict(gm._parameters),
        "buffers": dict(gm._buffers),
        "non_persistent": sorted(gm._non_persistent_buffers_set),
        "attributes": {name: vars(gm)[name] for name in read if name in vars(gm)},
        "training": gm.training,
    }


def is_whole(state: dict[str, Any]) -> bool:
    return zlib.crc32(state["nodes"]) == state["checksum"] and all(map(is_whole, state["graphs"].values()))


def from_state(state: dict[str, Any]) -> GraphModule:
    gm, graph, made = GraphModule(Module(), Graph()), Graph(), dict[str, Node]()
    children = state["modules"] | {name: from_state(each) for name, each in state["graphs"].items()}
    gm._modules.update({name: children[name] for name in state["order"]})
    gm._parameters.update(state["parameters"])
    gm._buffers.update(state["buffers"])
    gm._non_persistent_buffers_set.update(state["non_persistent"])
    vars(gm).update(state["attributes"], training=state["training"])
    nodes, info = _Unpickler(io.BytesIO(state["nodes"]), state["outside"]).load()
    for op, name, target, args, kwargs, paths in nodes:
        args, kwargs = torch.fx.node.map_aggregate((args, kwargs), lambda x: made[x] if type(x) is _Name else x)
        made[name] = graph.create_node(op, target, args, kwargs, name)
        made[name].meta["nn_module_stack"] = {path: (path, "") for path in paths}
    if info:
        graph.set_codegen(_PyTreeCodeGen(_PyTreeInfo(*info)))
    gm.graph = graph
    if info:
        gm.register_forward_pre_hook(_check_structure, with_kwargs=True)
    return gm


def _check_structure(gm: GraphModule, args: Any, kwargs: Any) -> None:
    if gm._in_spec.type is tuple:  # as export's is; `symbolic_trace` leaves out the keyword inputs
        _check_inputs_match(args, kwargs, gm._in_spec)


def _is_graph(module: Any) -> bool:
    return isinstance(module, GraphModule)


def _module_paths(node: Node) -> list[str]:
    """The option `exclude` reads these."""
    return [str(path) for path, _ in (node.meta.get("nn_module_stack") or {}).values()]


def _plain(value: Any) -> Any:
    """Replaces FX's immutable containers."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return tuple(map(_plain, value)) if type(value) is tuple else value


class _Name(str):
    """Stands for the node of this name."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, outside: list[Any]) -> None:
        super().__init__(file, 4)
        self.outside = outside

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Node):
            return "node", value.name
        if isinstance(value, _Operators):
            return "op", f"higher_order.{value.name()}" if isinstance(value, _Operators[1]) else str(value)
        if isinstance(value, TreeSpec):
            return "tree", None if value.is_leaf() else (value.type, value.context, value.children())
        if isinstance(value, Tensor | torch.device):
            # A device is held as a tensor, so that `map_location` moves it with the weights.
            self.outside.append(value if isinstance(value, Tensor) else torch.empty(0, device=value))
            return "tensor" if isinstance(value, Tensor) else "device", len(self.outside) - 1
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, outside: list[Any]) -> None:
        super().__init__(file)
        self.outside = outside

    def persistent_load(self, identity: Any) -> Any:
        kind, content = identity
        if kind == "node":
            return _Name(content)
        if kind == "op":
            return operator.attrgetter(content)(torch.ops)
        if kind == "tree":
            return TreeSpec(*content) if content else treespec_leaf()
        return self.outside[content].device if kind == "device" else self.outside[content]


def _traced_guards(guards: Module, inputs: Sequence[Any]) -> GraphModule:
    """Returns the checks of an exported module's inputs, which are a generated function, as a graph."""
    check: Any = guards.forward
    for inner in inspect.getclosurevars(check).nonlocals.values():  # of the wrapper that Dynamo puts around it
        if isinstance(inner, types.FunctionType) and not inner.__closure__:
            extremes = {"max": torch.sym_max, "min": torch.sym_min}  # the builtins would branch
            check = types.FunctionType(inner.__code__, inner.__globals__ | extremes)
    tracer = _ExampleTracer(inputs)
    check(*(tracer.create_proxy("placeholder", f"input_{place}", (), {}) for place in range(len(inputs))))
    tracer.graph.output(None)
    return GraphModule(Module(), tracer.graph)


class _ExampleTracer(torch.fx.proxy.GraphAppendingTracer):
    """Takes the branch that the example inputs take, and asserts that a call takes it too."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__(Graph())
        self.inputs = inputs

    def to_bool(self, obj: Any) -> bool:
        interpreter = torch.fx.Interpreter(Module(), garbage_collect_values=False, graph=self.graph)
        interpreter.run(*self.inputs)
        taken = bool(interpreter.env[obj.node])
        torch._assert(obj == taken, "Guard failed: the inputs' sizes are unlike those of the example")
        return taken
