"""Splits the work of a model's vocabulary head among the ranks, in calls that compute one token of each sequence.

Every rank keeps the whole weight, which is often the embedding's too. A decode step is bound by what it reads.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module

from fxfuse.compat import picklable
from fxfuse.integrations.parts import derives_from
from fxfuse.private.distributed import all_gather
from fxfuse.sharding.state import Ranks, shard_of


def split_heads(model: Module, ranks: Ranks) -> None:
    for part in (part for part in model.modules() if derives_from(part, "GenerationMixin")):
        head = part.get_output_embeddings()  # type: ignore[operator]
        if type(head) is Linear and "forward" not in vars(head) and not ((shard := shard_of(head)) and shard.splits):
            vars(head)["forward"] = SplitHead(head, ranks.rank, ranks.size, ranks.group)


@picklable
@dataclass(eq=False, repr=False)
class SplitHead:
    module: Linear
    rank: int
    ranks: int
    group: str

    def __call__(self, input: Tensor) -> Tensor:
        weight, bias = self.module.weight, self.module.bias
        vocabulary = weight.shape[0]
        width = -(-vocabulary // self.ranks)
        overlap = width * self.ranks - vocabulary  # of the last two ranks' shares
        if torch.is_grad_enabled() or input.dim() != 3 or input.shape[1] != 1 or overlap >= width:
            return F.linear(input, weight, bias)
        start = min(self.rank * width, vocabulary - width)
        own = F.linear(input, weight[start : start + width], None if bias is None else bias[start : start + width])
        *others, last = all_gather(own, self.ranks, self.group).unflatten(0, (self.ranks, input.shape[0])).unbind()
        return torch.cat([*others, last[..., overlap:]], -1)
