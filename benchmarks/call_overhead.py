"""What `optimize` adds to each call over plain torch.compile, in a tight loop whose graph does nothing.

python -m benchmarks.call_overhead

It fails if a forward pass costs 50 µs more. A step on a cache also pays for sizes that `optimize` leaves untied.
"""

from __future__ import annotations

import argparse
import copy
import functools
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import transformers

import fxfuse
from fxfuse.private import dynamo
from testbed import models
from testbed.checks import require

ALLOWED_MICROSECONDS = 50
CALLS = ("forward", "step")  # a padded batch with no cache; one token on a static cache


class Stub:
    """In Inductor's place. Each graph runs once, and from then on returns the same outputs."""

    def __init__(self) -> None:
        self.graphs = self.calls = 0

    def __call__(self, gm: torch.fx.GraphModule, *_: Any, **__: Any) -> Callable[..., Any]:
        self.graphs += 1
        kept: list[Any] = []

        def graph(*inputs: Any) -> Any:
            self.calls += 1
            if not kept:
                kept.append(gm.forward(*inputs))
            return kept[0]

        return graph


def _inputs(model: Any, call: str) -> dict[str, Any]:
    inputs = models.padded_batch(model)
    if call == "forward":
        return inputs | {"use_cache": False}
    cache = transformers.StaticCache(config=model.config, max_cache_len=23)  # unlike any other size
    name = next(key for key, value in model(**inputs, use_cache=True).items() if isinstance(value, transformers.Cache))
    model(**inputs, **{name: cache})
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 14), value=1)
    ids, positions = inputs["input_ids"][:, -1:].clone(), torch.full((len(mask), 1), 9)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, name: cache}


def _microseconds(run: Callable[[], object], calls: int, depth: int) -> float:
    """At some depths a call crosses into a new chunk of Python's stack, which is mapped and unmapped every time."""
    if depth:
        return _microseconds(run, calls, depth - 1)
    return timeit.timeit(run, number=calls, timer=time.thread_time) / calls * 1e6


@torch.no_grad()
def measure(call: str, layers: int = 32, rounds: int = 200, calls: int = 20) -> dict[str, float]:
    """Microseconds of this thread's CPU time for a call: the best of `rounds`, in which all take turns."""
    model, stub = models.build("llama", layers=layers), Stub()
    contenders = {
        "static": torch.compile(model, backend=lambda gm, _: stub(gm)),
        "dynamic": torch.compile(model, backend=stub, dynamic=True),
        "optimize": fxfuse.optimize(copy.deepcopy(model), kernels="torch", strict=True),
    }
    runs = {name: functools.partial(each, **_inputs(model, call)) for name, each in contenders.items()}
    # As inputs, floats would cost the dynamic rival a tensor each in every call.
    stubbed = mock.patch.multiple(dynamo, inductor=stub, needs_whole_graph=lambda settings: True)
    with stubbed, torch._dynamo.config.patch(specialize_float=True):
        for run in runs.values():
            run()
    best = dict.fromkeys(runs, float("inf"))
    for depth in range(rounds):
        for name, run in runs.items():
            best[name] = min(best[name], _microseconds(run, calls, depth))
    require((stub.graphs, stub.calls) == (3, 3 + 3 * rounds * calls), "not every call ran as one stub graph")
    return best


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32)
    layers, added = parser.parse_args().layers, {}
    torch.set_num_threads(1)
    print(f"{'µs a call':12}{'torch.compile':>15}{'dynamic=True':>15}{'optimize':>10}{'added to each':>16}")
    for call in CALLS:
        static, dynamic, ours = measure(call, layers).values()
        added[call] = ours - min(static, dynamic)
        print(
            f"{call:12}{static:15.0f}{dynamic:15.0f}{ours:10.0f}{ours - static:8.0f}{ours - dynamic:8.0f}", flush=True
        )
    return int(added["forward"] >= ALLOWED_MICROSECONDS)


if __name__ == "__main__":
    sys.exit(main())
