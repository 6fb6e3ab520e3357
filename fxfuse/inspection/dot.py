"""Renders figures with Graphviz. The pygraphviz wheel bundles Graphviz, so no system package is needed."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import pygraphviz

from fxfuse.inspection.figure import Box, Figure, Stage
from fxfuse.inspection.noise import no_stderr
from fxfuse.passes.history import History
from fxfuse.reports.text import escaped

# The line and fill colours of each rule. Groups are also numbered, for colour-blind readers.
COLOURS = {
    "projection": ("#1d64c8", "#dceafe"),
    "attention": ("#7c3aad", "#eedffb"),
    "mlp": ("#1a7f45", "#d9f5e1"),
    "norm": ("#0b7c86", "#d3f3f5"),
    "rotary": ("#a66200", "#fdeccb"),
}
MISSED = ("#c62828", "#fde3e1")
_GREY, _FONT = "#5b6470", "Helvetica,Arial,sans-serif"
_LOOKS: dict[str, dict[str, Any]] = {
    "op": {},
    "port": {"style": "filled,rounded,dashed", "fillcolor": "#f3f4f6"},
    "missed": {"color": MISSED[0], "fillcolor": MISSED[1], "penwidth": 2},
    "kernel": {"penwidth": 1.6, "margin": "0.14,0.07"},
}


def as_dot(histories: Iterable[History], stage: str) -> str:
    """Returns DOT source with one digraph for each captured graph, showing every layer."""
    stages = [Stage(history, stage) for history in histories]
    return "".join(_graph(each.figure(each.nodes)[0]).to_string() for each in stages)


def as_svg(figure: Figure) -> str:
    """Renders the figure as SVG, in which box number i is the node `n{i}`."""
    graph = _graph(figure)
    graph.add_edges_from(((f"n{tail}", f"n{head}") for tail, head in _stacking(figure)), style="invis", weight=2)
    with no_stderr():  # the wheel's fontconfig complains of a newer system's settings
        svg = graph.draw(format="svg", prog="dot").decode()
    return svg[svg.index("<svg") :]


def _graph(figure: Figure) -> Any:
    graph = pygraphviz.AGraph(
        name="fxfuse", directed=True, ranksep=0.2, nodesep=0.12, bgcolor="transparent", fontname=_FONT, fontsize=11
    )
    graph.node_attr.update(shape="box", style="filled,rounded", color="#8b93a0", fillcolor="white", fontname=_FONT)
    graph.node_attr.update(fontsize=11, width=0.4, height=0.24, margin="0.09,0.02")
    graph.edge_attr.update(color="#7a828e", arrowsize=0.55)
    members: dict[int, list[str]] = {}
    for index, box in enumerate(figure.boxes):
        look = _LOOKS[box.look]
        if box.group is not None and box.look == "kernel":
            look = look | dict(zip(("color", "fillcolor"), _colours(figure, box.group), strict=True))
        elif box.group is not None:
            members.setdefault(box.group, []).append(f"n{index}")
        graph.add_node(f"n{index}", label=_label(box), **look)
    graph.add_edges_from((f"n{tail}", f"n{head}") for tail, head in figure.edges)
    for group, names in members.items():
        line, fill = _colours(figure, group)
        label = f"<<b>{group + 1} · {figure.groups[group]}</b>>"
        settings = {"style": "filled,rounded", "color": line, "fillcolor": fill, "fontcolor": line, "labeljust": "l"}
        graph.add_subgraph(names, name=f"cluster_{group}", label=label, margin=7, **settings)
    return graph


def _stacking(figure: Figure) -> Iterator[tuple[int, int]]:
    """Yields invisible edges that stack the groups in execution order. Side by side they would not fit a screen."""
    groups: dict[int, list[int]] = {}
    for index, box in enumerate(figure.boxes):
        if box.group is not None:
            groups.setdefault(box.group, []).append(index)
    edges = set(figure.edges)
    for above, below in itertools.pairwise(groups.values()):
        yield from (
            (above[-1], box) for box in below if all((other, box) not in edges for other in (above[-1], *below))
        )


def _colours(figure: Figure, group: int) -> tuple[str, str]:
    return COLOURS.get(figure.groups[group], COLOURS["projection"])


def _label(box: Box) -> str:
    """Returns the box's label in Graphviz's HTML-like syntax, in which a backslash still starts an escape."""
    title, *lines = (html.escape(escaped(text)).replace("\\", "\\\\") for text in (box.title, *box.lines))
    if box.look == "kernel" or (box.lines and box.look != "port"):
        title = f"<b>{title}</b>"
    size, colour = (10.5, "#1f2630") if box.look == "kernel" else (9.5, _GREY)
    below = (f'<font point-size="{size}" color="{colour}">{line}</font>' for line in lines)
    rows = "".join(f"<tr><td>{text}</td></tr>" for text in (title, *below))
    return f'<<table border="0" cellpadding="0" cellspacing="1">{rows}</table>>'
