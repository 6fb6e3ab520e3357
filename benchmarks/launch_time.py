"""The host's time for calls that are not replayed, beside torch.compile's and eager PyTorch's.

python -m benchmarks.launch_time                         # on a GPU
python -m tests.simgpu --bare -m benchmarks.launch_time  # without one
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

import fxfuse
from benchmarks.bench import require_generated, require_no_setback
from fxfuse.runtime.schedules import launches
from testbed import models
from testbed.settings import default_dtype

MAX_RATIO = 1.25  # over torch.compile
CASES = {"bert": "4 BERT layers, 32 x 128", "llama": "a training step of 4 Llama layers, 4 x 512"}
_ROUNDS = 40


def measure(name: str, *, tune: bool) -> dict[str, float]:
    """The median milliseconds of each contender."""
    set_ups: dict[str, Callable[[Any], Any]] = {
        "eager": lambda model: model,
        "torch.compile": lambda model: torch.compile(model, dynamic=False),
        "fxfuse": lambda model: fxfuse.optimize(model, cuda_graphs=False, tune=tune, strict=True),
    }
    built = {who: _model(name) for who in set_ups}
    inputs: dict[str, Any] = models.padded_batch(built["eager"], *((32, 128) if name == "bert" else (4, 512)))
    if name == "llama":
        inputs = {"input_ids": inputs["input_ids"], "labels": inputs["input_ids"], "use_cache": False}

    def runner(forward: Any) -> Callable[[], None]:
        def run() -> None:
            with torch.set_grad_enabled(name == "llama"):
                output = forward(**inputs)
            if name == "llama":
                output.loss.backward()
                forward.zero_grad()

        return run

    runs = {who: runner(set_up(built[who])) for who, set_up in set_ups.items()}
    times = _take_turns(runs)
    with launches() as seen:
        runs["fxfuse"]()
    require_generated(seen, "auto")
    require_no_setback(fxfuse.report(built["fxfuse"]))
    return times


def _model(name: str) -> Any:
    with default_dtype(torch.bfloat16), torch.device("cuda"):
        model = models.build(name, tiny=False, layers=4)
    return model.bert if name == "bert" else model.train()


def _take_turns(runs: Mapping[str, Callable[[], None]]) -> dict[str, float]:
    """The process's CPU time, since a backward pass runs in another thread. The wait for the GPU is left out."""
    samples: dict[str, list[float]] = {who: [] for who in runs}
    for _ in range(_ROUNDS):
        for who, run in runs.items():
            torch.cuda.synchronize()
            start = time.process_time()
            run()
            samples[who].append(1e3 * (time.process_time() - start))
    return {who: statistics.median(milliseconds) for who, milliseconds in samples.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--no-tune", action="store_true", help="run the default schedules, which compiles far less")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU; `python -m tests.simgpu --bare -m benchmarks.launch_time` simulates one")
    ratios = []
    for name in [args.only] if args.only else CASES:
        times = measure(name, tune=not args.no_tune)
        ratios.append(times["fxfuse"] / times["torch.compile"])
        listed = ", ".join(f"{who} {ms:.2f}" for who, ms in times.items())
        print(f"{CASES[name]} (ms): {listed}; {ratios[-1]:.2f} of torch.compile's", flush=True)
    return int(max(ratios) > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
