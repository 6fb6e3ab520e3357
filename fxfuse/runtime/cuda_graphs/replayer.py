"""Decides, call by call, whether a compiled graph runs, is captured or is replayed."""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fxfuse.options import Options
from fxfuse.private import dynamo
from fxfuse.reports.remarks import Kind, Remark
from fxfuse.reports.text import summary
from fxfuse.runtime.cuda_graphs import cuda
from fxfuse.runtime.cuda_graphs.dependent import DependentLaunches
from fxfuse.runtime.cuda_graphs.plan import Plan, plan
from fxfuse.runtime.cuda_graphs.recording import Recording
from fxfuse.runtime.cuda_graphs.shortcut import Offer, Replay, offer_log, replay_log
from fxfuse.runtime.cuda_graphs.trial import TooLargeError, Trial

# Limits per Dynamo graph: its recordings, the bytes of their inputs and outputs, and each thread's uncaptured keys.
MAX_RECORDINGS = 128
MAX_HELD_BYTES = 256 << 20
MAX_KEYS = 256
# A capture costs as much as a few calls. So once a limit is reached, at most one eviction happens in this many calls.
CALLS_PER_EVICTION = 32
_SKIPS_HOST = "a replay repeats what {} does on the GPU, but not its host code; cuda_graphs=False runs both"

Note = Callable[[list[Remark]], None]  # receives the remarks that arise at run time


@dataclass(frozen=True)
class Replays:
    """How a graph on `device` is replayed, or a remark on why it is not. `is_whole` means it covers all `forward`."""

    device: torch.device
    outcome: Plan | Remark
    is_whole: bool

    def wrap(self, compiled: Callable[..., Any], note: Note, options: Options) -> Callable[..., Any]:
        if isinstance(self.outcome, Remark):
            note([self.outcome])
            return compiled
        recorder = cuda.recorder_for(self.device)
        assert recorder is not None
        return Replayer(compiled, self.outcome, recorder, note, options, is_whole=self.is_whole)


def plan_replays(gm: GraphModule, fused: GraphModule, options: Options, entry: CodeType | None) -> Replays | None:
    """Plans the CUDA graphs of `fused`, the rewritten `gm`, or returns None if they do not apply.

    Call it before Inductor changes `fused`. `entry` is the code of the function that calls the model, if known.
    """
    if not options.cuda_graphs or fused is gm:  # only a rewritten graph is in ATen, where its effects show
        return None
    values = [node.meta.get("val") for node in fused.graph.find_nodes(op="placeholder")]
    if (device := next(filter(cuda.recorder_for, {v.device for v in values if isinstance(v, Tensor)}), None)) is None:
        return None
    try:
        is_whole = entry is not None and dynamo.is_whole_frame(gm, entry)
        outcome = plan(fused.graph, folds_constants=options.compiler == "inductor")
    except Exception as error:
        if options.strict:
            raise
        return Replays(device, _remark("failed", summary(error)), is_whole=False)
    return Replays(device, outcome if isinstance(outcome, Plan) else _remark("declined", outcome), is_whole)


def _remark(kind: Kind, reason: str) -> Remark:
    return Remark(kind, "cuda_graphs", "", "", f"a graph runs with no CUDA graph: {reason}")


def _decline_overlap(note: Note, reason: str) -> None:
    note([Remark("declined", "cuda_graphs", "", "", f"a CUDA graph has no programmatic dependent launch: {reason}")])


def _without_inner(function: Callable[..., Any], count: int, *args: Any) -> Any:
    return function(*args[:-count])


class _ForeignError(Exception):
    """Says why a graph with another library's code is not replayed. That is no failure of ours."""


class _Seen(threading.local):
    """Maps each key that has run uncaptured on this thread to whether it may still be captured.

    It is thread-local because a thread makes its cuBLAS and cuDNN handles on first use, which a capture forbids.
    """

    def __init__(self) -> None:
        self.keys: OrderedDict[Hashable, bool] = OrderedDict()

    def add(self, key: Hashable) -> None:
        self.keys.setdefault(key, True)
        self.keys.move_to_end(key)
        if len(self.keys) > MAX_KEYS:
            self.keys.popitem(last=False)


class Replayer:
    """Runs a compiled graph through CUDA graphs, with one recording for each stream, sizes and pinned addresses.

    The first such call runs normally and tunes, and the second is captured. `is_whole` means it covers all `forward`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        plan: Plan,
        recorder: cuda.Recorder,
        note: Note,
        options: Options,
        *,
        is_whole: bool,
    ) -> None:
        function = functools.partial(_without_inner, function, len(plan.inner)) if plan.inner else function
        self.function, self.plan, self.recorder, self.note = function, plan, recorder, note
        self.strict, self.is_whole = options.strict, is_whole
        self.recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self.seen = _Seen()
        decline = functools.partial(_decline_overlap, note)
        self._launches = DependentLaunches(function, plan, decline, tune=bool(options.tune))
        self._credit = 0
        self._broken = False
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        args = self.plan.with_inner(args) if self.plan.inner else args
        stream = None if self._broken else self.recorder.stream()
        if stream is not None and self.plan.groups:
            return self._run_and_offer(args)
        if stream is not None:
            # Given Dynamo's guards, the integer inputs determine every shape and stride.
            key = (
                stream,
                torch.is_inference_mode_enabled(),
                *map(args.__getitem__, self.plan.numbers),
                *map(Tensor.data_ptr, map(args.__getitem__, self.plan.pinned)),
            )
            with self._lock:
                recording = self._recording(key, args)
            if recording is not None and recording.admits(args):
                outputs = recording(args)
                if self.is_whole and (replays := replay_log.get()) is not None:
                    replays.append(Replay(recording, args, outputs))
                return outputs
        outputs = self.function(*args)
        if stream is not None:
            self.seen.add(key)
        return outputs

    def _run_and_offer(self, args: Sequence[Any]) -> Any:
        """Only a caller that can make the ranks agree may capture collectives."""
        outputs = self.function(*args)
        if self.is_whole and (offers := offer_log.get()) is not None:
            offers.append(Offer(functools.partial(self._capture, args), self.function, self.plan.groups, args, outputs))
        else:
            self.note([_remark("declined", "it has collectives, which are captured only in generate's steps on NCCL")])
        return outputs

    def _recording(self, key: Hashable, args: Sequence[Any]) -> Recording | None:
        self._credit = min(self._credit + 1, MAX_RECORDINGS * CALLS_PER_EVICTION)
        if (recording := self.recordings.get(key)) is not None:
            self.recordings.move_to_end(key)
            return recording
        if self._broken or not self.seen.keys.get(key):
            return None
        needed = self.plan.held_bytes(args)
        if needed > MAX_HELD_BYTES or not self.plan.saves_time(args):
            return self._decline(key, "at some sizes its launches cost less than a replay's copies and memory")
        if not self._make_room(needed):
            return None
        if (recording := self._capture(args, key)) is not None:
            self.recordings[key] = recording
            del self.seen.keys[key]
        return recording

    def _capture(self, args: Sequence[Any], key: Hashable = None) -> Recording | None:
        try:
            pool = self.recorder.pool()
            checked = self._checked_recording(args, pool) if self.plan.foreign else None
            # Comparing the kinds of launch would run collectives that the other ranks do not expect.
            function = self.function if self.plan.groups else self._launches.function_for(args, pool)
            return checked if checked and function is self.function else Recording(function, args, self.plan, pool)
        except torch.OutOfMemoryError:
            return self._decline(key, "at some sizes there was no memory for one")
        except Exception as error:
            is_foreign = isinstance(error, _ForeignError | TooLargeError)
            if self.strict and not is_foreign:
                raise
            self._broken = True
            self.recordings.clear()
            failure = _remark("failed", f"the capture raised {summary(error)}")
            self.note([_remark("declined", str(error)) if is_foreign else failure])
            return None

    def _checked_recording(self, args: Sequence[Any], pool: cuda.Pool) -> Recording:
        """Captures a graph with another library's code, and checks that a replay gives the bytes of a plain run."""
        names, trial = ", ".join(self.plan.foreign), Trial(self.plan, args)
        generator = torch.cuda.default_generators[self.plan.device.index]
        offset = generator.get_offset()
        try:
            wanted = trial.outcome(self.function(*args))
            if generator.get_offset() != offset:
                generator.set_offset(offset)
                raise _ForeignError(f"it draws random numbers in {names}")
            trial.restore()
            try:
                recording = Recording(self.function, args, self.plan, pool)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise _ForeignError(f"its capture, with {names}, raised {summary(error)}") from error
            if not all(map(torch.equal, trial.outcome(recording(args)), wanted)):
                raise _ForeignError(f"with {names}, a replay and a plain run gave different results")
        finally:
            trial.restore()
        self.note([Remark("fused", "cuda_graphs", "", "", _SKIPS_HOST.format(name)) for name in self.plan.foreign])
        return recording

    def _make_room(self, needed: int) -> bool:
        held = sum(recording.held_bytes for recording in self.recordings.values())
        while len(self.recordings) >= MAX_RECORDINGS or held + needed > MAX_HELD_BYTES:
            if self._credit < CALLS_PER_EVICTION:
                return False
            self._credit -= CALLS_PER_EVICTION
            held -= self.recordings.popitem(last=False)[1].held_bytes
        return True

    def _decline(self, key: Hashable, reason: str) -> Recording | None:
        self.seen.keys[key] = False
        self.note([_remark("declined", reason)])
        return None
