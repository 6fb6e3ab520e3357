"""Counts a layer's launches with fxfuse and with stock Inductor, from the code that Inductor writes.

Without a GPU it runs on the simulated H100 of the tests.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

if not __package__:  # run as a script, which puts this folder on the path in place of the checkout
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import torch
import transformers

import fxfuse
from benchmarks.inductor_private import generated_code, with_cudnn_attention, wrapper_code
from fxfuse.frontend import graph_cache
from fxfuse.private import dynamo
from fxfuse.runtime.schedules import launches
from testbed import models
from testbed.models import step_inputs
from testbed.settings import default_dtype

TITLES = {
    "gpt2": "GPT-2",
    "gptj": "GPT-J",
    "llama": "Llama",
    "qwen3": "Qwen3",
    "neox": "GPT-NeoX",
    "bert": "BERT",
    "clip": "CLIP, mean of both towers",
}
PHASES = ("prefill", "decode")
_DEPTHS = (2, 4)  # the first and the last layer fuse with what lies around them
_BATCH, _LENGTH, _SLOTS = 4, 64, 1024
_LIBRARY = re.compile(r"(extern_kernels|(torch\.ops\.)?aten)\.(?!(reshape|view|set_)\b).+|\w+\.copy_")


def per_layer(name: str, phase: str, *, fused: bool, depths: tuple[int, int] = _DEPTHS) -> dict[str, float]:
    """Launches by origin: fxfuse's "generated" kernels, "Inductor"'s own, and calls into a "library" such as cuBLAS."""
    shallow, deep = (count(name, phase, layers, fused=fused) for layers in depths)
    layers = (depths[1] - depths[0]) * (2 if name == "clip" else 1)
    return {kind: (deep[kind] - shallow[kind]) / layers for kind in ("generated", "library", "Inductor")}


def count(name: str, phase: str, layers: int, *, fused: bool) -> Counter[str]:
    with default_dtype(torch.bfloat16), torch.device("cuda"):
        model = models.build(name, tiny=False, layers=layers)
    with torch.no_grad():
        inputs = _inputs(model, phase)
        if not fused:
            model = torch.compile(model, backend=with_cudnn_attention, fullgraph=True, dynamic=False)
            return Counter(calls_in(wrapper_code(lambda: model(**inputs))))
        fxfuse.optimize(model, kernels="triton", cuda_graphs=False, tune=False, strict=True)
        with inductor_calls() as counts, launches() as seen:
            model(**inputs)
    return counts + Counter(generated=len(seen))


@contextlib.contextmanager
def inductor_calls() -> Iterator[Counter[str]]:
    """Counts the launches in each piece that Inductor compiles for fxfuse inside the block, each time that it runs."""
    counts: Counter[str] = Counter()

    def inductor(*args: Any, stock: Any = dynamo.inductor) -> Callable[..., Any]:
        with generated_code() as modules:
            compiled = stock(*args)
        calls = [origin for code in modules for origin in calls_in(code) if origin != "fxfuse"]

        def run(*inputs: Any) -> Any:
            counts.update(calls)
            return compiled(*inputs)

        return run

    # A stored graph would skip Inductor.
    with mock.patch.object(dynamo, "inductor", inductor), mock.patch.object(graph_cache, "key_for", return_value=None):
        yield counts


def _inputs(model: Any, phase: str) -> dict[str, Any]:
    if phase == "decode":
        return step_inputs(model, torch.ones(1, _LENGTH, dtype=torch.long, device=model.device), _SLOTS)
    return models.padded_batch(model, _BATCH, _LENGTH) | ({"use_cache": False} if model.can_generate() else {})


def calls_in(code: str) -> Iterator[str]:
    """The origin of each call in Inductor's wrapper that gives the GPU work. A library's call counts as one launch."""
    for node in ast.walk(ast.parse(code)):
        callee = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        if callee.startswith("torch.ops.fxfuse."):
            yield "fxfuse"
        elif callee.startswith("triton_") and callee.endswith(".run"):
            yield "Inductor"
        elif _LIBRARY.fullmatch(callee):
            yield "library"


def table_row(name: str, phase: str, depths: tuple[int, int] = _DEPTHS) -> str:
    ours, stock = (per_layer(name, phase, fused=fused, depths=depths) for fused in (True, False))
    cells = (
        f"**{sum(counts.values()):g}** ({' + '.join(f'{n:g} {kind}' for kind, n in counts.items() if n)})"
        for counts in (ours, stock)
    )
    return f"| {TITLES[name]} | {phase} | {' | '.join(cells)} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launch_counts", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(TITLES)} (default: all)")
    names = parser.parse_args(argv).models or list(TITLES)
    if unknown := [name for name in names if name not in TITLES]:
        parser.error(f"unknown model {unknown[0]!r}; the models are {', '.join(TITLES)}")
    if not torch.cuda.is_available():
        os.chdir(Path(__file__).resolve().parents[1])
        os.execv(
            sys.executable, [sys.executable, "-m", "tests.simgpu", "--dry", "-m", "benchmarks.launch_counts", *names]
        )
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Model | Phase | fxfuse | Stock Inductor |\n|---|---|---|---|")
    for name in names:
        for phase in PHASES if name in models.DECODERS else PHASES[:1]:
            print(table_row(name, phase), flush=True)


if __name__ == "__main__":
    main()
