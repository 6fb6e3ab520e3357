"""Stands in for NCCL between simulated GPUs: gloo exchanges their memory, as work on the stream.

Each exchange also checks NCCL's rule that all ranks replay the same capture, or that none does.
"""

import torch
import torch.distributed as dist

from fxfuse.private.distributed import group_named
from tests.simgpu.aten_ops import Place
from tests.simgpu.streams import enqueue

_library = torch.library.Library("_c10d_functional", "IMPL")
captured = []  # one entry for each captured collective; clear it after ranks have captured different numbers


def install():
    for name, function in (("all_reduce", _reduced), ("all_reduce_", _reduce), ("all_gather_into_tensor", _gathered)):
        _library.impl(name, torch._disable_dynamo(function), "CUDA")


def _exchange(collective, group, *tensors):
    places, group = list(map(Place, tensors)), group_named(group)
    captured.extend([collective] * (is_capturing := torch.cuda.is_current_stream_capturing()))
    number = len(captured) * is_capturing

    def work():
        numbers = [None] * group.size()
        dist.all_gather_object(numbers, number, group)
        assert len(set(numbers)) == 1, f"the ranks run the collectives of different captures: {numbers}"
        collective(*(place.on_cpu() for place in places), group=group)

    enqueue(work)
    return tensors[0]


def _reduce(x, op, group):
    assert op == "sum"
    return _exchange(dist.all_reduce, group, x)


def _reduced(x, op, group):
    return _reduce(x.clone(), op, group)


def _gathered(x, count, group):
    def gather(whole, own, group):
        dist.all_gather(list(whole.chunk(count)), own, group)

    return _exchange(gather, group, x.new_empty(count * len(x), *x.shape[1:]), x)
