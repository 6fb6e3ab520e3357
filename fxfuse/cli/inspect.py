"""`fxfuse inspect`: what is fused where."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict

from fxfuse.cli.flags import Request
from fxfuse.cli.subject import META, Subject, load_subject
from fxfuse.cli.terminal import Terminal, counted
from fxfuse.integrations.errors import as_bad_input
from fxfuse.journal import Journal
from fxfuse.options import Options
from fxfuse.survey import survey


def show_fusions(terminal: Terminal, request: Request, options: Options, *, as_json: bool) -> None:
    subject = load_subject(terminal, request, META)
    journal = traced(terminal, subject, options)
    report = journal.report()
    if as_json:
        remarks = [asdict(remark) for remark in report.remarks]
        terminal.json(model=request.model, graphs=report.graphs, fused_ops=len(journal.uses), remarks=remarks)
        return
    others = Counter(remark.kind for remark in report.remarks if remark.kind != "fused")
    totals = f"{counted(len(journal.uses), 'fused op')} in {counted(report.graphs, 'graph')}"
    terminal.result(str(subject))
    terminal.result()
    if report.remarks:
        terminal.result(report)
        terminal.result()
    terminal.result(", ".join([totals, *(f"{count} {kind}" for kind, count in others.items())]) + ".")


def traced(terminal: Terminal, subject: Subject, options: Options) -> Journal:
    """A failure of the pass itself is a remark, so what is raised here comes from the model."""
    name = type(subject.model).__name__
    with (
        terminal.progress(f"Tracing {name}"),
        as_bad_input(f"{name} fails on its inputs", "Return inputs that suit it from a file.py:factory."),
    ):
        return survey(subject.model, subject.args, subject.kwargs, options)
