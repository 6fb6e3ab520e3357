"""Repeats a call without Dynamo, whose guards take the host longer than a small model's step takes a GPU."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fxfuse.runtime.cuda_graphs.recording import Recording


@dataclass(frozen=True)
class Replay:
    """A record of one replay of a graph that covers the model's whole `forward`."""

    recording: Recording
    args: Sequence[Any]
    outputs: Sequence[Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [self.args[place] for place in (*self.recording.plan.pinned, *self.recording.plan.copied)]


# While this holds a list, each replay of a whole `forward` is appended to it.
replay_log: ContextVar[list[Replay] | None] = ContextVar("fxfuse_replays", default=None)


class GuardlessStep:
    """Calls `step` until two calls in a row are the same CUDA graph replay, and from then on replays it directly.

    That skips Dynamo's guards, so the caller must ensure that only the contents of tensors change between calls, and
    that `step` has no side effect in Python.
    """

    def __init__(self, step: Callable[[], Tensor]) -> None:
        self._step = step
        self._last: Replay | None = None
        self._output: int | None = None
        self._storages: list[Any] = []

    def __call__(self) -> Tensor:
        if self._last is not None and self._output is not None:
            return self._last.recording(self._last.args)[self._output]
        replays: list[Replay] = []
        token = replay_log.set(replays)
        try:
            result = self._step()
        finally:
            replay_log.reset(token)
        before, self._last = self._last, replays[0] if len(replays) == 1 else None
        if before is not None and self._last is not None and _same(before, self._last):
            self._output = next((i for i, output in enumerate(self._last.outputs) if output is result), None)
            # Keep the storages alive, so that a replay reads no freed memory if a weight is given new storage.
            self._storages = [tensor.untyped_storage() for tensor in self._last.tensors]
        return result


def _same(first: Replay, second: Replay) -> bool:
    return first.recording is second.recording and all(map(operator.is_, first.tensors, second.tensors))
