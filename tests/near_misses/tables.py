"""Tables of formulas that differ from a pattern in one respect, grouped by what becomes of them."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fxfuse.options import Options
from fxfuse.passes.pipeline import fuse
from fxfuse.runtime.accuracy import tensors_in
from fxfuse.runtime.schedules import launches
from fxfuse.weights.state import WeightState
from tests.support import STRICT, Block, assert_same, check

N = 4  # every axis, so that no wrong match is saved by a shape
WEIGHTS = {"w": (N, N), "b": (N,), "packed": (2 * N, N)}


class Outcome:
    """The launches by skeleton, and a part of each reason for what stays with torch. There is no other reason.

    `left` says how often the graph still calls some of torch's ops, and `said` is one of the remarks on what was fused.
    """

    def __init__(self, *reasons, left=None, said=None, **kernels):
        self.reasons, self.kernels, self.left, self.said = reasons, kernels, left or {}, said


def cases(table):
    return [pytest.param(outcome, row, id=name) for outcome, rows in table.items() for name, row in rows.items()]


def fused(function, weights, inputs, *, given=None, trains=False, **options):
    """The graph that the passes make of `function(*weights, *inputs)`, and their remarks.

    Dynamo would take several times as long as all the rest, so the trace is `make_fx`'s alone, with static sizes.
    `given` are the tensors of the call, if the trace has others in their place.
    """
    with torch.set_grad_enabled(trains):
        gm = make_fx(function, pre_dispatch=True, tracing_mode="fake")(*weights, *inputs)
    for place, node in enumerate(gm.graph.find_nodes(op="placeholder")):
        node.meta.update(is_parameter=place < len(weights), is_kept_apart=place >= len(weights))
    given, options = given or [*weights, *inputs], Options.parse(STRICT | options)
    return gm, fuse(gm, options, WeightState(), given, grad_mode=trains or None, trains=trains).remarks


def calls(gm):
    """By the name of the op."""
    return Counter(str(node.target).split(".")[1] for node in gm.graph.nodes if str(node.target).startswith("aten."))


def flattened(function):
    def flat(*tensors):
        return function(SimpleNamespace(**dict(zip(WEIGHTS, tensors, strict=False))), *tensors[len(WEIGHTS) :])

    return flat


def run(function, *inputs, trains=False, **options):
    """`function(m, q, k, v)` must give the same results, which share memory alike, and write the same to its inputs."""
    weights, inputs = list(Block(None, **WEIGHTS).parameters()), inputs or copies(torch.randn(3, N, N, N))

    def results(call):
        torch.manual_seed(1)
        given = copies([*weights, *inputs])
        with torch.set_grad_enabled(trains):
            output = call(*given)
        gradients = torch.autograd.grad(output.square().sum(), weights, allow_unused=True) if trains else ()
        return output, given, gradients

    gm, remarks = fused(flattened(function), weights, inputs, trains=trains, **options)
    with launches() as launched:
        ours, theirs = results(gm), results(flattened(function))
    assert_same(ours, theirs)
    assert sharing(ours[:2]) == sharing(theirs[:2])
    return Counter(launch.spec.skeleton for launch in launched), remarks, calls(gm)


def copies(tensors):
    return [tensor.clone() for tensor in tensors]


def sharing(results):
    """For each tensor, the place of the first that has its storage."""
    storages = [tensor.untyped_storage().data_ptr() for _, tensor in tensors_in(results) if tensor.numel()]
    return list(map(storages.index, storages))


def run_with_dynamic_sizes(function):
    """Through `optimize`, beside a linear that always fuses: a graph with no kernel is run as it came."""
    model = Block(lambda m, *x: (F.linear(m.bystander, m.bystander), function(m, *x)), **WEIGHTS, bystander=(N, N))
    ran = check(model, *(torch.randn(N, N, N) for _ in range(3)))
    assert ran.kernels["matmul"]
    return ran.kernels - Counter(matmul=1), ran.remarks, None


def assert_outcome(outcome, function, *inputs, static=True, **settings):
    kernels, remarks, left = run(function, *inputs, **settings) if static else run_with_dynamic_sizes(function)
    reasons = {remark.reason for remark in remarks if remark.kind != "fused"}
    said = [remark.reason for remark in remarks if remark.kind == "fused"]
    seen = f"{dict(kernels)}, {reasons}, {said}, {left}"
    assert kernels == outcome.kernels, seen
    assert all(any(part in reason for reason in reasons) for part in outcome.reasons), seen
    assert all(any(part in reason for part in outcome.reasons) for reason in reasons), seen
    assert {op: left[op] for op in outcome.left} == outcome.left, seen
    assert outcome.said is None or outcome.said in said, seen


def poked(tensor):
    """A write that no pass can make functional."""
    tensor[0].fill_(3)
    return tensor


def last(*steps):
    return steps[-1]


def autocast(function, *args):
    with torch.autocast("cpu", torch.bfloat16):
        return function(*args).float()


def repeated(step, times, x):
    for _ in range(times):
        x = step(x)
    return x


def copied(x):
    return x.mT.contiguous()


def swapped(x):
    return x.transpose(0, 1).contiguous()


def mixed(scores, v):
    return scores.softmax(-1) @ v


def peak(s):
    return s.amax(-1, True)


def total(e):
    return e.sum(-1, True)


def beside(s, m):
    return torch.cat([s, m.w[:, :1].expand(N, N, 1)], -1)


def rescaled(q, k, v, factor):
    return mixed(s := q @ k.mT, v) * factor(s)
