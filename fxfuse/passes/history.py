"""Records a graph after each pass, and what each rewrite replaced, for the commands that draw and verify them."""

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
    """One fused op and the nodes that it replaced. Nodes are identified by name, which is stable across passes.

    The node `call` takes over the work of `members`. `host` is the root of the group's main formula, into which the
    others were fused. `results` maps the members that are used elsewhere to their replacements.
    """

    use: OpCall
    call: str
    host: str
    members: frozenset[str]
    results: Mapping[str, str]
    remark: Remark  # the remark about `host`


@dataclass
class History:
    """The record of one graph's passes, kept only if it is `wanted`. `paths` maps each module's `id` to its path."""

    gm: GraphModule
    paths: Mapping[int, str]
    wanted: bool
    graphs: dict[str, Graph] = field(default_factory=dict)
    rewrites: list[Rewrite] = field(default_factory=list)
    remarks: list[tuple[str, Remark]] = field(default_factory=list)  # (node name, remark about that node)
    inputs: dict[str, str] = field(default_factory=dict)  # the model's own name for each placeholder

    def record_graph(self, name: str) -> None:
        if self.wanted:
            self.graphs[name] = copy.deepcopy(self.gm.graph)

    def record_rewrite(self, use: OpCall, group: Group, current: Mapping[Node, Node]) -> None:
        if self.wanted:
            host, members = group.parts[0].matches[0], group.nodes
            call = self.gm.graph.find_nodes(op="call_function", target=use.op.overload, sort=False)[-1]
            results = {node.name: current[node].name for node in members if node in current}
            names, remark = frozenset(node.name for node in members), use.remarks[group.matches.index(host)]
            self.rewrites.append(Rewrite(use, call.name, host.root.name, names, results, remark))

    def record_remarks(self, nodes: Iterable[Node], remarks: Iterable[Remark]) -> None:
        if self.wanted:
            self.remarks.extend(zip((node.name for node in nodes), remarks, strict=True))
