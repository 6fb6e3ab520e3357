"""`fxfuse graph`: the graph as a page, as DOT, or as text."""

from __future__ import annotations

from pathlib import Path

from fxfuse.cli.files import write
from fxfuse.cli.flags import Request
from fxfuse.cli.subject import load_subject, traced
from fxfuse.cli.terminal import CheckFailed, Terminal
from fxfuse.inspection.dot import as_dot
from fxfuse.inspection.page import as_page
from fxfuse.integrations.checkpoints import META
from fxfuse.options import Options
from fxfuse.passes import PASSES
from fxfuse.passes.history import History
from fxfuse.reports.text import escaped


def show_graph(
    terminal: Terminal, request: Request, options: Options, form: str, after: str | None, output: Path | None
) -> None:
    subject = load_subject(terminal, request, META)
    found = traced(terminal, subject, options, dynamic=request.dynamic)
    terminal.note_unfused(found.report().remarks)
    if not found.histories:
        raise CheckFailed("no graph reached the passes, so there is none to show; `fxfuse inspect` says why")
    stage = after or PASSES[-1]
    if form == "html":
        with terminal.progress("Laying out the graph"):
            text = as_page(found, subject.layers, type(subject.model).__name__, subject.facts)
    elif form == "dot":
        text = as_dot(found.histories, stage)
    else:
        text = "\n\n".join(_as_python(history, stage, number) for number, history in enumerate(found.histories, 1))
    if output is not None:
        write(output, text)
        terminal.notice(f"Wrote {output}")
    elif form == "text":
        terminal.source(text)
    else:
        terminal.verbatim(text)


def _as_python(history: History, stage: str, number: int) -> str:
    inputs = [f"# {name}: {escaped(meaning)}" for name, meaning in history.inputs.items()]
    code = history.graphs[stage].python_code("self", verbose=True).src.strip()
    return "\n".join([f"# Graph {number}, after {stage}", *inputs, code, ""])
