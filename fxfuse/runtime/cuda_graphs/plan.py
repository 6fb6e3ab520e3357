"""Works out whether a fused graph can run as a CUDA graph, what a replay must copy, and whether it saves time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from fxfuse import private
from fxfuse.patterns.effects import changes_shape, is_barrier, is_foreign, is_ordered, name_of, written_by
from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, is_op, is_tensor, shape, value
from fxfuse.private import OpOverload, formula, hint, schema, storage_of, tree_leaves, user_kernels
from fxfuse.private.opaque_calls import subclass_call
from fxfuse.private.subclasses import inner_paths, is_wrapper, plain_tensors
from fxfuse.runtime.cuda_graphs.foreign import why_unsafe
from fxfuse.runtime.ops import runs_kernel

# Estimates, not measurements: Python's time for one launch, and the memory speed of a recent data-centre GPU.
LAUNCH_SECONDS = 20e-6
BYTES_PER_SECOND = 2e12

_INDEXERS = (aten.index, aten.index_put, aten.index_put_)
_COLLECTIVES = {f"_c10d_functional::{name}" for name in ("all_reduce", "all_gather_into_tensor", "wait_tensor")}
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe}


@dataclass(frozen=True)
class Plan:
    """How to replay one graph. Its inputs are listed by position, and one that is in no list is never read.

    The tensors inside a wrapper subclass take its place, and are numbered after the graph's own inputs.
    """

    device: torch.device
    numbers: tuple[int, ...]  # the symbolic sizes and strides, which Dynamo passes as ints
    pinned: tuple[int, ...]  # used at their own address: weights, buffers and every input that is written
    written: tuple[int, ...]
    # Those that must be put back before the call can be repeated, or None if a write may reach beyond its input.
    restored: tuple[int, ...] | None
    copied: tuple[int, ...]
    has_kernels: bool  # it calls generated kernels
    groups: frozenset[str]  # the process groups of its collectives
    launches: int
    symbols: tuple[Any, ...]  # one for each of `numbers`
    # Formulas in the symbols: the bytes that go in and out through copies, and those of all new tensors.
    copied_bytes: Any
    work_bytes: Any
    inner: tuple[tuple[int, str], ...] = ()  # for each inner tensor, the place of its wrapper and its attribute there
    foreign: tuple[str, ...] = ()  # the other libraries' ops and tensor subclasses, whose host code a replay skips

    def with_inner(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return (*args, *(operator.attrgetter(path)(args[place]) for place, path in self.inner))

    def held_bytes(self, args: Sequence[Any]) -> int:
        return self._evaluate(self.copied_bytes, args)

    def saves_time(self, args: Sequence[Any]) -> bool:
        """Returns whether launching the kernels takes the host longer than their memory traffic takes the device."""
        # Otherwise the launches hide behind the device's work, and a replay only adds its copies and holds memory.
        moved = 2 * self._evaluate(self.work_bytes + self.copied_bytes, args)
        return moved / BYTES_PER_SECOND < self.launches * LAUNCH_SECONDS

    def _evaluate(self, size: Any, args: Sequence[Any]) -> int:
        known = {s: sympy.Integer(args[place]) for s, place in zip(self.symbols, self.numbers, strict=True)}
        return int(size.xreplace(known))


def plan(graph: Graph, *, folds_constants: bool) -> Plan | str:
    """Returns the plan for replaying a re-traced Dynamo graph, or the reason why it cannot be replayed.

    `folds_constants` is true under Inductor, where a CPU scalar that the graph makes is never copied to the device.
    """
    inputs = list(graph.find_nodes(op="placeholder"))
    used = {place: node for place, node in enumerate(inputs) if is_tensor(node) and node.users}
    wrappers = {place: used.pop(place) for place in list(used) if is_wrapper(value(used[place]))}
    returns_wrapper = any(is_wrapper(value(node)) for node in graph.output_node().all_input_nodes)
    if returns_wrapper or not all(map(_is_resident, wrappers.values())):
        return "an argument or a result is a tensor subclass, which a replay cannot copy"
    inner = [(place, path) for place, node in wrappers.items() for path in inner_paths(value(node))]
    for place, path in inner:
        used[len(inputs)] = held = Graph().placeholder("inner")
        held.meta.update(val=operator.attrgetter(path)(value(inputs[place])), is_parameter=True)
        inputs.append(held)
    devices = sorted({value(node).device for node in used.values()}, key=str)
    if len(devices) != 1:
        return f"its inputs are on {' and '.join(map(str, devices)) or 'no device'}"
    if reason := next(_obstacles(graph, inputs, devices[0], folds_constants), None):
        return reason
    nodes = list(_with_steps(graph))

    written = {storage for node in graph.nodes for target in written_by(node) for storage in _storages(target)}
    # `as_strided` may reach beyond a tensor's own elements, which a copy would not hold.
    reached = {storage for node in nodes if is_op(node, aten.as_strided) for storage in _storages(node)}
    kept = written | reached
    pinned = [place for place, node in used.items() if _is_resident(node) or _storages(node).keys() & kept]
    copied = [place for place in used if place not in pinned]
    changed = [place for place in pinned if _storages(inputs[place]).keys() & written]

    known = {storage: None for node in inputs for storage in _storages(node)}
    made: dict[Hashable, Any] = {}
    launches = 0
    for node in nodes:
        new = {s: _bytes(tensor) for s, tensor in _storages(node).items() if s not in known and s not in made}
        launches += bool(new or written_by(node))
        made |= new
    returned = {storage for node in graph.output_node().all_input_nodes for storage in _storages(node)} & made.keys()
    if any(
        _extends(node, {inputs[place] for place in copied}) and _storages(node).keys() & returned
        for node in graph.nodes
    ):
        return "it appends to a cache, so its shapes change with every step; a static cache keeps them"
    if launches <= len(copied) + len(returned) + 1:
        return f"its {launches} launches are no more than those of a replay with its copies"

    numbers = [place for place, node in enumerate(inputs) if isinstance(value(node), torch.SymInt | int)]
    symbols = [sympy.sympify(formula(value(inputs[place]))) for place in numbers]
    layouts = [formula(n) for node in used.values() for n in (*value(node).shape, *value(node).stride())]
    work_bytes = sympy.Add(*made.values())
    if not all(sympy.sympify(n).free_symbols <= set(symbols) for n in (*layouts, work_bytes)):
        return "not all of its sizes are inputs"
    return Plan(
        device=devices[0],
        numbers=tuple(p for p, symbol in zip(numbers, symbols, strict=True) if symbol.free_symbols),
        pinned=tuple(pinned),
        written=tuple(changed),
        restored=None if written & reached else tuple(p for p in changed if not _is_plain_cache(inputs[p])),
        copied=tuple(copied),
        has_kernels=any(map(runs_kernel, (node.target for node in graph.nodes))),
        groups=frozenset(filter(None, map(_group_of, graph.nodes))),
        launches=launches - len(copied) - len(returned) - 1,
        symbols=tuple(symbol for symbol in symbols if symbol.free_symbols),
        copied_bytes=sympy.Add(*(_bytes(value(inputs[place])) for place in copied), *(made[s] for s in returned)),
        work_bytes=work_bytes,
        inner=tuple(inner),
        foreign=tuple(dict.fromkeys(map(_library_name, filter(is_foreign, nodes)))),
    )


def _with_steps(graph: Graph) -> Iterator[Node]:
    """Yields the nodes, and before each call on a tensor subclass the ops that it comes down to."""
    for node in graph.nodes:
        yield from call.steps if (call := subclass_call(node)) else ()
        yield node


def _library_name(node: Node) -> str:
    return call.kind.__name__ if (call := subclass_call(node)) else name_of(node)


def _obstacles(graph: Graph, inputs: Sequence[Node], device: torch.device, folds_constants: bool) -> Iterator[str]:
    """Yields the reasons why `graph` cannot be replayed. A replay repeats the device's work, but not the host's."""
    if not private.restores_modes(graph):
        yield "it leaves grad mode or autocast switched"
    outside = {storage for node in inputs for storage in _storages(node)}
    constants: set[Node] = set()
    reason_of = functools.cache(why_unsafe)
    for node in _with_steps(graph):
        if node.op == "output" or (node.op == "placeholder" and not node.users):
            continue
        tensors = _storages(node).values()
        if call := subclass_call(node):
            if call.writes or any(map(_group_of, call.steps)):
                yield f"{call} writes in place, or communicates with other ranks"
        elif user_kernels.is_launch(node):
            continue
        elif is_foreign(node) and (reason := reason_of(node.target)):
            yield f"{node.target} {reason}"
        elif is_barrier(node) and not private.switches_mode(node):
            yield f"the effects of {node.name} are unknown"
        elif _waits_for_device(node):
            yield f"{node.name} needs values from the device on the host"
        elif _is_random_or_on_host(node):
            yield f"{node.name} draws random numbers or works on the host"
        elif (
            written_by(node) and (changes_shape(node) or is_op(node, aten.detach_)) and _storages(node).keys() & outside
        ):
            yield f"{node.name} changes the shape of an input"
        elif any(t.layout != torch.strided or t.is_conj() or t.is_neg() for t in tensors):
            yield f"{node.name} is not a plain strided tensor"
        elif any(tensor.device != device for tensor in tensors):
            if any(t.dim() or t.device.type != "cpu" for t in tensors) or not constants.issuperset(
                node.all_input_nodes
            ):
                yield f"{node.name} is not on {device}"
            constants.add(node)
        elif is_op(node, aten.to, private.TO_COPY) and first_input(node) in constants and not folds_constants:
            yield f"{node.name} copies a constant from the CPU"
    if constants.intersection(graph.output_node().all_input_nodes):
        yield f"an output is not on {device}"


def _waits_for_device(node: Node) -> bool:
    numbers = [n for leaf in tree_leaves(value(node)) for n in (leaf.shape if isinstance(leaf, Tensor) else [leaf])]
    if any(n is not None and hint(n) is None for n in numbers):
        return True
    if is_op(node, *_INDEXERS):  # these always carry the tag, but only a boolean index makes the host wait
        return any(i is not None and dtype(i) in (torch.bool, torch.uint8) for i in arguments(node)["indices"])
    return isinstance(node.target, OpOverload) and not _WAITS.isdisjoint(node.target.tags)


def _is_random_or_on_host(node: Node) -> bool:
    if not is_ordered(node):
        return False
    op: Any = node.target
    if op.name() in _COLLECTIVES:
        return False
    if is_foreign(node):
        return torch.Tag.nondeterministic_seeded in op.tags
    is_check = op.namespace == "aten" and not schema(op).returns and "print" not in op.name()
    return not is_check and op.namespace not in ("fxfuse", "prims")


def _group_of(node: Node) -> str | None:
    is_collective = isinstance(node.target, OpOverload) and node.target.name() in _COLLECTIVES
    return arguments(node).get("group_name") if is_collective else None


def _is_plain_cache(node: Node) -> bool:
    """Returns whether one generated kernel alone uses the input. It stores its new keys before it reads any."""
    users = [user for user in node.users if user.op != "output" and not is_op(user, aten.sym_size)]
    return len(users) == 1 and runs_kernel(users[0].target) and tree_leaves(users[0].args).count(node) == 1


def _is_resident(node: Node) -> bool:
    return bool(node.meta.get("is_parameter")) or private.has_static_address(node)


def _extends(node: Node, inputs: set[Node]) -> bool:
    if not is_op(node, aten.cat):
        return False
    named = arguments(node)
    first = named["tensors"][0]
    return first in inputs and shape(first)[1:] != () and not isinstance(shape(first)[named["dim"]], int)


def _storages(node: Node) -> dict[Hashable, Tensor]:
    return {storage_of(leaf): leaf for leaf in plain_tensors(value(node))}


def _bytes(tensor: Tensor) -> Any:
    return sympy.Mul(tensor.element_size(), *map(formula, tensor.shape))
