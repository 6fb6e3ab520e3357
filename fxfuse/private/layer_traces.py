"""Records all that Dynamo reads, writes and emits while it traces one call of a layer."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from torch.fx import Node

from fxfuse.private import sources
from fxfuse.private.layer_layouts import layout
from fxfuse.private.names import find

Variable: Any = find("torch._dynamo.variables.base.VariableTracker")
Constant: Any = find("torch._dynamo.variables.constant.ConstantVariable")
ListLike: Any = find("torch._dynamo.variables.lists.BaseListVariable")
Lazy: Any = find("torch._dynamo.variables.lazy.LazyVariableTracker")
TensorVariable: Any = find("torch._dynamo.variables.tensor.TensorVariable")
Builder: Any = find("torch._dynamo.variables.builder.VariableBuilder")
Object: Any = find("torch._dynamo.variables.user_defined.UserDefinedObjectVariable")
_AttrSource = find("torch._dynamo.source.AttrSource")
_SideEffects: Any = find("torch._dynamo.side_effects.SideEffects")
_Translator: Any = find("torch._dynamo.symbolic_convert.InstructionTranslatorBase")
_PATCHED = (
    *(
        find("torch._dynamo.side_effects.SideEffects.store_attr"),
        find("torch._dynamo.side_effects.SideEffects.mutation"),
    ),
    find("torch._dynamo.side_effects.SideEffects.has_pending_mutation_of_attr"),
    find("torch._dynamo.symbolic_convert.InstructionTranslatorBase.step"),
)
_COMPARISONS = {"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne, ">": operator.gt}
_COMPARISONS |= {">=": operator.ge}


@dataclass(frozen=True)
class Write:
    """A change to a Python object. `store` has the arguments of `store_attr` if it sets an attribute."""

    target: Any
    store: tuple[tuple[Any, ...], dict[str, Any]] | None = None


@dataclass(frozen=True)
class Lookup:
    """`items[number]`, where `number` is an int that the layer holds, as in `cache.layers[self.layer_idx]`."""

    number: Any  # its source
    items: Any
    found: Any
    attributes: dict[str, Any]  # those that the trace had set on `found` by then


@dataclass(eq=False)
class LayerTrace:
    module: Any
    arguments: Any
    modes: Any
    first_write: int  # its place in the `Watcher`'s list
    visible: dict[int, Any]  # by id, the variables that existed before the call and that it can reach
    before: dict[Node, Any]  # the layout of each tensor among those
    attributes: dict[int, dict[str, Any]]  # by a variable's id, the attributes that the frame had set on it by then
    nodes: list[Node] = field(default_factory=list)
    result: Any = None
    writes: list[Write] = field(default_factory=list)
    guards: list[Any] = field(default_factory=list)
    unguarded: dict[str, Any] = field(default_factory=dict)  # the sources that it read, if Dynamo guards none there
    read: dict[int, Any] = field(default_factory=dict)  # the objects whose attributes it read
    lookups: list[Lookup] = field(default_factory=list)
    tests: list[tuple[Any, Callable[[int], bool]]] = field(default_factory=list)  # comparisons of the layer's ints
    used_numbers: set[str] = field(default_factory=set)  # the sources of the ints that it used in any other way
    used_lists: set[int] = field(default_factory=set)  # likewise, the ids of lists
    held: dict[int, Any] = field(default_factory=dict)  # the variables that it could reach through shared objects
    after: dict[Node, Any] = field(default_factory=dict)  # the layouts of its own tensors, as it returned

    @property
    def roots(self) -> list[Any]:
        """The sources of the layer and of the objects that it has looked up."""
        owners = (self.module, *(lookup.found for lookup in self.lookups))
        return [sources.bare(each.source) for each in owners if each.source is not None]


def reachable(roots: Any, barred: Iterable[Any] = ()) -> dict[int, Any]:
    """Returns the variables in `roots` by id, with those that they contain, unless only a `barred` one does."""
    found: dict[int, Any] = {}
    seen: dict[int, Any] = {}

    def add(variable: Any) -> None:
        found[id(variable)] = variable
        if isinstance(items := vars(variable).get("items"), dict | set):  # `visit` leaves out the keys
            Variable.visit(add, [key.vt for key in items], seen)

    with contextlib.ExitStack() as stack:
        for each in barred:
            stack.enter_context(mock.patch.dict(vars(each), items=[]))
        Variable.visit(add, roots, seen)
    return found


class Watcher:
    """Watches one trace of a frame. While `trace` is set, it fills that in too."""

    def __init__(self) -> None:
        self.writes: list[Write] = []
        self.built: dict[str, Any] = {}  # the variable made for each source
        self.met_twice: set[int] = set()  # the ids of the objects that were reached through two different sources
        self.trace: LayerTrace | None = None
        # The source of an int, and a list, whose use by the current instruction is on record.
        self._explained: tuple[str, Any] = ("", None)

    def reset(self) -> None:
        vars(self).update(vars(Watcher()))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Patches Dynamo. Hold its lock."""

        def store_attr(effects: Any, item: Any, *args: Any, **kwargs: Any) -> Any:
            self.writes.append(Write(item, (args, kwargs)))
            return stock["store_attr"](effects, item, *args, **kwargs)

        def mutation(effects: Any, item: Any) -> Any:
            self.writes.append(Write(item))
            return stock["mutation"](effects, item)

        def build(builder: Any, value: Any) -> Any:
            effects, name = builder.tx.output.side_effects, builder.source.name
            first = effects[value].source if value in effects else builder.source
            # A reference back to an object's owner, as a substitute `forward` has, leads to nothing that is shared.
            if first is None or not (first.name == name or sources.is_under(builder.source, sources.bare(first))):
                self.met_twice.add(id(value))
            self._use(builder.source, value)
            if self.trace is not None:
                self.trace.unguarded[name] = builder.source
            made = self.built[name] = stock["__call__"](builder, value)
            return made

        patches = ((_SideEffects, "store_attr", store_attr), (_SideEffects, "mutation", mutation))
        with _patched((*patches, (Builder, "__call__", build))) as stock:
            yield

    @contextlib.contextmanager
    def recording(self, trace: LayerTrace) -> Iterator[None]:
        def has_pending(effects: Any, item: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            trace.read[id(item)] = item
            if (
                item.source is not None
                and issubclass(type(item), Object)
                and name in getattr(item.value, "__dict__", ())
            ):
                source = _AttrSource(item.source, name)
                trace.unguarded[source.name] = source
            return stock["has_pending_mutation_of_attr"](effects, item, name, *args, **kwargs)

        def step(tx: Any) -> Any:
            outer, self._explained = self._explained, ("", None)
            try:
                if tx.instruction_pointer is not None and len(tx.stack) > 1:
                    self._explain(tx, trace, tx.instructions[tx.instruction_pointer], *tx.stack[-2:])
                return stock["step"](tx)
            finally:
                self._explained = outer

        def value(constant: Any) -> Any:
            self._use(constant.source, held := vars(constant)["value"])
            return held

        def items(sequence: Any) -> Any:
            if sequence is not self._explained[1]:
                trace.used_lists.add(id(sequence))
            return vars(sequence)["items"]

        patches = ((_SideEffects, "has_pending_mutation_of_attr", has_pending), (_Translator, "step", step))
        with _patched(patches) as stock, _watched(Constant, value), _watched(ListLike, items):
            self.trace = trace
            try:
                yield
            finally:
                self.trace = None

    def _use(self, source: Any, value: Any) -> None:
        if self.trace is not None and type(value) is int and source is not None and source.name != self._explained[0]:
            self.trace.used_numbers.add(source.name)

    def _explain(self, tx: Any, trace: LayerTrace, instruction: Any, left: Any, right: Any) -> None:
        """Records an instruction that indexes a list by one of the layer's ints, or compares one with a constant."""
        is_lookup = instruction.opname == "BINARY_SUBSCR" or (instruction.opname, instruction.arg) == ("BINARY_OP", 26)
        if (instruction.opname, instruction.arg) == ("CALL", 1) and any(map(_is_len, tx.stack[-3:-1])):
            self._explained = ("", right.realize())
        if not is_lookup and instruction.opname not in ("COMPARE_OP", "IS_OP"):
            return
        root = sources.bare(trace.module.source)
        own = [sources.is_under(getattr(each, "source", None), root) and _is_int(each) for each in (left, right)]
        if own[0] == own[1] or (is_lookup and own[0]):
            return
        number, other = (left, right) if own[0] else (right, left)
        other = other.realize()
        self._explained = (number.source.name, other)
        index = number.realize().as_python_constant()
        if is_lookup and _is_shared_list(other, trace) and 0 <= index < len(other.items):
            found = other.items[index].realize()
            attributes = dict(tx.output.side_effects.store_attr_mutations.get(found, {}))
            trace.lookups.append(Lookup(number.source, other, found, attributes))
            trace.before |= tensor_layouts(reachable([found, attributes]).values()) | trace.before
        elif instruction.opname == "IS_OP" and type(other) is Constant and other.value is None:
            pass
        elif instruction.opname == "COMPARE_OP" and type(other) is Constant and type(bound := other.value) is int:
            stock = _COMPARISONS[instruction.argval]
            test = (lambda n: stock(n, bound)) if own[0] else (lambda n: stock(bound, n))
            trace.tests.append((number.source, lambda n: test(n) == test(index)))
        else:
            self._explained = ("", None)
            self._use(number.source, index)


def _is_shared_list(variable: Any, trace: LayerTrace) -> bool:
    """Returns whether it is a list that existed before the call, and that no layer owns."""
    if not isinstance(variable, ListLike) or any(sources.is_under(variable.source, root) for root in trace.roots):
        return False
    is_new = type(variable.mutation_type).__name__.endswith("New")
    return id(variable) in trace.visible or (variable.source is not None and not is_new)


def _is_len(variable: Any) -> bool:
    if issubclass(type(variable), Lazy) and not variable.is_realized():
        return variable.original_value() is len
    return vars(variable.unwrap()).get("fn") is len


def _is_int(variable: Any) -> bool:
    if issubclass(type(variable), Lazy) and not variable.is_realized():
        return type(variable.original_value()) is int
    return type(variable := variable.unwrap()) is Constant and type(vars(variable)["value"]) is int


def tensor_layouts(variables: Any) -> dict[Node, Any]:
    nodes = (each.proxy.node for each in variables if issubclass(type(each), TensorVariable))
    return {node: layout(node.meta["example_value"]) for node in nodes}


def _watched(kind: type, getter: Callable[[Any], Any]) -> Any:
    """Sends each read of one attribute through `getter`, which has the attribute's name, inside the block."""
    name = getter.__name__
    return mock.patch.object(
        kind, name, property(getter, lambda own, held: vars(own).update({name: held})), create=True
    )


@contextlib.contextmanager
def _patched(patches: Any) -> Iterator[dict[str, Any]]:
    """Sets each `(owner, name, function)` inside the block, and yields the functions that they replace."""
    stock = {name: getattr(owner, name) for owner, name, _ in patches}
    with contextlib.ExitStack() as stack:
        for owner, name, function in patches:
            stack.enter_context(mock.patch.object(owner, name, function))
        yield stock
