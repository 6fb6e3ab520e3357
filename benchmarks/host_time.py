"""The host's time for each generated token, measured on the CPU with the model's own work stubbed out.

python -m benchmarks.host_time
"""

from __future__ import annotations

import argparse
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from transformers.modeling_outputs import CausalLMOutputWithPast

import fxfuse
from fxfuse.frontend.optimized import OptimizedForward
from fxfuse.runtime.cuda_graphs import cuda
from testbed import models

_FEW = 8


class NoDevice:
    """A recorder whose replays do nothing, so that all the time left is the host's."""

    def __init__(self) -> None:
        self.lock, self.replays = threading.Lock(), 0

    def stream(self) -> int:
        return 0

    def pool(self) -> NoDevice:
        return self

    def capture(self, function: Callable[..., Any], args: Sequence[Any]) -> tuple[Callable[[], None], Any]:
        for arg in args:
            if isinstance(arg, torch.Tensor) and arg.dtype == torch.long:
                arg.zero_()  # an input buffer holds nothing yet, and this run uses it as an index
        return self.replay, function(*args)

    def replay(self) -> None:
        self.replays += 1


def host_time(generate: Callable[..., Any], tokens: int, repeats: int) -> tuple[float, float]:
    """Microseconds for each token and once for each call, from a long call and a short one.

    The least time has the least noise.
    """
    best = {}
    for count in (_FEW, _FEW + tokens):
        times = []
        for _ in range(repeats + 2):  # two calls compile and capture
            start = time.thread_time()
            output = generate(max_new_tokens=count)
            times.append(time.thread_time() - start)
        best[output.shape[1]] = min(times[2:])
    short, long = best
    assert long - short == tokens, "generation stopped early"
    per_token = (best[long] - best[short]) / tokens
    return per_token * 1e6, (best[short] - _FEW * per_token) * 1e6


def measure(layers: int = 16, tokens: int = 200, repeats: int = 10) -> dict[str, tuple[float, float]]:
    model = models.build("llama", layers=layers)
    # An end-of-sequence token that never comes, so that every step checks for it.
    settings = models.padded_batch(model, 1, 16) | {"eos_token_id": model.config.vocab_size}
    logits = torch.randn(1, 1, model.config.vocab_size)
    fxfuse.optimize(model, kernels="torch", compiler="eager", strict=True)
    ours = functools.partial(model.generate, **settings)
    stock = functools.partial(type(model).generate, model, **settings)
    runs = {
        "stock loop, dynamic cache": stock,
        "stock loop, static cache": functools.partial(stock, cache_implementation="static"),
        "fxfuse's loop": ours,
    }
    real = OptimizedForward.__call__

    def stub(self: OptimizedForward, /, *args: Any, **kwargs: Any) -> Any:
        """Leaves the backbone alone, since the fast loop runs it once to learn the cache's shapes."""
        return CausalLMOutputWithPast(logits=logits) if self.model is model else real(self, *args, **kwargs)

    with mock.patch.object(OptimizedForward, "__call__", stub):
        results = {f"{name}, stub step": host_time(run, tokens, repeats) for name, run in runs.items()}
    device = NoDevice()
    with mock.patch.object(cuda, "recorder_for", lambda _: device):
        # A processor of the caller's sends every step through the optimised `forward`, and so through the guards.
        guarded = functools.partial(ours, logits_processor=[lambda ids, scores: scores])
        for name, run in (("", ours), (", and Dynamo's guards", guarded)):
            before = device.replays
            results[f"fxfuse's loop, replay of {layers} layers{name}"] = host_time(run, tokens, repeats)
            assert device.replays - before >= tokens * repeats, "the steps were not replayed"
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=16)
    torch.set_num_threads(1)
    for name, (per_token, per_call) in measure(parser.parse_args().layers).items():
        print(f"{name:64}{per_token:7.0f} µs a token{per_call:7.0f} µs a call")


if __name__ == "__main__":
    main()
