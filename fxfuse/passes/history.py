"""One graph as each pass left it, and what each rewrite replaced, for the commands that show and check them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, GraphModule, Node

from fxfuse.passes.group import Group
from fxfuse.reports.remarks import Remark
from fxfuse.runtime.ops import Op


@dataclass(frozen=True)
class OpCall:
    """One call of a fused op in a graph. `tensors` are on the meta device, at the sizes of the traced call."""

    op: Op
    remarks: tuple[Remark, ...]
    tensors: tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Rewrite:
    """Nodes go by their names, which hold from pass to pass.

    The op is the node `call`, and takes over the work of `members`. Of those, `host` is the formula that the others
    joined. `results` maps the members that are read elsewhere to the nodes that stand in for them.
    """

    use: OpCall
    call: str
    host: str
    members: frozenset[str]
    results: Mapping[str, str]
    remark: Remark  # on the host


@dataclass
class History:
    """Records nothing unless it is `wanted`. `paths` has the path of each module, by its `id`."""

    gm: GraphModule
    paths: Mapping[int, str]
    wanted: bool
    graphs: dict[str, Graph] = field(default_factory=dict)
    rewrites: list[Rewrite] = field(default_factory=list)
    remarks: list[tuple[str, Remark]] = field(default_factory=list)  # each with the node that it is about
    inputs: dict[str, str] = field(default_factory=dict)  # what the model calls each placeholder

    def after(self, name: str) -> None:
        if self.wanted:
            self.graphs[name] = copy.deepcopy(self.gm.graph)

    def rewrote(self, use: OpCall, group: Group, current: Mapping[Node, Node]) -> None:
        if self.wanted:
            host, members = group.parts[0].matches[0], group.nodes
            call = self.gm.graph.find_nodes(op="call_function", target=use.op.overload, sort=False)[-1]
            results = {node.name: current[node].name for node in members if node in current}
            names, remark = frozenset(node.name for node in members), use.remarks[group.matches.index(host)]
            self.rewrites.append(Rewrite(use, call.name, host.root.name, names, results, remark))

    def said(self, nodes: Iterable[Node], remarks: Iterable[Remark]) -> None:
        if self.wanted:
            self.remarks.extend(zip((node.name for node in nodes), remarks, strict=True))
