"""A small stack of linears, and the rounding that each precision promises, written out by hand."""

import contextlib
import copy

import torch
import torch.nn.functional as F
from torch import nn

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Stack(nn.Module):
    """`linear` computes each but the first and the last."""

    def __init__(self, width=32, hidden=48):
        super().__init__()
        self.first, self.norm = nn.Linear(width, width), nn.LayerNorm(width)
        self.gate, self.up, self.down = nn.Linear(width, hidden), nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.last = nn.Linear(width, width)

    def linear(self, module, x):
        return module(x)

    def forward(self, x):
        h = self.norm(x := self.first(x))
        return self.last(x + self.linear(self.down, F.silu(self.linear(self.gate, h)) * self.linear(self.up, h)))


def with_linear(model, linear):
    twin = copy.deepcopy(model)
    twin.linear = linear
    return twin


def rounded(x, dtype, amax=None, margin=0):
    """With a scale for each row, or with one from `amax`."""
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scale = (x.abs().amax(-1, keepdim=True) if amax is None else amax) * (2**margin / largest)
    codes = (x / scale).clamp(-largest, largest)
    return (codes.round() if dtype == torch.int8 else codes.to(dtype).float()) * scale


BY_HAND = {
    "int8": lambda module, x: F.linear(x, rounded(module.weight, torch.int8), module.bias),
    "fp8": lambda module, x: F.linear(rounded(x, E4M3), rounded(module.weight, E4M3), module.bias),
}


@contextlib.contextmanager
def one_rank():
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def factor_dtypes(watched):
    """Of each matmul launch: the dtypes of its first input and its first weight."""
    calls = [call for call, _, _ in watched.launched if call.spec.skeleton == "matmul"]
    return [(call.tensors[0].dtype, call.tensors[call.spec.inputs].dtype) for call in calls]


def lowered(report):
    return {remark.module for remark in report.remarks if remark.reason.endswith((", in int8", ", in fp8"))}


def kept(report):
    return {remark.module: remark.reason.partition(": ")[2] for remark in report.remarks if remark.rule == "precision"}
