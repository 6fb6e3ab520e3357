"""A stream of varied requests through one model: how many graphs it compiles, and whether memory stays flat.

python -m benchmarks.serving
"""

from __future__ import annotations

import argparse
import copy
import gc
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

import fxfuse
from benchmarks.bench import require_same
from testbed import models
from testbed.checks import require

# What `generate` is passed for each kind of cache. With nothing, it runs fxfuse's loop on fxfuse's static cache.
CACHES: dict[str, dict[str, Any]] = {
    "default": {},
    "dynamic": {"cache_implementation": "dynamic"},
    "static": {"cache_implementation": "static"},
}
MAX_ENCODER_GRAPHS, MAX_GENERATE_GRAPHS = 6, 8
MAX_GROWTH = 0.02  # of the memory at half time; an allocator's own ups and downs stay below it


@dataclass(frozen=True)
class Served:
    """Memory is in bytes, after half of the requests and after all: the process's, and what torch holds of a GPU's."""

    requests: int
    graphs: int
    allowed_graphs: int
    host: tuple[int, int]
    device: tuple[int, int]

    @property
    def passed(self) -> bool:
        flat = all(end <= half * (1 + MAX_GROWTH) for half, end in (self.host, self.device))
        return flat and self.graphs <= self.allowed_graphs


def encoder(model: Any, count: int = 500, **options: Any) -> Served:
    requests = _requests(model, count, max_batch=16, max_length=128)
    return _serve(model, options, requests, lambda each, inputs: each(**inputs), MAX_ENCODER_GRAPHS)


def generation(model: Any, cache: str, count: int = 50, **options: Any) -> Served:
    """Sampled, because random weights repeat their greedy token whatever the cache holds."""

    def generate(each: Any, inputs: dict[str, Any]) -> Any:
        torch.manual_seed(0)
        return each.generate(**inputs, **CACHES[cache], do_sample=True, pad_token_id=0)

    lengths = random.Random(1)
    requests = _requests(model, count, max_batch=4, max_length=48)
    requests = [inputs | {"max_new_tokens": lengths.randint(1, 24)} for inputs in requests]
    return _serve(model, options, requests, generate, MAX_GENERATE_GRAPHS)


def _requests(model: Any, count: int, max_batch: int, max_length: int) -> list[dict[str, Any]]:
    """Half of them are padded. The first hold the sizes that a compiler treats apart, which chance might leave out."""
    draw = random.Random(0)
    corners = [(batch, length) for batch in (2, 1) for length in (2, 1)] * 2 + [(max_batch, max_length)]
    sizes = corners + [(draw.randint(1, max_batch), draw.randint(1, max_length)) for _ in range(count - len(corners))]
    requests = [models.padded_batch(model, *size) for size in sizes]
    for index, inputs in enumerate(requests):
        is_padded = index < 4 or (index >= len(corners) and draw.random() < 0.5)
        inputs["attention_mask"] = inputs["attention_mask"] | (not is_padded)
    return requests


@torch.no_grad()
def _serve(
    untouched: Any, options: dict[str, Any], requests: Sequence[Any], answer: Callable[[Any, Any], Any], allowed: int
) -> Served:
    # First, because torch keeps memory for each shape that the untouched model runs.
    work = [(inputs, answer(untouched, inputs)) for inputs in requests]
    model, memory = fxfuse.optimize(copy.deepcopy(untouched), **options, strict=True), []
    for half in (work[: len(work) // 2], work[len(work) // 2 :]):
        for inputs, expected in half:
            require_same(answer(model, inputs), expected)
        gc.collect()
        torch.cuda.empty_cache()
        memory.append((psutil.Process().memory_info().rss, torch.cuda.memory_reserved()))
    report = fxfuse.report(model)
    require(all(remark.rule != "graph" for remark in report.remarks), f"a call ran unfused:\n{report}")
    require(any(remark.kind == "fused" for remark in report.remarks), "nothing was fused")
    host, device = zip(*memory, strict=True)
    return Served(len(requests), report.graphs, allowed, host, device)


def main() -> int:
    workloads = ["encoder", *CACHES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=workloads, help="the encoder, or `generate` with one kind of cache")
    parser.add_argument("--kernels", choices=("auto", "triton", "torch"), default="auto")
    parser.add_argument("--compiler", choices=("inductor", "eager"), default="inductor")
    args = parser.parse_args()
    torch.set_num_threads(1)  # the models are tiny
    options, passed = {"kernels": args.kernels, "compiler": args.compiler}, True
    print(f"{'':10}{'requests':>9}{'graphs':>8}{'allowed':>9}{'host MiB: half, end':>22}{'GPU MiB: half, end':>21}")
    for name in [args.only] if args.only else workloads:
        model = models.build("bert" if name == "encoder" else "llama").to(
            "cuda" if torch.cuda.is_available() else "cpu"
        )
        served = encoder(model, **options) if name == "encoder" else generation(model, name, **options)
        host, device = (", ".join(f"{size / 2**20:.1f}" for size in pair) for pair in (served.host, served.device))
        print(
            f"{name:10}{served.requests:9}{served.graphs:8}{served.allowed_graphs:9}{host:>22}{device:>21}", flush=True
        )
        passed &= served.passed
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
