"""`fxfuse inspect`: what is fused where, what is not, and why."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from rich.table import Table

from fxfuse.cli.factory import names_factory
from fxfuse.cli.flags import Request
from fxfuse.cli.ranks import described, plan_costs
from fxfuse.cli.subject import load_subject, traced
from fxfuse.cli.terminal import CheckFailed, Terminal
from fxfuse.inspection.coverage import coverage, is_under, selected
from fxfuse.inspection.launches import Launches, by_layer
from fxfuse.integrations.checkpoints import META
from fxfuse.integrations.errors import BadInput
from fxfuse.options import RULES, Options
from fxfuse.reports.remarks import Remark
from fxfuse.reports.report import Report
from fxfuse.reports.text import counted, folded_paths, printable, table


def show_fusions(
    terminal: Terminal,
    request: Request,
    options: Options,
    *,
    modules: Sequence[str],
    rules: Sequence[str],
    min_coverage: float | None,
    ranks: int | None,
    as_json: bool,
) -> None:
    subject = load_subject(terminal, request, META)
    paths = [path for path, _ in subject.model.named_modules() if path]
    for pattern in modules:
        if not any(is_under(path, [pattern]) for path in paths):
            example = min(subject.layers, default=paths[0] if paths else "*")
            raise BadInput(f"--module {pattern!r} names no module", f"Pass a path or a glob, such as {example!r}.")
    costs = plan_costs(terminal, subject, ranks, own_inputs=names_factory(request.model)) if ranks else None
    found = traced(terminal, subject, options, dynamic=request.dynamic)
    remarks = selected(found.report().remarks, modules, rules)
    # A decode step is not meant to run an encoder or a vision tower, so those do not count against it.
    share = coverage([remark for remark in remarks if remark.rule != "untraced" or not subject.is_step])
    launches = by_layer(found.histories, subject.layers)
    if as_json:
        terminal.json(
            model=request.model,
            graphs=found.graphs,
            fused_ops=len(found.uses),
            coverage=share,
            remarks=[asdict(remark) for remark in remarks],
            launches=[{"layers": layers, **asdict(counts)} for layers, counts in launches],
            graph_breaks=[asdict(each) for each in found.breaks],
            **({"plan": asdict(costs)} if costs else {}),
        )
    else:
        report = Report(remarks, found.graphs, graph_breaks=found.breaks)
        terminal.paragraphs(
            str(subject),
            report if remarks or not (modules or rules) else "No remark passes the filters.",
            *([_launch_table(launches)] if launches else []),
            [
                *_totals(remarks, share),
                f"{counted(len(found.uses), 'fused op')} in {counted(found.graphs, 'graph')}, "
                f"with {counted(len(found.breaks), 'graph break')}.",
                *_reruns(found.runs.values()),
            ],
            *(described(costs) if costs else []),
        )
    if min_coverage is not None and share is None:
        cause = "a part of the model was not examined" if remarks else "nothing to fuse was found"
        raise CheckFailed(f"there is no coverage to hold against --min-coverage: {cause}")
    if min_coverage is not None and share is not None and share < min_coverage:
        raise CheckFailed(f"coverage is {_percent(share)}, under the {min_coverage * 100:g}% of --min-coverage")


def _reruns(runs: Iterable[int]) -> list[str]:
    """Returns a note on the graphs that ran more than once, as identical layers' do after a graph break inside them."""
    again = [count for count in runs if count > 1]
    return [f"{counted(len(again), 'graph')} ran up to {max(again)} times, and each is counted once."] if again else []


def _launch_table(launches: Sequence[tuple[list[str], Launches]]) -> Table:
    numbers = ("layers", "before", "after", "generated", "left to torch")
    made = table("launches (counts, not times)", *numbers, numbers=numbers)
    for layers, each in launches:
        name = f"{'each of ' * (len(layers) > 1)}{folded_paths(layers)}" if layers else "outside the layers"
        counts = (len(layers) or "", each.before, each.generated + each.left, each.generated, each.left)
        made.add_row(printable(name if layers or len(launches) > 1 else "the model"), *map(str, counts))
    return made


def _totals(remarks: Sequence[Remark], share: float | None) -> list[str]:
    by_rule = Counter(remark.rule for remark in remarks if remark.kind == "fused")
    others = Counter(remark.kind for remark in remarks if remark.kind != "fused")
    fused = ", ".join(f"{by_rule[rule]:,} {rule}" for rule in sorted(by_rule, key=[*RULES, *by_rule].index))
    kinds = ", ".join([f"{by_rule.total():,} fused", *(f"{count:,} {kind}" for kind, count in others.items())])
    lines = [f"Fused: {fused or 'nothing'}.", f"Coverage: {'unknown' if share is None else _percent(share)} ({kinds})."]
    return lines if remarks else []


def _percent(share: float) -> str:
    """Formats `share` as a percentage, rounded down so that 100% means all."""
    return f"{math.floor(round(share * 1000, 6)) / 10:g}%"
