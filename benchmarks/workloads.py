"""What is timed: a model and its inputs, and the targets that the times are held against."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.bench import Bench
from testbed import models


@dataclass(frozen=True)
class Workload:
    """One forward pass, or with `new_tokens` one call of `generate`. Rows are from `shortest` to `length` long."""

    model: str
    batch: int
    length: int
    new_tokens: int = 0
    shortest: int | None = None
    padded_outputs: bool = True  # whether the outputs at padded positions are wanted
    packed: bool = False  # in training, whether each row holds several documents
    rank: int = 0  # of the LoRA adapters that it trains, if any

    def __str__(self) -> str:
        lengths = str(self.length) if self.shortest is None else f"{self.shortest}to{self.length}"
        tokens = f"+{self.new_tokens}" if self.new_tokens else ""
        return f"{self.model}-{self.batch}x{lengths}{tokens}" + ("" if self.padded_outputs else "-unwanted")

    @property
    def lengths(self) -> list[int]:
        return (
            torch.linspace(self.length, self.shortest or self.length, self.batch, device="cpu").round().int().tolist()
        )

    def tiny(self) -> Workload:
        """The same kind of work, for the interpreter."""
        sizes = min(self.batch, 2), 5, min(self.new_tokens, 3), self.shortest and 2
        return Workload(self.model, *sizes, self.padded_outputs, self.packed, self.rank)


@dataclass(frozen=True)
class Target:
    """On an H100 in bf16, over the fastest mode of torch.compile."""

    name: str
    title: str
    workload: Workload
    ratio: float
    max_ms: float | None = None
    bandwidth: float = 0.0  # the least share of the memory's bandwidth

    @property
    def goal(self) -> str:
        limits = f", and at most {self.max_ms:g} ms a token" if self.max_ms else ""
        return f"{self.ratio:g}x{limits}" + (f", and {self.bandwidth:.0%} of the bandwidth" if self.bandwidth else "")


_OTHER = 0.97
TARGETS = (
    Target("llama-decode", "Llama-3.2-1B shape, decode, batch 1", Workload("llama", 1, 32, 128), 1.5, max_ms=0.95),
    Target(
        "llama-ragged",
        "Llama-3.2-1B shape, decode, batch 16, in a cache of 4,096 with rows from 256 to 4,096 long",
        Workload("llama", 16, 4096 - 128, 128, shortest=256 - 128),
        1.3,
        bandwidth=0.8,
    ),
    Target("gpt2-decode", "GPT-2, decode, batch 1", Workload("gpt2", 1, 32, 128), 2.0),
    Target("gptj-decode", "GPT-J-6B, decode, batch 1", Workload("gptj", 1, 32, 128), _OTHER, bandwidth=0.9),
    Target(
        "qwen3-moe-decode",
        "Qwen3-30B-A3B shape, with a sixth of its layers and vocabulary, decode, batch 1",
        Workload("qwen3_moe", 1, 32, 128),
        2.0,
        bandwidth=0.65,
    ),
    Target("bert-small", "BERT-base, 1 x 128", Workload("bert", 1, 128), 1.4),
    Target("bert-padded", "BERT-base, 32 x 512, half of it padding", Workload("bert", 32, 512, shortest=1), 1.2),
    Target(
        "bert-unwanted",
        "BERT-base, 32 x 512, half of it padding, with `padded_outputs=False`",
        Workload("bert", 32, 512, shortest=1, padded_outputs=False),
        1.7,
    ),
    Target("clip", "CLIP ViT-B/32, batch 8", Workload("clip", 8, 77), 1.2),
    Target("llama-prefill", "Llama-3.2-1B shape, prefill of 4,096", Workload("llama", 1, 4096), 1.05),
    Target("flux-block", "Flux-shaped block, 4,096 + 512 tokens", Workload("flux", 1, 4096 + 512), 1.05),
    # Sizes that no tile divides, between the few rows where Triton should win and the many where cuBLAS should.
    Target(
        "other-decode",
        "Other size: GPT-2, decode, batch 40, prompts from 100 to 700 long",
        Workload("gpt2", 40, 700, 64, shortest=100),
        _OTHER,
    ),
    Target("other-prefill", "Other size: Llama-3.2-1B shape, prefill of 3 x 333", Workload("llama", 3, 333), _OTHER),
    Target("other-batch", "Other size: BERT-base, 200 x 90, no padding", Workload("bert", 200, 90), _OTHER),
)
QUICK = ("llama-decode", "gpt2-decode", "bert-small", "llama-prefill")  # the most valuable first


def prepare(bench: Bench, workload: Workload, layers: int | None = None) -> tuple[Any, dict[str, Any]]:
    """The model in bf16, with SDPA if it has that, and the arguments of its `forward` or its `generate`."""
    model = bench.build(workload.model, "bf16", layers=layers)
    inputs: dict[str, Any] = models.padded_batch(model, workload.batch, workload.length)
    if workload.model == "whisper":  # the tokens are the decoder's prompt, which follows one whole window of sound
        size = (workload.batch, model.config.num_mel_bins, 2 * model.config.max_source_positions)
        sound = torch.randn(size, generator=torch.Generator("cpu").manual_seed(0)).to(model.device, model.dtype)
        return model, {
            "input_features": sound,
            "decoder_input_ids": inputs["input_ids"],
            "force_unique_generate_call": True,
        }
    inputs["attention_mask"] = padding_mask(model, workload)
    if not workload.new_tokens:
        if workload.shortest is None:  # a mask of ones would only keep the rival from its fastest attention
            del inputs["attention_mask"]
        if model.can_generate():
            inputs |= {"use_cache": False, "logits_to_keep": 1}
    return model.bert if workload.model == "bert" else model, inputs


def padding_mask(model: Any, workload: Workload) -> Tensor:
    """Padded on the left if the model generates, else on the right."""
    mask = (torch.arange(workload.length) < torch.tensor(workload.lengths)[:, None]).long()
    return (mask.flip(1) if model.can_generate() else mask).to(model.device)
