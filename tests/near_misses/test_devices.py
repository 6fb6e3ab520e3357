"""Graphs for a GPU, of which only the ops that the passes leave are checked. Fake tensors need no GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import arange
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fxfuse import private
from fxfuse.passes import pipeline
from tests.near_misses.tables import N, calls, fused
from tests.near_misses.test_heads import EVEN, ODD, filled


def left(function, device="cuda", **options):
    """`function(q, k, v, counter, other)`, with the two counters on the CPU."""
    with private.new_fake_mode():
        inputs = [torch.empty(N, N, N, device=device) for _ in range(3)]
        inputs += [torch.empty((), dtype=torch.int64) for _ in range(2)]
    return calls(fused(function, (), inputs, **options)[0])


def counted(q, k, v, *counters):
    for counter in counters:
        positions = arange(N, device=q.device) + counter
        counter.add_(1)
        q = F.layer_norm(q, (N,)) * positions
    return q


def put(tensor, index, source):
    return tensor.index_put_((index,), source)


ON_TWO_DEVICES = {
    "positions": (lambda q, k, v, *_: put(k, arange(N), v), {"index_put_": 1}),
    "a mask": (lambda q, k, v, *_: put(k, arange(N) > 1, v.sum()), {"index_put_": 1}),
    "counters": (counted, {"_foreach_add_": 1, "add": 2}),
    "ids of experts": (lambda q, k, v, *_: v[arange(N)] @ q[..., :1], {"matmul": 1}),
    "a slice": (lambda q, k, *_: filled(q, (EVEN, k[..., :2]), (ODD, torch.ones(N, N, 2))), {"copy_": 2}),
    "type_as": (lambda q, *_: torch.ones(N).type_as(q), {"type_as": 1}),
    "a number in an epilogue": (lambda q, k, v, counter, _: F.layer_norm(q, (N,)) * counter, {"mul": 1}),
}


@pytest.mark.parametrize("name", ON_TWO_DEVICES)
def test_an_op_that_reads_from_the_cpu_stays(name):
    function, expected = ON_TWO_DEVICES[name]
    assert expected.items() <= left(function).items()


def test_a_product_with_a_wider_result_stays():
    assert left(lambda q, k, *_: torch.bmm(q.half(), k.half(), out_dtype=torch.float32))["bmm"] == 1


@pytest.mark.parametrize(
    ("table", "device", "batches"),
    [
        (torch.cos, "cuda", 1),
        (torch.cos, "cpu", 0),
        (lambda x: x, "cuda", 0),
        (lambda x: x.narrow(0, 0, 1), "cuda", 0),
        (lambda x: x.sort().values, "cuda", 0),
    ],
    ids=["control", "on the CPU", "inputs", "views", "one of several results"],
)
def test_only_rotary_tables_that_a_gpu_computes_are_batched(table, device, batches):
    def function(q, k, v, *_):
        for source in (k, v):
            shared = table(source)
            q = sdpa((q * shared).flip(-1), (q * shared).flip(-1), q)
        return q

    assert left(function, device, compiler="inductor")["_foreach_mul"] == batches


@pytest.mark.parametrize(
    ("device", "capability", "hip", "available", "is_declined"),
    [
        ("cuda", (7, 5), None, True, True),
        ("cuda", (8, 0), None, True, False),
        ("cpu", (7, 5), None, True, False),
        ("cuda", (7, 5), "7.0", True, False),
        ("cuda", (7, 5), None, False, False),
    ],
    ids=["control", "sm_80", "the CPU beside it", "ROCm", "a trace without the GPU"],
)
def test_only_an_old_nvidia_gpu_is_declined(monkeypatch, device, capability, hip, available, is_declined):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert (pipeline.why_too_old(torch.device(device)) is not None) == is_declined
