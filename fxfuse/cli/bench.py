"""`fxfuse bench`: eager, torch.compile and fxfuse side by side."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from rich.table import Table

from fxfuse.api import report
from fxfuse.cli.flags import Request
from fxfuse.cli.subject import load_subject, pick_device
from fxfuse.cli.terminal import CheckFailed, Terminal, counted, table
from fxfuse.cli.trial import baseline_of, call, errors_table, optimised_twin, twin
from fxfuse.options import Options
from fxfuse.runtime.schedules import launches
from fxfuse.timing import Timing, time_interleaved


def show_timings(terminal: Terminal, request: Request, options: Options, device_name: str | None, rounds: int) -> None:
    device = pick_device(device_name)
    subject = load_subject(terminal, request, device)
    baseline = baseline_of(terminal, subject)
    fused = optimised_twin(subject.model, options)
    rival = "torch.compile" if options.compiler == "inductor" else f"torch.compile ({options.compiler} backend)"
    models: dict[str, Callable[..., Any]] = {
        "eager": twin(subject.model),
        rival: torch.compile(twin(subject.model), backend=options.compiler),
        "fxfuse": fused,
    }

    first_call_s = {}
    for name, model in models.items():
        with terminal.progress(f"Checking {name}"):
            start = time.perf_counter()
            output = call(model, subject)
            first_call_s[name] = time.perf_counter() - start
        failed = [one for one in baseline.compare(output) if not one.passed]
        if failed and model is fused:
            terminal.result(errors_table(failed))
            raise CheckFailed("fxfuse's outputs differ from the untouched model's, so nothing was timed")
        if failed:
            how = failed[0].mismatch or f"its error is {failed[0].error:.1e}"
            terminal.notice(f"{name} differs in {failed[0].name} ({how}), and is timed all the same.")
    if not any(remark.kind == "fused" for remark in report(fused).remarks):
        terminal.notice("Nothing was fused; `fxfuse inspect` lists what was declined.")

    runs = {name: functools.partial(model, *subject.args, **subject.kwargs) for name, model in models.items()}
    with terminal.progress("Timing"), torch.no_grad():
        with launches() as launched:
            runs["fxfuse"]()
        timed = time_interleaved(runs, device, rounds=rounds)
    timings = {name: replace(one, warm_up_s=one.warm_up_s + first_call_s[name]) for name, one in timed.items()}

    on_gpu = device.type == "cuda"
    terminal.result(str(subject))
    terminal.result()
    terminal.result(timings_table(timings, with_speed_up=on_gpu))
    terminal.result()
    terminal.result(
        f"{counted(rounds, 'interleaved round')} on {torch.cuda.get_device_name(device) if on_gpu else 'the CPU'}. "
        f"fxfuse's outputs match, with {counted(len(launched), 'generated launch', 'generated launches')} a call."
    )
    if not on_gpu:
        terminal.result("Without a GPU, timings of the CPU or of Triton's interpreter say nothing about the kernels.")


def timings_table(timings: Mapping[str, Timing], *, with_speed_up: bool) -> Table:
    numbers = ("median ms", "spread ms", "warm-up s", *(["speed-up"] if with_speed_up else []))
    made = table("run", *numbers, numbers=numbers)
    for name, one in timings.items():
        speed_up = [f"{timings['eager'].median_ms / one.median_ms:.2f}x"] if with_speed_up else []
        made.add_row(name, f"{one.median_ms:.3f}", f"{one.spread_ms:.3f}", f"{one.warm_up_s:.1f}", *speed_up)
    return made
