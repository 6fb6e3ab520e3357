"""Measures the tensor memory that a call takes, beyond the weights and the inputs."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from fxfuse.inspection.noise import no_stderr


def held_bytes(device: torch.device) -> int:
    """Returns the GPU memory reserved between calls, which includes the activations in CUDA graphs' pools."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    # The CPU's allocator keeps no statistics, but tells the profiler of each allocation and release.
    with no_stderr(), tempfile.TemporaryDirectory() as folder:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            run()
        trace.export_chrome_trace(str(file := Path(folder, "trace.json")))
        events = [event for event in json.loads(file.read_bytes())["traceEvents"] if event["name"] == "[memory]"]
    return max(accumulate((event["args"]["Bytes"] for event in sorted(events, key=lambda e: e["ts"])), initial=0))
