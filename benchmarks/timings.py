"""The contenders in one process and on the same weights: checked first, and then timed in turns."""

from __future__ import annotations

import copy
import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fxfuse
from benchmarks import warm_ups
from benchmarks.bench import Bench, require_generated, require_same
from benchmarks.cases import Outcome, require
from benchmarks.ceilings import measure_ceilings, model_work
from benchmarks.contenders import EAGER, OURS, RIVALS, Contender
from benchmarks.inductor_private import graphs_compiled
from benchmarks.workloads import Workload, prepare
from fxfuse.accuracy import in_fp32
from fxfuse.runtime.schedules import launches
from fxfuse.timing import time_interleaved


def measure(bench: Bench, workload: Workload) -> Outcome:
    """For each compiled contender this is the second process, so it starts from the caches of its first."""
    figures: dict[str, dict[str, Any]] = {EAGER: {}}
    for name in (*RIVALS, OURS):
        first = warm_ups.figures(bench, workload, name)
        require(first is not None, f"{name} has not been warmed up here; the part .{name} comes before the part .time")
        figures[name] = dict(first or {})
    model, inputs = prepare(bench, workload)
    contenders = {name: Contender(bench, workload, model, inputs, name) for name in figures}
    restarts = {}
    for name in (*RIVALS, OURS):
        with warm_ups.own_caches(bench, workload, name), launches() as seen:
            start = time.perf_counter()
            contenders[name].warm_up()
            bench.synchronize()
            restarts[name] = time.perf_counter() - start
            contenders[name].prompt()
    require_generated(seen, "auto")
    report = fxfuse.report(contenders[OURS].model)
    for remark in report.remarks:
        require(remark.kind != "failed", f"{remark.module}: {remark.reason}")

    with warm_ups.own_caches(bench, workload, OURS):
        errors, graphs = _check(bench, contenders, inputs), graphs_compiled()
        times = _time(bench, contenders)
    require(graphs_compiled() == graphs, "a contender compiled again while it was timed")
    ceilings = measure_ceilings(bench)
    floor = ceilings.floor(model_work(model, workload, inputs))

    for name, found in figures.items():
        found["error"] = errors[name]
        if bench.keeps_times:
            found |= times[name] | {"second_warm_up_s": restarts.get(name)}
    details = {
        "contenders": figures,
        "origins": dict(Counter(choice.origin for choice in report.choices)),
        "declined": sorted({remark.reason for remark in report.remarks if remark.kind == "declined"}),
    }
    return Outcome(details | (floor | dataclasses.asdict(ceilings) if bench.keeps_times else {}))


def _check(bench: Bench, contenders: dict[str, Contender], inputs: dict[str, Any]) -> dict[str, float]:
    """Greedy tokens may part ways in bf16, so generation is compared by its logits along fxfuse's tokens."""
    model, workload = contenders[EAGER].model, contenders[EAGER].workload
    if not workload.new_tokens:
        exact, untouched = in_fp32(model, kwargs=inputs), contenders[EAGER]()
        return {name: require_same(run(), untouched, exact, who=name) for name, run in contenders.items()}
    tokens = contenders[OURS]()[:, workload.length :]
    exact = _logits(Contender(bench, workload, copy.deepcopy(model).float(), inputs, EAGER), tokens)
    untouched, errors = _logits(contenders[EAGER], tokens), {}
    for name, contender in contenders.items():
        logits = untouched if name == EAGER else _logits(contender, tokens)
        errors[name] = require_same(logits, untouched, exact, who=name)
        # The call that is timed has no processor, and so may take a shorter way than this one.
        require(name != OURS or torch.equal(logits.argmax(-1), tokens), "a plain generate chose other tokens")
    return errors


def _logits(contender: Contender, tokens: Tensor) -> Tensor:
    """Through a processor, because asking for the logits as an output would send fxfuse to the stock loop."""
    seen: list[Tensor] = []

    def dictate(_: Tensor, scores: Tensor) -> Tensor:
        chosen = tokens[:, len(seen), None]
        seen.append(scores.clone())
        return torch.full_like(scores, -math.inf).scatter_(1, chosen, 0.0)

    contender.generate(tokens.shape[1], logits_processor=[dictate])
    return torch.stack(seen, 1)


def _time(bench: Bench, contenders: dict[str, Contender]) -> dict[str, dict[str, float]]:
    """A token's time is that of a whole `generate`, less that of one which ends with the prompt's own token."""
    steps = contenders[EAGER].workload.new_tokens - 1
    runs: dict[str, Callable[[], object]] = dict(contenders)
    if steps > 0:
        runs |= {f"{name} prompt": each.prompt for name, each in contenders.items()}
    timings = time_interleaved(runs, bench.device, rounds=(7 if steps > 0 else 50) if bench.gpu else 1)
    times = {}
    for name in contenders:
        whole = timings[name]
        times[name] = {"call_ms": whole.median_ms, "median_ms": whole.median_ms, "spread_ms": whole.spread_ms}
        if prompt := timings.get(f"{name} prompt"):
            times[name]["median_ms"] = (whole.median_ms - prompt.median_ms) / steps
            times[name]["spread_ms"] = (whole.spread_ms + prompt.spread_ms) / steps
    return times
