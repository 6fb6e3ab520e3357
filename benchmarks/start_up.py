"""Measures the wait before a first result, against torch.compile's. Each case runs in a process of its own."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
if not __package__:  # run as a script, which puts this folder on the path in place of the checkout
    sys.path[0] = str(ROOT)

import psutil  # noqa: E402
import torch  # noqa: E402

from testbed import models  # noqa: E402

LAYERS, DEEP_LAYERS, PROMPT, TOKENS = 16, 80, 32, 8
# After the first prompt: other lengths, then batches, whose first one needs graphs of its own.
LATER = ((1, 100), (1, 48), (1, 77), (1, 700), (1, 300), (1, 8), (2, 50), (4, 60), (3, 20), (8, 90), (16, 40))
_CACHES = ("FXFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@dataclass(frozen=True)
class Case:
    is_ours: bool
    cache: str  # cases with the same name share their caches, in the order of `CASES`
    layers: int = LAYERS
    tune: bool = True
    trains: bool = False
    goes_on: bool = False  # to the `LATER` requests


CASES = {
    "rival": Case(False, "rival"),
    "rival again": Case(False, "rival"),
    "first": Case(True, "ours"),
    "again": Case(True, "ours", goes_on=True),
    "untuned": Case(True, "untuned", tune=False),
    "deep": Case(True, "deep", layers=DEEP_LAYERS),
    "rival training": Case(False, "rival training", trains=True),
    "training": Case(True, "training", trains=True),
}
ROWS = (  # the title, our case, the case that it is divided by, and the target
    ("Empty caches, tuning included", "first", "rival", 1.0),
    ("The same with `tune=False`", "untuned", "rival", 0.6),
    ("A second process", "again", "rival again", 0.75),
    ("The first training step, against `model.compile()`", "training", "rival training", 1.0),
    (f"{DEEP_LAYERS} layers, against our own {LAYERS}", "deep", "first", 2.0),
)


def cpu_seconds() -> float:
    """Returns the CPU time of this process and of all its children, living or not."""
    total, own = 0.0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def run_case(case: Case, *, tiny: bool) -> dict[str, Any]:
    import fxfuse

    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = models.build("llama", tiny=tiny, layers=case.layers).train(case.trains)
    torch.set_default_dtype(torch.float32)
    settings = {} if case.is_ours else {"cache_implementation": "static"}

    def request(batch: int, length: int) -> None:
        ids = torch.randint(2, 99, (batch, length), device="cuda")
        if case.trains:
            model(input_ids=ids, labels=ids).loss.backward()
        else:
            lengths = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
            model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths, **settings)
        torch.cuda.synchronize()

    start = cpu_seconds()
    if case.is_ours:
        fxfuse.optimize(model, tune=case.tune, strict=True)
    elif case.trains:
        model.compile()
    request(*((4, 64 if tiny else 2048) if case.trains else (1, PROMPT)))
    result: dict[str, Any] = {"seconds": cpu_seconds() - start, "later": []}
    for sizes in LATER if case.goes_on else ():
        graphs, start = fxfuse.report(model).graphs, time.perf_counter()
        request(*sizes)
        result["later"].append([*sizes, time.perf_counter() - start, fxfuse.report(model).graphs - graphs])
    return result


def measure(names: Sequence[str], *, tiny: bool) -> dict[str, dict[str, Any]]:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            caches = {variable: str(Path(folder, CASES[name].cache, variable)) for variable in _CACHES}
            command = [sys.executable, "-m", "benchmarks.start_up", "--child", name, *["--tiny"] * tiny]
            output = subprocess.check_output(command, env=os.environ | caches | {"TQDM_DISABLE": "1"}, cwd=ROOT)
            results[name] = json.loads(output.splitlines()[-1])
            print(f"{name}: {results[name]['seconds']:.1f} s", file=sys.stderr, flush=True)
    return results


def tables(results: dict[str, dict[str, Any]]) -> tuple[list[str], list[str]]:
    """Returns the lines of the tables, and the titles of the rows that miss their target."""
    lines, missed = ["| Case | fxfuse (CPU s) | Against (CPU s) | Ratio | Target |", "|---" + "|--:" * 4 + "|"], []
    for title, ours, theirs, target in (row for row in ROWS if {*row[1:3]} <= results.keys()):
        ratio = (own := results[ours]["seconds"]) / (other := results[theirs]["seconds"])
        lines.append(f"| {title} | {own:.1f} | {other:.1f} | {ratio:.2f}x | {target:g}x |")
        missed += [title] * (ratio > target)
    if later := results.get("again", {}).get("later"):
        lines += ["", "| Later request | Seconds | New graphs |", "|---|--:|--:|"]
        lines += [f"| {batch} x {length} | {seconds:.1f} | {graphs} |" for batch, length, seconds, graphs in later]
    return lines, missed


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start_up", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    parser.add_argument("--tiny", action="store_true", help="use tiny widths, to try the benchmark itself")
    parser.add_argument("--child", choices=CASES, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("it needs a GPU; without one, run python -m tests.simgpu --dry -m benchmarks.start_up")
    if args.child:
        print(json.dumps(run_case(CASES[args.child], tiny=args.tiny)))
        return 0
    lines, missed = tables(measure([name for name in CASES if name in args.cases], tiny=args.tiny))
    print(*lines, "", *[f"MISSED: {title}" for title in missed] or ["All ratios meet their targets."], sep="\n")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
