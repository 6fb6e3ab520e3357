"""Proves that a call of a layer would trace as an earlier one did, and copies that trace instead.

Two calls trace alike if all that the first read of its layer is the same in the second, their arguments are alike, and
nothing else that the first read has changed since. Dynamo's guards list most of those reads, and `Watcher` the rest.
"""

from __future__ import annotations

import copy
import enum
import functools
import re
import types
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, Proxy

from fxfuse.private import factors, formula, hint, sources, storage_of, subclasses
from fxfuse.private.layer_layouts import layout, new_like
from fxfuse.private.layer_traces import (
    Builder,
    Constant,
    LayerTrace,
    Object,
    TensorVariable,
    Watcher,
    Write,
    tensor_layouts,
)
from fxfuse.private.names import find

Guard: Any = find("torch._guards.Guard")
GuardBuilder: Any = find("torch._dynamo.guards.GuardBuilder")
_Dict: Any = find("torch._dynamo.variables.dicts.ConstDictVariable")
_List: Any = find("torch._dynamo.variables.lists.ListVariable")
_Size: Any = find("torch._dynamo.variables.tensor.SymNodeVariable")
_Tuple: Any = find("torch._dynamo.variables.lists.TupleVariable")
_TypeSource: Any = find("torch._dynamo.source.TypeSource")
_is_literal = find("torch._dynamo.variables.constant.ConstantVariable.is_literal")
_wrap_result = find("torch._dynamo.variables.builder.handle_traced_output")

# These guards check only an object's type, length or keys, which `_pair_objects` compares.
_SHALLOW_GUARDS = {"TYPE_MATCH", "SEQUENCE_LENGTH", "DICT_KEYS_MATCH", "NOT_PRESENT_IN_GENERIC_DICT"}
_SHALLOW_GUARDS |= {"DICT_CONTAINS", "DICT_NOT_CONTAINS", "EMPTY_NN_MODULE_HOOKS_DICT"}
_TENSOR_GUARDS = {"TENSOR_MATCH", "TENSOR_SUBCLASS_METADATA_MATCH"}  # Dynamo adds these as it makes an input


class UnlikeError(Exception):
    """The call may trace differently, for the reason given."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise UnlikeError(reason)


@dataclass(frozen=True)
class LayerCall:
    """Marks the nodes of call `number`, which are a copy of those of call `original` unless that is the same."""

    number: int
    original: int
    modules: Mapping[str, str] = field(default_factory=dict)  # from the ids of the original's modules to its own
    paths: tuple[str, str] = ("", "")  # of the two layers

    def rename(self, node: Node) -> None:
        """Makes the module stack of a node that was copied from the original name this layer's modules."""
        stack = {}
        for key, (path, kind) in node.meta.get("nn_module_stack", {}).items():
            identity, at, count = key.partition("@")
            stack[f"{self.modules.get(identity, identity)}{at}{count}"] = path.replace(*self.paths, 1), kind
        node.meta["nn_module_stack"] = stack


def _renamed(body: GraphModule, call: LayerCall) -> GraphModule:
    made = GraphModule(torch.nn.Module(), copy.deepcopy(body.graph))
    made.meta.update(body.meta)
    for node in made.graph.nodes:
        call.rename(node)
    return made


def is_visible(write: Write, trace: LayerTrace) -> bool:
    """Returns whether the write is to an object that existed before the traced call, and that the call can reach."""
    return type(write.target.mutation_type).__name__.endswith("Existing") or id(write.target) in trace.visible


def is_paired(variable: Any) -> bool:
    """Returns whether `Copy` compares this argument by its contents. Any other must be one object for all layers."""
    return type(variable) in (TensorVariable, _Size, Constant, _Tuple, _List, _Dict)


class Copy:
    """Pairs one call with `trace`, or raises `UnlikeError`. That only adds inputs and guards."""

    def __init__(
        self, tx: Any, scope: sources.Scope, watcher: Watcher, trace: LayerTrace, module: Any, arguments: Any
    ) -> None:
        self._tx, self._scope, self._watcher, self._trace, self._move = tx, scope, watcher, trace, sources.Mover()
        self._nodes: dict[Node, Node] = {}
        self._variables: dict[int, Any] = {}  # by the id of a variable of the trace
        self._objects: dict[int, Any] = {}  # by the id of a real object of the trace
        self._guards: list[Any] = []
        self._inputs: dict[str, Any] = {}
        self._factors: dict[Node, tuple[Any, torch.device]] = {}
        self._shared: dict[str, bool] = {}
        self._roots: list[Any] = []
        self._made, self._results = set(trace.nodes), dict[Any, Node]()
        self._add_root(trace.module, module)
        self._pair(trace.arguments, arguments)
        self._pair_indices()
        # The trace may have reached such a tensor in a second way, which is the same for every layer.
        pinned = tensor_layouts(trace.held.values())
        for old, new in self._nodes.items():
            _require(old is new or (old.op != "placeholder" and old not in pinned), "its argument is also shared")
        self._pair_state()
        self._check_writes()
        self._pair_inputs()
        for each in (trace.result, *(write.store[0][1] for write in trace.writes if write.store)):
            self._check_result(each)

    def _pair_indices(self) -> None:
        """Repeats what the trace did with its layer's ints, on those of this layer."""
        trace = self._trace
        for source, passes in trace.tests:
            _require(passes(self._number(source)), f"a comparison of {source.name} has another result")
        for lookup in trace.lookups:
            index = self._number(lookup.number)
            _require(0 <= index < len(lookup.items.items), "its index is out of range")
            found = lookup.items.items[index].realize()
            is_shared = id(lookup.items) in trace.used_lists or id(lookup.found) in trace.held
            _require(not is_shared or found is lookup.found or type(found) is Constant, "it reads other layers' items")
            self._pair_found(lookup.found, lookup.attributes, found)

    def _pair_state(self) -> None:
        """Compares all that the trace read of its layer, and of what it looked up, with the counterparts."""
        for guard in self._trace.guards:
            self._pair_guard(guard)
        for source in self._trace.unguarded.values():
            if not self._is_shared(source) and _is_literal(self._scope[source]):
                self._pair_literal(source)
        _require(len(set(map(id, self._objects.values()))) == len(self._objects), "it holds one object twice")

    def _pair_inputs(self) -> None:
        for source in self._inputs.values():
            self._pair_input(source)
        _require(len(set(self._nodes.values())) == len(self._nodes), "it is given one tensor twice")
        read = {each for node in self._made for each in node.all_input_nodes if each.op == "placeholder"}
        for node in read - self._nodes.keys() - self._factors.keys():
            is_tensor = isinstance(node.meta["example_value"], Tensor)
            _require(not is_tensor or self._is_shared(node.meta["grapharg"].source), f"{node.name} has no counterpart")

    def _add_root(self, old: Any, new: Any) -> None:
        _require(type(old.source) is type(new.source), "it is reached in another way")
        self._roots.append(root := sources.bare(old.source))
        known = self._move.roots.setdefault(root.name, sources.bare(new.source))
        _require(known.name == new.source.name, "it looks up two objects where the trace found one")
        self._variables[id(old)] = new

    def _number(self, source: Any) -> int:
        number = self._scope[self._move(source)]
        _require(type(number) is int, f"{source.name} is no int")
        return number

    def _pair(self, old: Any, new: Any) -> None:
        """Pairs two arguments, or containers of them."""
        if isinstance(old, dict):
            _require(list(old) == list(new), "it has other arguments")
            return self._pair(list(old.values()), list(new.values()))
        if type(old) in (list, tuple):
            _require(len(old) == len(new), "it has other arguments")
            for pair in zip(old, new, strict=True):
                self._pair(*pair)
            return None
        if old is not new:
            old, new = old.realize(), new.realize()
        old, new = old.unwrap(), new.unwrap()
        _require(type(old) is type(new), "an argument has another type")
        if type(old) in (TensorVariable, _Size):
            node = old.proxy.node
            expected = self._trace.before.get(node) or layout(node.meta["example_value"])
            _require(expected == layout(new.proxy.node.meta["example_value"]), "an argument has another layout")
            _require(old is new or not self._attributes(old) | self._attributes(new), "a tensor has attributes")
            _require(self._nodes.setdefault(node, new.proxy.node) is new.proxy.node, "it is given other tensors")
            self._variables[id(old)] = new
        elif type(old) in (_Tuple, _List):
            self._pair(old.items, new.items)
        elif type(old) is _Dict:
            self._pair(*({key.vt.as_python_constant(): each for key, each in d.items.items()} for d in (old, new)))
        elif old is not new:
            _require(type(old) is Constant and _is_same(old.value, new.value), "an argument differs")
        return None

    def _attributes(self, variable: Any) -> dict[str, Any]:
        return self._tx.output.side_effects.store_attr_mutations.get(variable, {})

    def _pair_found(self, old: Any, attributes: dict[str, Any], new: Any) -> None:
        """Pairs what the two layers find at their indices in a list."""
        if type(old) is not Object or old is new:
            return self._pair(old, new)
        if id(old) in self._variables:
            return _require(self._variables[id(old)] is new, "it looks up two objects where the trace found one")
        _require(type(new) is Object and type(old.value) is type(new.value), "it looks up another kind of object")
        _require(all(new is not each for each in self._variables.values()), "it looks up one object twice")
        _require(id(new) not in self._trace.read, "the trace read the object that it looks up")
        _require((old.source is None) == (new.source is None), "only one of the objects existed before the frame")
        self._pair(attributes, self._attributes(new))
        if old.source is not None:
            self._add_root(old, new)
        self._variables[id(old)] = new
        return None

    def _pair_guard(self, guard: Any) -> None:
        source, create = guard.originating_source, guard.create_fn
        if guard.create_fn_name() == "HASATTR":
            return self._pair_presence(guard)
        if self._is_shared(source):
            return None
        moved, kind = self._move(source), guard.create_fn_name()
        old, new = self._scope[source], self._scope[moved]
        if kind == "DUPLICATE_INPUT" and any(sources.is_under(create.keywords["source_b"], r) for r in self._roots):
            other = self._move(create.keywords["source_b"])
            _require(self._scope[other] is new, f"{source.name} refers to another object")
            create = functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=other)
        elif issubclass(type(self._watcher.built.get(source.name)), TensorVariable | _Size):
            _require(kind in _SHALLOW_GUARDS | _TENSOR_GUARDS or type(old) is int, f"{source.name} has {kind}")
            _require(_summary(old) == _summary(new), f"{source.name} differs")
            self._inputs[source.name] = source
            if kind in _TENSOR_GUARDS:
                return None
        elif kind == "TYPE_MATCH" and (factor := factors.known(self._tx.output).get(source.name)):
            self._factors[factor.proxy.node] = moved, factor.device
        elif _is_literal(old) and not isinstance(old, list | set):
            self._pair_literal(source)
        elif isinstance(old, types.FunctionType) or _is_callable_object(old):
            _require(kind == "CLOSURE_MATCH" or kind in _SHALLOW_GUARDS, f"{source.name} has {kind}")  # checks its code
        else:
            _require(kind in _SHALLOW_GUARDS or (_is_literal(old) and _is_same(old, new)), f"{source.name} has {kind}")
        return self._guards.append(Guard(moved, create))

    def _pair_literal(self, source: Any) -> None:
        old, new = self._scope[source], self._scope[self._move(source)]
        is_index = type(old) is int and source.name not in self._trace.used_numbers
        _require(is_index or _is_same(old, new), f"{source.name} differs")

    def _pair_presence(self, guard: Any) -> None:
        source = guard.originating_source
        owner, name = sources.attribute_tested(source, getattr(guard.create_fn, "keywords", {}))
        if not self._is_shared(owner):
            has = {hasattr(self._scope[each], name) for each in (owner, self._move(owner))}
            _require(len(has) == 1, f"only one has the attribute {name}")
            self._guards.append(Guard(self._move(source), guard.create_fn))

    def _is_shared(self, source: Any) -> bool:
        """Returns whether both layers reach one object here. Pairs those on the way, and guards where they meet."""
        if source is None or (moved := self._move(source)) is source:
            return source is not None
        if (name := source.name) not in self._shared:
            base = getattr(sources.bare(source), "base", None)
            is_root = any(root.name == name for root in self._roots)
            self._shared[name] = (not is_root and self._is_shared(base)) or self._meet(source, moved)
        return self._shared[name]

    def _meet(self, source: Any, moved: Any) -> bool:
        old, new = self._scope[source], self._scope[moved]
        _require(type(old) is type(new), f"{source.name} has another type")
        if type(old) in (list, set) or not _is_literal(old):
            if old is not new:
                self._pair_objects(old, new, source.name)
            elif isinstance(source, _TypeSource):
                self._guards.append(Guard(moved.base, GuardBuilder.TYPE_MATCH))
            elif source.name != moved.name and not _is_mutable(old):
                # Dynamo skips a function's guards while its owner's dict is unchanged, and so half of an alias guard.
                self._guards += [Guard(each, GuardBuilder.ID_MATCH) for each in (source, moved)]
            elif source.name != moved.name:
                self._guards.append(Guard(moved, functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=source)))
            return old is new
        return False

    def _pair_objects(self, old: Any, new: Any, name: str) -> None:
        if isinstance(old, types.MethodType):  # made anew on each access
            return _require(old.__func__ is new.__func__, f"{name} is another method")
        is_data = isinstance(old, torch.nn.Module | functools.partial) or not callable(old)
        is_data |= _is_callable_object(old)
        is_closure = isinstance(old, types.FunctionType) and old.__code__ is new.__code__
        is_data |= is_closure and old.__globals__ is new.__globals__
        if is_closure:  # torch 2.11 has no guards on these
            pairs = zip(_defaults(old), _defaults(new), strict=True)
            is_data &= all(a is b or (_is_literal(a) and _is_same(a, b)) for a, b in pairs)
        _require(is_data and not isinstance(old, types.ModuleType), f"{name} is another function")
        # Code that can reach an object in two ways may test its identity, as in `if self in special`.
        _require(self._watcher.met_twice.isdisjoint(map(id, (old, new))), f"{name} is also reached in another way")
        _require(self._objects.setdefault(id(old), new) is new, f"{name} is held once more")
        keys = [list(each) if isinstance(each, dict | set) else _attribute_names(each) for each in (old, new)]
        if isinstance(old, dict) and not _is_literal(tuple(keys[0])):
            raise UnlikeError(f"{name} has objects for keys")
        _require(_is_same(*keys), f"{name} has other keys")
        return _require(not isinstance(old, list | tuple) or len(old) == len(new), f"{name} has another length")

    def _check_writes(self) -> None:
        """Checks that no pending write changes what the copy would read, and that the trace's own can be repeated."""
        trace, new_roots = self._trace, list(self._move.roots.values())
        found = {
            id(each.found)
            for each in trace.lookups
            if self._variables.get(id(each.found), each.found) is not each.found
        }
        for write in (write for write in trace.writes if id(write.target) not in found):
            is_own = any(sources.is_under(write.target.source, root) for root in self._roots)
            _require(not is_own and type(write.target) is not TensorVariable, "it writes to itself or to a tensor")
        for place, write in enumerate(self._watcher.writes):
            target, is_old = write.target, place < trace.first_write
            roots = new_roots + self._roots * is_old
            _require(not any(sources.is_under(target.source, root) for root in roots), "the frame has written to it")
            if not is_old and id(target) not in found and is_visible(write, trace):
                is_unread = write.store and id(target) not in trace.read
                _require(is_unread or self._is_restored(write), "something that the trace read has changed")

    def _is_restored(self, write: Write) -> bool:
        """Returns whether the attribute has the value again that it had when the trace began."""
        if not write.store:
            return False
        target, name = write.target, write.store[0][0]
        then, now = self._trace.attributes.get(id(target), {}).get(name), self._attributes(target)[name]
        if then is now or type(now := now.unwrap()) is not Constant:
            return then is now
        if then is None:
            held = getattr(getattr(target, "value", None), "__dict__", {})
            return name in held and _is_literal(held[name]) and _is_same(held[name], now.value)
        return type(then.unwrap()) is Constant and _is_same(then.unwrap().value, now.value)

    def _pair_input(self, source: Any) -> None:
        """Makes a graph input of one of the layer's tensors or sizes, with the symbols of its counterpart."""
        old = self._watcher.built[source.name]
        moved = self._move(old.source if old.source.name == source.name else source)
        new = Builder(self._tx, moved)(self._scope[moved]).realize()
        _require(type(old) is type(new), f"{source.name} has another type")
        layouts = [layout(each.proxy.node.meta["example_value"]) for each in (old, new)]
        if type(old) is _Size:
            pairs = [(old.sym_num, new.sym_num)]
        else:
            _require(layouts[0].kind == layouts[1].kind and old.class_type is new.class_type, f"{source.name} differs")
            pairs = list(zip(layouts[0].numbers, layouts[1].numbers, strict=True))
        for theirs, ours in pairs:  # a comparison adds a guard
            is_same = formula(theirs) == formula(ours) or (hint(theirs) == hint(ours) and ours == theirs)
            _require(is_same, f"{source.name} has other sizes")
        _require(self._nodes.setdefault(old.proxy.node, new.proxy.node) is new.proxy.node, "it has other tensors")
        self._variables[id(old)] = new

    def _check_result(self, variable: Any) -> None:
        variable = variable.unwrap()
        if type(variable) is _Tuple:
            for each in variable.items:
                self._check_result(each)
        elif type(variable) is TensorVariable and (node := variable.proxy.node) in self._made:
            _require(not self._attributes(variable), "it sets an attribute of a tensor")
            own = self._trace.after[node]
            _require(formula(own.offset) == 0 and own.kind.is_plain, "it returns an odd view")
            _require(not own.kind.constant, "it returns a constant tensor")
            storage = storage_of(node.meta["example_value"])
            _require(self._results.setdefault(storage, node) is node, "two of its results share memory")
        elif type(variable) is Constant:
            _require(variable.source is None or type(variable.value) is not int, "it returns one of its ints")
        elif type(variable) is _Size:
            _require(variable.proxy.node not in self._made, "it returns a size")
        else:
            is_shared = id(variable) in self._trace.held and not is_paired(variable)
            _require(is_shared or type(variable) is TensorVariable, f"it returns a {type(variable).__name__}")
        if type(variable) in (TensorVariable, _Size) and id(variable) not in self._variables:
            node = variable.proxy.node
            _require(self._nodes.get(node, node) is node, "it returns an argument under another name")

    def emit(self, call: int) -> Any:
        """Adds the copy to the graph, with its guards and writes, and returns its result. `call` numbers the copy."""
        output, trace = self._tx.output, self._trace
        for guard in self._guards:
            guard.user_stack = trace.guards[0].user_stack
            output.guards.add(guard, collect_debug_stack=False)
        self._nodes |= {node: factors.input_for(self._tx, *each).proxy.node for node, each in self._factors.items()}
        modules = {str(old): str(id(new)) for old, new in self._objects.items() if isinstance(new, torch.nn.Module)}
        old, new = (_dotted(root.name) for root in (self._roots[0], self._move.roots[self._roots[0].name]))
        for node in trace.nodes:
            made = self._nodes[node] = output.graph.node_copy(node, lambda each: self._nodes.get(each, each))
            made.meta["layer_call"] = own = LayerCall(call, node.meta["layer_call"].number, modules, (old, new))
            own.rename(made)
            if node.op == "get_attr":  # the body of a checkpoint
                made.target = output.install_subgraph("layer_body", _renamed(output.nn_modules[node.target], own))
        for write in trace.writes:
            (name, value, *args), kwargs = write.store  # type: ignore[misc]
            target = self._variables.get(id(write.target), write.target)
            output.side_effects.store_attr(target, name, self._copy(value), *args, **kwargs)
        return self._copy(trace.result)

    def _copy(self, variable: Any) -> Any:
        variable = variable.unwrap()
        if type(variable) is _Tuple:
            return _Tuple([self._copy(each) for each in variable.items])
        if type(variable) is Constant:
            return Constant.create(variable.value)
        is_unseen = type(variable) is TensorVariable and id(variable) not in self._variables
        if is_unseen and (node := variable.proxy.node) in self._made:
            with self._tx.fake_mode:
                fake = new_like(self._trace.after[node])
            proxy = Proxy(self._nodes[node], self._tx.output.current_tracer)
            self._variables[id(variable)] = _wrap_result(fake, self._tx, proxy, {}, None, TensorVariable)
        return self._variables.get(id(variable), variable)


def _is_callable_object(value: Any) -> bool:
    """Returns whether Dynamo inlines the `__call__` of its class, and guards what that reads of it."""
    return callable(value) and isinstance(type(value).__call__, types.FunctionType) and not isinstance(value, type)


def _attribute_names(value: Any) -> list[str]:
    """Leaves out the mark that Dynamo puts on a weight's inner tensors as it meets them."""
    return [name for name in getattr(value, "__dict__", ()) if name != "_dynamo_static_input_type"]


def _defaults(function: types.FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _is_mutable(value: Any) -> bool:
    if isinstance(value, torch.nn.Module | Tensor | dict | list | set):
        return True
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, types.ModuleType | enum.Enum)


def _summary(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    flags = (value.dtype, value.device, value.requires_grad, value.is_inference())
    return type(value), value.shape, value.stride(), flags, subclasses.kind_of(value)


def _is_same(old: Any, new: Any) -> bool:
    return repr(old) == repr(new)  # which tells 1 from True and 0.0 from -0.0


def _dotted(name: str) -> str:
    """Returns a source's name as a module stack spells it."""
    return re.sub(r"\._modules\['([^']+)'\]", r".\1", name)
