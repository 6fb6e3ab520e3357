"""Filters remarks, and computes the fraction of them that report a fusion."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable, Sequence

from fxfuse.reports.remarks import Remark


def is_under(path: str, patterns: Iterable[str]) -> bool:
    """Returns whether one of the names or globs matches the module `path` or one of its parents."""
    parts = path.split(".")
    holders = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
    return any(pattern in holders or fnmatch.filter(holders, pattern) for pattern in patterns)


def selected(remarks: Iterable[Remark], modules: Collection[str], rules: Collection[str]) -> list[Remark]:
    """Filters remarks by module and rule. Those on a whole graph always stay, and `rules` keeps untraced modules."""
    return [
        remark
        for remark in remarks
        if remark.rule == "graph"
        or ((not modules or is_under(remark.module, modules)) and (not rules or remark.rule in (*rules, "untraced")))
    ]


def coverage(remarks: Sequence[Remark]) -> float | None:
    """Returns the fraction of remarks that are "fused", or None if there are none or part of the model was skipped."""
    if not remarks or any(remark.rule in ("graph", "untraced") for remark in remarks):
        return None
    return sum(remark.kind == "fused" for remark in remarks) / len(remarks)
