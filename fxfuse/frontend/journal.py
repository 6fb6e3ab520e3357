"""Collects what happens to one model, over all of its graphs, for `Report`."""

from __future__ import annotations

import logging
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from fxfuse.passes.history import Use
from fxfuse.reports.remarks import GraphBreak, Remark, UnfusedWarning
from fxfuse.reports.report import Report
from fxfuse.runtime.tuning.chooser import Decision, recording
from fxfuse.weights.supply import Ledger

log = logging.getLogger("fxfuse")


class Journal:
    keeps_history = False  # whether the pipeline is to record a `History` of each graph

    def __init__(
        self, model: torch.nn.Module | None = None, *, quiet: bool = False, known: Iterable[Remark] = ()
    ) -> None:
        """The user has already been told of the `known` remarks."""
        # Dynamo's caches keep the backend, and so this journal, alive. They must not keep the model.
        self._model = None if model is None else weakref.ref(model)
        self._remarks: Counter[Remark] = Counter(known)
        self._quiet = quiet
        self._warned: set[str] = set()
        self._decisions: dict[Decision, None] = {}
        self.uses: list[Use] = []
        self.graphs = 0
        self.breaks: list[GraphBreak] = []
        self.ledger = Ledger()
        self._names: dict[int, tuple[str, weakref.ref[torch.Tensor]]] = {}

    @property
    def model(self) -> torch.nn.Module | None:
        return None if self._model is None else self._model()

    def module_paths(self) -> dict[int, str]:
        model = self.model
        return {} if model is None else {id(module): path for path, module in model.named_modules()}

    def name_of(self, parameter: torch.Tensor) -> str:
        """In the model. One that the model does not hold goes by its identity."""
        if id(parameter) not in self._names or self._names[id(parameter)][1]() is not parameter:
            named = [(str(id(parameter)), parameter), *(self.model.named_parameters() if self.model else ())]
            self._names = {id(each): (name, weakref.ref(each)) for name, each in named}
        return self._names[id(parameter)][0]

    def add_graph(self, remarks: Iterable[Remark], uses: Iterable[Use], pieces: int = 1) -> None:
        self.graphs += pieces
        self.uses.extend(uses)
        self.note(remarks)

    def add_breaks(self, breaks: Iterable[GraphBreak]) -> None:
        """Dynamo meets a break again in each function around it, so a line counts once."""
        known = {each.source: each for each in self.breaks}
        for each in breaks:
            known.setdefault(each.source, each)
        self.breaks = list(known.values())

    def watched(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """A compiled graph whose choices of schedule go into this report."""

        def run(*args: Any) -> Any:
            with recording(self._decisions):
                return graph(*args)

        return run

    def note(self, remarks: Iterable[Remark]) -> None:
        """What an earlier graph of the model has said is not repeated."""
        news = Counter(remarks) - self._remarks
        self._remarks += news
        for remark in news:
            log.debug("%s", remark)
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
            for kind, reason in use.op.setbacks
        }
        in_training = (decision for use in self.uses for decision in use.op.decisions_of_parts)
        decisions = sorted({*self._decisions, *in_training}, key=lambda decision: (decision.kernel, decision.bucket))
        choices = [decision.choice() for decision in decisions]
        return Report([*self._remarks.elements(), *at_run_time], self.graphs, choices, list(self.breaks))
