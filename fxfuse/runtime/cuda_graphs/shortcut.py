"""Repeats a call without Dynamo, whose guards take the host longer than a small model's step takes a GPU."""

from __future__ import annotations

import operator
import weakref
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


@dataclass(frozen=True)
class Offer:
    """A record of one run of a graph that covers the whole `forward`, but has collectives and so was not captured."""

    capture: Callable[[], Recording | None]  # None if it failed
    function: Callable[..., Any]
    groups: frozenset[str]
    args: Sequence[Any]
    outputs: Sequence[Any]

    def repeats(self, other: Offer) -> bool:
        pairs = zip(self.args, other.args, strict=False)
        return self.function is other.function and all(a is b if isinstance(a, Tensor) else a == b for a, b in pairs)


offer_log: ContextVar[list[Offer] | None] = ContextVar("fxfuse_offers", default=None)


class RecordedStep:
    """A step that is known to be one replay on the same tensors. It can be repeated, or be part of a larger capture."""

    def __init__(self, replay: Replay, output: int) -> None:
        self._recording, self._args, self._output = replay.recording, replay.args, output
        self.example: Tensor = replay.outputs[output]
        # Keep the storages alive, so that a replay reads no freed memory if a weight is given new storage.
        self._storages = [tensor.untyped_storage() for tensor in replay.tensors]

    def __call__(self) -> Tensor:
        return self._recording(self._args)[self._output]

    def run(self, inputs: Sequence[Tensor], substitutes: Sequence[Tensor]) -> Tensor:
        """Launches the step's kernels, with no copies in or out. They read `substitutes` in place of `inputs`."""
        by_id = dict(zip(map(id, inputs), substitutes, strict=True))
        return self._recording.function(*(by_id.get(id(arg), arg) for arg in self._args))[self._output]

    @property
    def key(self) -> weakref.ref[Recording]:
        """Stands for the sizes and the pinned addresses, on which a capture of `run` depends."""
        return weakref.ref(self._recording)

    @property
    def unpinned(self) -> list[Tensor]:
        """The inputs whose addresses may differ under the same `key`, so that a capture of `run` needs substitutes."""
        return [self._args[place] for place in self._recording.plan.copied]

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Captures `function`, which calls `run`, and returns its replay. That keeps none of the step's tensors alive.

        `function` must have run on this thread, which makes its cuBLAS and cuDNN handles on first use.
        """
        pool = self._recording.pool
        with pool.lock:
            replay, _ = pool.capture(function, ())

        def locked_replay() -> None:
            with pool.lock:  # or it could overwrite the outputs of another thread's replay before they are copied
                replay()

        return locked_replay


class GuardlessStep:
    """Calls `step` until two calls in a row are the same CUDA graph replay, and from then on replays it directly.

    That skips Dynamo's guards, so the caller must ensure that only the contents of tensors change between calls, and
    that `step` has no side effect in Python.
    """

    def __init__(self, step: Callable[[], Tensor]) -> None:
        self._step = step
        self._last: Replay | None = None
        self.recorded: RecordedStep | None = None

    def __call__(self) -> Tensor:
        if self.recorded is not None:
            return self.recorded()
        replays: list[Replay] = []
        token = replay_log.set(replays)
        try:
            result = self._step()
        finally:
            replay_log.reset(token)
        before, self._last = self._last, replays[0] if len(replays) == 1 else None
        if before is not None and self._last is not None and _same(before, self._last):
            place = next((i for i, output in enumerate(self._last.outputs) if output is result), None)
            self.recorded = None if place is None else RecordedStep(self._last, place)
        return result


def _same(first: Replay, second: Replay) -> bool:
    return first.recording is second.recording and all(map(operator.is_, first.tensors, second.tensors))
