"""Draws the graph before and after the rewrite, as one self-contained HTML file."""

from __future__ import annotations

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import pygments
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer
from torch.fx import Node

from fxfuse.compat import __version__
from fxfuse.frontend.analysis import Analysis
from fxfuse.inspection.dot import COLOURS, MISSED, as_svg
from fxfuse.inspection.figure import Figure, Stage, op_name, parameter_of, types_of
from fxfuse.inspection.launches import by_section, launches_of
from fxfuse.inspection.layers import Section, sections
from fxfuse.inspection.templating import template
from fxfuse.passes.history import History
from fxfuse.patterns.origin import source_of
from fxfuse.reports.text import code_at, counted, escaped, folded_paths

_SIDES = {"before": "group", "after": "clean-up"}
_MAX_NODES = 400  # per figure, because Graphviz's layout time grows much faster than the graph


def as_page(found: Analysis, layers: Container[str], title: str, facts: str) -> str:
    page = _Page()
    rows = [row for number, each in enumerate(found.histories) for row in page.rows(number, each, layers)]
    folds: dict[Hashable, list[dict[str, Any]]] = defaultdict(list)
    for index, row in enumerate(rows):
        key = (row["layer"].rpartition(".")[0], row["before"]["figure"], row["after"]["figure"])
        folds[key if row["layer"] else index].append(row)
    for number, alike in enumerate(folds.values()):
        for row in alike:
            row.update(fold=number, foldTitle=escaped(folded_paths(each["layer"] for each in alike)))

    remarks, formatter = found.report().remarks, HtmlFormatter(style="friendly", nobackground=True)
    unfused = Counter(remark.kind for remark in remarks if remark.kind != "fused")
    totals = [counted(len(found.uses), "fused op"), *(f"{count} {kind}" for kind, count in unfused.items())]
    placed = {remark for history in found.histories for _, remark in history.remarks}
    notes = [f"Graph break at {_shortened(each.source)}: {each.reason}" for each in found.breaks]
    notes += [f"{each.kind} {each.rule} {each.module}: {each.reason}" for each in remarks if each not in placed]
    return template("page.html.jinja").render(
        title=title,
        facts=facts,
        totals=", ".join(totals),
        notes=list(dict.fromkeys(map(escaped, notes))),
        version=__version__,
        legend={**COLOURS, "not fused": MISSED},
        figures=[as_svg(figure) for figure in page.figures],
        kernels={name: pygments.highlight(text, PythonLexer(), formatter) for name, text in page.kernels.items()},
        highlighting=formatter.get_style_defs(".highlight"),
        data={"version": 1, "rows": rows, "sources": [[_shortened(each), code_at(each)] for each in page.sources]},
    )


class _Page:
    """Builds the rows of the page, storing each figure, source line and kernel only once."""

    def __init__(self) -> None:
        self.figures: dict[Figure, int] = {}
        self.sources: dict[str, int] = {}
        self.kernels: dict[str, str] = {}

    def rows(self, number: int, history: History, layers: Container[str]) -> Iterator[dict[str, Any]]:
        stages = {side: Stage(history, name) for side, name in _SIDES.items()}
        section_of = {side: sections(history, name, layers) for side, name in _SIDES.items()}
        shared = {side: _shared(stages[side], section_of[side]) for side in _SIDES}
        counts = by_section(history, layers)
        parts = _parts(history, section_of)
        every = list(dict.fromkeys(section for section, _ in parts))
        for (section, part), names in parts.items():
            layer, is_whole = section.path if section.is_layer else "", (section, 1) not in parts
            row: dict[str, Any] = {
                "graph": number,
                "layer": layer,
                "title": escaped(_title(section, every) + ("" if is_whole else f", part {part + 1}")),
                "launches": asdict(counts[section]) if is_whole and section in counts else None,
            }
            figures = {side: stages[side].figure(names[side], layer, shared[side]) for side in _SIDES}
            for side, (figure, nodes) in figures.items():
                row[side] = {
                    "figure": self.figures.setdefault(figure, len(self.figures)),
                    "nodes": [
                        self._node(stages[side], node, stages["after"].nodes) | {"isPort": box.look == "port"}
                        for box, node in zip(figure.boxes, nodes, strict=True)
                    ],
                }
            if any(nodes for _, nodes in figures.values()):
                yield row

    def _node(self, stage: Stage, node: Node, survivors: Container[str]) -> dict[str, Any]:
        inputs, rewrite, called = stage.history.inputs, stage.rewrite_of(node), stage.calls.get(node.name)
        remarks = called.use.remarks if called else stage.remarks.get(node.name, ())
        source = called.remark.source if called else source_of(node)
        details = {
            "name": node.name,
            "op": escaped(inputs.get(node.name) or (f"fused {called.remark.rule}" if called else op_name(node))),
            "module": escaped(stage.module(node)),
            "source": self.sources.setdefault(source, len(self.sources)),
            "inputs": [
                [escaped(inputs.get((parameter_of(each) or each).name, each.name)), ", ".join(types)]
                for each in node.all_input_nodes
                if (types := types_of(each))
            ],
            "outputs": types_of(node),
            "remarks": [[each.kind, each.rule, escaped(each.module), escaped(each.reason)] for each in remarks],
        }
        if called:
            sources = [call.source for call, _ in launches_of(called.use)]
            self.kernels.update((each.name, each.text) for each in sources)
            details["kernels"] = [each.name for each in sources]
        return details | ({"call": rewrite.call} if rewrite else {"isGone": node.name not in survivors})


def _parts(
    history: History, section_of: Mapping[str, Mapping[str, Section]]
) -> dict[tuple[Section, int], dict[str, list[str]]]:
    """Returns the node names before and after, by (section, part). A long section is split, but not inside a group."""
    first_of = {name: each.call for each in history.rewrites for name in (*each.members, each.call)}
    parts: dict[tuple[Section, int], dict[str, list[str]]] = defaultdict(lambda: {side: [] for side in _SIDES})
    sizes: Counter[Section] = Counter()
    part_of: dict[str, int] = {}
    for side, members in section_of.items():
        latest: dict[Section, int] = defaultdict(int)
        for name, section in members.items():
            sizes[section] += side == "before"
            fresh = sizes[section] // _MAX_NODES if side == "before" else latest[section]
            latest[section] = part_of.setdefault(first_of.get(name, name), fresh)
            parts[section, latest[section]][side].append(name)
    return dict(parts)


def _shared(stage: Stage, section_of: Mapping[str, Section]) -> dict[str, str]:
    """Returns a title for each tensor that several other sections read, such as a mask or a rotary table."""
    return {
        name: f"from {stage.module(stage.nodes[name]).rpartition('.')[2] or 'the model'}"
        for name, section in section_of.items()
        if len({section_of[user.name] for user in stage.readers[stage.nodes[name]] if user.op != "output"} - {section})
        > 1
    }


def _title(section: Section, every: list[Section]) -> str:
    if section.is_layer:
        calls = [each for each in every if each.is_layer and each.path == section.path]
        return section.path + (f", call {calls.index(section) + 1}" if len(calls) > 1 else "")
    if section.path:
        return f"Following {section.stack or 'the layers'}"
    first = next((each for each in every if each.is_layer), None)
    return f"Leading up to {first.stack or 'the layers'}" if first else "The whole graph"


def _shortened(source: str) -> str:
    """Returns a source location, escaped and without its `sys.path` prefix, which means nothing on another machine."""
    roots = [os.path.join(os.path.abspath(folder), "") for folder in (*sys.path, ".")]
    return escaped(min((source.removeprefix(root) for root in roots), key=len))
