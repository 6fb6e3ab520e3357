"""Filters remarks, and computes the fraction of them that report a fusion."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterable, Sequence

from fxfuse.reports.remarks import Remark


def is_under(path: str, patterns: Iterable[str]) -> bool:
    """Returns whether one of the names or globs matches the module `path` or one of its parents."""
    parts = path.split(".")
    holders = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
    return any(pattern in holders or fnmatch.filter(holders, pattern) for pattern in patterns)


def selected(remarks: Iterable[Remark], modules: Collection[str], rules: Collection[str]) -> list[Remark]:
    """Filters remarks by module and rule. A skipped graph or module stays if it may hold what was asked for."""

    def is_selected(remark: Remark) -> bool:
        in_modules = not modules or is_under(remark.module, modules)
        if remark.rule == "untraced":
            return in_modules or any(_may_match_inside(remark.module, pattern) for pattern in modules)
        return remark.rule == "graph" or (in_modules and (not rules or remark.rule in rules))

    return list(filter(is_selected, remarks))


def _may_match_inside(path: str, pattern: str) -> bool:
    """Returns whether a glob may match a submodule of `path`. A wildcard can stand for any number of names."""
    fixed = re.split(r"[*?[]", pattern)[0]
    return fixed.startswith(f"{path}.") or (fixed != pattern and f"{path}.".startswith(fixed))


def coverage(remarks: Sequence[Remark]) -> float | None:
    """Returns the fraction of remarks that are "fused", or None if there are none or part of the model was skipped."""
    if not remarks or any(remark.rule in ("graph", "untraced") for remark in remarks):
        return None
    return sum(remark.kind == "fused" for remark in remarks) / len(remarks)
