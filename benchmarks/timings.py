"""Eager PyTorch, torch.compile and fxfuse on the same weights in bf16, checked first and then timed in turns."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import fxfuse
from benchmarks import models
from benchmarks.bench import Bench, backend_with, require_generated, require_same
from benchmarks.cases import Outcome
from fxfuse.accuracy import in_fp32
from fxfuse.runtime.schedules import launches
from fxfuse.timing import time_interleaved

RIVALS = ("compile", "compile-reduce-overhead")
OURS = ("fxfuse", "fxfuse-reduce-overhead")
VARIANTS = ("eager", *RIVALS, *OURS)


@dataclass(frozen=True)
class Workload:
    """One forward pass, or with `new_tokens` one call of `generate` on a static cache."""

    model: str
    batch: int
    length: int
    new_tokens: int = 0
    half_padding: bool = False

    def __str__(self) -> str:
        return f"{self.model}-{self.batch}x{self.length}" + (f"+{self.new_tokens}" if self.new_tokens else "")


def precompile(bench: Bench, workload: Workload, variant: str) -> Outcome:
    """Fills Inductor's and Triton's disk caches. Timing needs the GPU to itself; compiling can use every core."""
    model, inputs = _prepare(bench, workload)
    run = _runner(bench, workload, model, inputs, variant)
    for _ in range(2):  # `generate` traces again once its cache is allocated
        run()
    return Outcome()


def measure(bench: Bench, workload: Workload, variants: Sequence[str] = VARIANTS) -> Outcome:
    model, inputs = _prepare(bench, workload)
    runs = {variant: _runner(bench, workload, model, inputs, variant) for variant in variants}
    if workload.new_tokens:
        exact = _checked_output(workload, _runner(bench, workload, copy.deepcopy(model).float(), inputs, "eager"))
    else:
        exact = in_fp32(model, kwargs=inputs)
    untouched, errors = _checked_output(workload, runs["eager"]), {}
    # The variants share `forward`'s code object, and so Dynamo's count of its compilations.
    with torch.compiler.config.patch(recompile_limit=64):  # type: ignore[attr-defined]
        for variant, run in runs.items():
            with launches() as seen:
                for _ in range(3):  # the third call is the first that replays a CUDA graph
                    errors[variant] = require_same(_checked_output(workload, run), untouched, exact, who=variant)
            if variant in OURS:
                require_generated(seen, _kernels(bench))
        timings = time_interleaved(runs, bench.device, rounds=(5 if workload.new_tokens else 20) if bench.gpu else 2)
    figures = {
        "median_ms": {variant: timing.median_ms for variant, timing in timings.items()},
        "spread_ms": {variant: timing.spread_ms for variant, timing in timings.items()},
    }
    # The interpreter's times mean nothing, so they are not even stored.
    return Outcome({"errors": errors} | (figures if bench.gpu else {}))


def _kernels(bench: Bench) -> str:
    return "auto" if bench.gpu else "triton"


def _prepare(bench: Bench, workload: Workload) -> tuple[Any, dict[str, Any]]:
    model = bench.build(workload.model, "bf16")
    inputs: dict[str, Any] = models.padded_batch(model, workload.batch, workload.length)
    if workload.half_padding:
        lengths = torch.linspace(workload.length, 1, workload.batch, device=bench.device)
        inputs["attention_mask"] = (torch.arange(workload.length, device=bench.device) < lengths[:, None]).long()
    if model.can_generate() and not workload.new_tokens:
        inputs = {"input_ids": inputs["input_ids"], "use_cache": False, "logits_to_keep": 1}
    return model.bert if workload.model == "bert" else model, inputs


def _runner(bench: Bench, workload: Workload, model: Any, inputs: dict[str, Any], variant: str) -> Callable[..., Any]:
    model = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    options = {"kernels": _kernels(bench), "compiler": bench.compiler, "strict": True}
    if variant == "fxfuse":
        fxfuse.optimize(model, **options)
    elif variant != "eager":
        backend = backend_with(**options) if variant in OURS else bench.compiler
        mode = "reduce-overhead" if variant.endswith("reduce-overhead") else None
        eager, compiled = model.forward, torch.compile(model.forward, backend=backend, mode=mode, dynamic=False)

        @functools.wraps(eager)
        def forward(**kwargs: Any) -> Any:
            # As in transformers' own compiled generation, the prompt runs eagerly.
            return (eager if workload.new_tokens and kwargs["input_ids"].shape[1] > 1 else compiled)(**kwargs)

        model.forward = forward
    if not workload.new_tokens:
        return lambda: model(**inputs)
    # One cache for all calls: a CUDA graph would be recorded again for a new one.
    cache = transformers.StaticCache(model.config, max_cache_len=workload.length + workload.new_tokens)
    lengths = {"min_new_tokens": workload.new_tokens, "max_new_tokens": workload.new_tokens}

    def generate(**settings: Any) -> Any:
        cache.reset()
        return model.generate(
            **inputs,
            **lengths,
            past_key_values=cache,
            do_sample=False,
            pad_token_id=0,
            disable_compile=True,
            **settings,
        )

    return generate


def _checked_output(workload: Workload, run: Callable[..., Any]) -> Any:
    """Greedy tokens may part ways in bf16, so generation is compared by its logits for tokens that are dictated."""
    if not workload.new_tokens:
        return run()
    output = run(prefix_allowed_tokens_fn=lambda _, ids: [len(ids)], return_dict_in_generate=True, output_logits=True)
    return torch.stack(output.logits)
