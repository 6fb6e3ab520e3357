"""Replays a step that has collectives, on all ranks or on none.

NCCL requires that all ranks capture a collective together, and then replay only the graphs of that capture. Ranks can
differ in what they have compiled and in their free memory, so they vote between any two steps.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fxfuse.runtime.cuda_graphs.recording import Recording
from fxfuse.runtime.cuda_graphs.shortcut import Offer, offer_log


class Readiness(enum.IntEnum):
    NONE = 0
    CAN_CAPTURE = 1
    CAN_REPLAY = 2


@dataclass
class Ballot:
    """The owner of the process `group` sets `least` to the minimum of all ranks' `own`, once between any two steps."""

    group: str
    own: Readiness = Readiness.NONE
    least: Tensor | int = Readiness.NONE


class CollectiveStep:
    """Calls `step`, or replays it if all ranks can. Only the contents of tensors may change between calls.

    Its graph ends with it, since NCCL cannot destroy a process group while a graph holds one of its collectives.
    """

    def __init__(self, step: Callable[[], Tensor], ballot: Ballot) -> None:
        self._step, self._ballot = step, ballot
        self._last: Offer | None = None
        self._recording: Recording | None = None
        self._output, self._has_failed = 0, False

    def __call__(self) -> Tensor:
        least, last = int(self._ballot.least), self._last
        if least == Readiness.CAN_REPLAY:
            assert self._recording is not None
            assert last is not None
            return self._recording(last.args)[self._output]
        self._recording = None
        if least == Readiness.CAN_CAPTURE:
            assert last is not None
            self._recording = last.capture()
            self._has_failed = self._recording is None
        return self._run()

    def _run(self) -> Tensor:
        offers: list[Offer] = []
        token = offer_log.set(offers)
        try:
            result = self._step()
        finally:
            offer_log.reset(token)
        before, self._last = self._last, offers[0] if len(offers) == 1 else None
        self._ballot.own = Readiness.NONE
        if self._last and before and self._last.repeats(before) and self._last.groups == {self._ballot.group}:
            places = [place for place, output in enumerate(self._last.outputs) if output is result]
            if places and not self._has_failed:
                self._output = places[0]
                self._ballot.own = Readiness.CAN_REPLAY if self._recording else Readiness.CAN_CAPTURE
        return result
