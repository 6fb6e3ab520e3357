"""Checks fxfuse on a GPU: every kernel, then whole models, then timings. See docs/internals/benchmarks.md."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from unittest import mock

if not __package__:  # run as a script, which puts this folder on the path in place of the checkout
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import torch

from benchmarks import report
from benchmarks.bench import Bench
from benchmarks.cases import Part
from benchmarks.parts import parts
from benchmarks.results import Results, environment
from benchmarks.target_timing import TargetTiming
from benchmarks.workers import Pool, Result
from benchmarks.workloads import QUICK, TARGETS
from tests.simgpu import launcher as simulator

FAILED, INCOMPLETE = 1, 3  # argparse exits with 2
_BYTES_PER_WORKER = 6 << 30


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help="parts, or what their names have before the dot (default: all)"
    )
    parser.add_argument("--quick", action="store_true", help=f"time {', '.join(QUICK)}, all within one budget")
    parser.add_argument("--list", action="store_true", help="list the parts")
    parser.add_argument("--cpu", action="store_true", help="tiny cases with no GPU, the tests on a simulated one")
    parser.add_argument("--output", type=Path, default=Path("gpu-check"), metavar="DIR", help="default: %(default)s")
    parser.add_argument("--budget", type=_positive, default=450, metavar="S", help="seconds a part (%(default)s)")
    parser.add_argument("--timeout", type=_positive, default=440, metavar="S", help="seconds a case (%(default)s)")
    parser.add_argument("--workers", type=_positive, metavar="N", help="default: as cores and GPU memory allow")
    args = parser.parse_args(argv)
    bench = Bench(not args.cpu, args.output / "caches")
    every = parts(bench)
    groups = dict.fromkeys(part.group for part in every)
    if unknown := [word for word in args.parts if word not in {*groups, *(part.name for part in every)}]:
        parser.error(f"unknown part {unknown[0]!r}; --list names the parts of {', '.join(groups)}")
    if args.quick and args.parts:
        parser.error("--quick chooses its own parts")
    args.parts = QUICK if args.quick else args.parts
    chosen = [part for part in every if not args.parts or part.name in args.parts or part.group in args.parts]
    if args.list:
        print("\n".join(f"{part.name:35} {part.about}" for part in chosen))
        return 0
    if not args.cpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --cpu runs a tiny sample of the check without one")
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {args.output}: {error}")

    where = environment(bench)
    print(", ".join(f"{key} {value}" for key, value in where.items()), flush=True)
    if bench.gpu and bench.tiny:
        print("This GPU is simulated, so the models are tiny and no time or ratio says anything about speed.")
    has_tests = any(case.finds_cases for part in chosen for case in part.cases)
    variables = simulator.environment() if args.cpu and has_tests else {}
    pool = Pool(args.workers or _workers(bench), args.output / "workers.log", args.timeout, variables=variables)
    # Workers that share the GPU disturb each other's tuning, which must not reach the user's cache.
    with mock.patch.dict(os.environ, FXFUSE_CACHE_DIR=str(bench.caches.resolve() / f"checks-{where['source']}")):
        results = Results(args.output / "results.jsonl", where)
        timed = _time_targets(bench, chosen, results, args.output / "workers.log", args.budget, quick=args.quick)
        return check(chosen, pool, results, args.budget, timed)


def _time_targets(
    bench: Bench, chosen: Sequence[Part], results: Results, log: Path, budget_s: float, *, quick: bool
) -> Iterator[tuple[str, Result]]:
    """One for each target that has not passed yet. `quick` has one for all of them."""
    targets = {target.name: target for target in TARGETS}
    wanted = {}
    for name in QUICK if quick else targets:
        parts = [part.name for part in chosen if part.group == name]
        if not all(results.of([part]) and results.of([part]) == results.of([part], "passed") for part in parts):
            wanted[targets[name]] = [part.partition(".")[2] for part in parts]
    for group in [list(wanted)] if quick else [[target] for target in wanted]:
        yield from TargetTiming(bench, {target: wanted[target] for target in group}, log, quick=quick).run(budget_s)


def check(
    chosen: Sequence[Part], pool: Pool, results: Results, budget_s: float, timed: Iterable[tuple[str, Result]] = ()
) -> int:
    """Runs the cases of the parts, and then records the `timed` results. Returns the exit status."""

    def record(part: str, result: Result) -> None:
        results.add(part, result)
        if result.seconds:
            print(f"{result.status:8}{result.seconds:6.1f} s  {part}: {result.case}", flush=True)
        for line in report.brief(each for each in results.of([part], "passed") if each["case"] == result.case):
            print(line, flush=True)

    with contextlib.closing(pool):
        for part in chosen:
            passed = [record["case"] for record in results.of([part.name], "passed")]
            for result in pool.run(part.cases, budget_s, passed):
                record(part.name, result)
    for name, result in timed:
        record(name, result)
    names = [part.name for part in chosen]
    print("", *report.brief(results.of(names, "passed")), *results.table(names), sep="\n")
    return FAILED if results.of(names, "failed") else INCOMPLETE if results.of(names, "not run") else 0


def _workers(bench: Bench) -> int:
    memory = torch.cuda.get_device_properties(bench.device).total_memory if bench.gpu else 0
    return max(min(memory // _BYTES_PER_WORKER, (os.cpu_count() or 1) - 2), 1)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
