"""A contender's first process: its warm-up on empty caches, and its peak memory.

Each contender has a folder with its compilers' caches and these figures. A rival's outlasts any edit to fxfuse.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.bench import Bench
from benchmarks.cases import Outcome, require
from benchmarks.contenders import OURS, Contender
from benchmarks.inductor_private import cuda_graph_skips, graphs_compiled
from benchmarks.results import environment, fingerprint
from benchmarks.workloads import Workload, prepare

FORMAT = 1
_FIGURES = f"warm-up-v{FORMAT}.json"
_CACHES = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton", "FXFUSE_CACHE_DIR": "fxfuse"}
_KEPT_OUTPUTS = 3


def warm_up(bench: Bench, workload: Workload, name: str) -> Outcome:
    if (known := figures(bench, workload, name)) is not None:
        return Outcome(known)
    folder = _folder(bench, workload, name)
    # An attempt that was cut short has left its work there. That finishes sooner, but says nothing of a cold start.
    is_cold = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with own_caches(bench, workload, name):
        contender = Contender(bench, workload, *prepare(bench, workload), name)
        graphs, skips, start = graphs_compiled(), cuda_graph_skips(), time.perf_counter()
        contender.warm_up()
        bench.synchronize()
        seconds = time.perf_counter() - start
        require(graphs_compiled() > graphs, f"{name} compiled nothing")
        found: dict[str, Any] = {"cuda_graph_skips": cuda_graph_skips() - skips}
        peak = _peak_bytes(bench, contender)
        contender.prompt()  # the timing runs this too, and its process must find nothing left to tune
    if bench.keeps_times:
        found |= {"warm_up_s": seconds if is_cold else None, "peak_bytes": peak}
    (folder / _FIGURES).write_text(json.dumps(found))
    return Outcome(found)


def figures(bench: Bench, workload: Workload, name: str) -> dict[str, Any] | None:
    """None unless the contender has been warmed up here."""
    try:
        return dict(json.loads((_folder(bench, workload, name) / _FIGURES).read_text()))
    except (OSError, ValueError, TypeError):
        return None


@contextlib.contextmanager
def own_caches(bench: Bench, workload: Workload, name: str) -> Iterator[None]:
    folder = _folder(bench, workload, name)
    with mock.patch.dict(os.environ, {variable: str(folder / cache) for variable, cache in _CACHES.items()}):
        yield


def _folder(bench: Bench, workload: Workload, name: str) -> Path:
    where = environment(bench)
    if name != OURS:
        where["source"] = fingerprint("benchmarks/*.py")
    stamp = hashlib.sha256(json.dumps(where).encode()).hexdigest()[:12]
    return bench.caches.resolve() / str(workload) / f"{name}-{stamp}"


def _peak_bytes(bench: Bench, contender: Contender) -> int:
    """Reserved, and not allocated: the allocator does not see a replayed CUDA graph use the memory that it holds."""
    if bench.gpu:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    outputs = [contender.kept() for _ in range(_KEPT_OUTPUTS)]
    peak = torch.cuda.max_memory_reserved() if bench.gpu else 0
    del outputs
    return peak
