"""Chooses the schedule for a call: the stored winner, else the fastest when timed, else the default."""

from __future__ import annotations

import contextlib
import hashlib
import logging
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from fxfuse.codegen.kernel import Call, Schedule, candidates
from fxfuse.codegen.tiles import Bucket
from fxfuse.reports.remarks import Choice, Origin
from fxfuse.reports.text import summary
from fxfuse.runtime import launch_cache
from fxfuse.runtime.cuda_graphs.capture import DEVICE_LOCK
from fxfuse.runtime.devices import Device, Gpu
from fxfuse.runtime.tuning import shortlist, store, tuner
from fxfuse.runtime.tuning.progress import progress as _progress
from fxfuse.runtime.tuning.store import Measurements

log = logging.getLogger("fxfuse")

_MAX_LAYOUTS = 512  # for each op; a dynamic cache brings a new one with every token


@dataclass(eq=False)
class Decision:
    """The schedules for one kernel, size bucket and device. The first of `ranking` runs; the rest are fallbacks."""

    kernel: str
    bucket: Bucket
    ranking: list[Schedule] = field(default_factory=list)
    origin: Origin = "default"
    milliseconds: dict[str, float] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    awaits_tuning: bool = False
    seconds: dict[str, float] = field(default_factory=dict)  # what it cost, by phase
    has_run: bool = False

    def adopt(self, offered: Sequence[Schedule], known: Measurements, origin: Origin) -> None:
        """Ranks the `offered` schedules by their `known` times. Other names, as from a stale file, are ignored."""
        named = {str(schedule): schedule for schedule in offered}
        self.dropped = {name: known.dropped[name] for name in named if name in known.dropped}
        timed = sorted((name for name in named if name in known.milliseconds), key=known.milliseconds.__getitem__)
        untimed = [name for name in named if name not in timed and name not in self.dropped]
        self.milliseconds, self.origin = {name: known.milliseconds[name] for name in timed}, origin
        self.ranking = [named[name] for name in (*timed, *untimed)]

    def drop(self, schedule: Schedule, reason: str) -> None:
        self.dropped = self.dropped | {str(schedule): reason}
        self.ranking = [other for other in self.ranking if other != schedule]

    def choice(self) -> Choice:
        name = str(self.ranking[0]) if self.ranking else "PyTorch's ops"
        origin = self.origin if name in self.milliseconds else "default"
        return Choice(self.kernel, str(self.bucket), name, origin, dict(self.milliseconds))


_used: ContextVar[dict[Decision, None] | None] = ContextVar("fxfuse_decisions", default=None)


@contextlib.contextmanager
def recording(used: dict[Decision, None]) -> Iterator[None]:
    """Adds to `used` each decision that this thread's calls use. Models share ops, so an op cannot track this."""
    token = _used.set(used)
    try:
        yield
    finally:
        _used.reset(token)


class Chooser:
    """Chooses and runs one op's schedules. `vendor` makes library kernels candidates, and `tune` allows timing."""

    def __init__(self, *, vendor: bool, tune: bool | Literal["all"], strict: bool) -> None:
        self._vendor, self._tune, self._strict = vendor, tune, strict
        self._decisions: dict[tuple[Device, Bucket, Hashable], Decision] = {}
        self._untuned: dict[str, None] = {}
        self._recorded: dict[Hashable, tuple[Decision, launch_cache.Steps]] = {}

    def repeat(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """Repeats the recorded launches of an earlier call with the same layouts. Returns None if there was none."""
        if not self._recorded or (found := self._recorded.get(launch_cache.key_for(tensors))) is None:
            return None
        if (used := _used.get()) is not None:
            used[found[0]] = None
        return found[1](tensors)

    def run(self, device: Device, call: Call) -> list[Tensor]:
        decision = self._decide(device, call)
        if (used := _used.get()) is not None:
            used[decision] = None
        for schedule in decision.ranking:
            try:
                if decision.has_run or not isinstance(device, Gpu):
                    return self._run(decision, schedule, device, call)
                decision.has_run = True
                with _progress.phase(decision.seconds, "compiling kernels"):
                    return self._run(decision, schedule, device, call)
            except torch.OutOfMemoryError:  # this is not the schedule's fault
                raise
            except Exception as error:
                decision.drop(schedule, summary(error))
        raise RuntimeError(f"every schedule was dropped, the first because {next(iter(decision.dropped.values()))}")

    def _run(self, decision: Decision, schedule: Schedule, device: Device, call: Call) -> list[Tensor]:
        is_settled = isinstance(device, Gpu) and not decision.awaits_tuning and not schedule.reads_addresses
        if not is_settled or (key := launch_cache.key_for(call.tensors)) is None:
            return _check_layout(schedule.run(device, call), call)
        assert isinstance(device, Gpu)
        outputs, steps = launch_cache.record(schedule, device, call)
        _check_layout(outputs, call)
        if steps is not None:
            if len(self._recorded) >= _MAX_LAYOUTS:
                self._recorded.clear()
            self._recorded[key] = decision, steps
        return outputs

    @property
    def decisions(self) -> list[Decision]:
        return list(self._decisions.values())

    def problems(self) -> list[str]:
        dropped = [item for decision in self.decisions for item in decision.dropped.items()]
        return [*(f"{name} was dropped: {reason}" for name, reason in dict.fromkeys(dropped)), *self._untuned]

    def _decide(self, device: Device, call: Call) -> Decision:
        # Which of the vendor's kernels may run depends on torch's settings too.
        key = (device, call.kernel.bucket(call), tuple(call.kernel.vendor_schedules(call)) if self._vendor else ())
        if (decision := self._decisions.get(key)) is None:
            decision = self._decisions.setdefault(key, self._from_store(device, call, key[1]))
        if decision.awaits_tuning and device.can_time():
            with DEVICE_LOCK:
                if decision.awaits_tuning:  # unless another thread got here first
                    self._measure(decision, device, call)
                    decision.awaits_tuning = False
        return decision

    def _from_store(self, device: Device, call: Call, sizes: Bucket) -> Decision:
        decision, offered = Decision(call.source.name, sizes), candidates(device, call, vendor=self._vendor)
        names = {str(schedule) for schedule in offered}
        gpu = device.identity()
        stored = Measurements() if gpu is None else store.load(store.key_for(gpu, _kernel(call), sizes))
        if isinstance(device, Gpu) and not names >= stored.milliseconds.keys():
            offered += [each for each in shortlist.borrowable(device, call) if str(each) in stored.milliseconds]
        if not any(str(schedule) in stored.milliseconds for schedule in offered):
            stored = Measurements()
        decision.adopt(offered, stored, "stored")
        # Times are comparable only within one tuning, so a candidate that is missing means timing all of them again.
        known = {*stored.milliseconds, *stored.dropped, *(() if self._tune == "all" else stored.skipped)}
        decision.awaits_tuning = bool(self._tune) and not names <= known
        return decision

    def _worth_timing(self, gpu: Gpu, call: Call, bucket: Bucket, offered: Sequence[Schedule]) -> list[Schedule]:
        """Returns the vendor's schedules and a shortlist of ours, which starts from the nearest bucket's fastest."""
        family, own = call.kernel.family, [schedule for schedule in offered if schedule.tile]
        kin = [
            each for (on, *_), each in self._decisions.items() if on is gpu and family(each.bucket) == family(bucket)
        ]
        kin.sort(key=lambda each: abs(each.bucket.rows.bit_length() - bucket.rows.bit_length()))
        earlier = [one for each in kin for one in each.ranking if one.tile and str(one) in each.milliseconds]
        chosen = shortlist.shortlist(call, own, earlier, gpu)
        return [*chosen, *(schedule for schedule in offered if not schedule.tile)]

    def _measure(self, decision: Decision, device: Device, call: Call) -> None:
        chosen = offered = candidates(device, call, vendor=self._vendor)
        try:
            if isinstance(device, Gpu) and self._tune != "all":
                chosen = self._worth_timing(device, call, decision.bucket, offered)
            with _progress.over(chosen, f"{decision.kernel} at {decision.bucket}") as schedules:
                if isinstance(device, Gpu):
                    with _progress.phase(decision.seconds, "compiling kernels"):
                        tuner.compile_ahead(device, call, [schedule for schedule in chosen if schedule.tile])
                with _progress.phase(decision.seconds, "tuning"):
                    measured = tuner.measure(device, call, schedules, [each for each in offered if each not in chosen])
        except torch.OutOfMemoryError:  # the reference stores intermediates that the kernel does not
            self._untuned["there was no memory to tune in, so the default tile runs"] = None
            return
        except Exception as error:
            if self._strict:
                raise
            self._untuned[f"tuning failed, so the default tile runs: {summary(error)}"] = None
            return
        decision.adopt([*offered, *chosen], measured, "measured")
        log.info("%s", decision.choice())
        # If no generated kernel runs, the fault is likely this machine's, such as a missing C compiler.
        compiles = any(schedule.tile and str(schedule) in measured.milliseconds for schedule in decision.ranking)
        if compiles and (gpu := device.identity()) is not None:
            store.save(store.key_for(gpu, _kernel(call), decision.bucket), measured)


def _check_layout(outputs: list[Tensor], call: Call) -> list[Tensor]:
    """Returns `outputs`, or raises unless they have the traced layout and the alignment that Inductor assumes."""
    for got, want in zip(outputs, call.outputs, strict=True):
        moved = any(n > 1 and a != b for n, a, b in zip(want.shape, got.stride(), want.stride(), strict=True))
        if moved or got.shape != want.shape or got.dtype != want.dtype or got.data_ptr() % 16:
            raise RuntimeError("its result does not lie in memory as the op promises")
    return outputs


def _kernel(call: Call) -> str:
    """Returns the kernel's name in the store. It hashes the spec, as specs with different dtypes can share a source."""
    return f"{call.source.name}_{hashlib.sha256(repr(call.spec).encode()).hexdigest()[:10]}"
