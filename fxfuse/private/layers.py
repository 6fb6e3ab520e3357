"""Makes Dynamo trace one of each kind of layer, and copy that trace for the others."""

from __future__ import annotations

import contextlib
import itertools
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import Node

from fxfuse.private import sources, storage_of, subclasses, tree_leaves
from fxfuse.private.layer_copies import Copy, LayerCall, UnlikeError, is_paired, is_visible
from fxfuse.private.layer_layouts import layout
from fxfuse.private.layer_traces import LayerTrace, Watcher, reachable, tensor_layouts
from fxfuse.private.names import find

_Module: Any = find("torch._dynamo.variables.nn_module.UnspecializedNNModuleVariable")
_CHECKPOINT = find("torch._higher_order_ops.wrap.tag_activation_checkpoint")
log = logging.getLogger("fxfuse.layers")

_WITHOUT_RESULT = re.compile("setitem|assert|^_check|_log_api_usage|_set_grad_enabled|_autocast$")
# Dynamo reports each change of these, unlike one of a generator.
_PLAIN_VARIABLES = {
    *("TensorVariable", "SymNodeVariable", "ConstantVariable", "EnumVariable", "SliceVariable", "DeletedVariable"),
    *("BaseListVariable", "ConstDictVariable", "SetVariable", "CellVariable", "LazyVariableTracker"),
    *("UserDefinedObjectVariable", "UserDefinedClassVariable", "PythonModuleVariable", "FunctoolsPartialVariable"),
    *("BaseUserFunctionVariable", "BaseTorchVariable", "BuiltinVariable", "BaseBuiltinVariable"),
}
_MIN_SIBLINGS = 3
_MAX_TRACES = 8  # for each class; layers that keep differing are no longer compared


def find_layers(arguments: Iterable[Any]) -> dict[int, set[int]]:
    """Maps the id of each module that has children and several siblings of its class to the ids of its ancestors."""
    layers: dict[int, set[int]] = {}
    modules = (each for each in arguments if isinstance(each, torch.nn.Module))
    waiting = [(each, set[int]()) for each in modules if "_modules" in vars(each)]  # one that is being built has none
    while waiting:
        module, ancestors = waiting.pop()
        children, ancestors = list(module.children()), ancestors | {id(module)}
        counts = Counter(map(type, children))
        waiting += [(child, ancestors) for child in children if id(child) not in ancestors]
        for child in children:
            if counts[type(child)] >= _MIN_SIBLINGS and next(child.children(), None) is not None:
                layers[id(child)] = layers.get(id(child), set()) | ancestors
    return layers


class LayerCopier:
    """Handles the calls of `layers` in one frame."""

    def __init__(self, layers: dict[int, set[int]]) -> None:
        self._layers, self._watcher = layers, Watcher()
        self._start(None)

    def _start(self, output: Any) -> None:
        """Forgets an earlier attempt, since Dynamo starts a frame again after it meets a graph break."""
        self._traced = self._copied = 0
        self._traces: dict[type, list[LayerTrace]] = defaultdict(list)
        self._misses: Counter[type] = Counter()
        self._last: Node | None = None
        self._scope = output and sources.Scope(output.local_scope, output.global_scope)
        self._watcher.reset()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Patches Dynamo. Hold its lock."""
        if not self._layers:
            yield
            return
        stock, translator = _Module.call_function, find("torch._dynamo.symbolic_convert.InstructionTranslator")

        def call_function(module: Any, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            is_plain = type(module) is _Module and module.source is not None and tx.output.is_root_tracer()
            if not is_plain or id(module.value) not in self._layers or self._watcher.trace is not None:
                return stock(module, tx, args, kwargs)
            return self._call(tx, module, [list(args), dict(kwargs)], lambda: stock(module, tx, args, kwargs))

        def run(tx: Any, stock: Any = translator.run) -> Any:
            self._start(tx.output)
            return stock(tx)

        calls = mock.patch.object(_Module, "call_function", call_function)
        with self._watcher.installed(), calls, mock.patch.object(translator, "run", run):
            try:
                yield
                log.debug("Dynamo traced %d layers, and copied %d", self._traced, self._copied)
            finally:
                self._start(None)  # the traces refer to the model

    def _call(self, tx: Any, module: Any, arguments: Any, inline: Callable[[], Any]) -> Any:
        graph, kind, number = tx.output.graph, type(module.value), self._traced + self._copied
        if any(map(_may_switch_state, _nodes_after(self._last, graph))):
            self._traces.clear()
        try:
            if (copy := self._copy_for(tx, module, arguments)) is not None:
                self._copied += 1
                return copy.emit(number)
            self._traced += 1
            self._misses[kind] += 1
            if self._misses[kind] > _MAX_TRACES:
                self._traces.clear()  # this call is not watched for a switch of state
                return inline()
            return self._record(tx, module, arguments, inline, number)
        finally:
            self._last = _last_call(graph)

    def _copy_for(self, tx: Any, module: Any, arguments: Any) -> Copy | None:
        for trace in reversed(self._traces[type(module.value)]):
            try:
                if trace.modes == _modes(tx):
                    return Copy(tx, self._scope, self._watcher, trace, module, arguments)
            # The others arise where this layer lacks something that the traced one has.
            except (UnlikeError, AttributeError, LookupError, NotImplementedError, ValueError) as error:
                log.debug("%s is unlike %s: %s", module.source.name, trace.module.source.name, error)
        return None

    def _record(self, tx: Any, module: Any, arguments: Any, inline: Callable[[], Any], number: int) -> Any:
        output, effects, watcher = tx.output, tx.output.side_effects, self._watcher
        given, last, other_effects = reachable(arguments), _last_call(output.graph), _other_effects(output)
        trace = LayerTrace(
            module,
            arguments,
            _modes(tx),
            first_write=len(watcher.writes),
            visible=reachable([arguments, list(effects.id_to_variable.values()), effects.store_attr_mutations]),
            before=tensor_layouts(given.values()),
            attributes={id(owner): dict(held) for owner, held in effects.store_attr_mutations.items()},
        )
        with watcher.recording(trace):
            trace.result = inline()
        trace.nodes = _nodes_after(last, output.graph)
        self._complete(trace, given.values(), output)
        if any(map(_may_switch_state, trace.nodes)) or trace.modes != _modes(tx):
            self._traces.clear()
            reason: str | None = "it switches a setting of torch"
        elif other_effects != _other_effects(output):
            reason = "it draws a Python random number, logs or registers a hook"
        else:
            reason = self._why_unique(trace, given.values(), output)
        if reason:
            log.debug("the trace of %s cannot be copied: %s", module.source.name, reason)
        else:
            for node in trace.nodes:
                node.meta["layer_call"] = LayerCall(number, number)
            self._traces[type(module.value)].append(trace)
        return trace.result

    def _complete(self, trace: LayerTrace, given: Collection[Any], output: Any) -> None:
        """Fills in what a trace wrote, returned and could reach, and the sources that it depends on."""
        earlier, own = self._watcher.writes[: trace.first_write], self._watcher.writes[trace.first_write :]
        last_writes = {(id(write.target), write.store and write.store[0][0]): write for write in own}
        trace.writes = [write for write in last_writes.values() if is_visible(write, trace)]
        trace.after = tensor_layouts(reachable([trace.result, [write.store for write in trace.writes]]).values())

        found = {id(lookup.found) for lookup in trace.lookups}
        shared = [trace.attributes.get(owner) for owner in trace.read if owner not in found]
        shared += [write.target for write in earlier if not write.store and write.target.source]
        shared += [each for each in given if not is_paired(each)]
        trace.held = reachable(shared, barred=[lookup.items for lookup in trace.lookups])

        roots = trace.roots

        def is_own(source: Any) -> bool:
            return any(sources.is_under(source, root) for root in roots)

        trace.guards = [guard for guard in output.guards if is_own(guard.originating_source)]
        guarded = {guard.name for guard in trace.guards}
        trace.unguarded = {name: each for name, each in trace.unguarded.items() if is_own(each) and name not in guarded}

    def _why_unique(self, trace: LayerTrace, given: Collection[Any], output: Any) -> str | None:
        if any(not write.store or write.store[1].get("mutated_source") for write in trace.writes):
            return "it changes a list or a dict that layers share"
        if not all(_can_copy(node, output) for node in trace.nodes):
            return "it has a size that depends on the data, or a subgraph"
        made = tree_leaves([node.meta.get("example_value") for node in trace.nodes if node.op != "placeholder"])
        if any(map(subclasses.is_wrapper, made)):
            return "it makes a tensor subclass"
        if any(layout(node.meta["example_value"]) != before for node, before in trace.before.items()):
            return "it changes the layout of an argument"
        own = id(trace.module.value)
        siblings = {layer for layer, ancestors in self._layers.items() if ancestors == self._layers[own]} - {own}
        met = (*given, *trace.read.values(), *trace.held.values())
        if any(id(each.value) in self._layers[own] | siblings for each in met if issubclass(type(each), _Module)):
            return "it can reach the other layers"
        # A part of a layer that all layers are given has a source under that layer, but must not be moved with it.
        owners = [*trace.roots, *itertools.islice(sources.chain(trace.roots[0]), 1, 2)]  # the last holds all siblings
        for each in (*given, *trace.held.values()):
            if any(sources.is_under(each.source, owner) for owner in owners):
                return f"it is given {each.source.name}, which belongs to one layer"
            if _PLAIN_VARIABLES.isdisjoint(kind.__name__ for kind in type(each).__mro__):
                return f"it can reach a {type(each).__name__}, whose state may change unseen"
        return "it returns a view of an input" if _returns_view_of_input(trace) else None


def _can_copy(node: Node, output: Any) -> bool:
    if node.op != "get_attr":
        return not node.meta.get("unbacked_bindings")
    is_checkpoint = all(user.target is _CHECKPOINT for user in node.users) and node.users
    steps = output.nn_modules[node.target].graph.nodes if is_checkpoint else [node]
    return not any(step.op == "get_attr" or step.meta.get("unbacked_bindings") for step in steps)


def _modes(tx: Any) -> Any:
    autocast = [(torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in ("cpu", "cuda")]
    return torch.is_grad_enabled(), autocast, list(map(id, tx.symbolic_torch_function_state.mode_stack))


def _other_effects(output: Any) -> Any:
    """Counts the effects that Dynamo keeps outside the graph and outside its record of writes."""
    kept = (output.side_effects.tensor_hooks, output.random_calls, output.backward_state, output.root_tx.debug_locals)
    return [*map(len, kept), output.should_exit]


def _last_call(graph: torch.fx.Graph) -> Node | None:
    return next((node for node in reversed(graph.nodes) if node.op != "placeholder"), None)


def _nodes_after(last: Node | None, graph: torch.fx.Graph) -> list[Node]:
    found = []
    for node in reversed(graph.nodes):
        if node is last:
            break
        found += [node] * (node.op != "placeholder")
    return found[::-1]


def _may_switch_state(node: Node) -> bool:
    """Returns whether the call may change a setting that `_modes` does not see. Such a call has no traced result."""
    is_known = _WITHOUT_RESULT.search(getattr(node.target, "__name__", ""))
    return node.op == "call_function" and node.meta.get("example_value") is None and not is_known


def _returns_view_of_input(trace: LayerTrace) -> bool:
    own = set(trace.nodes)
    read = [source.meta.get("example_value") for node in own for source in node.all_input_nodes if source not in own]
    outside = {storage_of(leaf) for leaf in tree_leaves(read) if isinstance(leaf, Tensor)}
    return any(node in own and storage_of(node.meta["example_value"]) in outside for node in trace.after)
