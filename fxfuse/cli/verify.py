"""`fxfuse verify`: each rewrite against the subgraph that it replaced, and then the whole model."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence

import torch
from rich.console import Group
from rich.table import Table
from rich.text import Text

from fxfuse.api import report
from fxfuse.cli.flags import Request
from fxfuse.cli.subject import Subject, load_subject, pick_device
from fxfuse.cli.terminal import CheckFailed, Terminal
from fxfuse.cli.trial import baseline_of, call, errors_table, optimised_twin, verdict_cells
from fxfuse.frontend import abilities
from fxfuse.frontend.analysis import analyse
from fxfuse.inspection.audit import Audit, Finding, KernelRaised
from fxfuse.integrations import substitutes
from fxfuse.options import Options
from fxfuse.passes.history import Rewrite
from fxfuse.reports.text import at_source, counted, escaped, folded_paths, printable, table, unnumbered
from fxfuse.runtime.accuracy import Comparison
from fxfuse.runtime.schedules import Launch, launches


def check_model(terminal: Terminal, request: Request, options: Options, device_name: str | None) -> None:
    device = pick_device(device_name)
    abilities.usable(options)  # the options are strict, so a missing private name raises
    subject = load_subject(terminal, request, device)
    baseline = baseline_of(terminal, subject, options)
    findings = _audited(terminal, subject, options)
    terminal.paragraphs(str(subject), *([_rewrites_table(findings)] if findings else []))
    if diverged := [finding for finding in findings if not finding.worst.passed]:
        first = diverged[0].rewrite
        terminal.paragraphs([], _divergence(diverged[0]))
        raise CheckFailed(
            f"mismatch in {len(diverged)} of {counted(len(findings), 'rewrite')}, first in {_title(first)}; "
            f"--disable {','.join(_rules(first, options))} isolates it"
        )

    model = optimised_twin(subject.model, options)
    with terminal.progress("Compiling and running the optimised model"), launches() as launched:
        comparisons = baseline.compare(call(model, subject))
    terminal.paragraphs([], errors_table(_worst_per_output(comparisons)), _what_ran(launched, device))
    if failed := [one for one in comparisons if not one.passed]:
        isolators = "--compiler eager or --disable RULE" if options.compiler == "inductor" else "--disable RULE"
        raise CheckFailed(
            f"mismatch in {len(failed)} of {counted(len(comparisons), 'output')}, though no single rewrite diverges; "
            f"{isolators} may isolate the cause"
        )
    remarks = report(model).remarks
    terminal.note_unfused(remarks)
    if not any(remark.kind == "fused" for remark in remarks):
        raise CheckFailed("nothing was fused, so nothing was verified; `fxfuse inspect` lists what was declined")
    if options.kernels == "triton" and not launched:
        raise CheckFailed("no generated kernel ran, so none was verified")
    terminal.result(
        f"Passed: {counted(len(findings), 'rewrite')} and {counted(len(comparisons), 'output')} are within tolerance."
    )


def _audited(terminal: Terminal, subject: Subject, options: Options) -> list[Finding]:
    """Checks each rewrite against its original. On a GPU this also tunes, so later runs launch only the winners."""
    findings: list[Finding] = []
    with (
        terminal.progress("Checking each rewrite"),
        contextlib.suppress(KernelRaised),
        substitutes.installed(subject.model, options),
    ):
        analyse(subject.model, subject.args, subject.kwargs, options, runner=lambda each: Audit(each, findings).run)
    for _, reason in dict.fromkeys(each for finding in findings for each in finding.rewrite.use.op.problems):
        terminal.notice(f"note: {reason}")
    return findings


def _rewrites_table(findings: Sequence[Finding]) -> Table:
    """Tabulates the findings. Identical layers share a row, which gives the worst of their errors."""
    alike: dict[tuple[str, str, bool], list[Finding]] = {}
    for finding in findings:
        host = finding.rewrite.remark
        alike.setdefault((host.rule, unnumbered(host.module), finding.worst.passed), []).append(finding)
    made = table("rewrite", "module", "count", "error", "allowed", "verdict", numbers=("count", "error", "allowed"))
    for (rule, _, _), same in alike.items():
        modules = folded_paths(finding.rewrite.remark.module for finding in same)
        worst = max((finding.worst for finding in same), key=lambda one: one.error)
        made.add_row(rule, printable(modules), str(len(same)), *verdict_cells(worst))
    return made


def _divergence(finding: Finding) -> Group:
    rewrite, worst = finding.rewrite, finding.worst
    how = worst.mismatch or f"its error is {worst.error:.1e}, where {worst.allowed:.1e} is allowed"
    headline = Text.assemble(("first to diverge", "red"), escaped(f": {_title(rewrite)}: {how}"))
    parts = [f"  {each.rule} in {each.module or 'the model'}: {each.reason}" for each in rewrite.use.remarks]
    kernel = f"Its kernel is {rewrite.use.op.source.name}, which computes:"
    return Group(at_source(headline, rewrite.remark.source), "", kernel, *map(printable, parts))


def _title(rewrite: Rewrite) -> str:
    return f"the {rewrite.remark.rule} of {rewrite.remark.module or 'the model'}"


def _rules(rewrite: Rewrite, options: Options) -> list[str]:
    """Returns the rules to disable to remove this kernel. A step fused into it, such as a norm, then gets its own."""
    linears = {"projection", "mlp"}
    hosts = {each.rule for each in rewrite.use.remarks} & linears if rewrite.remark.rule in linears else set()
    return sorted({rewrite.remark.rule, *hosts, *options.disable})


def _worst_per_output(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Returns every failure, and only the worst tensor of each other output, since a cache holds two for each layer."""
    outputs: dict[str, list[Comparison]] = {}
    for one in comparisons:
        outputs.setdefault(one.name.partition(".")[0], []).append(one)
    return [
        shown
        for parts in outputs.values()
        for shown in [one for one in parts if not one.passed] or [max(parts, key=lambda one: one.error)]
    ]


def _what_ran(launched: Sequence[Launch], device: torch.device) -> str:
    if not launched:
        return "0 generated launches ran: PyTorch's own ops did all the work."
    kinds = Counter(launch.spec.skeleton for launch in launched)
    where = f"on {torch.cuda.get_device_name(device)}" if device.type == "cuda" else "in Triton's interpreter"
    listed = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
    return f"{counted(len(launched), 'generated launch', 'generated launches')} ran {where}: {listed}."
