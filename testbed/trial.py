"""Runs one architecture on the generated kernels beside its untouched self."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

import fxfuse
from fxfuse.reports.remarks import Remark
from fxfuse.reports.text import summary
from fxfuse.runtime.accuracy import compare
from fxfuse.runtime.schedules import launches
from testbed.architectures import Unbuilt, build
from testbed.audit import Leftover, leftovers, rewritten_graphs, traits

DENSE, EXPERTS, HYBRID, OTHER = "dense", "mixture of experts", "hybrid", "no attention"


@dataclass(frozen=True)
class Verdict:
    """`status` is `right`, `wrong`, `crashed` or `unbuilt`. If it is right, `reasons` say what is not fused."""

    status: str
    reasons: list[str] = field(default_factory=list)
    kind: str = ""
    graphs: int = 0
    launches: int = 0
    scans: bool = False  # a layer has a convolution or a scan
    stock_loop: str | None = None  # why greedy `generate` does not get the fast loop, or "" if it does


def run(name: str) -> Verdict:
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        try:
            model, inputs = build(name)
        except Unbuilt as error:
            return Verdict("unbuilt", [str(error)])
        return judge(model, inputs)


def judge(model: Any, inputs: dict[str, Any]) -> Verdict:
    with torch.no_grad():
        torch.manual_seed(0)  # a few models draw random numbers even in eval mode
        expected = model(**inputs)
        torch.manual_seed(0)
        try:
            with rewritten_graphs() as graphs, launches() as launched:
                actual = fxfuse.optimize(model, kernels="triton", compiler="eager", strict=True)(**inputs)
        except Exception as error:
            return Verdict("crashed", [summary(getattr(error, "inner_exception", error))])
    if wrong := [each for each in compare(actual, expected) if not each.passed]:
        return Verdict("wrong", [f"{each.name}: {each.mismatch or f'error {each.error:.1e}'}" for each in wrong[:3]])

    report, paths = fxfuse.report(model), {id(module): path for path, module in model.named_modules()}
    reasons = [remark.reason for remark in report.remarks if remark.rule == "graph"]
    if report.graphs > 1:
        reasons.append("it has graph breaks, and what runs between its graphs is left to torch")
    reasons += [_explained(each, report.remarks) for gm in graphs for each in leftovers(gm.graph, paths)]
    found = {trait for gm in graphs for trait in traits(gm.graph, paths, whole=len(graphs) == 1)}
    return Verdict("right", sorted(set(reasons)), _kind(found), report.graphs, len(launched), "other mixing" in found)


def _kind(found: set[str]) -> str:
    if "routing" in found:
        return EXPERTS
    return OTHER if "attention" not in found else HYBRID if "other mixing" in found else DENSE


def _explained(leftover: Leftover, remarks: Sequence[Remark]) -> str:
    """In the compiler's own words, if it has said anything of that module."""
    said = [remark for remark in remarks if remark.kind != "fused" and remark.module == leftover.module]
    said = [remark for remark in said if remark.rule not in ("elementwise", "rotary", "library")]
    reason = said[0].reason if said and leftover.what.endswith("left to torch") else leftover.what
    return f"`{re.sub(r'^(.*?[.])?[0-9]+([.]|$)', '', leftover.module) or 'layer'}`: {reason}"
