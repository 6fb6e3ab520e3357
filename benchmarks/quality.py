"""`python -m benchmarks.quality`: how far each lower precision moves a pretrained model's predictions from fp32's."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers

import fxfuse

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Prose that comes with Python, so that no data set is needed: pages of its language reference.
_TOPICS = ("objects", "execmodel", "exceptions", "naming", "import", "comparisons", "calls", "assignment")


@dataclass(frozen=True)
class Quality:
    precision: str
    divergence: float  # the mean KL divergence of a next-token distribution from fp32's, in nats
    perplexity: float
    agreement: float  # the share of places with fp32's most likely token


@torch.no_grad()
def measure(
    name: str = MODEL, kernels: str = "torch", pages: int = len(_TOPICS), length: int = 256
) -> Iterator[Quality]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    topics = importlib.import_module("pydoc_data.topics").topics
    texts = [" ".join(topics[topic].split()[3:]) for topic in _TOPICS[:pages]]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        texts, truncation=True, max_length=length, return_tensors="pt"
    )["input_ids"]
    exact = None
    for precision in (None, "int8", "fp8", "int4"):
        if precision:
            fxfuse.optimize(model, precision=precision, kernels=kernels, compiler="eager", strict=True)
        logs = model(tokens, use_cache=False).logits[:, :-1].flatten(0, 1).log_softmax(-1)
        exact = logs if exact is None else exact
        yield Quality(
            precision or "fp32",
            F.kl_div(logs, exact, log_target=True, reduction="batchmean").item(),
            F.nll_loss(logs, tokens[:, 1:].flatten()).exp().item(),
            (logs.argmax(-1) == exact.argmax(-1)).float().mean().item(),
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--kernels", choices=("torch", "triton"), default="torch")
    args = parser.parse_args()
    print("| Precision | KL divergence | Perplexity | Same top token |\n|---|--:|--:|--:|")
    for each in measure(args.model, args.kernels):
        print(
            f"| {each.precision} | {each.divergence:.4f} | {each.perplexity:.2f} | {each.agreement:.1%} |", flush=True
        )


if __name__ == "__main__":
    main()
