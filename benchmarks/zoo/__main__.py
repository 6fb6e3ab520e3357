"""`python -m benchmarks.zoo`: runs the architectures that have no result yet, and writes docs/internals/models.md.

Each one's kernels are also compiled for sm_90, and one that fails to counts as a crash.
"""

from __future__ import annotations

import argparse
import fnmatch
import functools
import os
import sys
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.cases import Case
from benchmarks.results import Results, environment
from benchmarks.workers import Pool
from benchmarks.zoo import page
from benchmarks.zoo.case import as_outcome
from testbed import architectures, trial

_CASE_TIMEOUT_S, _BUDGET_S = 900, 86_400
_PAGE = Path("docs/internals/models.md")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="such as 'causal/*' or '*/bert'; all by default")
    parser.add_argument("--output", type=Path, default=Path("build/zoo"), help="the folder of the results")
    parser.add_argument("--page", type=Path, default=_PAGE, help="written once all have a result")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8))
    options = parser.parse_args(argv)
    every = architectures.names()
    chosen = [name for name in every if any(fnmatch.fnmatch(name, glob) for glob in options.globs)]
    if not chosen:
        parser.error(f"no architecture matches {', '.join(options.globs)}; their names are like {every[0]}")

    options.output.mkdir(parents=True, exist_ok=True)
    versions = environment(Bench(gpu=False))
    results = Results(options.output / "results.jsonl", versions)
    done = [record["case"] for record in results.of(status="passed")]
    pool = Pool(options.workers, options.output / "workers.log", _CASE_TIMEOUT_S)
    try:
        for result in pool.run([Case(name, functools.partial(as_outcome, name)) for name in chosen], _BUDGET_S, done):
            results.add("zoo", result)
            print(result.case, result.details.get("status", result.reason), flush=True)
    finally:
        pool.close()

    verdicts = {
        record["case"]: trial.Verdict(**record["details"])
        if record["status"] == "passed"
        else trial.Verdict("crashed", [record["reason"]])
        for record in results.of()
    }
    if verdicts.keys() >= set(every):
        options.page.write_text(page.render(verdicts, versions), encoding="utf-8")
    print(page.headline(verdicts))
    return int(any(verdicts[name].status in ("wrong", "crashed") for name in chosen))


if __name__ == "__main__":
    sys.exit(main())
