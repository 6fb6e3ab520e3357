"""Runs cases in other processes, so that one which crashes, hangs or poisons the CUDA context costs only itself."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import psutil

from benchmarks.cases import Case, Outcome

Status = Literal["passed", "failed", "not run"]
# Workers that run side by side fill the cores; each would otherwise start a thread and a compiler for every core.
_ONE_CORE = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


@dataclass(frozen=True)
class Result:
    case: str
    status: Status
    seconds: float = 0.0
    reason: str = ""
    details: dict[str, Any] = field(default_factory=dict)


def run_on_clean_state(case: Case) -> Outcome:
    import torch

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # on by default, it would blur CLIP's patch embedding in fp32
    with torch.no_grad():
        outcome = case.run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # a kernel's fault surfaces late, and must not be laid on the next case
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    return outcome


def _serve(pipe: Connection, log: Path, run: Callable[[Case], Outcome]) -> None:
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    while True:
        try:
            case = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(run(case))
        except Exception as error:
            pipe.send((f"{type(error).__name__}: {error}", traceback.format_exc()))


class Worker:
    def __init__(self, log: Path, run: Callable[[Case], Outcome], variables: Mapping[str, str]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, log, run))
        with mock.patch.dict(os.environ, variables):
            self.process.start()
        theirs.close()

    def answer(self) -> Outcome | tuple[str, str]:
        """A failure is its reason and its traceback."""
        try:
            return self.pipe.recv()  # type: ignore[no-any-return]
        except (EOFError, OSError):
            self.process.join(5)
            return f"the worker died with exit code {self.process.exitcode}", ""

    def stop(self, grace_s: float = 0) -> None:
        self.pipe.close()
        self.process.join(grace_s)
        with contextlib.suppress(psutil.Error):  # Inductor's compilers would go on, and disturb a timing
            for child in psutil.Process(self.process.pid).children(recursive=True) if self.process.is_alive() else ():
                child.kill()
        self.process.kill()
        self.process.join(10)


class Pool:
    """Compiling takes a core and hardly any of the GPU, so up to `size` cases share it. Workers print to `log`.

    `variables` are set in the environment of each worker.
    """

    def __init__(
        self,
        size: int,
        log: Path,
        case_timeout_s: float,
        run: Callable[[Case], Outcome] = run_on_clean_state,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._size, self._log, self._timeout, self._run = size, log, case_timeout_s, run
        self._variables = dict(variables or {})
        self._idle: list[Worker] = []
        self._busy: dict[Worker, tuple[Case, float]] = {}

    def close(self) -> None:
        for worker in self._idle:
            worker.pipe.close()  # so that they all wind down at once
        for worker in [*self._idle, *self._busy]:
            worker.stop(grace_s=0 if worker in self._busy else 5)
        self._idle, self._busy = [], {}

    def run(self, cases: Iterable[Case], budget_s: float, passed: Iterable[str] = ()) -> Iterator[Result]:
        """One result for each case as it ends, and for each case that those find, except the ones already `passed`."""
        deadline, done = time.monotonic() + budget_s, set(passed)
        queue: deque[Case] = deque()
        known: set[str] = set()

        def enqueue(news: Iterable[Case]) -> None:
            for case in news:
                if case.name not in known and (case.finds_cases or case.name not in done):
                    known.add(case.name)
                    queue.append(case)

        enqueue(cases)
        while (queue or self._busy) and time.monotonic() < deadline:
            while queue and self._has_room_for(queue[0]):
                self._start(queue.popleft())
            wake = min(deadline, *(start + self._timeout for _, start in self._busy.values()))
            wait([worker.pipe for worker in self._busy], max(wake - time.monotonic(), 0))
            for worker, (case, start) in list(self._busy.items()):
                seconds = time.monotonic() - start
                if worker.pipe.poll():
                    answer = worker.answer()
                elif seconds >= self._timeout:
                    answer = f"no answer after {self._timeout:g} s", ""
                else:
                    continue
                del self._busy[worker]
                if isinstance(answer, Outcome):
                    if case.alone:
                        worker.stop(grace_s=5)
                    else:
                        self._idle.append(worker)
                    enqueue(answer.cases)
                    yield Result(case.name, "passed", seconds, details=answer.details)
                else:
                    worker.stop()  # any failure may have left the context unusable
                    yield Result(case.name, "failed", seconds, answer[0], {"traceback": answer[1]})
        for worker in list(self._busy):
            case, start = self._busy.pop(worker)
            worker.stop()
            yield Result(case.name, "not run", time.monotonic() - start, "the budget ran out while it ran")
        for case in queue:
            yield Result(case.name, "not run", reason="the budget ran out")

    def _has_room_for(self, case: Case) -> bool:
        exclusive = case.alone or any(other.alone for other, _ in self._busy.values())
        return len(self._busy) < (1 if exclusive else self._size)

    def _start(self, case: Case) -> None:
        if case.alone:
            self.close()
        while self._idle and not self._idle[-1].process.is_alive():
            self._idle.pop().stop()
        variables = ({} if case.alone else _ONE_CORE | dict(os.environ)) | self._variables
        worker = self._idle.pop() if self._idle else Worker(self._log, self._run, variables)
        self._busy[worker] = case, time.monotonic()
        worker.pipe.send(case)
