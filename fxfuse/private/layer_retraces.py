"""Re-traces one of each kind of layer to ATen, and copies the result for the calls that `layers` marked as copies."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy

from fxfuse.private import FakeTensor, storage_of, tree_leaves, tree_map, untraced
from fxfuse.private.layer_layouts import layout, new_like
from fxfuse.private.names import find

proxy_tensor = find("torch.fx.experimental.proxy_tensor")
_as_meta = find("torch._subclasses.fake_tensor.in_kernel_invocation_manager")
_no_python_dispatcher = find("torch._dispatch.python.no_python_dispatcher")


@dataclass
class _Retrace:
    """What the calls of one layer became. All keys are Dynamo's nodes, and all nodes in the values are ATen's."""

    inputs: dict[Node, Node | None]
    constants: set[Node]  # the inputs whose values the tracer knows
    made: dict[Node, list[Node]] = field(default_factory=dict)
    values: dict[Node, Any] = field(default_factory=dict)
    results: dict[Node, tuple[Node | None, Any]] = field(default_factory=dict)  # with their layouts


class LayerRetracer:
    """Runs the nodes of a Dynamo graph under the proxy tracer. `env` holds the values of those that have run."""

    def __init__(self, graph: Graph, env: Mapping[Node, Any]) -> None:
        self._env = env
        self._calls: dict[int, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if "layer_call" in node.meta:
                self._calls[node.meta["layer_call"].number].append(node)
        for number, nodes in list(self._calls.items()):
            if any(node.next is not following for node, following in itertools.pairwise(nodes)):
                del self._calls[number]  # Dynamo's clean-up has put another node among them
        self._retraces: dict[int, _Retrace] = {}
        self._copied: dict[Node, Any] = {}

    def run(self, node: Node, run_node: Callable[[Node], Any]) -> Any:
        if "layer_call" not in node.meta or node.meta["layer_call"].number not in self._calls:
            return run_node(node)
        call, original = node.meta["layer_call"].number, node.meta["layer_call"].original
        tracer = proxy_tensor.get_proxy_mode().tracer
        nodes = self._calls[call]
        if call != original:
            if node is nodes[0] and original in self._retraces:
                self._copy(nodes, self._calls[original], self._retraces[original], tracer)
            return self._copied.pop(node) if node in self._copied else run_node(node)
        if node is nodes[0]:
            own = set(nodes)
            inputs = (source for each in nodes for source in each.all_input_nodes if source not in own)
            given = {source: self._env[source] for source in inputs}
            constants = {
                source for source, value in given.items() if getattr(_slot(value, tracer), "constant", None) is not None
            }
            self._retraces[call] = _Retrace(
                {source: _traced(value, tracer) for source, value in given.items()}, constants
            )
        elif call not in self._retraces:
            return run_node(node)
        retrace, last = self._retraces[call], next(iter(reversed(tracer.graph.nodes)))
        result = retrace.values[node] = run_node(node)
        retrace.made[node] = []
        while (last := last.next).op != "root":
            retrace.made[node].append(last)
        if node is nodes[-1]:
            retrace.results = {each: (_traced(value, tracer), layout(value)) for each, value in retrace.values.items()}
        return result

    def _copy(self, nodes: list[Node], originals: list[Node], retrace: _Retrace, tracer: Any) -> None:
        """Copies the layer's ATen nodes, unless Dynamo's clean-up or the tracer has made the calls differ."""
        if list(map(_call, nodes)) != list(map(_call, originals)):
            return
        if any(each.meta.get("unbacked_bindings") for made in retrace.made.values() for each in made):
            return
        own, pairs = set(nodes), list(zip(originals, nodes, strict=True))
        made = [each for old in originals for each in retrace.made[old]]
        copies: dict[Any, Any] = {}
        for old, new in pairs:
            for theirs, ours in zip(old.all_input_nodes, new.all_input_nodes, strict=True):
                if (traced := retrace.inputs.get(theirs)) is not None:
                    current = _traced(self._env[ours], tracer)
                    is_folded = theirs in retrace.constants and current is not traced
                    if current is None or is_folded or copies.setdefault(traced, current) is not current:
                        return
        results = [(old, new) for old, new in pairs if not own.issuperset(new.users)]
        tensors = [leaf for leaf in tree_leaves([each.meta.get("val") for each in made]) if isinstance(leaf, Tensor)]
        sources = [retrace.results[old][0] for old, _ in results]
        if any(type(each) is not FakeTensor for each in tensors) or len(set(sources) & set(made)) < len(sources):
            return

        # By the id of a storage of the original layer, a tensor on the storage that takes its place.
        bases = {storage_of(old.meta["val"]): new.meta["val"] for old, new in copies.items()}
        for each in made:
            copies[each] = tracer.graph.node_copy(each, lambda source: copies.get(source, source))
            nodes[0].meta["layer_call"].rename(copies[each])
        self._copied = dict.fromkeys(nodes)
        for old, new in results:
            source, wanted = retrace.results[old]
            with torch._C.DisableTorchFunction(), untraced(), retrace.values[old].fake_mode:
                self._copied[new] = bases[storage_of(retrace.values[old])] = new_like(wanted)
            proxy = Proxy(copies[source], tracer)
            with torch._C.DisableTorchFunction(), proxy_tensor.disable_proxy_modes_tracing():
                proxy_tensor.track_tensor_tree(self._copied[new], proxy, constant=None, tracer=tracer)
        with torch._C.DisableTorchFunction(), untraced(), _no_python_dispatcher(), torch.no_grad():
            for each in made:
                if "val" in each.meta:
                    copies[each].meta["val"] = tree_map(lambda leaf: _moved(leaf, bases), each.meta["val"])


def _call(node: Node) -> tuple[Any, int]:
    return node.target, len(node.all_input_nodes)


def _traced(value: Any, tracer: Any) -> Node | None:
    """Returns the ATen node that now stands for a tensor."""
    return None if (slot := _slot(value, tracer)) is None else slot.proxy.node


def _slot(value: Any, tracer: Any) -> Any:
    return proxy_tensor.get_proxy_slot(value, tracer, None) if isinstance(value, Tensor) else None


def _moved(value: Any, bases: dict[Hashable, Tensor]) -> Any:
    """Returns a fake tensor like `value`, on the counterpart of its storage. The passes find aliases by storage."""
    if not isinstance(value, Tensor):
        return value
    mode, device, storage = value.fake_mode, value.device, value.untyped_storage()  # type: ignore[attr-defined]
    with _as_meta(mode):
        if (base := bases.get(id(storage))) is None:
            base = bases[id(storage)] = torch.empty(
                storage.nbytes() // value.itemsize, dtype=value.dtype, device="meta"
            )
        if base.dtype != value.dtype:
            base = torch.empty(0, dtype=value.dtype, device="meta").set_(base.untyped_storage())
        meta = base.as_strided(value.shape, value.stride(), value.storage_offset()).detach()
    return FakeTensor(mode, meta, device)
