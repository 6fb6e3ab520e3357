"""Picks out remarks, and gives the share of them that is fused."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable, Sequence

from fxfuse.reports.remarks import Remark


def is_under(path: str, patterns: Iterable[str]) -> bool:
    """Whether one of the names or globs fits the module, or a module that holds it."""
    parts = path.split(".")
    holders = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
    return any(pattern in holders or fnmatch.filter(holders, pattern) for pattern in patterns)


def selected(remarks: Iterable[Remark], modules: Collection[str], rules: Collection[str]) -> list[Remark]:
    """No filter hides a whole graph or an untraced module that may hold what was asked for."""
    return [
        remark
        for remark in remarks
        if remark.rule == "graph"
        or ((not modules or is_under(remark.module, modules)) and (not rules or remark.rule in (*rules, "untraced")))
    ]


def coverage(remarks: Sequence[Remark]) -> float | None:
    """None if the patterns found nothing, or did not get to see all of the model."""
    if not remarks or any(remark.rule in ("graph", "untraced") for remark in remarks):
        return None
    return sum(remark.kind == "fused" for remark in remarks) / len(remarks)
