"""Cuts a graph into the model's layers and the stretches between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch.fx import Node

from fxfuse.passes.history import History


@dataclass(frozen=True)
class Section:
    """One call of the layer at `path`, or if not `is_layer`, the nodes after it. A graph starts with `Section()`."""

    path: str = ""
    call: str = ""
    is_layer: bool = False

    @property
    def stack(self) -> str:
        """The path of the list that holds the layer."""
        return self.path.rpartition(".")[0]


def find_layers(module: torch.nn.Module, path: str = "") -> Iterator[str]:
    """Yields the paths of the model's layers: its outermost numbered modules that have children.

    A layer must also be in a `ModuleList`, or have a sibling of the same class.
    """
    children = dict(module.named_children())
    classes = Counter(map(type, children.values()))
    for name, child in children.items():
        repeats = classes[type(child)] > 1 or isinstance(module, torch.nn.ModuleList)
        is_layer = name.isdigit() and repeats and any(True for _ in child.children())
        yield from [path + name] if is_layer else find_layers(child, f"{path}{name}.")


def sections(history: History, stage: str, layers: Container[str]) -> dict[str, Section]:
    """Maps each node after the pass `stage` to its section. From "group" on, a fused op is in its host's section."""
    base = "capture" if stage == "capture" else "group"
    nodes = [node for node in history.graphs[base].nodes if node.op != "placeholder"]
    found = dict(_in_order(nodes, history.paths, layers))
    for rewrite in history.rewrites if base == "group" else ():
        found.update(dict.fromkeys(rewrite.members, found[rewrite.host]))
    if stage == base:
        return found
    # A node that a pass added comes right after the node that it was made for, so it gets that node's section.
    calls, last = {rewrite.call: found[rewrite.host] for rewrite in history.rewrites}, Section()
    for node in history.graphs["hand-over"].nodes:
        last = found.setdefault(node.name, calls.get(node.name, last))
    return {node.name: found[node.name] for node in history.graphs[stage].nodes if node.op != "placeholder"}


def _in_order(nodes: Iterable[Node], paths: Mapping[int, str], layers: Container[str]) -> Iterator[tuple[str, Section]]:
    last, waiting = Section(), []
    for node in nodes:
        layer = _layer_of(node, paths, layers)
        if layer is None:
            waiting.append(node.name)
            continue
        # Ops between two layers of a stack, such as a residual add, count as part of the earlier layer.
        between = last if last.is_layer and last.stack == layer.stack else Section(last.path, last.call)
        yield from ((name, between) for name in waiting)
        yield node.name, layer
        last, waiting = layer, []
    yield from ((name, Section(last.path, last.call)) for name in waiting)


def _layer_of(node: Node, paths: Mapping[int, str], layers: Container[str]) -> Section | None:
    """Returns the layer call that holds the node. Dynamo's key for a module is its `id`, `@` and a call count."""
    for key, (name, _) in (node.meta.get("nn_module_stack") or {}).items():
        identity, _, count = key.partition("@")
        if identity.isdigit() and (path := paths.get(int(identity))) is not None and path in layers:
            return Section(path, f"{name}@{count}", is_layer=True)
    return None
