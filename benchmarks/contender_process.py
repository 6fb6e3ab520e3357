"""What the process of one contender does: it warms up, keeps the contender, and times it when asked.

Each contender has a folder with its compilers' caches, its outputs and the figures of its cold start. A rival's
outlasts any edit to fxfuse.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import hashlib
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from filelock import FileLock
from torch.profiler import ProfilerActivity, profile

import fxfuse
from benchmarks import attention, inductor_private, kernel_timings
from benchmarks.bench import Bench, require_generated
from benchmarks.cases import Outcome
from benchmarks.ceilings import measure_ceilings, model_work
from benchmarks.contenders import EAGER, OURS, Contender
from benchmarks.results import environment, fingerprint
from benchmarks.workloads import Workload, prepare
from fxfuse.runtime.devices import Gpu
from fxfuse.runtime.schedules import launches
from testbed.checks import require

FORMAT = 1
VALUES, EXACT = "values.pt", "exact.pt"
_COLD_START = f"warm-up-v{FORMAT}.json"
_CACHES = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton", "FXFUSE_CACHE_DIR": "fxfuse"}
_KEPT_OUTPUTS = 3
_TURN_SECONDS = 0.5

_contender: Contender
_kernels: list[kernel_timings.Kernel]


def folder(bench: Bench, workload: Workload, name: str) -> Path:
    where = environment(bench)
    if name != OURS:
        where["source"] = fingerprint("benchmarks/*.py")
    stamp = hashlib.sha256(json.dumps(where).encode()).hexdigest()[:12]
    return bench.caches.resolve() / str(workload) / f"{name}-{stamp}"


def variables(own: Path) -> dict[str, str]:
    return {variable: str(own / cache) for variable, cache in _CACHES.items()}


def warm_up(bench: Bench, workload: Workload, name: str, own: Path) -> Outcome:
    """Leaves the contender's values in its folder, and eager PyTorch those of an fp32 copy too."""
    # An attempt that was cut short has left its work there. That finishes sooner, but says nothing of a cold start.
    is_cold = not (own / "started").exists()
    own.mkdir(parents=True, exist_ok=True)
    (own / "started").touch()
    with _timers_take_turns(bench) as lock:
        if name == EAGER:
            torch.save(_exact(bench, workload), own / EXACT)
        found = _start(bench, workload, name)
        with lock:
            found["peak_bytes"] = _peak_bytes(bench)
            torch.save(_contender.values(), own / VALUES)
    if is_cold:
        (own / _COLD_START).write_text(json.dumps({"warm_up_s": found["warm_up_s"]}))
    else:
        found["warm_up_s"] = None
        with contextlib.suppress(OSError, ValueError):
            found |= json.loads((own / _COLD_START).read_text())
    return Outcome(found)


def restart(bench: Bench, workload: Workload) -> Outcome:
    """fxfuse's second process, on the caches of its first."""
    with _timers_take_turns(bench):
        seconds = _start(bench, workload, OURS)["warm_up_s"]
    origins = Counter(choice.origin for choice in fxfuse.report(_contender.model).choices)
    return Outcome({"second_warm_up_s": seconds, "origins": dict(origins)})


def prepare_kernels(bench: Bench, workload: Workload, with_inductor: bool) -> Outcome:
    global _kernels
    with _timers_take_turns(bench):
        _kernels = [kernel_timings.Kernel(bench, each, with_inductor) for each in kernel_timings.of(bench, workload)]
    return Outcome({"kernels": [kernel.name for kernel in _kernels]})


def take_turn(bench: Bench) -> Outcome:
    """The wall-clock milliseconds of whole calls, and of those that end with the prompt's own token."""
    runs: dict[str, Callable[[], object]] = {"call": _contender}
    runs |= {"prompt": _contender.prompt} if _contender.workload.new_tokens else {}
    samples: dict[str, list[float]] = {name: [] for name in runs}
    graphs, end = inductor_private.graphs_compiled(), time.perf_counter() + _TURN_SECONDS * (not bench.tiny)
    while not samples["call"] or time.perf_counter() < end:
        for name, run in runs.items():
            bench.synchronize()
            start = time.perf_counter()
            run()
            bench.synchronize()
            samples[name].append(1e3 * (time.perf_counter() - start))
    require(inductor_private.graphs_compiled() == graphs, "it compiled again while it was timed")
    return Outcome(samples)


def floor(bench: Bench) -> Outcome:
    ceilings = measure_ceilings(bench)
    work = model_work(_contender.model, _contender.workload, _contender.inputs)
    return Outcome(ceilings.floor(work) | dataclasses.asdict(ceilings))


def time_kernels(bench: Bench) -> Outcome:
    ceilings = measure_ceilings(bench)
    return Outcome({kernel.name: kernel.time(ceilings) for kernel in _kernels})


def profile_call(bench: Bench) -> Outcome:
    """The count and the total microseconds of each kernel in one call. The profiler slows all later launches."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        _contender()
        bench.synchronize()
    events = sorted(trace.key_averages(), key=lambda event: -event.device_time_total)
    return Outcome({"profile": [[e.key[:120], e.count, e.device_time_total] for e in events if e.device_time_total]})


def _start(bench: Bench, workload: Workload, name: str) -> dict[str, Any]:
    global _contender
    _contender = Contender(bench, workload, *prepare(bench, workload), name)
    graphs, skips = inductor_private.graphs_compiled(), inductor_private.cuda_graph_skips()
    start = time.perf_counter()
    with inductor_private.generated_code() as modules, launches() as seen:
        _contender.warm_up()
        bench.synchronize()
    found = _contender.set_up | {"warm_up_s": time.perf_counter() - start}
    _contender.prompt()  # which is timed too, and must find nothing left to tune
    # fxfuse may have found its graphs in its cache, which Dynamo does not count.
    compiled = fxfuse.report(_contender.model).graphs if name == OURS else inductor_private.graphs_compiled() - graphs
    require(name == EAGER or compiled > 0, f"{name} compiled nothing")
    attention.require_called(_contender.set_up.get("attention"), "\n".join(modules))
    if name == OURS:
        require_generated(seen, "auto")
        report = fxfuse.report(_contender.model)
        for remark in report.remarks:
            require(remark.kind != "failed", f"{remark.module}: {remark.reason}")
        found["declined"] = sorted({remark.reason for remark in report.remarks if remark.kind == "declined"})
        found["choices"] = [dataclasses.asdict(choice) for choice in report.choices] if bench.keeps_times else []
    return found | {"cuda_graph_skips": inductor_private.cuda_graph_skips() - skips}


def _exact(bench: Bench, workload: Workload) -> dict[str, torch.Tensor]:
    model, inputs = prepare(bench, workload)
    inputs = {name: x.float() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()}
    return Contender(bench, workload, model.float(), inputs, EAGER).values()


@contextlib.contextmanager
def _timers_take_turns(bench: Bench) -> Iterator[FileLock]:
    """Processes that tune side by side would otherwise spoil each other's times, and so choose badly."""
    lock = FileLock(bench.caches.resolve() / "timers.lock")

    def locked(timer: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(timer)
        def run(*args: Any, **kwargs: Any) -> Any:
            with lock.acquire(poll_interval=0.002):
                return timer(*args, **kwargs)

        return run

    with mock.patch.object(Gpu, "time", locked(Gpu.time)), inductor_private.timer_wrapped(locked):
        yield lock


def _peak_bytes(bench: Bench) -> int:
    """Reserved, and not allocated: the allocator does not see a replayed CUDA graph use the memory that it holds."""
    if bench.gpu:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    outputs = [_contender.kept() for _ in range(1 if _contender.workload.new_tokens else _KEPT_OUTPUTS)]
    peak = torch.cuda.max_memory_reserved() if bench.gpu else 0
    del outputs
    return peak
