"""Runs the patterns over a graph, and drops what the user has disabled."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from fxfuse.patterns.attention import Attention, find_attention
from fxfuse.patterns.effects import written_by
from fxfuse.patterns.mlp import find_mlp_linears
from fxfuse.patterns.nodes import Miss
from fxfuse.patterns.norm import Norm, find_norms
from fxfuse.patterns.projections import Linear, find_linears

Match = Attention | Norm | Linear


@dataclass
class Recognised:
    rules: dict[Match, str] = field(default_factory=dict)
    misses: list[Miss] = field(default_factory=list)
    reserved: set[Node] = field(default_factory=set)  # nodes of disabled formulas, which no epilogue may take


def recognise(graph: Graph, position: Mapping[Node, int], disabled: Container[str]) -> Recognised:
    attention, norms = list(find_attention(graph, position)), list(find_norms(graph, position))
    in_attention = {node for match in attention if isinstance(match, Attention) for node in match.nodes}
    in_norms = {node for match in norms if isinstance(match, Norm) for node in match.nodes}
    linears = list(find_linears(graph, taken=in_attention))
    in_mlps = find_mlp_linears([match for match in linears if isinstance(match, Linear)], in_norms)

    found = Recognised()
    for rule, matches in (("attention", attention), ("norm", norms), ("projection", linears)):
        for match in matches:
            if isinstance(match, Miss):
                found.misses.append(match)
            elif any(map(written_by, match.nodes)):
                found.misses.append(Miss(match.root, rule, "a step writes into an existing tensor", "declined"))
            elif (name := "mlp" if match.root in in_mlps else rule) in disabled:
                found.misses.append(Miss(match.root, name, f"the rule {name!r} is disabled", "declined"))
                found.reserved |= match.nodes
            else:
                found.rules[match] = name
    return found
