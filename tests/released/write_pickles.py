"""The models in this folder's pickles, and the script that wrote them.

The pickles are from version 0.1.0 (commit a2fdd22), on torch 2.11. To write them, that commit's `fxfuse` must come
first on the path: `torchrun --nproc-per-node 2 -m tests.released.write_pickles`.
"""

from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fxfuse

FOLDER = Path(__file__).parent
WIDTH = 16
OPTIONS = {"kernels": "triton", "compiler": "eager", "strict": True}
CASES = {
    "plain": {},
    "packed": {"pack_weights": True},
    "freed": {"precision": "int8", "keep_weights": False},
    "recipe": {"precision": fxfuse.FP8Recipe(margin=1, amax_history_len=4, in_eval=True)},
}


class Layer(nn.Module):
    """Sharding must change a literal size, a field of a shared config and an argument of this attention."""

    def __init__(self):
        super().__init__()
        self.config, self.norm = SimpleNamespace(heads=2), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, bias):
        normed, heads = self.norm(x), self.config.heads
        q, k, v = (each(normed).view(len(x), -1, heads, 8).transpose(1, 2) for each in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, bias)
        return x + self.o(mixed.transpose(1, 2).reshape(len(x), -1, 16))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layer, self.last = nn.Linear(WIDTH, WIDTH), Layer(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, bias):
        return self.last(self.layer(self.first(x), bias))


def build():
    """Its weights come from a formula, because a seed's numbers may change with torch's version."""
    model = Model().eval()
    for number, parameter in enumerate(model.parameters()):
        parameter.data = _values(parameter.shape, number) / 3
    return model


def inputs():
    return _values((3, 5, WIDTH), 0.5), _values((3, 2, 5, 5), 1.5)


def _values(shape, phase):
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64).square() + phase).sin().float().view(shape)


def optimized(name):
    """After a call, which packs or frees the weights."""
    model = fxfuse.optimize(build(), **OPTIONS, **CASES[name])
    with torch.no_grad():
        model(*inputs())
    return model


def sharded(mesh):
    return fxfuse.optimize(fxfuse.shard(build(), mesh, inputs()), **OPTIONS)


def unloaded(mesh):
    return fxfuse.shard(build().to("meta"), mesh, inputs())


def main():
    dist.init_process_group("gloo")
    group = [dist.new_group(range(count)) for count in (1, 2)][-1]  # which so gets the name that it has in the tests
    mesh, rank = dist.device_mesh.DeviceMesh.from_group(group, "cpu"), dist.get_rank()
    torch.save({"sharded": sharded(mesh), "unloaded": unloaded(mesh)}, FOLDER / f"rank{rank}.pt")
    for name in CASES if rank == 0 else ():
        torch.save(optimized(name), FOLDER / f"{name}.pt")


if __name__ == "__main__":
    from tests.released import write_pickles  # so that the pickles name this module, and not `__main__`

    write_pickles.main()
