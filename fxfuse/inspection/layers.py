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
    """One call of the layer at `path`, or with `is_layer` false, what follows it. The graph starts with `Section()`."""

    path: str = ""
    call: str = ""
    is_layer: bool = False

    @property
    def stack(self) -> str:
        """The path of the list that holds the layer."""
        return self.path.rpartition(".")[0]


def find_layers(module: torch.nn.Module, path: str = "") -> Iterator[str]:
    """The outermost numbered modules that have parts, and either a sibling of their class or a list to themselves."""
    children = dict(module.named_children())
    classes = Counter(map(type, children.values()))
    for name, child in children.items():
        repeats = classes[type(child)] > 1 or isinstance(module, torch.nn.ModuleList)
        is_layer = name.isdigit() and repeats and any(True for _ in child.children())
        yield from [path + name] if is_layer else find_layers(child, f"{path}{name}.")


def sections(history: History, stage: str, layers: Container[str]) -> dict[str, Section]:
    """The section of each node after a pass, in order. From "group" on, a kernel lies in the section of its host."""
    base = "capture" if stage == "capture" else "group"
    nodes = [node for node in history.graphs[base].nodes if node.op != "placeholder"]
    found = dict(_in_order(nodes, history.paths, layers))
    for rewrite in history.rewrites if base == "group" else ():
        found.update(dict.fromkeys(rewrite.members, found[rewrite.host]))
    if stage == base:
        return found
    # A new node stands right after what it was made for.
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
        # What a loop does between two layers, such as a residual add, counts as a part of the first.
        between = last if last.is_layer and last.stack == layer.stack else Section(last.path, last.call)
        yield from ((name, between) for name in waiting)
        yield node.name, layer
        last, waiting = layer, []
    yield from ((name, Section(last.path, last.call)) for name in waiting)


def _layer_of(node: Node, paths: Mapping[int, str], layers: Container[str]) -> Section | None:
    """Dynamo keys a module by its `id`, then `@` and a count of the calls under one name."""
    for key, (name, _) in (node.meta.get("nn_module_stack") or {}).items():
        identity, _, count = key.partition("@")
        if identity.isdigit() and (path := paths.get(int(identity))) is not None and path in layers:
            return Section(path, f"{name}@{count}", is_layer=True)
    return None
