"""One architecture as a case for a worker process."""

from __future__ import annotations

from dataclasses import asdict, replace

from benchmarks.cases import Outcome
from fxfuse.runtime.offline import TARGETS, OfflineGpu, compile_launch
from testbed.audit import rewritten_graphs
from testbed.checks import require
from testbed.fast_loop import obstacle
from testbed.trial import run

_TARGET = "sm_90"
_compiled: set[object] = set()


def as_outcome(name: str) -> Outcome:
    """Also compiles each kernel for an H100, and raises if one does not compile or does not fit.

    For a causal model it tries `generate` too, and raises if that gives other results than the stock loop.
    """
    with rewritten_graphs() as graphs:
        verdict = run(name)
    gpu = OfflineGpu(_TARGET)
    for use in (use for gm in graphs for use in gm.meta["uses"] if all(tensor.numel() for tensor in use.tensors)):
        for call, tile in gpu.launches(use.op.spec, use.tensors):
            if (key := (call.source.name, call.sizes, tile)) not in _compiled:
                shared = compile_launch(call, tile, _TARGET).shared_bytes
                require(
                    shared <= TARGETS[_TARGET].shared_bytes, f"{call.source.name} needs {shared} bytes of shared memory"
                )
                _compiled.add(key)
    if name.startswith("causal/") and verdict.status == "right":
        verdict = replace(verdict, stock_loop=obstacle(name) or "")
    return Outcome(asdict(verdict))
