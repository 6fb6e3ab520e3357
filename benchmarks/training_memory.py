"""Measures the peak memory of a forward and backward pass. Each contender runs in a process of its own."""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

import fxfuse
from benchmarks import attention, training
from benchmarks.contenders import EAGER, OURS
from benchmarks.training import COMPILED, LIGER, NO_LOGITS
from benchmarks.workloads import Workload
from testbed import models
from testbed.settings import default_dtype

CONTENDERS = {
    EAGER: "Eager",
    COMPILED: "torch.compile",
    LIGER: "Liger",
    OURS: "fxfuse",
    NO_LOGITS: "fxfuse, `keep_logits=False`",
}


@dataclass(frozen=True)
class Case:
    title: str
    workload: Workload
    vocabularies: int = 1  # how many times the model's vocabulary it has
    contenders: tuple[str, ...] = tuple(CONTENDERS)


CASES = {
    "plain": Case("4 x 2,048", Workload("llama", 4, 2048)),
    "vocabulary": Case("Ten times the vocabulary", Workload("llama", 4, 2048), 10, (LIGER, NO_LOGITS)),
    "packed": Case("1 x 32,768, packed", Workload("llama", 1, 32_768, packed=True), 1, (OURS, NO_LOGITS)),
    "lora": Case("4 x 2,048 with LoRA", Workload("llama", 4, 2048, rank=16)),
}


def peak_bytes(case: Case, name: str, *, tiny: bool) -> int:
    """Returns the peak of a second pass, less the weights and their gradients. The first pass compiles and tunes."""
    workload = case.workload.tiny() if tiny else case.workload
    with default_dtype(torch.bfloat16), torch.device("cuda"):
        model = models.build(workload.model, tiny=tiny, vocabularies=case.vocabularies)
    if name not in (OURS, NO_LOGITS):
        attention.use("flash", model, is_masked=False)
    model, inputs = training.prepare(training.apply_liger(model) if name == LIGER else model, workload)
    if name == COMPILED:
        model.compile(dynamic=False)
    elif name in (OURS, NO_LOGITS):
        fxfuse.optimize(model, keep_logits=name == OURS, tune=False, strict=True)
    for _ in range(2):
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        model(**inputs).loss.backward()
    weights = sum(each.nbytes * (1 + each.requires_grad) for each in model.parameters())
    return torch.cuda.max_memory_allocated() - weights


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training_memory", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="default: all")
    parser.add_argument("--tiny", action="store_true", help="use tiny sizes, to try the benchmark itself")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("it needs a GPU; without one, run python -m tests.simgpu --dry -m benchmarks.training_memory")
    if args.child:
        print(peak_bytes(CASES[args.cases[0]], args.contenders[0], tiny=args.tiny))
        return 0

    def measured(case: str, name: str) -> str:
        if name not in CASES[case].contenders:
            return ""
        command = [sys.executable, "-m", __spec__.name, "--child", "--cases", case, "--contenders", name]
        output = subprocess.check_output([*command, *["--tiny"] * args.tiny], cwd=Path(__file__).parents[1])
        return f"{int(output.splitlines()[-1]) / 1e9:.1f}"

    print("| GB |", " | ".join(map(CONTENDERS.__getitem__, args.contenders)), "|")
    print("|---" + "|--:" * len(args.contenders) + "|")
    for case in args.cases:
        print(f"| {CASES[case].title} |", " | ".join(measured(case, name) for name in args.contenders), "|", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
