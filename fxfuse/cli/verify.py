"""`fxfuse verify`: the optimised model against the untouched one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch

from fxfuse.accuracy import Comparison
from fxfuse.api import report
from fxfuse.cli.flags import Request
from fxfuse.cli.subject import load_subject, pick_device
from fxfuse.cli.terminal import CheckFailed, Terminal, counted
from fxfuse.cli.trial import baseline_of, call, errors_table, optimised_twin
from fxfuse.options import Options
from fxfuse.runtime.schedules import Launch, launches


def check_outputs(terminal: Terminal, request: Request, options: Options, device_name: str | None) -> None:
    device = pick_device(device_name)
    subject = load_subject(terminal, request, device)
    baseline = baseline_of(terminal, subject)
    model = optimised_twin(subject.model, options)
    with terminal.progress("Compiling and running the optimised model"):
        if device.type == "cuda":
            call(optimised_twin(subject.model, options), subject)  # so that the tuner's launches are not counted
        with launches() as launched:
            comparisons = baseline.compare(call(model, subject))

    terminal.result(str(subject))
    terminal.result()
    terminal.result(errors_table(_telling(comparisons)))
    terminal.result()
    terminal.result(_what_ran(launched, device))
    if failed := [one for one in comparisons if not one.passed]:
        isolators = "--disable RULE or --compiler eager" if options.compiler == "inductor" else "--disable RULE"
        raise CheckFailed(f"mismatch in {len(failed)} of {len(comparisons)} outputs; {isolators} may isolate the cause")
    if not any(remark.kind == "fused" for remark in report(model).remarks):
        raise CheckFailed("nothing was fused, so nothing was verified; `fxfuse inspect` lists what was declined")
    if options.kernels == "triton" and not launched:
        raise CheckFailed("no generated kernel ran, so none was verified")
    terminal.result(f"Passed: {counted(len(comparisons), 'output')} within tolerance of the untouched model.")


def _telling(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Every failure, and the worst tensor of each other output: a cache alone holds two for each layer."""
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
