"""Collects the remarks, graph breaks and tuning choices of all graphs of one model, for its `Report`."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from fxfuse.passes.history import OpCall
from fxfuse.reports.remarks import GraphBreak, Remark, UnfusedWarning
from fxfuse.reports.report import Report
from fxfuse.runtime.tuning.chooser import Decision, recording
from fxfuse.runtime.tuning.progress import progress
from fxfuse.weights.state import WeightState

logger = logging.getLogger("fxfuse")


class CompileLog:
    def __init__(
        self, model: torch.nn.Module | None = None, *, quiet: bool = False, known: Iterable[Remark] = ()
    ) -> None:
        """`known` are remarks that the user has already been warned of. A `quiet` log gives no warnings."""
        self.weights = WeightState(model)
        self._remarks: Counter[Remark] = Counter(known)
        self._quiet = quiet
        self._warned: set[str] = set()
        self._decisions: dict[Decision, None] = {}
        self.uses: list[OpCall] = []
        self.graphs = 0
        self.breaks: list[GraphBreak] = []
        self._seconds: dict[str, float] = {}

    def phase(self, name: str) -> AbstractContextManager[None]:
        return progress.phase(self._seconds, name)

    def add_graph(self, remarks: Iterable[Remark], uses: Iterable[OpCall], pieces: int = 1) -> None:
        self.graphs += pieces
        self.uses.extend(uses)
        self.note(remarks)

    def add_breaks(self, breaks: Iterable[GraphBreak]) -> None:
        """Adds graph breaks, one per source line: Dynamo reports a break again for each function around it."""
        known = {each.source: each for each in self.breaks}
        for each in breaks:
            known.setdefault(each.source, each)
        self.breaks = list(known.values())

    def with_decision_log(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a compiled graph, so that the report shows the schedules that its ops choose."""

        def run(*args: Any) -> Any:
            with recording(self._decisions):
                return graph(*args)

        return run

    def note(self, remarks: Iterable[Remark]) -> None:
        """Adds the remarks that no earlier graph has made, and warns of a failure or an unfused call."""
        unseen = Counter(remarks) - self._remarks
        self._remarks += unseen
        for remark in unseen:
            logger.debug("%s", remark)
            if remark.kind == "failed":
                self._warn(f"fxfuse failed, and left a part of the model unfused ({remark.reason})", "failed")
            elif remark.rule == "graph":
                self._warn(f"fxfuse runs this call unfused: {remark.reason}", remark.reason)

    def _warn(self, message: str, topic: str) -> None:
        if topic not in self._warned and not self._quiet:
            self._warned.add(topic)
            warnings.warn(message, UnfusedWarning, stacklevel=2)

    def report(self) -> Report:
        at_run_time = {
            replace(use.remarks[0], kind=kind, reason=reason): None
            for use in self.uses
            for kind, reason in use.op.problems
        }
        in_training = (decision for use in self.uses for decision in use.op.decisions_of_parts)
        decisions = sorted({*self._decisions, *in_training}, key=lambda decision: (decision.kernel, decision.bucket))
        choices = [decision.choice() for decision in decisions]
        seconds = dict(self._seconds)
        for name, spent in (item for decision in decisions for item in list(decision.seconds.items())):
            seconds[name] = seconds.get(name, 0.0) + spent
        remarks = [*self._remarks.elements(), *at_run_time]
        return Report(remarks, self.graphs, choices, list(self.breaks), seconds=seconds)
