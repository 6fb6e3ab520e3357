"""A block with low-rank adapters, written as PEFT writes them but with no name of PEFT's."""

import torch
import torch.nn.functional as F
from torch import nn


class Adapted(nn.Module):
    """A frozen linear with an adapter of each of `ranks`."""

    def __init__(self, depth, width, ranks, dtype, own_dtype, dropout=0.0, bias=False):
        super().__init__()
        self.base = nn.Linear(depth, width, bias=bias, dtype=dtype).requires_grad_(False)
        self.downs = nn.ModuleList(nn.Linear(depth, rank, bias=False, dtype=own_dtype) for rank in ranks)
        self.ups = nn.ModuleList(nn.Linear(rank, width, bias=bias, dtype=own_dtype) for rank in ranks)
        self.dropout, self.scales = dropout, {index: 1.3 + index for index in range(len(ranks))}

    def forward(self, x):
        result = self.base(x)
        dtype = result.dtype
        for index, (down, up) in enumerate(zip(self.downs, self.ups, strict=True)):
            x = x.to(down.weight.dtype)
            result = result + up(down(F.dropout(x, self.dropout, self.training))) * self.scales[index]
        return result.to(dtype)


class Layer(nn.Module):
    """A norm, three siblings, a gated pair and a linear with a residual. `ranks` has an entry for each linear."""

    def __init__(self, ranks=((8,),) * 6, dtype=torch.bfloat16, own_dtype=torch.float32, width=40, **settings):
        super().__init__()
        sizes = [(width, width), (width, 24), (width, 24), (width, 72), (width, 72), (72, width)]
        self.norm = nn.RMSNorm(width, dtype=dtype).requires_grad_(False)
        self.q, self.k, self.v, self.gate, self.up, self.down = (
            Adapted(*size, own, dtype, own_dtype, **settings) for size, own in zip(sizes, ranks, strict=True)
        )

    def forward(self, x):
        h = self.norm(x)
        q, k, v = self.q(h), self.k(h), self.v(h)
        return x + self.down(F.silu(self.gate(q)) * self.up(q)), k, v
