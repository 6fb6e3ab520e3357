"""What only a GPU can show of `optimize`'s CUDA graphs and of its loop in `generate`."""

from __future__ import annotations

import contextlib
import copy
import gc
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import torch

import fxfuse
from benchmarks import models
from benchmarks.bench import Bench, require_no_setback, require_same
from benchmarks.cases import Case, Outcome, require
from fxfuse.journal import Journal
from fxfuse.replay import cuda, replayer
from fxfuse.replay.recording import Recording


def replay_cases(bench: Bench) -> list[Case]:
    """All in fp32, where a stale or overwritten value cannot hide in the tolerance."""
    runs: list[tuple[Any, ...]] = [(forward, "bert", "sdpa"), (generate, "gpt2", "auto")]
    runs += [(after_failure,), (beside_inductor,), (threads,), (memory,)]
    if bench.gpu:
        runs += [(generate, "llama", "auto"), (generate, "llama", "triton"), (generate, "gptj", "auto")]
        runs += [(forward, "clip", "sdpa"), (forward, "llama", "eager")]
    return [Case("/".join(["replay", check.__name__, *args]), partial(check, bench, *args)) for check, *args in runs]


def forward(bench: Bench, name: str, attention: str) -> Outcome:
    """Two shapes take turns in one pool. Every output is kept, and is compared only at the end."""
    untouched = bench.build(name, "fp32", attention, layers=2)
    model = optimized(bench, untouched)
    batches = [models.padded_batch(model, *size) for size in ((3, 37), (2, 53))]
    actual, expected = [], []
    # A new address needs a new capture. An edit in place does not.
    for change, count in ((lambda p: p, 4), (lambda p: p.mul_(0.9), 6), (_move, 4)):
        for parameter in (*model.parameters(), *untouched.parameters()):
            change(parameter)
        with replays(bench, at_least=count):
            for inputs in batches * 3:
                inputs["input_ids"] = inputs["input_ids"].roll(1, 1)
                settings = {"use_cache": False, "logits_to_keep": 1} if model.can_generate() else {}
                actual.append(model(**inputs, **settings))
                expected.append(untouched(**inputs, **settings))
    require_no_setback(fxfuse.report(model))
    return Outcome({"error": require_same(actual, expected)})


def generate(bench: Bench, name: str, kernels: str) -> Outcome:
    """Random weights repeat their greedy token whatever the cache holds, but sampled tokens show any change."""
    untouched, count = bench.build(name, "fp32", layers=2), 24 if bench.gpu else 8
    model = optimized(bench, untouched, kernels=kernels)
    settings = models.padded_batch(model, 3, 37) | {"max_new_tokens": count, "pad_token_id": 0, "eos_token_id": None}

    def tokens(of: Any, **changes: Any) -> list[torch.Tensor]:
        torch.manual_seed(0)
        streamer = mock.Mock()
        plain = of.generate(**settings | changes)
        of.generate(**settings | changes, streamer=streamer)
        return [plain, *(call.args[0] for call in streamer.put.call_args_list), torch.rand(3, device=bench.device)]

    # Each row ends at another step, so that the last one leaves a needless step running.
    sampled = tokens(untouched, do_sample=True)[0]
    ends = [int(row[37 + index + count // 2]) for index, row in enumerate(sampled)]
    variants: list[dict[str, Any]] = [{"do_sample": True}, {"do_sample": True, "eos_token_id": ends}, {}]
    for changes in variants:
        with replays(bench, at_least=count):
            actual, expected = tokens(model, **changes), tokens(untouched, **changes)
        same = len(actual) == len(expected) and all(map(torch.equal, actual, expected))
        require(same, f"the tokens or the random state differ with {changes}")
    require(model.generate.caches.idle is not None, "generate ran its stock loop")
    require_no_setback(fxfuse.report(model))
    return Outcome()


def after_failure(bench: Bench) -> Outcome:
    """CUDA invalidates a capture that waits for the device. The call, the generator and the allocator must survive."""

    def waiting(journal: Journal, graph: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: [output + 0 * output.sum().item() for output in graph(*args)]

    untouched, x = stack(bench), rows(bench, 5)
    model = optimized(bench, untouched, strict=False)
    with mock.patch.object(Journal, "watched", waiting), warnings.catch_warnings(action="ignore"):
        require_same([model(x) for _ in range(3)], [untouched(x)] * 3)
    failed = [remark.rule for remark in fxfuse.report(model).remarks if remark.kind == "failed"]
    require(failed == ["cuda_graphs"] * bench.gpu, f"the report has failures of {failed}")

    before = reserved()
    torch.rand(1 << (26 if bench.gpu else 6), device=bench.device)
    require(reserved() <= before, "the allocator no longer gives memory back")
    model = optimized(bench, untouched)
    with replays(bench, at_least=2):
        return Outcome({"error": require_same([model(x) for _ in range(3)], [untouched(x)] * 3)})


def beside_inductor(bench: Bench) -> Outcome:
    """Inductor frees cuBLAS's workspaces when it captures, while a graph of ours still uses one."""
    untouched, x = stack(bench), rows(bench, 5)
    model = optimized(bench, untouched, kernels="torch")
    rival = torch.compile(untouched, backend=bench.compiler, mode="reduce-overhead" if bench.gpu else None)
    with replays(bench, at_least=3):
        for _ in range(4):
            require_same(rival(x), untouched(x), who="torch.compile")
            torch.cuda.empty_cache()
            canaries = [torch.ones(1 << (22 if bench.gpu else 2), device=bench.device) for _ in range(16)]
            error = require_same(model(x), untouched(x))
            require(all(canary.all() for canary in canaries), "a replay wrote to memory that is not its own")
    return Outcome({"error": error})


def threads(bench: Bench) -> Outcome:
    """Two threads share a stream and two have their own. Each draws random numbers while others capture or tune."""
    untouched = stack(bench)
    model = optimized(bench, untouched)
    model(rows(bench, 2))

    @torch.no_grad()
    def serve(index: int) -> float:
        with torch.cuda.stream(torch.cuda.Stream() if bench.gpu and index >= 2 else None):
            inputs, outputs = [], []
            for step in range(24):
                inputs.append(rows(bench, 3 + step % 4))
                outputs.append(model(inputs[-1]))
            return require_same(outputs, [untouched(x) for x in inputs])

    with replays(bench, at_least=4 * 20), ThreadPoolExecutor(4) as pool:
        error = max(pool.map(serve, range(4)))
    require_no_setback(fxfuse.report(model))
    return Outcome({"error": error})


def memory(bench: Bench) -> Outcome:
    """Shapes come and go, so that recordings are evicted all along."""
    untouched, sizes = stack(bench), []
    model = optimized(bench, untouched)
    with mock.patch.multiple(replayer, MAX_RECORDINGS=4, CALLS_PER_EVICTION=2), replays(bench, at_least=4 * 16):
        for _ in range(4):
            for count in range(17, 33):
                x = rows(bench, count)
                require_same([model(x) for _ in range(3)], [untouched(x)] * 3)
            sizes.append(reserved())
    require(sizes[3] <= sizes[1], f"reserved memory keeps growing: {sizes}")
    require_no_setback(fxfuse.report(model))
    del model
    reserved()  # whose collection makes Dynamo drop the graphs, which the next one frees
    left = reserved()
    require(not any(type(thing) is Recording for thing in gc.get_objects()), "a CUDA graph outlives its model")
    return Outcome({"reserved_bytes": sizes, "reserved_bytes_without_the_model": left})


@contextlib.contextmanager
def replays(bench: Bench, at_least: int) -> Iterator[None]:
    seen: list[None] = []
    replay = Recording.__call__

    def counted(recording: Recording, args: Any) -> Any:
        seen.append(None)
        return replay(recording, args)

    with mock.patch.object(Recording, "__call__", counted):
        yield
    expected = 0 if cuda.recorder_for(bench.device) is None else at_least
    require(len(seen) >= expected, f"{len(seen)} CUDA graphs were replayed, and not {expected}")


def optimized(bench: Bench, model: Any, **options: Any) -> Any:
    return fxfuse.optimize(copy.deepcopy(model), **{"compiler": bench.compiler, "strict": True} | options)


def stack(bench: Bench) -> torch.nn.Module:
    width = rows(bench, 1).shape[1]
    with bench.device:
        layers = [(torch.nn.LayerNorm(width), torch.nn.Linear(width, width), torch.nn.Tanh()) for _ in range(6)]
    return models.randomise(torch.nn.Sequential(*(part for layer in layers for part in layer)).eval())


def rows(bench: Bench, count: int) -> torch.Tensor:
    return torch.randn(count, 1024 if bench.gpu else 8, device=bench.device)


def _move(parameter: torch.Tensor) -> None:
    parameter.data = parameter.data * 1.1


def reserved() -> int:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()
