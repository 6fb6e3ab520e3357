"""Runs a training step untouched and optimised, and records what ran in each direction."""

import copy
from collections import Counter
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

import fxfuse
from fxfuse.runtime.schedules import launches
from testbed.training import step, wrong_gradients
from tests.support import STRICT, assert_same

_PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"}


@dataclass
class Step:
    forward: Counter  # launches of generated kernels, by skeleton
    backward: Counter
    heavy: Counter  # products, and the backward ops of norms, softmaxes and attentions, that torch ran
    remarks: list

    def reasons(self, *kinds):
        return " | ".join(remark.reason for remark in self.remarks if remark.kind in kinds)


def check_step(model, *args, options=None, autocast=None, **kwargs):
    """Asserts the same outputs, and the same gradient for each parameter and input."""
    is_half = autocast or any(p.element_size() == 2 for p in model.parameters())
    exact = step(copy.deepcopy(model).float(), args, kwargs, widen=True) if is_half else None
    untouched = step(model, args, kwargs, autocast=autocast)
    fxfuse.optimize(model, **STRICT | (options or {}))
    step(model, args, kwargs, autocast=autocast, backward=(options or {}).get("compiler") == "inductor")
    marks = []
    with launches() as launched, profile(activities=[ProfilerActivity.CPU]) as trace:
        ours = step(model, args, kwargs, autocast=autocast, between=lambda: marks.append(len(launched)))
    assert_same(ours.output, untouched.output, exact and exact.output)
    assert any(gradient is not None for gradient in untouched.gradients.values())
    assert wrong_gradients(ours, untouched, exact) == []
    names = [event.name for event in trace.events()]
    heavy = [
        n
        for n in names
        if n in _PRODUCTS or ("_backward" in n and any(w in n for w in ("norm", "::_softmax", "attention")))
    ]
    skeletons = [launch.spec.skeleton for launch in launched]
    return Step(
        Counter(skeletons[: marks[0]]), Counter(skeletons[marks[0] :]), Counter(heavy), fxfuse.report(model).remarks
    )


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
