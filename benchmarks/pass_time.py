"""Times fxfuse's own passes on a Llama and on one ten times as deep, and counts their distinct kernels."""

from __future__ import annotations

import argparse
import copy
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

if not __package__:  # run as a script, which puts this folder on the path in place of the checkout
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import torch
from torch.fx import GraphModule

from fxfuse.frontend.analysis import analyse
from fxfuse.options import Options
from fxfuse.passes import capture
from testbed import models
from testbed.models import step_inputs

PHASES = ("prefill", "decode")
MAX_SECONDS, MAX_GROWTH, DEEPER = 2.0, 12.0, 10


@dataclass(frozen=True)
class PassTime:
    """CPU seconds of the process, which other work on the machine hardly disturbs.

    A process's first run also generates the kernels and registers their ops, which would flatter the growth.
    """

    layers: int
    nodes: int
    first_s: float
    least_s: float
    ops: int
    kernels: int


def measure(layers: int, phase: str, repeats: int = 3) -> PassTime:
    """From the re-traced graph to the one that Inductor gets. Widths are tiny, since no pass looks at a weight."""
    seconds, nodes = [], []

    def timed(gm: GraphModule, *args: Any, fuse: Any = capture.fuse, **kwargs: Any) -> Any:
        nodes.append(len(gm.graph.nodes))
        for remaining in reversed(range(repeats)):
            subject = GraphModule(gm, copy.deepcopy(gm.graph)) if remaining else gm  # the passes edit in place
            start = time.process_time()
            outcome = fuse(subject, *args, **kwargs)
            seconds.append(time.process_time() - start)
        return outcome

    model = models.build("llama", layers=layers).bfloat16()
    inputs: dict[str, Any] = models.padded_batch(model)
    if phase == "decode":
        inputs = step_inputs(model, inputs["attention_mask"], 32)
    with mock.patch.object(capture, "fuse", timed):
        uses = analyse(model, (), inputs, Options(kernels="triton", strict=True)).uses
    (count,) = nodes
    return PassTime(layers, count, seconds[0], min(seconds), len(uses), len({use.op.source.name for use in uses}))


def misses(shallow: PassTime, deep: PassTime) -> Iterator[str]:
    if shallow.first_s >= MAX_SECONDS:
        yield f"{shallow.layers} layers take {shallow.first_s:.2f} s, not under {MAX_SECONDS:g}"
    if (growth := deep.least_s / shallow.least_s) > MAX_GROWTH:
        yield f"{deep.layers} layers take {growth:.1f} times as long, not at most {MAX_GROWTH:g}"
    if deep.kernels > shallow.kernels:
        yield f"the distinct kernels grow from {shallow.kernels} to {deep.kernels}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pass_time", description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="of the shallower model (%(default)s)")
    parser.add_argument("--phase", choices=PHASES, help="default: both")
    args = parser.parse_args(argv)
    if args.layers < 1:
        parser.error("--layers must be at least 1")
    torch.set_num_threads(1)
    print("| Graph | Layers | Nodes | First run (s) | Least of 3 (s) | Growth | Fused ops | Distinct kernels |")
    print("|---" * 8 + "|")
    missed = []
    for phase in [args.phase] if args.phase else PHASES:
        shallow, deep = (measure(layers, phase) for layers in (args.layers, DEEPER * args.layers))
        for t, growth in ((shallow, ""), (deep, f"{deep.least_s / shallow.least_s:.1f}x")):
            cells = (phase, t.layers, f"{t.nodes:,}", f"{t.first_s:.2f}", f"{t.least_s:.2f}", growth, t.ops, t.kernels)
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
        missed += [f"MISSED, {phase}: {miss}" for miss in misses(shallow, deep)]
    print("", *missed or ["All limits are met."], sep="\n")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
