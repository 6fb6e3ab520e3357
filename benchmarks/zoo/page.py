"""Writes the sweep's results as docs/internals/models.md."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from testbed.trial import DENSE, EXPERTS, HYBRID, OTHER, Verdict

_BROKEN = "dense, with graph breaks"
_LEFT = "What is left to torch, and the first module with that reason"
_KINDS = (DENSE, _BROKEN, EXPERTS, HYBRID, OTHER)
_INTRODUCTION = """\
# Models

`make zoo` writes this page. It builds each causal, masked, seq2seq and image-classification architecture of
transformers {transformers} at a tiny size, with random biases and norm weights. It runs a padded fp32 batch on the
generated kernels, in Triton's interpreter with torch {torch}, and compares every output with the untouched model's.

A model is **fully fused** if, inside its layers, no attention, norm, linear or expert is left to torch, sibling
projections share a launch, and no bias, activation or residual add has a launch of its own. A layer is a numbered
submodule. A router's softmax counts too. This page uses transformers' default spelling of the experts.

The kinds come from the graph: a *mixture of experts* routes tokens, a *hybrid* has a convolution or a scan in its
layers, and *dense* is any other model with an attention. No rule of the compiler names a model.
"""


def headline(verdicts: Mapping[str, Verdict]) -> str:
    statuses = Counter(verdict.status for verdict in verdicts.values())
    dense = [verdict for verdict in verdicts.values() if _kind(verdict) == DENSE]
    fused = sum(not verdict.reasons for verdict in dense)
    return (
        f"Of {len(verdicts) - statuses['unbuilt']} architectures that build, {statuses['wrong']} are wrong and "
        f"{statuses['crashed']} crash. Of the {len(dense)} dense ones that trace as one graph, {fused} are fully fused "
        f"({fused / max(len(dense), 1):.0%})."
    )


def render(verdicts: Mapping[str, Verdict], versions: Mapping[str, str]) -> str:
    lines = [
        _INTRODUCTION.format_map(versions),
        headline(verdicts),
        "",
        "| Kind | Right | Fully fused |",
        "|---|--:|--:|",
    ]
    by_kind = {kind: {name: v for name, v in sorted(verdicts.items()) if _kind(v) == kind} for kind in _KINDS}
    lines += [f"| {kind} | {len(of)} | {sum(not v.reasons for v in of.values())} |" for kind, of in by_kind.items()]
    if failed := {name: v for name, v in verdicts.items() if v.status in ("wrong", "crashed")}:
        lines += ["", "## Wrong or crashed", "", *_table(failed)]
    for kind, members in by_kind.items():
        lines += ["", f"## {kind.capitalize()}"]
        if fused := [name for name, verdict in members.items() if not verdict.reasons]:
            lines += ["", "Fully fused:", "", *_by_task(fused)]
        if rest := {name: verdict for name, verdict in members.items() if verdict.reasons}:
            lines += ["", *_table(rest)]
    lines += _generation(verdicts)
    unbuilt = [name for name, verdict in sorted(verdicts.items()) if verdict.status == "unbuilt"]
    lines += ["", "## Not built", "", "These do not run untouched from a shrunk config and made-up inputs.", ""]
    return "\n".join([*lines, *_by_task(unbuilt), ""])


def _generation(verdicts: Mapping[str, Verdict]) -> list[str]:
    tried = {name: verdict for name, verdict in sorted(verdicts.items()) if verdict.stock_loop is not None}
    plain = [verdict for verdict in tried.values() if not verdict.scans]
    fast = sum(not verdict.stock_loop for verdict in plain)
    stock = {
        name: replace(verdict, reasons=[verdict.stock_loop]) for name, verdict in tried.items() if verdict.stock_loop
    }
    return [
        "",
        "## The fast loop",
        "",
        f"Of the {len(plain)} causal models with no convolution or scan in their layers, {fast} get "
        f"[the fast loop](../guide/generation.md) ({fast / max(len(plain), 1):.0%}).",
        "Each runs uncompiled and greedily here, and must give the stock loop's tokens, logits and cache.",
        "",
        *_by_task(name for name in tried if name not in stock),
        "",
        *_table(stock, "Why it gets the stock loop"),
    ]


def _kind(verdict: Verdict) -> str:
    return _BROKEN if verdict.kind == DENSE and verdict.graphs != 1 else verdict.kind


def _by_task(names: Iterable[str]) -> list[str]:
    types = defaultdict(list)
    for task, model_type in (name.split("/") for name in names):
        types[task].append(model_type)
    return [f"- {task}: {', '.join(listed)}" for task, listed in types.items()]


def _table(verdicts: Mapping[str, Verdict], title: str = _LEFT) -> list[str]:
    """Models with the same reasons share a row."""
    rows = defaultdict(list)
    for name, verdict in verdicts.items():
        modules = defaultdict(list)
        for module, _, reason in (each.rpartition("`: ") for each in verdict.reasons):
            modules[reason].append(module and module + "`")
        cell = "<br>".join(f"{first}: {reason}" if first else reason for reason, (first, *_) in modules.items())
        rows[cell.replace("|", r"\|")].append(name)
    cells = [f"| {', '.join(names)} | {reasons} |" for reasons, names in rows.items()]
    return [f"| Model | {title} |", "|---|---|", *cells]
