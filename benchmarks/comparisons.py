"""The targets that need no kernel timings, such as those for training. Each contender has a process of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

import fxfuse
from benchmarks import attention, four_bits, inductor_private, training
from benchmarks.bench import Bench, require_no_setback
from benchmarks.cases import Outcome
from benchmarks.contenders import EAGER, OURS, RIVALS, Contender
from benchmarks.four_bits import BITSANDBYTES, INT4, NF4, TORCH_INT4
from benchmarks.training import COMPILED, LIGER, NO_LOGITS
from benchmarks.workloads import Workload, prepare
from fxfuse.inspection.timing import time_interleaved
from testbed.checks import require
from testbed.settings import PRECISIONS

SECOND_TURN = "second-turn"


@dataclass(frozen=True)
class Comparison:
    """On an H100 in bf16, `ours` is to be so many times as fast as each contender in `over`."""

    name: str
    title: str
    workload: Workload
    ours: str
    over: Mapping[str, float]
    trains: bool = False

    @property
    def goal(self) -> str:
        if tuple(self.over) == RIVALS:
            return f"{max(self.over.values()):g}x over each mode of torch.compile"
        names = {
            COMPILED: "torch.compile",
            LIGER: "Liger",
            OURS: "a first turn" if self.ours == SECOND_TURN else "fxfuse in bf16",
            **dict.fromkeys(TORCH_INT4, "torch's int4 kernel in each compiled set-up"),
            **dict.fromkeys(BITSANDBYTES, "bitsandbytes, eager and compiled"),
        }
        ratios = dict.fromkeys(f"{ratio:g}x over {names.get(name, name)}" for name, ratio in self.over.items())
        return ", ".join([*ratios, *["no more memory than torch.compile"] * (COMPILED in self.over)])


_TRAINING = {COMPILED: 1.05, EAGER: 1.25}
_LLAMA, _LLAMA_TRAINING = Workload("llama", 4, 2048), {COMPILED: 1.1, LIGER: 1.1, EAGER: 1.25}
_LLAMA_8B = Workload("llama8b", 1, 32, 128)
COMPARISONS = (
    Comparison("llama-train", "Llama-3.2-1B shape, training step, 4 x 2,048", _LLAMA, OURS, _LLAMA_TRAINING, True),
    Comparison("llama-no-logits", "The same with `keep_logits=False`", _LLAMA, NO_LOGITS, _LLAMA_TRAINING, True),
    Comparison(
        "llama-lora",
        "The same with LoRA of rank 16 on every linear",
        replace(_LLAMA, rank=16),
        NO_LOGITS,
        {COMPILED: 1.25},
        True,
    ),
    Comparison(
        "llama-packed",
        "The same with all weights, on packed documents of 100 to 1,000 tokens",
        replace(_LLAMA, packed=True),
        NO_LOGITS,
        {COMPILED: 1.25},
        True,
    ),
    Comparison("bert-train", "BERT-base, training step, 32 x 512", Workload("bert", 32, 512), OURS, _TRAINING, True),
    Comparison("gptj-int8", "GPT-J-6B, int8 decode, batch 1", Workload("gptj", 1, 32, 128), "int8", {OURS: 1.75}),
    Comparison(
        "llama-int4",
        "Llama-3.1-8B shape, int4 decode, batch 1",
        _LLAMA_8B,
        INT4,
        {OURS: 2.5} | dict.fromkeys(TORCH_INT4, 1.1),
    ),
    Comparison("llama-nf4", "The same in NF4", _LLAMA_8B, NF4, dict.fromkeys(BITSANDBYTES, 2.0)),
    Comparison(
        "gptj-fp8", "GPT-J-6B, FP8 prefill of 4,096 tokens as 2 x 2,048", Workload("gptj", 2, 2048), "fp8", {OURS: 1.3}
    ),
    Comparison(
        "wide-fp8",
        "Llama of width 4,096 and 8 layers, FP8 training step, 4 x 2,048",
        Workload("wide", 4, 2048),
        "recipe",
        {OURS: 1.2},
        True,
    ),
    Comparison(
        "gemma-window",
        "Gemma-3-1B shape, decode, batch 1, after 1,024 tokens with a window of 512",
        Workload("gemma3", 1, 1024, 128),
        OURS,
        dict.fromkeys(RIVALS, 1.5),
    ),
    Comparison(
        "whisper-decode",
        "Whisper-large-v3-turbo shape, decode, batch 1",
        Workload("whisper", 1, 4, 128),
        OURS,
        dict.fromkeys(RIVALS, 1.5),
    ),
    Comparison(
        "llama-chat",
        "Llama-3.2-1B shape, decode in a chat's second turn, which must compile no new graph",
        Workload("llama", 1, 320, 128),
        SECOND_TURN,
        {OURS: 0.97},
    ),
)


def time_contender(bench: Bench, comparison: Comparison, name: str) -> Outcome:
    """The median time of a step, a token or a pass, and the peak of the memory that is allocated meanwhile."""
    workload = comparison.workload.tiny() if bench.tiny else comparison.workload
    with torch.set_grad_enabled(comparison.trains):
        model, runs = (_training if comparison.trains else _inference)(bench, workload, name)
        for run in [*runs.values()] * (3 if bench.gpu else 1):
            run()
        if fxfuse.is_optimized(model):
            require_no_setback(fxfuse.report(model))
        if not bench.keeps_times:
            return Outcome()
        torch.cuda.reset_peak_memory_stats()
        timings = time_interleaved(runs, bench.device, rounds=7 if workload.new_tokens else 20)
    median, spread = timings["call"].median_ms, timings["call"].spread_ms
    if prompt := timings.get("prompt"):
        steps = workload.new_tokens - 1
        median, spread = (median - prompt.median_ms) / steps, (spread + prompt.spread_ms) / steps
    return Outcome({"median_ms": median, "spread_ms": spread, "peak_bytes": torch.cuda.max_memory_allocated()})


def _training(bench: Bench, workload: Workload, name: str) -> tuple[Any, dict[str, Callable[[], object]]]:
    """Forward with labels, backward and fused AdamW, with the config's own dropout."""
    model, inputs = training.prepare(base := bench.build(workload.model, "bf16"), workload)
    with torch.no_grad():
        expected = model(**inputs).loss.item()
    kernel = attention.use_fastest(bench, base, workload).get("attention") if name in (COMPILED, EAGER, LIGER) else None
    if name == LIGER:
        training.apply_liger(base)
    forward = (
        torch.compile(model, backend=bench.compiler, dynamic=False) if name == COMPILED else _set_up(bench, model, name)
    )
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-5, fused=True)

    def step() -> torch.Tensor:
        (loss := forward(**inputs).loss).backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    torch.manual_seed(0)
    with inductor_private.generated_code() as modules:
        loss = step().item()
    attention.require_called(kernel if name == COMPILED else None, "\n".join(modules))
    require(math.isclose(loss, expected, rel_tol=0.1), f"the loss is {loss}, and eager's {expected}")
    return model, {"call": step}


def _inference(bench: Bench, workload: Workload, name: str) -> tuple[Any, dict[str, Callable[[], object]]]:
    if name in four_bits.NAMES:
        model = (contender := four_bits.checked_contender(bench, workload, name)).model
    else:
        contender = Contender(bench, workload, *prepare(bench, workload), name if name in RIVALS else EAGER)
        model = _set_up(bench, contender.model, name)
    if name == SECOND_TURN:
        contender()
        graphs = fxfuse.report(model).graphs
        contender.continue_a_chat()
        contender()
        require(fxfuse.report(model).graphs == graphs, "the second turn compiled a new graph")
    runs: dict[str, Callable[[], object]] = {"call": contender}
    return model, runs | ({"prompt": contender.prompt} if workload.new_tokens else {})


def _set_up(bench: Bench, model: Any, name: str) -> Any:
    if name in (EAGER, LIGER, *RIVALS):
        return model
    options = {} if bench.gpu else {"kernels": "triton", "compiler": bench.compiler}
    return fxfuse.optimize(model, precision=PRECISIONS.get(name), keep_logits=name != NO_LOGITS, **options)
