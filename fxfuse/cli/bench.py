"""`fxfuse bench`: eager, torch.compile's modes and fxfuse side by side."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from rich.table import Table

from fxfuse.api import report
from fxfuse.cli.flags import MODES, Request
from fxfuse.cli.memory import held_bytes, peak_bytes
from fxfuse.cli.subject import Subject, load_subject, pick_device
from fxfuse.cli.terminal import CheckFailed, Terminal
from fxfuse.cli.trial import baseline_of, call, errors_table, optimised_twin, twin
from fxfuse.inspection.timing import Timing, time_interleaved
from fxfuse.integrations.dequantising import dequantising, read_in_place
from fxfuse.integrations.errors import BadInput
from fxfuse.options import Options
from fxfuse.reports.text import counted, summary, table
from fxfuse.runtime.accuracy import tensors_in
from fxfuse.runtime.schedules import launches
from fxfuse.weights.quantised import why_no_fp8

_FIRST_CALLS = 3  # a CUDA graph is captured in the second or the third
_NO_GPU = "Without a GPU, timings of the CPU or of Triton's interpreter mean nothing for the kernels."


class Contender:
    """One model under test, with its own copy of the inputs, since a call may write to a cache."""

    def __init__(self, model: Callable[..., Any], subject: Subject) -> None:
        self._model, self._pristine = model, (subject.args, subject.kwargs)
        self._inputs = copy.deepcopy(self._pristine)

    def __call__(self) -> Any:
        return self._model(*self._inputs[0], **self._inputs[1])

    def rewind(self) -> None:
        """Restores the inputs, in place unless a cache has grown, because a CUDA graph holds their addresses."""
        now, then = dict(tensors_in(self._inputs)), dict(tensors_in(self._pristine))
        if [each.shape for each in now.values()] != [each.shape for each in then.values()]:
            self._inputs = copy.deepcopy(self._pristine)
            return
        for name, tensor in now.items():
            if not torch.equal(tensor, then[name]):
                tensor.copy_(then[name])


@torch.no_grad()
def show_timings(
    terminal: Terminal, request: Request, options: Options, device_name: str | None, modes: Sequence[str], rounds: int
) -> None:
    device = pick_device(device_name)
    on_gpu = device.type == "cuda"
    if options.precision == "fp8" and (reason := why_no_fp8([device])):
        raise BadInput(reason, "Pass --precision int8.")
    subject = load_subject(terminal, request, device)
    baseline = baseline_of(terminal, subject, options)
    fused = optimised_twin(subject.model, options)
    unfused = _runnable(terminal, subject, options)
    rivals = _rivals(unfused, options.compiler, modes or MODES[: 3 if on_gpu else 1])
    models: dict[str, Callable[..., Any]] = {"eager": twin(unfused), **rivals, "fxfuse": fused}
    runs = {name: Contender(model, subject) for name, model in models.items()}

    warm_up_s, peaks = {}, {}
    for name, run in runs.items():
        with terminal.progress(f"Warming up {name}"):
            held, start = held_bytes(device), time.perf_counter()
            for _ in range(_FIRST_CALLS):
                run.rewind()
                torch.manual_seed(0)
                output = run()
            torch.get_device_module(device).synchronize(device)
            warm_up_s[name] = time.perf_counter() - start
            failed = [one for one in baseline.compare(output) if not one.passed]
            del output
            run.rewind()
            peaks[name] = max(held_bytes(device) - held, 0) + peak_bytes(run, device)
        # Lower precision changes the values, but no shape or dtype, and no NaN.
        if name == "fxfuse" and any(one.mismatch or options.precision is None for one in failed):
            terminal.result(errors_table(failed))
            raise CheckFailed("fxfuse's outputs differ, so nothing was timed; `fxfuse verify` names the rewrite")
        if failed:
            how = failed[0].mismatch or f"its error is {failed[0].error:.1e}"
            terminal.notice(f"{name} differs in {failed[0].name} ({how}), and is timed all the same.")
    if not any(remark.kind == "fused" for remark in report(fused).remarks):
        terminal.notice("Nothing was fused; `fxfuse inspect` lists what was declined.")

    with terminal.progress("Timing"):
        timed = time_interleaved(runs, device, rounds=rounds, before=lambda name: runs[name].rewind())
    timings = {name: replace(one, warm_up_s=warm_up_s[name]) for name, one in timed.items()}

    where = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
    verdict = f"fxfuse runs in {options.precision}" if options.precision else "fxfuse's outputs match"
    ending = [f"{counted(rounds, 'interleaved round')} on {where}. {verdict}."]
    if not on_gpu:  # on a GPU, a CUDA graph replay would hide the launches
        runs["fxfuse"].rewind()
        with launches() as launched:
            runs["fxfuse"]()
        ending += [f"It makes {counted(len(launched), 'generated launch', 'generated launches')} a call.", _NO_GPU]
    terminal.paragraphs(str(subject), timings_table(timings, peaks, with_speed_up=on_gpu), ending)


def _runnable(terminal: Terminal, subject: Subject, options: Options) -> torch.nn.Module:
    """Returns the model for the rivals. A quantisation library may have no matmul for this device."""
    try:
        if read_in_place(subject.model, options):
            call(twin(subject.model), subject)
    except Exception as error:
        terminal.notice(
            f"The library cannot run its quantised linears here ({summary(error)}), "
            "so eager and torch.compile dequantise each weight in every call."
        )
        return dequantising(subject.model, options)
    return subject.model


def _rivals(model: torch.nn.Module, compiler: str, modes: Sequence[str]) -> dict[str, Callable[..., Any]]:
    if compiler != "inductor":
        return {f"torch.compile ({compiler} backend)": torch.compile(twin(model), backend=compiler)}
    return {f"torch.compile ({mode})": torch.compile(twin(model), mode=mode) for mode in modes}


def timings_table(timings: Mapping[str, Timing], peaks: Mapping[str, int], *, with_speed_up: bool) -> Table:
    numbers = ("median ms", "spread ms", "warm-up s", "peak MB", *(["speed-up"] if with_speed_up else []))
    made = table("run", *numbers, numbers=numbers)
    for name, one in timings.items():
        speed_up = [f"{timings['eager'].median_ms / one.median_ms:.2f}x"] if with_speed_up else []
        times = f"{one.median_ms:.3f}", f"{one.spread_ms:.3f}", f"{one.warm_up_s:.1f}"
        made.add_row(name, *times, f"{peaks[name] / 1e6:,.3f}", *speed_up)
    return made
