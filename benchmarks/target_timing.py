"""Times targets. All contenders compile side by side in their own processes, and are then timed one after another."""

from __future__ import annotations

import contextlib
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from benchmarks import contender_process
from benchmarks.bench import Bench, require_same
from benchmarks.cases import Case, Outcome
from benchmarks.contenders import EAGER, OURS, names_for
from benchmarks.workers import Result, Worker
from benchmarks.workloads import Target, Workload
from testbed.checks import CheckFailed

TIME, KERNELS = "time", "kernels"
_RESTART = "second process"  # of fxfuse, which also times the kernels one by one
_LATE = "it was not ready in time"
_TURNS = 3
_TIMING_SECONDS = 25  # of the budget, for each target


@dataclass(eq=False)
class _Process:
    """It works through `due` by itself, and is then ready to be timed."""

    target: Target
    name: str
    worker: Worker
    due: deque[tuple[str, Callable[[], Outcome]]]
    figures: dict[str, Any] = field(default_factory=dict)
    absence: str = _LATE  # empty once it has warmed up
    has_kernels: bool = False
    since: float = 0.0

    def next(self) -> None:
        self.since = time.monotonic()
        if self.due:
            self.worker.pipe.send(Case(self.name, self.due[0][1]))


def stages(target: Target) -> list[str]:
    """What the names of the target's parts have after the dot."""
    return [*names_for(target.workload)[1:], TIME, KERNELS]


class TargetTiming:
    """`wanted` holds some `stages` for each target, the most valuable target first."""

    def __init__(self, bench: Bench, wanted: dict[Target, Collection[str]], log: Path, *, quick: bool = False) -> None:
        self._bench, self._wanted, self._log, self._quick = bench, wanted, log, quick
        self._processes: list[_Process] = []
        self._deadline = 0.0

    def run(self, budget_s: float) -> Iterator[tuple[str, Result]]:
        """Each result with the name of its part, as it comes."""
        self._deadline = time.monotonic() + budget_s
        try:
            for target, wanted in self._wanted.items():
                for name in names_for(target.workload):
                    if TIME in wanted or name in wanted or (name == OURS and KERNELS in wanted):
                        self._enter(target, name)
            yield from self._warm_up(self._deadline - min(_TIMING_SECONDS * len(self._wanted), budget_s / 2))
            for stage, measure in ((TIME, self._time), (KERNELS, self._time_kernels)):
                for target in (target for target, wanted in self._wanted.items() if stage in wanted):
                    yield from ((f"{target.name}.{stage}", result) for result in measure(target))
            yield from self._profile()
        finally:
            for process in self._processes:
                process.worker.stop()

    def _workload(self, target: Target) -> Workload:
        return target.workload.tiny() if self._bench.tiny else target.workload

    def _enter(self, target: Target, name: str) -> None:
        bench, workload = self._bench, self._workload(target)
        own = contender_process.folder(bench, workload, OURS if name == _RESTART else name)
        first = (
            partial(contender_process.restart, bench, workload)
            if name == _RESTART
            else partial(contender_process.warm_up, bench, workload, name, own)
        )
        due: deque[tuple[str, Callable[[], Outcome]]] = deque([(name, first)])
        if name == _RESTART and self._quick:  # tracing the model again would delay the verdict
            due.clear()
        if name == _RESTART and KERNELS in self._wanted[target]:
            due.append((KERNELS, partial(contender_process.prepare_kernels, bench, workload, not self._quick)))
        threads = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": str(max((os.cpu_count() or 1) // 4, 1))}
        worker = Worker(self._log, run_without_gradients, threads | dict(os.environ) | contender_process.variables(own))
        self._processes.append(process := _Process(target, name, worker, due))
        process.next()

    def _warm_up(self, deadline: float) -> Iterator[tuple[str, Result]]:
        while (busy := [each for each in self._processes if each.due]) and time.monotonic() < deadline:
            answered = wait([each.worker.pipe for each in busy], deadline - time.monotonic())
            for process in (each for each in busy if each.worker.pipe in answered):
                answer, stage = process.worker.answer(), process.due.popleft()[0]
                result = self._result(f"warm_up/{process.target.name}/{stage}", answer, process.since)
                if not isinstance(answer, Outcome):
                    process.due.clear()
                if stage == KERNELS:
                    process.has_kernels = isinstance(answer, Outcome)
                else:
                    process.absence, process.figures = result.reason, result.details
                if stage == OURS and not process.absence and {TIME, KERNELS} & {*self._wanted[process.target]}:
                    self._enter(process.target, _RESTART)
                process.next()
                yield _part(process.target, stage), result
        for process in (each for each in self._processes if each.due):
            process.worker.stop()
            stage, seconds = process.due[0][0], time.monotonic() - process.since
            case = f"warm_up/{process.target.name}/{stage}"
            yield _part(process.target, stage), Result(case, "not run", seconds, _LATE)

    def _time(self, target: Target) -> Iterator[Result]:
        case, start = f"measure/{target.name}", time.monotonic()
        ready = {each.name: each for each in self._processes if each.target == target}
        second = ready.pop(_RESTART, None)
        if missing := [f"{name} is absent: {ready[name].absence}" for name in (EAGER, OURS) if ready[name].absence]:
            yield Result(case, "not run", reason=missing[0])
            return
        samples: dict[str, dict[str, list[float]]] = {name: {"call": [], "prompt": []} for name in ready}
        for turn in range(1 if self._bench.tiny else _TURNS):
            for name, process in ready.items():
                try:
                    if not process.absence and not turn:
                        process.figures = process.figures | {"error": self._error(target, name)}
                        yield Result(f"check/{target.name}/{name}", "passed")
                    for kind, more in (
                        {} if process.absence else self._ask(process, contender_process.take_turn)
                    ).items():
                        samples[name][kind] += more
                except CheckFailed as failure:
                    process.absence = str(failure)
                    yield Result(f"check/{target.name}/{name}", "failed", reason=process.absence)
        contenders = {
            n: p.figures | _times(samples[n], self._workload(target)) for n, p in ready.items() if not p.absence
        }
        if EAGER not in contenders or OURS not in contenders:
            yield Result(case, "failed", reason=ready[OURS].absence or ready[EAGER].absence)
            return
        restarted = {} if second is None or second.absence else dict(second.figures)
        details = {
            "contenders": contenders,
            "absent": {name: process.absence for name, process in ready.items() if process.absence},
            "origins": restarted.pop("origins", {}),
            "declined": contenders[OURS].pop("declined"),
        }
        contenders[OURS] |= restarted
        yield self._asked(case, start, lambda: details | self._ask(ready[EAGER], contender_process.floor))

    def _error(self, target: Target, name: str) -> float:
        workload = self._workload(target)
        files = ((name, contender_process.VALUES), (EAGER, contender_process.VALUES), (EAGER, contender_process.EXACT))
        values = (torch.load(contender_process.folder(self._bench, workload, whose) / file) for whose, file in files)
        return require_same(*values, who=name)

    def _time_kernels(self, target: Target) -> Iterator[Result]:
        ready = [each for each in self._processes if each.target == target and each.has_kernels]
        if not ready:
            yield Result(f"time/{target.name}", "not run", reason="its kernels were not ready")
        for ours in ready:
            ask = partial(self._ask, ours, contender_process.time_kernels)
            result = self._asked(f"time/{target.name}", time.monotonic(), ask)
            for name, details in result.details.items() if result.status == "passed" else ():
                yield Result(f"time/{name}", "passed", details=details)
            yield replace(result, details={})

    def _profile(self) -> Iterator[tuple[str, Result]]:
        """Last, and only as far as the budget goes."""
        for process in self._processes if not self._bench.tiny else ():
            is_timed = TIME in self._wanted[process.target] and process.name not in (EAGER, _RESTART)
            if is_timed and not process.absence and time.monotonic() < self._deadline - _TIMING_SECONDS / 2:
                with contextlib.suppress(CheckFailed):  # as where the profiler may not read the GPU
                    details = self._ask(process, contender_process.profile_call)
                    case = f"profile/{process.target.name}/{process.name}"
                    yield _part(process.target, process.name), Result(case, "passed", details=details)

    def _ask(self, process: _Process, function: Callable[[Bench], Outcome]) -> dict[str, Any]:
        process.worker.pipe.send(Case(process.name, partial(function, self._bench)))
        if not process.worker.pipe.poll(max(self._deadline - time.monotonic(), _TIMING_SECONDS)):
            process.worker.stop()
            process.absence = "it gave no answer within the budget"
            raise CheckFailed(process.absence)
        if not isinstance(answer := process.worker.answer(), Outcome):
            raise CheckFailed(answer[0])
        return answer.details

    def _asked(self, case: str, start: float, ask: Callable[[], dict[str, Any]]) -> Result:
        try:
            return self._result(case, Outcome(ask()), start)
        except CheckFailed as failure:
            return self._result(case, (str(failure), ""), start)

    def _result(self, case: str, answer: Outcome | tuple[str, str], start: float) -> Result:
        seconds = time.monotonic() - start
        if not isinstance(answer, Outcome):
            return Result(case, "failed", seconds, answer[0], {"traceback": answer[1]})
        return Result(
            case, "passed", seconds, details=answer.details if self._bench.keeps_times else _untimed(answer.details)
        )


def run_without_gradients(case: Case) -> Outcome:
    with torch.no_grad():
        return case.run()


def _part(target: Target, stage: str) -> str:
    return f"{target.name}.{TIME if stage in (EAGER, _RESTART) else stage}"


def _times(samples: dict[str, list[float]], workload: Workload) -> dict[str, float]:
    """A token's time is that of a whole `generate`, less that of one which ends with the prompt's own token."""
    (call, call_spread), (prompt, prompt_spread) = (_median_and_spread(samples[kind]) for kind in ("call", "prompt"))
    steps = max(workload.new_tokens - 1, 1)
    return {"call_ms": call, "median_ms": (call - prompt) / steps, "spread_ms": (call_spread + prompt_spread) / steps}


def _median_and_spread(samples: Sequence[float]) -> tuple[float, float]:
    if len(samples) < 2:
        return sum(samples), 0.0
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return median, high - low


def _untimed(details: Any) -> Any:
    """The interpreter's times mean nothing, so they are not even stored."""
    if not isinstance(details, dict):
        return details
    return {key: _untimed(value) for key, value in details.items() if not key.endswith(("_ms", "_s"))}
