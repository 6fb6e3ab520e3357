"""A training step as each contender runs it, on plain rows or packed documents, with all weights or with LoRA."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads import Workload
from testbed import models

COMPILED, LIGER, NO_LOGITS = "compile", "liger", "no-logits"
_DOCUMENTS = 100, 1000  # the fewest and the most tokens of one


def prepare(model: Any, workload: Workload) -> tuple[Any, dict[str, Any]]:
    """Returns the model in training mode, with any adapters, and the arguments of its `forward`."""
    tokens = models.padded_batch(model, workload.batch, workload.length)["input_ids"]
    inputs: dict[str, Any] = {"input_ids": tokens, "labels": tokens} | (
        {"use_cache": False} if model.can_generate() else {}
    )
    if workload.packed:
        positions = packed_positions(workload.batch, workload.length).to(tokens.device)
        inputs |= {"position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}
    if workload.rank:
        import peft

        settings = peft.LoraConfig(r=workload.rank, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, settings)
    return model.train(), inputs


def packed_positions(batch: int, length: int) -> Tensor:
    """Fills each row with documents of seeded lengths. A row that is too short for two gets short ones."""
    shortest, longest = _DOCUMENTS if length > _DOCUMENTS[1] else (2, 3)
    lengths = torch.randint(
        shortest, longest + 1, (batch, length // shortest + 1), generator=torch.Generator().manual_seed(0)
    )
    return torch.stack([torch.cat([torch.arange(each) for each in row.tolist()])[:length] for row in lengths])


def apply_liger(model: Any) -> Any:
    """Applies all of Liger's patches for Llama, its fused head and loss included. They last as long as the process."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model)
    return model
