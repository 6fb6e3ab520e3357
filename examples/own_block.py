"""fxfuse matches structure and not names, so a hand-written block fuses as a library's does."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fxfuse


class Block(nn.Module):
    def __init__(self, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.gain = nn.Parameter(torch.rand(width) + 0.5)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm = nn.LayerNorm(width)
        self.gate, self.up = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        h = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain
        q, k, v = (linear(h).unflatten(-1, (self.heads, -1)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        weights = (q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


device = "cuda" if torch.cuda.is_available() else "cpu"
block, x = Block().to(device).eval(), torch.randn(2, 9, 64, device=device)

# `explain` says what would be fused, and runs no kernel.
print(fxfuse.explain(block, (x,)))

# `rewrite` is the pass alone: one GraphModule in, another out.
with torch.no_grad():
    fused = fxfuse.rewrite(torch.export.export(block, (x,)).module(), (x,), kernels="triton")
    print("\nThe fused graph calls:")
    for node in fused.graph.nodes:
        if str(node.target).startswith("fxfuse."):
            print(f"  {node.target}")
    print(f"Largest difference from eager: {(fused(x) - block(x)).abs().max():.1e}")
